"""Large products whose rows end in reductions and narrow products, as in attention, and are never stored."""

import numpy as np
import pytest

import polykern as pk
from tests.tensor import models
from tests.tensor.checking import agree, bfloat16, calls_of, check, normal, on, temporaries


def causal(q, k, v):
    scores = q @ k.mT
    return models.softmax(np.where(np.tril(np.ones_like(scores, bool)), scores, -np.inf)).astype(v.dtype) @ v


def entropy(q, k, v):
    logarithms = models.log_softmax(q @ k.mT)
    return -(np.exp(logarithms) * logarithms).sum(-1)


def gated(q, k, v):
    scores = q @ k.mT
    return (models.softmax(scores) * np.tanh(v @ k.mT) * 2) @ v + models.softmax(-scores) ** 2 @ k


def nearest(q, k, v):
    distances = (q * q).sum(-1)[..., None] - 2 * q @ k.mT + (k * k).sum(-1)[..., None, :]
    return distances.min(-1), (distances < -1e9).sum(-1)


KINDS = {
    "attention": models.attention,
    "normalized last": models.normalized_last,
    "causal": causal,
    "without a reduction": lambda q, k, v: np.tril(q @ k.mT) @ v,
    "a norm": lambda q, k, v: models.layer_norm(q @ k.mT, 1, 0) @ v,
    "entropy": entropy,
    "gated": gated,
    "nearest": nearest,
    "twice": lambda q, k, v: models.attention(models.attention(q, k, v) + q, k, v).sum(),
}


def length_for(device):
    """One that is swept, and no multiple of a tile."""
    return 21 if device.info.target.is_source else 1030 if device.info.is_host else 301


@pytest.mark.parametrize("name", KINDS)
def test_nothing_of_the_square_of_the_length_is_stored(device, name):
    for shape in (2, 3, 5000, 32), (70000, 24):
        sizes = map(np.prod, temporaries(device, KINDS[name], shape, shape, shape))
        assert max(sizes, default=0) <= np.prod(shape)


@pytest.mark.parametrize("name", KINDS)
def test_the_results_are_numpys(device, name):
    check(device, KINDS[name], *(each / 2 for each in normal(*[(2, length_for(device), 8)] * 3)))


@pytest.mark.parametrize(("dtype", "width"), [(bfloat16, 16), (np.float16, 8), (np.float64, 5)])
def test_other_floats(device, dtype, width):
    check(device, causal, *(each / 2 for each in normal(*[(length_for(device), width)] * 3, dtype=dtype)))


def test_totals_that_are_narrower_than_their_scores(device):
    def function(q, k, v, temperature):
        return models.softmax(q @ k.T / temperature).astype(np.float32) @ v

    check(device, function, *normal(*[(length_for(device), 4)] * 3), np.full(1, 2, np.float64))


def test_weights_that_fit_a_float16_only_once_they_are_normalized(device):
    def function(q, k, v):
        scores = q @ k.T
        return (models.softmax(scores / 100) * (scores + 1e5)).astype(np.float16) @ v

    q, k, v = normal(*[(length_for(device), 4)] * 3)
    check(device, function, q, k, (v / 100).astype(np.float16))


def test_scores_are_the_same_in_each_kernel_that_computes_them(device):
    @pk.fuse
    def function(q, k):
        least = (scores := q @ k.mT / 0.37).min(-1, keepdims=True)
        return (models.softmax(scores) * (scores == least)).sum(-1), least

    weights, _ = function(*(on(device, each / 2) for each in normal(*[(2, length_for(device), 4)] * 2)))
    assert weights.numpy().all()


def test_rows_that_are_masked_or_not_finite(device):
    length = length_for(device)
    q, k, v, bias = normal(*[(length, 4)] * 3, (length, length))
    bias[0], bias[1, :-1], bias[2, 1:], bias[3, -1], bias[4, 0] = -np.inf, -np.inf, -np.inf, np.inf, np.nan
    bias[5, -1], bias[6, 0], bias[7] = 1e30, 1e30, np.finfo(np.float32).min

    def function(q, k, v, bias):
        powers = np.exp((scores := q @ k.T + bias) - scores.max(-1, keepdims=True))
        return powers @ v + powers.sum(-1, keepdims=True)

    assert not temporaries(device, function, q.shape, k.shape, v.shape, bias.shape)
    check(device, function, q, k, v, bias)


def test_a_new_length_compiles_nothing(device):
    fused, first = pk.fuse(models.attention), length_for(device)
    for batch, length in (2, first), (1, first + 3), (3, 2 * first):
        arguments = normal(*[(batch, length, 8)] * 3)
        given = [on(device, each) for each in arguments]
        with calls_of("read_source", "compile", "load") as compiles:
            result = fused(*given)
        assert length == first or not compiles
        agree(result, models.attention, *arguments)


def test_a_long_call_allocates_only_its_result():
    q = pk.asarray(normal((1100, 8))[0], device="mock")
    fused = pk.fuse(models.attention)
    fused(q, q, q).numpy()
    q.device.release_memory()
    with calls_of("allocate") as allocations:
        fused(q, q, q)
    assert len(allocations) == 1


def test_scores_that_are_needed_whole_are_right(device):
    def function(q, k, v):
        weights = models.softmax(scores := q @ k.mT)
        return weights @ v, weights, (scores - scores.max(-1)).sum(-1)

    check(device, function, *normal(*[(length_for(device), 4)] * 3))


def test_a_work_item_that_is_asked_whether_to_stop_keeps_its_stack():
    def function(q, k):
        s = q @ k.mT * 0.37 + k.mT[..., :1, :]
        least = s.min(-1, keepdims=True)
        return (s == least).sum(-1, keepdims=True) + 0 * (models.softmax(s) @ k), least

    q, k = np.random.default_rng(0).standard_normal((2, 2, 2100, 24), np.float32)
    counts, least = pk.fuse(function)(q, k)
    assert (counts >= 1).all()
    np.testing.assert_allclose(least, function(q, k)[1], atol=1e-4)
