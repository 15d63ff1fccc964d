"""Built-ins, `math`, NumPy's scalar functions and polykern's own: their types and their special cases."""

import math

import numpy as np
import pytest

import polykern as pk
from tests.language.expressions import agree
from tests.language.oracle import check, define, launch

REALS = [0.0, -0.0, 0.3, -0.5, 0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 7.0, 1e10, math.inf, -math.inf, math.nan]
SOME_REALS = [0.0, -0.0, 0.3, -1.0, 2.5, -7.0, math.inf, -math.inf, math.nan]
EXACT = "sqrt fabs floor ceil trunc isnan isinf isfinite"
ROUNDED = "cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh degrees radians"


def calls(module, names, arguments="a"):
    return [f"{module}{name}({arguments})" for name in names.split()]


@pytest.mark.parametrize("type", [bool, int, float, np.bool_, np.int8, np.uint64, np.float32])
def test_built_ins(device, type):
    texts = ["min(a, b)", "max(a, b)", "max(b, a, b)", "min((a, b))", "round(a)", "int(a)", "sum((a, b))"]
    texts += ["sum((a, b), a)", "any((a, b))", "all((a, b))", "a in (b, 7)", "a not in (0, 1)", "pow(a, 2)"]
    texts += [
        "divmod(a, b)[0]",
        "divmod(a, b)[1]",
        "(a, b) < (b, a)",
        "(a, b) == (b, a)",
        "a and b",
        "a or b",
    ]
    agree(device, texts, a=type, b=type)


def test_min_and_max_of_mixed_types_keep_the_value(device):
    texts = [
        "min(a, b)",
        "max(a, b)",
        "max(a, 300)",
        "min(a, -1)",
        "max(a, n)",
        "min(n, a)",
        "min(c, b)",
        "max(c, -1)",
    ]
    agree(
        device,
        texts,
        a=(np.uint8, [0, 200]),
        b=(np.int8, [-5, 100]),
        c=(np.uint64, [3, 2**62 + 1]),
        n=(int, [0, 255]),
    )


def test_min_of_a_narrow_element_and_a_large_python_int(device):
    agree(device, ["min(a, n)", "max(a, -n)"], a=(np.uint8, [0, 200]), n=(int, [3, 1000]))


def test_ranges_as_values(device):
    texts = [
        "len(range(a, b, c))",
        "range(a, b, c).step",
        "total(range(a, b, c))",
        "total(reversed(range(a, b, c)))",
    ]
    helpers = "def total(items):\n    s = 0\n    for item in items:\n        s = 3 * s + item\n    return s\n"
    agree(
        device, texts, helpers=helpers, a=(int, [-3, 0, 8]), b=(int, [-4, 0, 8, 9]), c=(int, [-3, -1, 1, 2])
    )


def test_math_of_python_floats(device):
    names = f"{EXACT} {ROUNDED} asin acos atan asinh acosh atanh erf erfc gamma"
    parts = [
        "math.frexp(a)[0]",
        "math.frexp(a)[1]",
        "math.modf(a)[0]",
        "math.modf(a)[1]",
        "math.ldexp(a, -3)",
        "math.lgamma(abs(a) + 4)",
    ]
    agree(device, calls("math.", names) + parts, ulps=16, a=(float, REALS))


def test_math_of_two_python_floats(device):
    texts = calls("math.", "pow atan2 copysign fmod remainder nextafter hypot log isclose", "a, b")
    texts += [
        "math.hypot(a, b, 2)",
        "math.dist((a, 1), (b, 2))",
        "math.prod((a, b))",
        "math.isclose(a, b, abs_tol=2)",
    ]
    agree(device, texts, ulps=8, a=(float, SOME_REALS), b=(float, SOME_REALS))


@pytest.mark.parametrize("type", [int, np.int8, np.uint32])
def test_math_of_integers(device, type):
    texts = calls("math.", "sqrt floor ceil trunc isnan fabs isqrt factorial") + calls(
        "math.", "gcd lcm comb perm", "a, b"
    )
    values = [0, 1, 4, 12, 20, 66, 127] + [-6] * (type is not np.uint32)
    agree(device, texts, a=(type, values), b=(type, values))


def test_math_keeps_a_numpy_floats_type_and_follows_ieee(device):
    def kernel(x, out):
        zero = x[0]
        assert type(math.sqrt(zero)) is np.float32
        assert type(math.atan2(zero, 2)) is np.float32
        assert type(math.floor(zero)) is int
        out[0], out[1], out[2] = math.sqrt(zero - 1), math.log(zero), math.exp(zero + 1000)
        out[3], out[4], out[5] = 1.0 / float(zero), (float(zero) - 8) ** 0.25, float(zero) % float(zero)
        out[6], out[7], out[8] = math.sqrt(-1.0), math.log(0), 1.0 / 0.0

    out = np.zeros(9)
    launch(device, pk.kernel(kernel), 1, np.zeros(1, np.float32), out)
    np.testing.assert_equal(
        out, [math.nan, -math.inf, math.inf, math.inf, math.nan, math.nan, math.nan, -math.inf, math.inf]
    )


