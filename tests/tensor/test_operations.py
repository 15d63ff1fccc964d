"""Each supported function gives NumPy's shapes, dtypes and values."""

import itertools
import math

import numpy as np
import pytest

import polykern as pk
from polykern.tensor import elementwise
from tests.tensor import models
from tests.tensor.checking import FLOATS, agree, bfloat16, check, normal, on


def test_every_ufunc(device):
    """Several go into one array, so that they share a kernel."""
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 5, 37)).astype(np.float32)
    of_floats = [each for each in elementwise._IN_KERNELS if any(types[0] == "f" for types in each.types)]
    chosen = np.arange(12)[:, None, None]
    for start in range(0, len(of_floats), 12):

        def function(x, y, chosen):
            result = x
            for n, each in enumerate(of_floats[start : start + 12]):
                result = np.where(chosen == n, each(*(x + (each is np.arccosh), y)[: each.nin]), result)
            return result

        result = pk.fuse(function)(*(on(device, each) for each in (x, y, chosen))).numpy()
        np.testing.assert_allclose(result, function(x, y, chosen), rtol=1e-5, atol=1e-6, strict=True)


def test_gelu_with_erf(device):
    special = pytest.importorskip("scipy.special")
    check(device, lambda x: x * (1 + special.erf(x / math.sqrt(2))) / 2, *normal((9, 70)))
    check(device, lambda x: special.expit(x) - special.erfc(x), *normal(70, dtype=np.float16))


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_integers(device, dtype):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 5, 37)).astype(dtype)

    def function(a, b):
        return a // b + a % b + np.fmod(a, b) + 7 // b + ((a & b | ~a ^ 3) >> 1) * a**2, a.sum(0), a.max(1)

    for result, right in zip(
        pk.fuse(function)(on(device, a), on(device, b)), numpy(function, a, b), strict=True
    ):
        np.testing.assert_array_equal(result.numpy(), right, strict=True)


def numpy(function, *arguments):
    with np.errstate(all="ignore"):
        return function(*arguments)


def test_promotion_is_numpys():
    """bfloat16 goes as float16 does."""
    dtypes = bool, np.int8, np.uint8, np.int32, np.uint64, np.float16, np.float32, np.float64
    functions = (
        *(
            np.add,
            np.divide,
            np.less,
            np.maximum,
            lambda a, b: np.where(a, a, b),
            lambda a, b: np.clip(a, b, 9),
        ),
        *(lambda a, b: a.sum() * b, lambda a, b: a.mean() * b, lambda a, b: np.where(a, b, 2)),
    )
    arrays = [np.ones(2, dtype) for dtype in dtypes]
    others = *arrays, True, 2, 2.5, np.float32(2), np.float64(2)
    for function, a, b in itertools.product(functions, arrays, others):
        dtype = function(a, b).dtype
        assert traced_dtype(function, a, b) == dtype
        if a.dtype == np.float16 and getattr(b, "dtype", bool) != a.dtype:
            assert traced_dtype(function, a.astype(bfloat16), b) == (bfloat16 if dtype == a.dtype else dtype)


def traced_dtype(function, *arguments):
    return pk.fuse(lambda *given: function(*given).dtype)(*arguments)


def test_mixed_products(device):
    x, w = normal((9, 40), (40, 20))
    check(device, np.matmul, x, w.astype(np.float16))
    check(device, np.matmul, (x * 9).astype(np.int8), w.astype(bfloat16))
    check(
        device,
        lambda x, w: x.astype(np.float32) @ w.astype(np.float32).T,
        *normal((9, 40), (5, 40), dtype=bfloat16),
    )
    result = pk.fuse(np.matmul)(on(device, x.astype(bfloat16)), on(device, w.astype(np.float16)))
    assert result.dtype == np.float32
    np.testing.assert_allclose(result.numpy(), x @ w, atol=0.1)


