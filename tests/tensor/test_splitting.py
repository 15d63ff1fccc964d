"""Deep products and long reductions with few outputs, which are shared out in parts."""

import numpy as np
import pytest

import polykern as pk
from polykern.tensor import splitting
from tests.tensor import models
from tests.tensor.checking import FLOATS, agree, bfloat16, calls_of, check, host, normal, on, work_items


def gradient(x, slope):
    return x.T @ slope


def step(x, w, y):
    return w - 0.01 * x.T @ (np.tanh(x @ w) - y)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gradient, [(65536, 64)] * 2),
        (gradient, [(65536, 64), (65536,)]),
        (lambda x, y: np.einsum("bi,bj->ij", x, y), [(65536, 64)] * 2),
        (np.matmul, [(64, 65536), (65536, 64)]),
        (np.matmul, [(65536,), (65536, 64)]),
        (np.sum, [(1 << 18, 3)]),
        (lambda x: x.max(0), [(1 << 18, 3)]),
        (lambda x: x.sum(0), [(65536, 64)]),
        (lambda x: x.sum(1), [(2, 60000, 64)]),
    ],
)
def test_few_outputs_still_make_many_work_items(device, function, shapes):
    assert work_items(device, function, *shapes) >= 64


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_weight_gradient_of_any_depth(device, dtype):
    fused = pk.fuse(gradient)
    for depth in 1100, 0, 1, 512, 513:
        check(device, fused, *normal((depth, 5), (depth, 11), dtype=dtype))


@pytest.mark.parametrize(("first", "dtype"), [(2, np.float32), (600, bfloat16)])
@pytest.mark.parametrize("function", [step, lambda x, w, y: (y.mean(0), (y * y).sum())])
def test_a_new_depth_compiles_nothing(device, function, first, dtype):
    fused = pk.fuse(function)
    for batch in first, 2, 33, 1500, *[9001] * (not device.info.target.is_source):
        arguments = [(each / 4).astype(dtype) for each in normal((batch, 16), (16, 8), (batch, 8))]
        given = [on(device, each) for each in arguments]
        with calls_of("read_source", "compile", "load") as compiles:
            result = fused(*given)
        assert (batch, len(compiles)) == (batch, 0) or batch == first
        agree(result, function, *arguments)


def test_other_deep_products(device, monkeypatch):
    """With more depth than the most parts of the least length hold."""
    monkeypatch.setattr(splitting, "_LONGEST_DEPTH", 1000)
    monkeypatch.setattr(splitting, "_MOST_PARTS", 2)
    a, b, v = normal((2, 3, 1301), (1301, 5), 1301)
    check(device, lambda a, b, v: (np.maximum(a @ b, 0), a @ v, v @ b[::-1], a @ np.exp(a).mT), a, b, v)
    check(device, lambda b, v: (2 * b.T * v) @ b, b, v)
    agree(pk.fuse(np.matmul)(on(device, a), pk.pack(b, device=device)), np.matmul, a, b)


def test_parts_are_summed_in_float32_and_in_one_order(device):
    x = np.repeat(np.float16([[200, 1], [-200, 1]]), 1024, axis=0)
    assert host(pk.fuse(gradient)(on(device, x), on(device, np.ones_like(x)))).tolist() == [
        [0, 0],
        [2048] * 2,
    ]
    given = [on(device, each) for each in normal((3000, 4), (3000, 4))]
    assert len({host(pk.fuse(gradient)(*given)).tobytes() for _ in range(3)}) == 1


def test_long_rows_in_parts(device, monkeypatch):
    """With more than the most parts of the least length hold."""
    monkeypatch.setattr(splitting, "_MOST_PARTS_OF_ROW", 2)
    assert work_items(device, models.softmax, (1, 70_001)) == 2
    check(device, models.log_softmax, *normal((3, 70_001)))


def test_reductions_of_short_rows(device):
    """A CPU holds their tiles transposed."""
    x, w = normal((300, 5), 5)
    check(device, lambda x, w: (models.softmax(np.tril(x) + w), (x.T * 2).sum(0), x.std(1)), x, w)
    tall, stacked = normal((4200, 3), (2, 300, 2))
    check(device, lambda x: (x.mean(0), x.min(), (x > 0).sum(0, keepdims=True), x[:0].sum(0)), tall)
    check(device, lambda x: (x.max(1), x.std((1, 2)), x.sum((0, 1))), stacked)
    check(device, lambda x: x.sum(1), *normal((2, 2100, 9)))
