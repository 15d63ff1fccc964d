"""Rounding, the rarer functions of `math` and NumPy, generators, and the other kinds of helper."""

import functools
import math

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import check, launch
from tests.types.comparing import agree, values_of

GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("type", [float, np.float16, np.float32, np.float64])
def test_rounding_floats(device, type):
    near_ties = (np.arange(-300, 300) + 0.5) * 10.0 ** GENERATOR.integers(-4, 3, 600)
    scattered = GENERATOR.normal(size=300) * 10.0 ** GENERATOR.integers(-20, 30, 300) if type is float else []
    values = np.concatenate([near_ties, scattered, values_of(type)])
    digits = (0, 1, 2, 3, -1, -2, *(15, 22, -22) * (type is float))
    agree(device, [f"{name}(a, {n})" for name in ("round", "np.round") for n in digits], a=(type, values))


def test_rounding_integers(device):
    texts = ["round(a, -1)", "round(a, -2)", "round(a, 2)", "np.round(np.int32(a), 1)"]
    agree(device, texts, a=(int, np.arange(-260, 260, 5)))


def test_python_ints_are_divided_with_one_rounding(device):
    values = GENERATOR.integers(-(2**63), 2**63, 60) >> GENERATOR.integers(0, 20, 60)
    values = [*values, 0, 1, -3, 2**53 + 1, 3 * (2**53 + 1), -(2**63)]
    agree(device, ["a / b", "(a | 2**63) / b"], a=(int, values), b=(int, values))


@pytest.mark.parametrize("type", [float, np.float32, np.int16])
def test_numpy_functions(device, type):
    texts = [f"np.{name}(a)" for name in ("spacing", "isposinf", "isneginf", "real", "imag", "conj")]
    texts += [
        "np.isclose(a, b)",
        "np.isclose(a, b, 0.5, 1, equal_nan=True)",
        "np.nan_to_num(a, nan=2, neginf=-9)",
    ]
    agree(device, texts, a=type, b=type)
    agree(device, ["np.sinc(a)", "np.angle(a, deg=True)"], ulps=4, a=(type, [0, 0.3, -2.5]))


def test_math_functions(device):
    values = [1.0, -1.0, 2.0**-53, -(2.0**-54), 2.0**-110, 1e100, -1e100, 0.1, np.inf]
    agree(device, ["math.fsum((a, b, c, d))"], **dict.fromkeys("abcd", (float, values)))
    agree(device, ["math.ulp(a)", "math.isclose(np.float32(a), a)", "math.fsum(())"], a=float)


@pytest.mark.skipif(not hasattr(math, "sumprod"), reason="it came with Python 3.12")
@pytest.mark.parametrize("type", [int, float, np.float32])
def test_sumprod(device, type):
    values = type, [0.1, -3, 1e8 + 0.3, 7.7]
    agree(
        device,
        ["math.sumprod((a, b, -a), (a, c, a))", "math.sumprod((a, 2), (b, c))"],
        a=values,
        b=values,
        c=values,
    )


@pytest.mark.parametrize("type", [bool, int, float, complex, np.uint8, np.float16, np.float64])
def test_isinstance(device, type):
    classes = ["int", "float | complex", "(np.integer, bool)", "np.floating", "tuple"]
    agree(device, [f"isinstance(a, {cls})" for cls in classes], a=(type, [1]))


def test_shifts_and_products_that_meet_uint64_keep_their_top_bit(device):
    texts = [
        "np.uint64(a << b)",
        "np.uint64((a << b) + a)",
        "np.uint64(a * a)",
        "a * a >> 33",
        "-a * b >> 32",
    ]
    agree(device, texts, a=(int, [0, 1, 3, 2**32 - 1]), b=(int, [0, 31, 32, 63]))


def test_generators(device):
    def kernel(out, x):
        i, j = pk.global_id(0), 100
        out[i, 0] = sum((x[j] * k for j in range(i) if j % 2 for k in (1, 2)), start=0.5) + j
        out[i, 1] = any(x[i + j] >= 0 for j in range(99)) + 2 * all(x > 3 for x in x[i:])
        out[i, 2] = max(x[(i + j) % 9] for j in range(40)) - min(a * b for a, b in ((i, 2), (3, 4)))
        out[i, 3] = tuple(i * j for j in range(5) if j != 2)[i % 4]

    check(device, kernel, 9, np.zeros((9, 4)), np.arange(9.0))


def test_kernels_and_partials_as_helpers(device):
    @pk.kernel
    def add(x, amount, scale=1):
        x[pk.global_id(0)] += amount * scale

    tripled = functools.partial(add, scale=3)

    @pk.kernel
    def kernel(x):
        add(x, 1)
        tripled(x, 2)

    x = np.zeros(3)
    launch(device, kernel, 3, x)
    tripled.keywords["scale"] = 10
    launch(device, kernel, 3, x)
    assert x.tolist() == [7 + 21] * 3


@pytest.mark.parametrize("type", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{"strict": True}, {"strict": False}])
def test_inverse_square_roots(device, type, options):
    texts = [
        "pk.rsqrt(a)",
        ("a**-0.5", "type(a)(math.inf if a == 0 else 0 if a == -math.inf else 1 / np.sqrt(a))"),
    ]
    agree(device, texts, ulps=2, options=options, a=type)