FORMS = {
    "vectors": (lambda a, v: (a @ v, v @ a.T, v @ v, np.dot(a, v), np.outer(v, v[:3])), (7, 40), 40),
    "a vector through layers": (lambda v, w: (np.tanh(h := v @ w) @ w, h.sum()), 64, (64, 64)),
    "broadcast products": (lambda a, b: a @ b, (2, 1, 5, 9), (3, 9, 4)),
    "one row for a batch": (lambda v, x: v @ np.ones_like(x), 1, (17, 1, 2)),
    "a sum as one row": (lambda x, w: x[:, None].sum(-1, keepdims=True) @ w, (3, 6), (1, 6)),
    "a reduced product": (
        lambda x, w: ((x @ w).max(-1), np.tanh(x @ w.T).sum(1, keepdims=True)),
        (70, 9),
        (9, 9),
    ),
    "a long sum in a product": (lambda x, w: x.sum(-1, keepdims=True) @ w, (3, 40_000), (1, 5)),
    "many long columns": (lambda x: x.sum(1) + x.max(1) * x.min(1) + (x * x).sum(1), (2, 20, 1100)),
    "many short rows": (lambda x: (x.max(-1), models.softmax(x), x.sum(0)), (9000, 2)),
    "reductions": (lambda x: (x.sum((0, 2)), x.min(), x.std(1, ddof=1), x.sum(())), (3, 5, 7)),
    "pooling": (lambda x: (x.max((2, 4)), np.tanh(x + x[0, 0]).mean((1, 3)) * 2), (2, 5, 3, 9, 2)),
    "short inner axes": (
        lambda x: (models.softmax(x, 1), (np.tril(x) > 0).sum(1), (x @ x.mT).min(1), x[:, :0].sum(1)),
        (4, 3, 5),
    ),
    "long sums": (lambda x: (x.mean(), x.reshape(-1, 2).max(0)), 200_002),
    "norms": (lambda x: (np.linalg.norm(x), x / np.linalg.norm(x, axis=1, keepdims=True)), (5, 9)),
    "any and all": (lambda x: ((x > 2).any(1), np.all(x < 2, 0), x[:0].any(), x[:0].all()), (9, 20)),
    "no dimensions": (lambda s, x: (s * 2, s.sum(), x[1, 2] + s, np.dot(s, x)), (), (2, 3)),
    "nothing": (lambda x: (x + 1, x.sum(0), x.max(1), x.T @ x, x.reshape(3, 0)), (0, 3)),
    "views": (lambda x: np.moveaxis(x, 0, -1)[::-1, None, 1:, -1].squeeze().swapaxes(0, 1) * 2, (4, 5, 6)),
    "a copying reshape": (lambda x: (x.T.reshape(6, -1) + 1, x[:, :3].flatten(), x.ravel()), (4, 6)),
    "rows": (lambda x: sum(row * n for n, row in enumerate(np.exp(x))), (4, 6)),
    "like": (lambda x: (np.zeros_like(x), np.ones_like(x, np.int8), np.full_like(x, 2.5, shape=3)), (4, 6)),
    "broadcast_to": (lambda x: np.broadcast_to(x[:, None], (2, 3, 5)).reshape(6, 5) @ x.T, (2, 5)),
    "triangles": (lambda x: (np.tril(x), np.triu(x, k=2).sum(1), np.tril(x[0, 0], -1)), (2, 70, 40)),
    "rounding": (lambda x: np.round(x * 4) + x.clip(max=0.5) + np.clip(x, x[0], None), (3, 9)),
    "concatenate": (lambda a, b: np.concatenate([a, a[:, :0], b @ b.T], -1).T @ a, (3, 4), (3, 2)),
    "stack": (lambda a, b: (np.stack([a, -b, a], axis=1), np.concatenate((a, b), axis=None)), (3, 4), (3, 4)),
    "rotation": (lambda x, c: np.concatenate([-x[..., 4:], x[..., :4]], -1) * c + x, (2, 5, 8), (5, 8)),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(device, form):
    function, *shapes = FORMS[form]
    check(device, function, *normal(*shapes))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    {
        "bqhd,bkhd->bhqk": [(2, 5, 3, 8), (2, 7, 3, 8)],
        "bthd,hdm->btm": [(2, 5, 3, 8), (3, 8, 6)],
        "...j,kj": [(2, 5, 8), (4, 8)],
        "bd,bd->b": [(5, 8), (1, 8)],
        "ij,kl->lik": [(2, 3), (4, 5)],
        "ijk->ki": [(2, 3, 4)],
    }.items(),
)
def test_einsum(device, subscripts, shapes):
    check(device, lambda *arrays: np.einsum(subscripts, *arrays), *normal(*shapes))


