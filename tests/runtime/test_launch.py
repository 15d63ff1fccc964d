"""What a launch accepts and refuses."""

import array
import copy
import enum
import inspect
import pickle
import traceback
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from runtime.kernels import assign, gather, increment, saxpy, store

import polykern as pk


class Line(NamedTuple):
    slope: float
    points: np.ndarray


class Level(enum.IntEnum):
    HIGH = 3


def undecorated(x):
    x[pk.global_id(0)] = 4


def test_host_arrays_are_finished_on_return(any_device):
    x, y = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
    assert saxpy.launch(90, 2.0, x, y, queue=any_device.default_queue) is None
    assert_array_equal(y, np.r_[1 + 2 * x[:90], np.ones(10)])


def test_host_and_device_arrays_mix(any_device):
    y = np.ones(8)
    saxpy.launch(8, 2, pk.full(8, 3.0, device=any_device), y)
    assert y.tolist() == [7] * 8


@pytest.mark.parametrize(
    "take",
    [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1::2], lambda a: a[2:3, ::-3], lambda a: a[:, 4:5]],
)
def test_views_are_honoured_and_only_their_elements_written(any_device, take):
    source, target, expected = np.arange(42.0).reshape(6, 7), np.zeros((6, 7)), np.zeros((6, 7))
    assign.launch(take(source).shape, take(target), take(source), queue=any_device.default_queue)
    take(expected)[...] = take(source)
    assert_array_equal(target, expected)


def test_broadcast_read_only_and_empty_inputs(any_device):
    target, queue = np.zeros((4, 3)), any_device.default_queue
    assign.launch((4, 3), target, np.broadcast_to(np.arange(3.0), (4, 3)), queue=queue)
    assert target.tolist() == [[0, 1, 2]] * 4
    assign.launch((0, 3), target[:0], np.empty((0, 3)), queue=queue)
    with pytest.raises(IndexError):
        assign.launch((1, 3), target, np.empty((0, 3)), queue=queue)


def test_overlapping_arguments_alias(any_device):
    @pk.kernel
    def read_write_read(a, b, out):
        out[0] = a[1]
        b[0] = 7
        out[1] = a[1]

    def views():
        x = np.zeros(8, np.int32)
        yield x, x[1:]
        x = np.zeros(80, np.int32)
        yield x[::10], x[10::-10]
        x = np.zeros(16, np.uint8)
        yield x[3:], x[4:].view(np.int32)
        x = as_strided(np.zeros(80, np.int32), (8,), (0,))
        yield x, x

    for a, b in views():
        out = np.full(2, -1)
        read_write_read.launch(1, a, b, out, queue=any_device.default_queue)
        assert (out.tolist(), a[1]) == ([0, 7], 7)


def test_staging_leaves_the_gaps_of_a_view_alone(fake):
    x, y = np.zeros(16), np.zeros(16)
    increment.launch(8, x[::2], queue=fake.default_queue)
    # Another thread's writes, between the upload and the download.
    context = fake.open().context
    real = context.wait
    context.wait = lambda queue: (real(queue), x[1::2].fill(5), y.fill(5))
    try:
        saxpy.launch(4, 0.0, x[1::2], x[::2], queue=fake.default_queue)
        saxpy.launch(4, 0.0, y, x[::2], queue=fake.default_queue)
    finally:
        del context.wait
    assert x.tolist() == [1, 5] * 8 and y.tolist() == [5] * 16


def test_staging_copies_only_what_it_must(fake):
    matrix, on_device, context = np.ones((100, 100)), pk.zeros(100, device=fake), fake.open().context
    before = context.copied_bytes
    assign.launch(100, on_device, matrix[:, 0])
    increment.launch(100, on_device)
    assert context.copied_bytes - before == 800


@pytest.mark.parametrize(
    "value",
    [
        True,
        -5,
        2**63 + 5,
        0.1,
        Level.HIGH,
        *(np.dtype(code).type(-3) for code in "bhiqfd"),
        np.uint64(2**64 - 1),
    ],
    ids=repr,
)
def test_scalars(device, value):
    target = pk.empty(1, np.asarray(value).dtype, device=device)
    store.launch(1, target, value)
    assert target.item() == value


def test_tuples_defaults_and_constants(any_device):
    @pk.kernel
    def evaluate(out, line, pair, function: pk.Const = abs, offset=100):
        i = pk.global_id(0)
        out[i] = function(line.slope * line.points[i]) + pair[0] * pair[1][0] + offset

    out, line = pk.zeros(3, device=any_device), Line(-2.0, np.arange(3.0))
    evaluate.launch(3, out, line, (2, (5,)))
    assert out.numpy().tolist() == [110, 112, 114]
    evaluate.launch(3, out, line, (2, (5,)), float, 0)
    assert out.numpy().tolist() == [10, 8, 6]


