"""Element-wise functions, broadcasting, transposes and reductions."""

import math

import numpy as np
import pytest

import polykern as pk
from tests.tiles.tiling import BFLOAT16, check, numbers, same


def apply(out, x, y, function: pk.Const):
    results = function(pk.tile_load(x, (0, 0), (6, 20)), pk.tile_load(y, (0, 0), (6, 20)))
    for n, result in enumerate(results):
        pk.tile_store(out[n], (0, 0), result.astype(out.dtype))


def operators(a, b):
    return a + b, a - 2, 3 * b, -a, abs(a), a < b, a != 1, np.where(a > 0, a, b), np.maximum(a, b), a * a + b


def bits(a, b):
    return a & b, a | 4, a ^ b, ~a, a << 2, a >> 1, a // (b * b + 1), a % 3, (a > 0) & ~(b > 0), a * 100


def functions(a, b):
    return (
        np.exp(a),
        np.tanh(b),
        np.sqrt(a),
        np.log(b),
        a / b,
        np.sin(a * 1e6),
        a**2,
        abs(a) ** b,
        np.clip(a, -1, b),
        np.floor(a / 2) + np.isnan(a / b) + a % b,
    )


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (operators, np.float32, np.float32),
        (operators, np.int8, np.float16),
        (operators, BFLOAT16, BFLOAT16),
        (operators, np.uint8, np.int64),
        (bits, np.int8, np.int8),
        (bits, np.uint32, np.int16),
        (functions, np.float32, np.float32),
        (functions, np.float64, np.float32),
    ],
)
def test_element_wise(device, function, first, second):
    x, y = numbers((5, 19), first), numbers((6, 17), second, 1)
    check(device, apply, 1, np.zeros((10, 6, 20)), x, y, function, tolerance=1e-6)


def test_math_applies_to_tiles(device):
    @pk.kernel
    def kernel(x):
        t = pk.tile_load(x, 0, 16)
        pk.tile_store(x, 0, math.erf(t) + pk.fma(t, t, 1) + pk.rsqrt(t * t + 1))

    x = np.linspace(-2, 2, 13, dtype=np.float32)
    kernel.launch(1, out := pk.asarray(x.copy(), device=device))
    same(out.numpy(), np.vectorize(math.erf)(x) + x * x + 1 + (x * x + 1) ** -0.5, 1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (5, 1), (7, 7), (16, 64), (40, 9)], ids=str)
def test_broadcasts_and_transposes(device, shape):
    def kernel(out, x, v, scale):
        rows, columns = shape
        t, row, column = pk.tile_load(x, (0, 0), shape), pk.tile_load(v, 1, columns), pk.tile_load(v, 0, rows)
        pk.tile_store(out[0], (0, 0), t * scale + row - column[:, None])
        pk.tile_store(out[1], (0, 0), (t + row[None, :]).T * column)
        pk.tile_store(out[2], (0, 0), pk.tile_arange(rows)[:, None] * 100 + pk.tile_arange(columns))
        pk.tile_store(out[3], (0, 0), pk.tile_load(x, (0, 0), (columns, rows)).T + t.T.T)
        pk.tile_store(out[4], (0, 0), pk.tile_full(shape, scale, np.int8).T + column[None])

    check(device, kernel, 1, np.full((5, 64, 64), 9, np.float32), numbers((37, 60)), numbers(50), 2)


def reduce(out, x, shape: pk.Const):
    t = pk.tile_load(x, (0, 0), shape)
    pk.tile_store(out[0], 0, t.sum(0))
    pk.tile_store(out[1], 0, np.sum(t, axis=-1))
    pk.tile_store(out[2], 0, (t - 5).max(axis=0))
    pk.tile_store(out[3], 0, np.min(t + 5, 1))
    out[4, 0], out[4, 1], out[4, 2] = t.sum(), t.max(), t.T.min((0, 1))
    out[4, 3] = (t - t.max(1, keepdims=True) + t.min(0, keepdims=True)).sum()
    out[4, 4] = (t > 0).sum(1).max()


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (70, 1), (3, 5), (32, 32), (50, 70), (4, 512)], ids=str)
def test_reductions(device, shape):
    check(device, reduce, 1, np.zeros((5, 80), np.float32), numbers((45, 1000)), shape)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint64, np.float16, np.float64])
def test_reductions_of_other_types(device, dtype):
    check(device, reduce, 1, np.zeros((5, 40)), numbers((9, 33), dtype), (10, 36))


def test_types_of_reductions_are_numpys(device):
    def kernel(out, small, flags):
        t, u = pk.tile_load(small, 0, 64), pk.tile_load(flags, 0, 64)
        out[0], out[1], out[2] = t.sum(), t.mean(), t.max() + np.int8(100)
        out[3], out[4], out[5], out[6] = u.sum(), u.max(), u.min(), u.mean()
        out[7] = pk.tile_full((3, 5), 2, np.float32).sum() + pk.tile_arange(7)[:, None].mean(0).sum()

    check(device, kernel, 1, np.zeros(8), np.full(50, 100, np.int8), numbers(64, bool))


def test_nan_and_infinity_in_reductions(device):
    x = numbers((8, 40))
    x[1, 39], x[2, 0], x[3], x[4, 5] = np.nan, np.inf, -np.inf, -np.inf
    check(device, reduce, 1, np.zeros((5, 40), np.float32), x, (8, 40))


def test_softmax_and_layer_norm(device):
    def kernel(out, x):
        first = pk.global_id(0) * 4
        t = pk.tile_load(x, (first, 0), (4, 128))
        t = np.where(pk.tile_arange(128) < x.shape[1], t, -np.inf)
        e = np.exp(t - t.max(axis=1, keepdims=True))
        e /= e.sum(axis=1, keepdims=True)
        e -= e.mean(1)[:, None]
        pk.tile_store(out, (first, 0), e / np.sqrt((e * e).mean(1, keepdims=True) + 1e-5))

    check(device, kernel, 3, np.zeros((10, 100), np.float32), numbers((10, 100)), tolerance=1e-5)


def test_tests_of_all_elements(device):
    def kernel(out, x):
        t = pk.tile_load(x, (0, 0), (5, 33))
        pk.tile_store(out[0], 0, (t > -3).all(axis=1))
        pk.tile_store(out[1], 0, np.any(t * (t > 2), 0))
        out[2, 0], out[2, 1], out[2, 2] = t.any(), np.all(t), len(t)

    check(device, kernel, 1, np.full((3, 33), 9, np.int8), numbers((5, 33)))


def test_keywords_and_pairs_of_results(device):
    def function(a, b):
        return np.clip(a, a_min=-1, a_max=abs(b)), *divmod(a, b * b + 1), *np.modf(a / 2), pow(a, 2)

    check(device, apply, 1, np.zeros((6, 6, 20)), numbers((6, 20)), numbers((6, 20), seed=1), function)


def test_random_numbers_are_those_of_scalars(device):
    @pk.kernel
    def kernel(out):
        pk.tile_store(out, 0, pk.random(7, counter=pk.tile_arange(40) + 100))

    kernel.launch(1, out := pk.zeros(40, np.float32, device=device))
    assert out.numpy().tolist() == [pk.random(7, 100 + n) for n in range(40)]


@pytest.mark.compiled_only("it takes too long")
def test_a_long_row_needs_no_local_memory(device):
    def kernel(x):
        row = x[pk.global_id(0)]
        e = np.exp(pk.tile_load(row, 0, 20_000))
        pk.tile_store(row, 0, e / e.max())

    check(device, kernel, 2, numbers((2, 20_000)), tolerance=1e-6)
