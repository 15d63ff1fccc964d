"""What a launch accepts and refuses."""

import array
import copy
import enum
import inspect
import pickle
import traceback

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.kernels import assign, gather, increment, saxpy, store

import polykern as pk


class Level(enum.IntEnum):
    HIGH = 3


def undecorated(x):
    x[pk.global_id(0)] = 4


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


X = np.zeros(8)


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
        assert restored.__wrapped__.__code__ == function.__code__ and restored._dispatcher.options.fastmath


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