def test_buffers(any_device, tmp_path):
    mapped = np.memmap(tmp_path / "mapped", np.uint8, "w+", shape=3)
    for target in bytearray(3), array.array("d", [0] * 3), memoryview(bytearray(6))[::2], mapped:
        assign.launch(3, target, b"abc", queue=any_device.default_queue)
        assert list(target) == [97, 98, 99]


def test_sizes(device):
    x = pk.zeros(12, np.int32, device=device)
    for size in 12, (12,), [12], np.int64(12), (np.uint8(12),), 0:
        increment.launch(size, x)
    increment.launch(12, x, local_size=4)
    increment.launch(12, x, queue=None, local_size=(3,))
    assert x.numpy().tolist() == [7] * 12


def test_the_far_end_of_arrays_over_two_gibibytes(device):
    @pk.kernel
    def last(out, x):
        out[0] = x[x.shape[0] - 1 - pk.global_id(0), x.shape[1] - 1]

    out = pk.zeros(1, device=device)
    for shape, dtype in ((2**15 + 1, 2**14), np.float32), ((1, 2**31 + 8), np.uint8):
        x = pk.empty(shape, dtype, device=device)  # The host never touches most of its pages.
        x[0, 0], x[-1, -1] = 5, 9
        for view, expected in (x[-1:, -1:], 9), (x, 9), (x.T, 9), (x[::-1, ::-1], 5):
            last.launch(1, out, view)
            assert out.item() == expected


@pytest.mark.parametrize("dimension", range(3))
def test_seventy_thousand_groups_along_each_dimension(device, dimension):
    shape = [70_000 if d == dimension else 1 for d in range(3)]
    x, values = pk.zeros(tuple(shape), device=device), np.arange(70_000.0).reshape(shape)
    assign.launch(shape, x, values, local_size=(1, 1, 1))
    assert_array_equal(x.numpy(), values)


def read_only(x):
    x.flags.writeable = False
    return x