@pytest.mark.parametrize("type", [np.float32, np.int16])
def test_numpy_functions_of_one_number(device, type):
    names = f"{EXACT} {ROUNDED} arcsin arccos arctan arcsinh arccosh arctanh rint signbit deg2rad rad2deg"
    texts = calls("np.", f"{names} abs negative positive square sign logical_not round invert bitwise_count")
    texts += ["np.frexp(a)[0]", "np.frexp(a)[1]", "np.modf(a)[0]", "np.modf(a)[1]", "np.ldexp(a, 3)"]
    agree(device, texts, ulps=8, a=(type, REALS if type is np.float32 else [-32768, -3, 0, 1, 2, 50]))


@pytest.mark.parametrize(
    ("left", "right"),
    [(np.float32, float), (np.int32, np.uint8), (np.uint16, int), (int, int), (np.bool_, np.bool_)],
)
def test_numpy_functions_of_two_numbers(device, left, right):
    names = "add subtract multiply divide minimum maximum fmin fmax equal less greater_equal gcd lcm power"
    names += " logical_and logical_or logical_xor bitwise_and bitwise_xor left_shift right_shift"
    names += " remainder floor_divide fmod"
    names += " copysign hypot nextafter logaddexp arctan2 heaviside" * (left is np.float32)
    texts = [
        *calls("np.", names, "a, b"),
        "np.clip(a, b, 3)",
        "np.clip(a, -1, None)",
        "np.where(a > 1, a, b)",
    ]
    operands = {
        name: (type, SOME_REALS if left is np.float32 else [0, 1, 6, 9])
        for name, type in (("a", left), ("b", right))
    }
    # The sign of the smaller of two zeros depends on how NumPy was built.
    agree(
        device,
        texts,
        ulps=8,
        where="a != 0 or b != 0 or math.copysign(1, a) == math.copysign(1, b)",
        **operands,
    )


@pytest.mark.parametrize("type", [int, np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_bit_operations(device, type):
    agree(device, ["pk.popcount(a)", "pk.clz(a)", "pk.mulhi(a, b)"], a=type, b=type)


@pytest.mark.parametrize(
    ("real", "integer"), [(np.float32, "np.int32"), (np.float64, "np.uint64"), (float, "np.int64")]
)
def test_fma_rsqrt_and_bitcast(device, real, integer):
    values = (real, [0.1, -0.0, 1 / 3, -0.01, 1e30, math.inf])
    agree(
        device, ["pk.fma(a, b, c)", "pk.rsqrt(a)", f"pk.bitcast(a, {integer})"], a=values, b=values, c=values
    )


def test_dtypes_and_their_limits(device):
    def kernel(x, y, out):
        out[0], out[1] = np.finfo(x.dtype).eps, np.iinfo(y.dtype).max
        out[2], out[3] = x.dtype.type(0.1), x.itemsize + y[0].dtype.itemsize
        out[4], out[5] = x.dtype == np.float32, y.dtype.kind == "f"
        out[6], out[7] = np.inf, math.e

    check(device, kernel, 1, np.zeros(1, np.float32), np.zeros(1, np.int16), np.zeros(8))


def test_float_type_narrows_python_floats_and_nothing_else(device):
    source = """
        def kernel(x, out, scale):
            i = pk.global_id(0) + 1
            out[0], out[1], out[2], out[3] = i / 3, scale * i, math.sqrt(i + 1), x[0] / 3
            out[4], out[5] = float(x[0]), np.int32(i) * 0.1
    """
    out, single = np.zeros(6), np.float32
    launch(device, pk.kernel(define(source), float_type=single), 1, np.array([0.1]), out, 0.1)
    assert out.tolist() == [
        float(v) for v in (single(1) / 3, single(0.1), np.sqrt(single(2)), 0.1 / 3, single(0.1), single(0.1))
    ]


def test_strict_rounds_each_operation_and_the_default_may_fuse(device):
    def kernel(x, out):
        out[0] = x[0] * x[0] + x[1]

    x, out = np.float32([1 + 2**-12, -1]), np.zeros(1, np.float32)
    check(device, kernel, 1, x, out)
    assert out[0] == 2**-11
    for options in {}, {"fastmath": True}:
        launch(device, pk.kernel(kernel, **options), 1, x, out)
        assert out[0] in (2**-11, 2**-11 + 2**-24)
