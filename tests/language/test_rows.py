"""Whole arrays in a kernel: assignment, element-wise operations and reductions, against NumPy."""

from typing import NamedTuple

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import check, compiled_for_gpus, define, faults_of, launch  # noqa: F401

pytestmark = pytest.mark.usefixtures("compiled_for_gpus")


class Pair(NamedTuple):
    a: float
    b: float

    def __radd__(self, other):
        return Pair(0, 0)


def kernel_of(body, parameters="y, x"):
    lines = "".join(f"    {line}\n" for line in ["i = pk.global_id(0)", *body.split("; ")])
    return define(f"def kernel({parameters}):\n{lines}", Pair=Pair)


def numbers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(1, 9, shape).astype(dtype)


ASSIGNMENTS = [
    "y[i] = x[i]; y[i, 1:, ::2] = x[i, :2, ::-2]; y[i, 0] = 0; y[i, :, 0] = 1, 2, 3",
    "y[i] = x[i, 0]; y[i, :2] *= x[i, 1, :2, None]; y[i, :, 4] = x[i, 0, 0]",
    "y[i, :, :3] = 1, 2, 3; y[i, :2, 3:] = [[4, 5], [6, 7]]; y[i, 2] += (8,); y[i, 0, 3:] = (9,)",
    "y[i] += 2 * x[i] - x[i, 0] / 4; row = y[i, 1]; row -= abs(-x[i, 2]) ** 2; row[:2] += [1, 2]",
    "y[i] = np.where(x[i] > 4, np.sqrt(x[i]), np.maximum(x[i], 2)); y[i].T[1:3] = (x[i] % 3).T[:2]",
    "d = x[i, 0] - x[i, 1]; a, b = d[:2]; y[i, 0] = d * (a - b) + d[-1] * len(d) + sum(d) + max(d)",
    "y[i, 0, :2] = x[i, 0, :2] + Pair(1, 2); y[i, 1].fill(3 in x[i]); y[i, 2] = x[i, 2].astype(np.int8) << 5",
    "s = np.zeros(5); s += x[i, 0]; t = s.copy(); s[:] = s[::-1]; y[i, 0] = s - t; y[i, 1] = np.ones(5) + s",
    "m = np.zeros((3, 3), np.int32); m[:] = 1, 2, 3; y[i, :, :3] = m * np.full(3, i); y[i, 0, 4] = m.sum()",
    "v = np.array([x[i, 0, 0], 2, i]); y[i, :, 0] = np.cross(v, x[i, 1, :3]); y[i, 0, 1] = v @ (1, 2, 3)",
    "m = np.array([[1, 2], [i, 4]]); y[i, :2, :2] = m @ m; y[i, 2, :2] = m @ x[i, 0, :2] + x[i, 1, :2] @ m",
    "y[i, 0] = x[i, 0].clip(max=4) * [1, 2, 3, 4, 5]; y[i, 1, :2] = np.max([i, 0.5]), np.count_nonzero(x)",
    "y[i, 0, 0] = sum(k * v for k, v in enumerate(reversed(x[i, 0] + 1)))",
]


@pytest.mark.parametrize("body", ASSIGNMENTS)
def test_assignments(device, body):
    check(device, kernel_of(body), 2, numbers(2, 3, 5), numbers(5, 3, 2).T)


def test_integers_wrap_and_records_are_copied(device):
    check(
        device,
        kernel_of("y[i] = x[i] * 50; y[i] += x[i]"),
        2,
        numbers(2, 9, dtype="i1"),
        numbers(2, 9, dtype="i8"),
    )
    record = np.dtype([("a", "f4"), ("b", "i2", 2)], align=True)
    x, y = numbers(2, 4).astype(record), np.zeros((2, 4), record)
    launch(device, pk.kernel(kernel_of("y[i, 1:] = x[i, :3]; y[i, :2] = 7, (8, 9)")), 2, y, x)
    assert (y[:, 2:] == x[:, 1:3]).all() and (y[:, :2] == np.array((7, (8, 9)), record)).all()


