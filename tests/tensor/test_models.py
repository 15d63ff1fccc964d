"""Whole models give NumPy's results, in each float type and for awkward shapes."""

import numpy as np
import pytest

import polykern as pk
from tests.tensor import models
from tests.tensor.checking import FLOATS, agree, bfloat16, check, normal, on


def weights(*shapes, dtype=np.float32):
    """Scaled so that a product is as large as its operand."""
    return [(w / np.sqrt(len(w))).astype(dtype) for w in normal(*shapes, seed=1)]


def causal(length):
    return np.tril(np.ones((length, length), bool))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_packed", [False, True])
def test_mlp(device, dtype, is_packed):
    (x,) = normal((70, 130), dtype=dtype)
    parameters = weights((130, 300), 300, (300, 256), 256, (256, 10), 10, dtype=dtype)
    given = [pk.pack(on(device, p)) if is_packed and p.ndim == 2 else on(device, p) for p in parameters]
    agree(pk.fuse(models.mlp)(on(device, x), *given), models.mlp, x, *parameters)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_ragged_layers(device, dtype):
    sizes = (1, 1, 1), (1, 300, 7), (257, 1, 65), (33, 17, 1), (513, 259, 129), (256, 512, 1024)
    for m, n, k in (*sizes, (0, 5, 3), (5, 0, 3), (5, 3, 0)):
        check(device, models.layer, *normal((m, k), (k, n), n, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bias_gelu_and_layer_norm(device, dtype):
    check(device, models.chain, *normal((3, 37, 200), 200, 200, 200, dtype=dtype))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 1), -1), ((37, 1000), -1), ((2, 70001), -1), ((300, 33), 0), ((3, 40, 9), 1), ((1234,), 0)],
)
def test_softmax(device, shape, axis):
    check(device, lambda x: models.softmax(x * 8, axis), *normal(shape))


def test_other_norms_and_gates(device):
    check(device, models.log_softmax, *normal((9, 50)))
    check(device, models.rms_norm, *normal((2, 9, 768), 768))
    check(device, models.swiglu, *normal((2, 9, 48)), *weights((48, 100), (48, 100), (100, 48)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention(device, dtype):
    check(device, models.attention, *normal(*[(3, 2, 32, 64)] * 3, dtype=dtype))


@pytest.mark.parametrize(("length", "dtype"), [(1, np.float32), (45, np.float16), (700, np.float32)])
def test_causal_attention(device, length, dtype):
    check(device, models.attention, *normal(*[(2, length, 24)] * 3, dtype=dtype), causal(length))


def test_one_query_over_a_long_sequence(device):
    check(device, models.attention, *normal((2, 1, 16), (2, 5000, 16), (2, 5000, 16)))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_transformer_block(device, dtype):
    parameters = weights((64, 192), (64, 64), (64, 256), (256, 64), dtype=dtype)
    check(device, models.block, *normal((2, 19, 64), 64, 64, dtype=dtype), *parameters)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_floats_accumulate_in_float32(device, dtype):
    ones = on(device, np.ones((2, 4096), dtype))
    for result in pk.fuse(lambda x: (x @ x.T, x.sum(1), x.T.sum(0), x.mean(1) * 4096))(ones):
        assert result.dtype == dtype
        assert (result.numpy() == 4096).all()


def test_float32_products_keep_all_their_bits(device):
    x = 1 + np.arange(128 * 128, dtype=np.float32).reshape(128, 128) * np.float32(2**-23)
    result = pk.fuse(np.matmul)(on(device, x), on(device, np.eye(128, dtype=np.float32)))
    np.testing.assert_array_equal(result.numpy(), x)
