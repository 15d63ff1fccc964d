"""frexp, ldexp and nextafter give NumPy's bits."""

import math

import numpy as np
import pytest
from maths.accuracy import evaluate, sample_arguments

import polykern as pk

pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def assert_same(results, expected):
    np.testing.assert_array_equal(results, expected)
    assert (np.signbit(results) == np.signbit(expected))[~np.isnan(expected)].all()


def test_frexp(device, dtype):
    @pk.kernel
    def split(x, mantissas, exponents):
        i = pk.global_id(0)
        mantissas[i], exponents[i] = math.frexp(x[i])

    (x,) = sample_arguments("log", dtype, 50_000)
    mantissas, exponents = np.empty_like(x), np.empty(x.size, np.int32)
    split.launch(x.size, x, mantissas, exponents, queue=device.default_queue)
    assert_same(mantissas, np.frexp(x)[0])
    np.testing.assert_array_equal(exponents, np.where(np.isfinite(x), np.frexp(x)[1], 0))


def test_ldexp(device, dtype):
    (values,) = sample_arguments("log", dtype, 200)
    reach = 3 * np.finfo(dtype).maxexp
    counts = np.array([-(2**31), *range(-reach, reach), 2**31 - 1], np.int32)
    x, count = (grid.ravel() for grid in np.meshgrid(values, counts))
    assert_same(evaluate(device, np.ldexp, x, count), np.ldexp(x, count))


def test_nextafter(device, dtype):
    x, y = sample_arguments("atan2", dtype, 50_000)
    assert_same(evaluate(device, math.nextafter, x, y), np.where(x == y, y, np.nextafter(x, y)))
