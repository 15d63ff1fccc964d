"""Every operator, on every pair of types, at the values where operators go wrong."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest

import polykern as pk
from polykern.compiler.guards import Assumptions
from tests.language.expressions import agree
from tests.language.oracle import FLOATS, INTEGERS, TYPES, check, define, launch

ALL = [bool, int, float, *TYPES]
ARITHMETIC = ["+", "-", "*", "/", "&", "|", "^"]
COMPARISONS = ["<", "<=", "==", "!=", ">", ">="]
INT64_EDGES = [
    -(2**63),
    -(2**63) + 1,
    -(2**62),
    -(2**32),
    -3,
    -1,
    0,
    1,
    2,
    63,
    64,
    3037000500,
    2**62,
    2**63 - 1,
]
LARGE = [0, 1, 5, 2**32, 2**63 - 1, 2**63, 2**63 + 1, 0x9E3779B97F4A7C15, 2**64 - 1]


def name(type):
    return type.__name__ if type in TYPES else f"python_{type.__name__}"


def is_float(type):
    return type in (float, *FLOATS)


@pytest.mark.parametrize(("left", "right"), [*itertools.combinations_with_replacement(ALL, 2)], ids=name)
def test_pairs_of_types(device, left, right):
    texts = [f"a {op} b" for op in ARITHMETIC + COMPARISONS] + ["b - a", "b / a"]
    if not is_float(type(left(1) + right(1))):
        texts += [f"{a} {op} {b}" for op in ("//", "%", ">>") for a, b in ("ab", "ba")]
        texts += ["a << b"] if right in TYPES else ["a << min(b, 64)"]
    # Python divides two ints exactly; the test below has those that are no floats.
    agree(
        device,
        texts,
        a=left,
        b=right,
        where="True" if right in TYPES or right is float else "max(a, b) < 2**53",
    )


def test_python_ints_are_divided_with_one_rounding(device):
    agree(
        device,
        ["a / b"],
        a=(int, [2**53 + 1, 2**62 + 2**9 + 1, -(10**18) - 1]),
        b=(int, [1, 3, 7, 2**53 + 1]),
    )


@pytest.mark.parametrize(
    ("left", "right"), [(np.float32, np.float32), (float, float), (np.int32, np.float32)], ids=name
)
def test_floor_division_of_floats(device, left, right):
    agree(device, ["a // b", "a % b"], a=left, b=right)


@pytest.mark.parametrize("type", ALL, ids=name)
def test_unary_operators_and_literals(device, type):
    texts = [
        "-a",
        "~a",
        "abs(a)",
        "not a",
        "a + 1",
        "2 * a",
        "a * 0",
        "0 - a",
        "a - 0",
        "a + 0.0",
        "a * 0.1",
    ]
    texts += [
        "a / 5",
        "a / 4",
        "a + True",
        "a < 0",
        "a >= 256",
        "a == -1",
        "a < 2**64",
        "a > -(2**70)",
        "a == 0.1",
    ]
    texts += ["a <= 2.0**63", "a == a", "a != a", "a - a", "a ** 0", "a ** 1", "a ** 2"]
    texts += ["+a"] * (type is not np.bool_)  # on which versions of NumPy differ
    if not is_float(type):
        texts += [f"a {op} {n}" for op in ("//", "%") for n in (1, -1, 2, -2, 7, -7, 64)]
        texts += ["a >> 1", "a >> 70", "a << 3", "a & 5", "a | -2", "a ^ a", "100 // (a | 1)", "a ** 3"]
    agree(device, texts, a=type)


@pytest.mark.parametrize("type", [int, np.int8, np.uint8, np.int32, np.uint64], ids=name)
def test_integer_powers(device, type):
    agree(
        device, ["a ** b", "2 ** b", "(-1) ** b", "0 ** b"], a=type, b=(type, [0, 1, 2, 3, 7, 31, 62, 63, 64])
    )


@pytest.mark.parametrize("type", [float, np.float32], ids=name)
def test_float_powers(device, type):
    texts = [f"a ** {n}" for n in (0.5, -0.5, 1.5, -1.5, 3, 4, -1, -2)]
    agree(device, [*texts, "a ** b"], ulps=4, a=type, b=type)


def test_python_ints_at_the_ends_of_int64(device):
    texts = [f"a {op} b" for op in ["+", "-", "*", "//", "%", "&", "|", "^", ">>", *COMPARISONS]]
    texts += [
        "a << (b & 127)",
        "-a",
        "abs(a)",
        "~a",
        "min(a, b)",
        "a < float(b)",
        "a == float(b)",
        "float(a)",
    ]
    agree(device, texts, a=(int, INT64_EDGES), b=(int, INT64_EDGES))


@pytest.mark.parametrize("other", [LARGE, INT64_EDGES], ids=["large", "signed"])
def test_python_ints_past_int64(device, other):
    results = [
        "a + b",
        "a - b",
        "b - a",
        "a * b",
        "a // b",
        "b // a",
        "a % b",
        "b % a",
        "a & b",
        "a | b",
        "a ^ b",
    ]
    results += [
        "a >> (b & 127)",
        "a << (b & 127)",
        "-a",
        "~a",
        "abs(b + a // 2**63)",
        "max(a, b)",
        "a if b & 1 else b",
    ]
    helpers = "def within(value): return value // (-(2**63) <= value < 2**64)"  # which leaves out the rest
    texts = [f"within({text}) {part}" for text in results for part in (">> 32", "& 0xFFFFFFFF")]
    texts += [f"a {op} b" for op in COMPARISONS] + ["float(a)", "a > float(b)", "bool(a)", "np.uint64(a)"]
    agree(device, texts, helpers=helpers, a=(int, LARGE), b=(int, other))


HASHES = """
def splitmix(z):
    z = (z + 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & 0xFFFFFFFFFFFFFFFF
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) % 2**64
    return z ^ (z >> 31)