def test_narrow_floats_in_shallow_products_and_rows_of_any_length(device):
    def function(v, w, x):
        return np.tanh(v @ w) @ w.T, x[:, :64] @ w, models.softmax(x), models.rms_norm(x[:, :320], 2)

    check(device, function, *(each / 4 for each in normal(64, (64, 128), (70, 768), dtype=bfloat16)))


def test_any_strides(device):
    x, w, b = normal((40, 66), (50, 33), 100)
    check(device, models.layer, x[::-2, 1::2], w.T, b[::-2])
    check(device, models.layer, np.broadcast_to(x[:1, :33], (9, 33)), w.T[::-1], np.broadcast_to(b[:1], 50))
    check(device, models.softmax, x.T[::3])


def test_nan_and_infinity_spread_as_in_numpy(device):
    x = np.ones((4, 37), np.float32)
    x[0, 36], x[1, 0], x[2] = np.nan, np.inf, -np.inf
    check(device, lambda x: (x.max(1), x.T.min(0), np.maximum(x, 0), models.softmax(x), x @ x[3:].T), x)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_of_huge_products_is_finite(device, dtype, axis):
    """Each value must be no more than the maximum, however either is rounded."""

    def function(x):
        largest = (scores := x * 1.2345e12).max(axis, keepdims=True)
        return (e := np.exp(scores - largest)) / e.sum(axis, keepdims=True), largest

    result, _ = pk.fuse(function)(on(device, normal((40, 50), dtype=dtype)[0]))
    np.testing.assert_allclose(result.numpy().astype(float).sum(axis), 1, rtol=0.01)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_floats_are_rounded_when_compared_or_cast(device, dtype):
    x = np.array([0.1, 0.3, 0.7, 1.1], dtype)
    tripled = (x.astype(np.float32) * 3).astype(dtype)
    fused = pk.fuse(lambda x, y: (x == 0.1, x * 3 == y, (x * 3).astype(dtype, copy=False).astype(np.float32)))
    is_tenth, is_same, widened = fused(on(device, x), on(device, tripled))
    assert is_tenth.numpy().tolist() == [True, False, False, False]
    assert is_same.numpy().all()
    assert widened.numpy().tolist() == tripled.tolist()


def test_augmented_assignment(device):
    def function(x, w):
        alias = y = x @ w
        y += w[0]
        y /= np.float64(3)
        first = total = y.sum()
        total += 1
        same = y.astype(np.float32 if y.dtype == np.float32 else float, copy=False)
        same *= 2
        return alias, first, total

    check(device, function, *normal((5, 7), (7, 3)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_packing_keeps_the_matrix(device, dtype):
    for w in *normal((1, 1), (33, 70), (0, 4), (4, 0), dtype=dtype), normal((50, 9), dtype=dtype)[0].T[::-1]:
        packed = pk.pack(on(device, w))
        assert (packed.shape, packed.dtype, packed.blocks.device) == (w.shape, dtype, device)
        np.testing.assert_array_equal(np.asarray(packed), w, strict=True)


def test_packed_weights_in_any_product(device):
    def function(x, w):
        return x @ w, np.tanh(x[0, 0] @ w), models.softmax(np.einsum("btd,de->bte", x * 2, w))

    x, w = normal((2, 9, 33), (33, 70))
    agree(pk.fuse(function)(on(device, x), pk.pack(w, device=device)), function, x, w)