# Each gives a target and a source in one 6 x 6 array.
OVERLAPS = [
    lambda a: (a[0], a[1]),
    lambda a: (a[0], a[0]),
    lambda a: (a[0, 1:], a[0, :-1]),
    lambda a: (a[0, :-1], a[0, 1:]),
    lambda a: (a[0, :0:-1], a[0, -2::-1]),
    lambda a: (a[0, -2::-1], a[0, :0:-1]),
    lambda a: (a[:, 0], a[::-1, 1]),
    lambda a: (a[1:, 0], a[:-1, 0]),
    lambda a: (a[0, :0], a[0, :0:-1][:0]),
    lambda a: (a[1:, 1:], a[:-1, :-1]),
    lambda a: (a[:-1, 1:], a[1:, :-1]),
]


def test_overlapping_arguments_are_read_before_they_are_written(device):
    kernel = pk.kernel(kernel_of("y[:] = 2 * x + y"))
    for views in OVERLAPS * 2:  # The second time, the launcher passes them.
        expected, got = (
            np.arange(36.0).reshape(6, 6),
            pk.asarray(np.arange(36.0).reshape(6, 6), device=device),
        )
        faults_of(kernel.__wrapped__, 1, *views(expected))
        launch(device, kernel, 1, *views(got))
        assert np.array_equal(got.numpy(), expected)


def test_a_graph_sees_arrays_come_to_overlap(device):
    a, b = (pk.asarray(np.arange(100.0), device=device) for _ in range(2))
    with device.default_queue.capture() as graph:
        pk.kernel(kernel_of("y[:] = x")).launch(1, a[1:], b[:-1])
    graph.replay()
    graph.update(x=a[:-1])
    graph.replay()
    assert a.numpy().tolist() == [0, 0, *range(98)]


def test_a_bundle_stores_the_test_for_overlap_and_a_raise(tmp_path):
    kernel, a = pk.kernel(kernel_of("if not len(x): raise RuntimeError('empty'); y[:] = x")), np.arange(9.0)
    kernel.example(1, a, a.copy())
    pk.build_bundle({"shift": kernel}, tmp_path / "shift.pkb", targets=["cuda"])
    shift = pk.load_bundle(tmp_path / "shift.pkb").shift  # On the CPU, it is compiled from the stored IR.
    shift.launch(1, a[1:], a[:-1])
    assert a.tolist() == [0, *range(8)]
    with pytest.raises(RuntimeError, match="empty"):
        shift.launch(1, a[:0], a[:0])


def test_parts_of_one_array(device):
    body = "y[i, 0, 1:] += y[i, 0, :-1]; y[i, 1] = y[i, 0] - y[i, 2]; y[i, :, 1] = y[i, :, 0] * y[i, :, 2]"
    check(
        device,
        kernel_of(f"{body}; p = np.ones(70); p[1:] += p[:-1]; x[i] = p.sum()"),
        2,
        numbers(2, 3, 5),
        numbers(2),
    )


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y[i] = y[i, ::-1]", ValueError, "may overwrite"),
        ("y[i, 1:-1] = y[i, 2:] + y[i, :-2]", ValueError, "may overwrite"),
        ("y[i] = x[i, 1:]", ValueError, "length 4 meets one of length 5"),
        ("y[i] = x[i] + x[i, :1]", ValueError, "length 1 meets one of length 5"),
        ("y[i, 0] = x[i] @ x[i, 1:]", ValueError, "meets one of length"),
        ("y[i, 0] = x[i, :0].max()", ValueError, "empty"),
        ("y[i, 0] = (x[i] + 1)[i + 5]", IndexError, "out of bounds"),
    ],
)
def test_faults(device, body, error, message):
    y = numbers(1, 5)
    with pytest.raises(error, match=message):
        launch(device, pk.kernel(kernel_of(body)), 1, y, numbers(1, 5))
    assert np.array_equal(y, numbers(1, 5))