def fnv(z):
    h = 0xCBF29CE484222325
    for shift in range(0, 64, 8):
        h = ((h ^ (z >> shift) & 255) * 0x100000001B3) & (2**64 - 1)
    return h

def xorshift(z):
    z &= 2**64 - 1
    z ^= (z << 13) & (2**64 - 1)
    z ^= z >> 7
    return z ^ (z << 17) & (2**64 - 1)

def congruential(z):
    for _ in range(z % 50):
        z = (z * 6364136223846793005 + 1442695040888963407) % (1 << 64)
    return z & (2**64 - 1)

def rotate(z):
    z %= 2**64
    return ((z << 17) | (z >> 47)) & 0xFFFFFFFFFFFFFFFF
"""


@pytest.mark.parametrize("values", [LARGE, INT64_EDGES], ids=["large", "signed"])
@pytest.mark.parametrize(
    "text",
    [
        *(
            f"np.uint64({function}(a))"
            for function in ("splitmix", "fnv", "xorshift", "congruential", "rotate")
        ),
        "(a * a * 2654435761 + a) & 0xFFFFFFFF",
        "(a * 0x9E3779B97F4A7C15 >> 40) & 0xFFFFFF",
        "(5 * 0x9E3779B97F4A7C15 + a) & 0xFFFFFFFF",
        "(a << 70 | a) & 0xFF",
    ],
)
def test_hashes(device, text, values):
    agree(device, [text], helpers=HASHES, a=(int, values))


@pytest.mark.parametrize("text", ["np.uint64(1) | 1 << a % 64", "np.uint64(a << 32 | a)", "a * a >> 32"])
def test_python_ints_reach_the_top_bit(device, text):
    agree(device, [text], a=(int, [5, 63, 2**32 - 1]))


@pytest.mark.parametrize("b", [1, -5, 2**31 - 1])
def test_a_uniform_shift_by_31_keeps_its_sign(device, b):
    @pk.kernel
    def scale(out, b):
        out[pk.global_id(0)] = (b + b) * 2**30 // 2**30

    with mock.patch.object(Assumptions, "wish", return_value=False):
        out = np.zeros(3, np.int64)
        launch(device, scale, 3, out, b)
    assert out.tolist() == [2 * b] * 3


def test_floor_division_of_constants_and_elements(device):
    def kernel(out, a, b):
        out[0], out[1], out[2] = -7 // 2, 7 // -2, -7 % 2
        out[3], out[4], out[5] = a[0] // b[0], a[1] // b[1], a[0] % b[0]

    out = np.zeros(6, np.int32)
    check(device, kernel, 1, out, np.int32([-7, 7]), np.int32([2, -2]))
    assert out.tolist() == [-4, -4, 1] * 2


def test_pi_keeps_its_bits(device):
    def kernel(out, argument):
        local = math.pi
        out[0], out[1], out[2], out[3] = 3.141592653589793, local, argument, np.pi

    out = np.zeros(4)
    check(device, kernel, 1, out, math.pi)
    assert out.tolist() == [math.pi] * 4


def test_large_uint64_takes_no_detour_through_floats(device):
    stamps = (np.uint64, [1_700_000_000_000_000_000 + n for n in range(3)])
    agree(
        device,
        ["a + n", "a + n > b", "a + n == b", "a < 1_700_000_000_000_000_001"],
        a=stamps,
        b=stamps,
        n=(int, [0, 1]),
    )


@pytest.mark.parametrize(
    "scalar",
    [True, -3, 2**40, 0.1, 1e300, np.bool_(True), np.int8(-3), np.uint64(2**63), np.float32(0.1)],
    ids=repr,
)
def test_scalar_arguments_are_weak_only_if_they_are_python_numbers(device, scalar):
    def kernel(out, single, whole, scalar):
        i = pk.global_id(0)
        out[0, i], out[1, i], out[2, i] = single[i] * scalar, whole[i] * scalar, scalar + i

    check(device, kernel, 3, np.zeros((3, 3)), np.float32([0.1, 3, 7]), np.int64([3, -2, 2**20]), scalar)


@pytest.mark.parametrize("source", ALL, ids=name)
def test_casts(device, source):
    targets = FLOATS if is_float(source) else INTEGERS + FLOATS
    texts = [f"np.{target.__name__}(a)" for target in targets] + [
        "np.bool_(a)",
        "bool(a)",
        "float(a)",
        "int(a)",
    ]
    agree(device, texts, a=source)


@pytest.mark.parametrize("source", [float, *FLOATS], ids=name)
def test_floats_saturate_as_they_become_integers(device, source):
    values = [
        math.nan,
        math.inf,
        1e30,
        2.0**64,
        2.0**63,
        2.0**32,
        2.0**31,
        65536,
        255.75,
        128,
        2.75,
        0.5,
        0.0,
    ]
    values = np.array([*values, *(-value for value in values)], np.dtype(source))
    kernel = pk.kernel(
        define(
            """
            def kernel(x, outs):
                i = pk.global_id(0)
                for out in outs:
                    out[0, i] = convert(x[i])
                    out[1, i] = out.dtype.type(convert(x[i]))
                    out[2, i] = -1e30
            """,
            convert=source,
        )
    )
    outs = tuple(np.ones((3, len(values)), type) for type in INTEGERS)
    launch(device, kernel, len(values), values, outs)
    for out in outs:
        low, high = np.iinfo(out.dtype).min, np.iinfo(out.dtype).max
        expected = [0 if v != v else int(min(max(v, low), high)) for v in values.tolist()]
        assert out.tolist() == [expected, expected, [low] * len(values)]


def test_stores_convert_as_numpy_does(device):
    def kernel(x, flags, bytes, singles, wide):
        i = pk.global_id(0)
        flags[0, i], flags[1, i] = x[i], x[i] * 0.25
        bytes[0, i], bytes[1, i] = x[i], x[i] > 0
        singles[0, i], singles[1, i] = x[i], i * 0.1
        wide[0, i], wide[1, i] = x[i], 2**64 - 1 - i
        bytes[1, i] += 255

    outs = (np.zeros((2, 5), type) for type in (bool, np.uint8, np.float32, np.uint64))
    check(device, kernel, 5, np.int64([0, -1, 256, 300, 2**53 + 2**29 + 1]), *outs)


def test_any_nonzero_byte_is_a_true_bool(device):
    def kernel(x, out):
        i = pk.global_id(0)
        out[i] = (1 if x[i] else 0) + 2 * (not x[i]) + 4 * int(x[i] & True)

    check(device, kernel, 4, np.uint8([0, 1, 2, 128]).view(bool), np.zeros(4, int))