X = np.zeros(8)
REFUSALS = [
    (lambda k, y: k(), TypeError, r"saxpy\.launch\(global_size"),
    (
        lambda k, y: k(8, 1.0, X),
        TypeError,
        r"saxpy\(a, x, y\) takes 3 arguments after the global size, and got 2",
    ),
    (lambda k, y: k(8, 1.0, X, y, y), TypeError, "got 4"),
    (lambda k, y: k(8, 1.0, X, y=y), TypeError, "y= is unknown"),
    (lambda k, y: k(1.0, X, y), TypeError, "global_size, which comes before"),
    (lambda k, y: k(True, 1.0, X, y), TypeError, "global_size"),
    (lambda k, y: k(-1, 1.0, X, y), ValueError, "global_size -1 is negative"),
    (lambda k, y: k((), 1.0, X, y), ValueError, "0 dimensions"),
    (lambda k, y: k((1, 1, 1, 1), 1.0, X, y), ValueError, "4 dimensions"),
    (lambda k, y: k(2**63, 1.0, X, y), ValueError, "too large"),
    (lambda k, y: k(8, 1.0, X, y, local_size=3), ValueError, "local_size 3 does not divide global_size 8"),
    (lambda k, y: k(8, 1.0, X, y, local_size=(2, 2)), ValueError, "does not divide"),
    (lambda k, y: k(8, 1.0, X, y, local_size=0), ValueError, "positive"),
    (
        lambda k, y: k(2048, 1.0, X, y, local_size=2048),
        ValueError,
        "2048 work-items, and the limit of .* is 1024",
    ),
    (lambda k, y: k(8, "2", X, y), TypeError, "argument 'a' is str"),
    (lambda k, y: k(8, None, X, y), TypeError, "argument 'a' is NoneType"),
    (lambda k, y: k(8, 2**64, X, y), OverflowError, "argument 'a' does not fit in 64 bits"),
    (lambda k, y: k(8, 1.0, [0] * 8, y), TypeError, "argument 'x' is list.*NumPy array"),
    (lambda k, y: k(8, (1, (2, {})), X, y), TypeError, r"argument 'a'\[1\]\[1\] is dict"),
    (lambda k, y: k(8, (1.0,) * 300, X, y), ValueError, "words, and the limit is 500"),
    (lambda k, y: k(8, 1.0, np.ma.zeros(8), y), TypeError, "argument 'x' is a MaskedArray"),
    (lambda k, y: k(8, 1.0, X.astype(">f8"), y), ValueError, "argument 'x' is byte-swapped"),
    (lambda k, y: k(8, 1.0, np.zeros(65, "u1")[1:].view("f8"), y), ValueError, "argument 'x' is misaligned"),
    (lambda k, y: k(8, 1.0, np.zeros(8, "f8,u1")["f0"], y), ValueError, "argument 'x' is misaligned"),
    (lambda k, y: k(8, 1.0, np.zeros((1,) * 13), y), ValueError, "argument 'x' has 13 dimensions"),
    (lambda k, y: k(8, 1.0, X.astype(object), y), pk.CompileError, "object"),
    (lambda k, y: k(8, 1.0, y, read_only(X.copy())), ValueError, "argument 'y' is read-only"),
    (lambda k, y: k(8, 1.0, y, bytes(8)), ValueError, "argument 'y' is read-only"),
    (
        lambda k, y: k(8, 1.0, pk.empty(8, device="fake:1"), y),
        ValueError,
        "'x' is on fake:1 and argument 'y' is on",
    ),
    (lambda k, y: k(8, 1.0, X, y, queue=pk.device("fake:1").queue()), ValueError, "the queue is on fake:1"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS)
def test_refusals_come_before_anything_runs(any_device, call, error, message, python_launches):
    y = pk.zeros(8, device=any_device)
    saxpy.launch(8, 1.0, X + 1, y)  # so that the native launcher has an entry to misuse
    with pytest.raises(error, match=message) as caught:
        call(saxpy.launch, y)
    assert isinstance(caught.value, pk.Error)
    assert y.numpy().tolist() == [1] * 8


def test_the_limits_of_each_dimension_of_a_group(fake):
    x = pk.zeros((128, 1, 1), device=fake)
    with pytest.raises(ValueError, match=r"exceeds \(64, 1024, 1024\)"):
        assign.launch(x.shape, x, x, local_size=x.shape)


def test_errors_repeat_and_have_short_tracebacks():
    @pk.kernel
    def broken(x):
        x[0] = 1
        x[1] = [1, 2]

    x, messages = np.zeros(2), set()
    for _ in range(3):
        for call in (lambda: broken.launch(1, x), lambda: gather.launch(1, x, x, 2)):
            with pytest.raises(pk.Error) as caught:
                call()
            messages.add(str(caught.value))
            assert "".join(traceback.format_exception(caught.value)).count("/polykern/runtime/") <= 1
    assert len(messages) == 2 and not x.any()


def test_a_kernel_looks_like_its_function():
    assert (saxpy.__name__, saxpy.__module__) == ("saxpy", "runtime.kernels")
    assert saxpy.__doc__ == "Adds a times x to y."
    assert list(inspect.signature(saxpy).parameters) == ["a", "x", "y"]
    assert list(inspect.signature(saxpy.launch).parameters) == ["global_size", "args", "local_size", "queue"]
    for misuse in (lambda: saxpy(1.0, X, X), lambda: saxpy[1, 8]):
        with pytest.raises(TypeError, match=r"saxpy\.launch\(global_size"):
            misuse()


def test_pickling():
    assert pickle.loads(pickle.dumps(saxpy)) is saxpy is copy.deepcopy(saxpy)
    assert pickle.loads(pickle.dumps(saxpy.launch)) is saxpy.launch
    for function in undecorated, increment.__wrapped__:
        restored = pickle.loads(pickle.dumps(pk.kernel(function, fastmath=True)))
        assert restored.__wrapped__ is function and restored._dispatcher.options.fastmath


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pk.kernel(len), TypeError, "plain Python function"),
        (lambda: pk.kernel(saxpy), TypeError, "plain Python function"),
        (lambda: pk.kernel(lambda *x: None), pk.CompileError, r"\*args"),
        (lambda: pk.kernel(lambda x, *, y: None), pk.CompileError, "keyword-only"),
        (lambda: pk.kernel(strict="no"), TypeError, "strict must be True or False"),
        (lambda: pk.kernel(strict=True, fastmath=True), ValueError, "both"),
        (lambda: pk.kernel(float_type=np.int32), ValueError, "float_type"),
    ],
)
def test_bad_kernels_and_options(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_options_reach_the_compiler(device):
    x = pk.zeros(1, device=device)
    pk.kernel(float_type=np.float32)(store.__wrapped__).launch(1, x, 0.1)
    assert x.item() == float(np.float32(0.1))


def test_explain():
    x = np.zeros((4, 4), np.float32)
    assert "float32" in assign.explain(x, x)
    assert ".entry" in assign.explain(x, x, target="sm_80", global_size=(4, 4))
    assert ".entry" not in assign.explain(x, x, target="cpu")
    with pytest.raises(TypeError, match="takes 2 arguments"):
        assign.explain(x)

    @pk.kernel
    def broken(x):
        i = pk.global_id(1)
        x[i, i] = missing  # noqa: F821

    with pytest.raises(pk.CompileError, match="missing"):
        broken.explain(x)