@pytest.mark.parametrize(
    "body",
    [
        "d = x[i] + 1; y[i, 0] = 5; y[i, 1] = d[0]",
        "d = x[i] + 1; x[i] = 0; y[i] = d",
        "d = x[i] + 1; pk.atomic_add(x, (i, 0), 1); y[i, 0] = sum(d)",
        "d = x[i] + 1; pk.barrier(); y[i, 0] = d.sum()",
        "d = x[i] + 1; for k in range(len(d)): y[i, k] = d[0]",
        "for k in range(2): d = x[i] + k; for k in range(len(d)): y[i, k] = d[0]",
        "for v in x[i] + 1: x[i, 4] = v",
        "def change():;  x[i, 0] = 0;  return 1; y[i] = x[i] * 2 + change()",
        "p = np.ones(3); d = p + 1; p[0] = 5; y[i, 0] = d[0]",
    ],
)
def test_a_computed_array_is_refused_once_its_operands_may_have_changed(body):
    with pytest.raises(pk.CompileError, match=r"line \d may have changed"):
        pk.kernel(kernel_of(body)).launch(1, numbers(1, 5), numbers(1, 5), local_size=1)


REDUCTIONS = "sum prod mean var std min max argmin argmax any all"
EXPRESSIONS = [
    *(f"row.{name}()" for name in REDUCTIONS.split()),
    "np.sum(x * x)",
    "np.argmax(x)",
    "np.std(row, axis=0, ddof=1)",
    "np.linalg.norm(row)",
    "row @ x[0]",
    "np.dot(row, row > 2)",
    "np.mean((row[0], 2))",
]


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "c8"])
def test_reductions_have_numpys_values_and_types(device, dtype):
    chosen = [e for e in EXPRESSIONS if dtype != "c8" or not any(word in e for word in ("min", "max", ">"))]
    x = numbers(2, 4, dtype=dtype) * np.array(1 + 2j if dtype == "c8" else 1, dtype)
    x[1, 2] = 0
    expected = [[eval(e, {"np": np, "x": x, "row": row}) for e in chosen] for row in x]
    lines = [
        f"r = {e}; assert type(r) is np.{value.dtype.name}, {e!r}; y[i, {n}] = r"
        for n, (e, value) in enumerate(zip(chosen, expected[0], strict=True))
    ]
    y = np.zeros((2, len(chosen)), complex)
    launch(device, pk.kernel(kernel_of("; ".join(["row = x[i]", *lines]))), 2, y, x)
    np.testing.assert_allclose(y, np.array(expected, complex), rtol=2e-3 if dtype == "f2" else 1e-6)


def test_special_values_in_reductions(device):
    x = np.ones((5, 70), np.float32)
    x[0, 3], x[1, [5, 69]], x[2, [0, 66]], x[3, [1, 68]] = np.inf, np.nan, (np.inf, -np.inf), 3e38
    body = "y[i] = x[i].sum(), x[i].max(), x[i].argmin(), x[i].argmax(), x[i, :0].sum(), x[i, :0].mean()"
    check(device, kernel_of(body), 5, np.zeros((5, 6)), x)


def test_searchsorted(device):
    x = np.array([-np.inf, 0, 0.1, 1, 1, 1, 2, np.nan, np.nan], np.float32)
    body = "s = np.searchsorted; y[i] = s(x, x[i]), s(x, x[i], side='right'), s(x, i / 10, 'right')"
    check(device, kernel_of(body), 9, np.zeros((9, 3)), x)


def test_a_long_sum_is_as_accurate_as_numpys():
    x, y = np.full((1, 3_000_000), 0.1, np.float32), np.zeros(1)
    pk.kernel(kernel_of("y[i] = x[i].sum()")).launch(1, y, x)
    assert y[0] == pytest.approx(x.sum(dtype=float), rel=1e-6)


def test_softmax(device):
    x, y = numbers(3, 70), np.zeros((3, 70), np.float32)
    launch(device, pk.kernel(kernel_of("e = np.exp(x[i] - x[i].max()); y[i] = e / e.sum()")), 3, y, x)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
