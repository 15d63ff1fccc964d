"""Ways of writing things that come naturally in Python: modular products, methods, and whole rows."""

from typing import NamedTuple

import numpy as np
import pytest

import polykern as pk
from tests.language.expressions import agree
from tests.language.oracle import check, launch

FACTORS = int, [0, 3, 2**31 - 1, 2**31 + 1, 3_500_000_000, 2**32 - 1]


class Pair(NamedTuple):
    x: float
    y: float

    def __matmul__(self, other):
        return self.x * other.x + self.y * other.y


def test_a_product_of_64_bits_is_divided_exactly(device):
    texts = [
        "a * b % m",
        "a * b // m",
        "(a * b + a) % m",
        "a**2 % 4294967291",
        "divmod(a * 4294967279, m)[1]",
    ]
    agree(device, texts, a=FACTORS, b=FACTORS, m=(int, [-7, 2, 1_000_000_007, 2**32 - 5, 2**62 + 1]))
    agree(device, ["a * b % 7", "a * b // -7"], a=(int, [-(2**31), -5]), b=FACTORS)


def test_a_product_of_64_bits_is_masked_and_shifted_at_run_time(device):
    texts = ["a * 2654435761 & m", "m & a * b", "a * b >> m % 60 + 1", "(a * b ^ b * 73856093) % (m + 9)"]
    agree(device, [*texts, "a * a * b * b & m & 0xFF"], a=FACTORS, b=FACTORS, m=(int, [-2, 0, 1023, 2**40]))


@pytest.mark.parametrize(("a", "m"), [(2**32, 7), (2**32 - 1, 1)], ids=["product", "quotient"])
def test_a_division_that_passes_its_bits_raises(device, a, m):
    @pk.kernel
    def kernel(out, a, m):
        out[0] = a * a // m

    with pytest.raises(OverflowError):
        launch(device, kernel, 1, np.zeros(1), a, m)


def test_products_that_make_indices_need_no_check():
    @pk.kernel
    def kernel(out, x, stride):
        i = pk.global_id(0)
        for j in range(len(x)):
            out[i] += x[(j * stride + i) % len(x)]

    assert "Checks kept:\n  none" in kernel.explain(np.zeros(9), np.zeros(9), 4)


def test_pow_with_a_modulus(device):
    moduli = int, [-7, 1, 2**32 - 5, 2**32, 2**32 + 15, 2**63 - 25]
    agree(device, ["pow(a, e, m)"], a=(int, [-3, 0, 2**32 - 6, 2**62]), e=(int, [0, 1, 77]), m=moduli)


@pytest.mark.parametrize(("exponent", "modulus"), [(2, 0), (-1, 4)])
def test_pow_without_a_result_raises(device, exponent, modulus):
    @pk.kernel
    def kernel(out, exponent, modulus):
        out[0] = pow(2, exponent, modulus)

    with pytest.raises(ValueError, match="of pow"):
        launch(device, kernel, 1, np.zeros(1), exponent, modulus)


def test_methods_of_numbers(device):
    agree(device, ["a.bit_length()", "a.bit_count()", "(5).bit_length() + a"], a=int)
    agree(device, ["a.bit_count()", "a.item()", "a.astype(np.uint8)", "a.view(np.uint32)"], a=np.int32)
    agree(device, ["a.is_integer()", "a.item()", "a.astype('f8')", "a.view(np.int32)"], a=np.float32)


def test_built_ins_reduce_a_row(device):
    def kernel(out, x):
        i = pk.global_id(0)
        row = x[i, : i + 1]
        out[i] = sum(row), sum(row[1:], 0.5), min(row), max(row), any(row[1:]), all(row[1:])

    x = np.random.default_rng(0).integers(-1, 3, (20, 20)).astype(np.float32)
    x[3, 0] = x[5, 2] = np.nan
    check(device, kernel, 20, np.zeros((20, 6), np.float32), x)


@pytest.mark.parametrize(
    ("function", "x", "error"),
    [(max, np.zeros(0), ValueError), (sum, np.ones(300, np.uint8), pk.CompileError)],
    ids=["empty", "narrow"],
)
def test_a_row_that_cannot_be_reduced(device, function, x, error):
    @pk.kernel
    def kernel(out, x):
        out[0] = function(x)

    with pytest.raises(error, match=r"empty|np\.int32"):
        launch(device, kernel, 1, np.zeros(1), x)


def test_a_row_fills_a_named_tuple(device):
    def kernel(out, x):
        i = pk.global_id(0)
        out[i] = Pair(*x[i]) @ Pair(2, 3)

    check(device, kernel, 5, np.zeros(5), np.arange(10.0).reshape(5, 2))
    with pytest.raises(ValueError, match="length 2, not 3"):
        launch(device, pk.kernel(kernel), 5, np.zeros(5), np.zeros((5, 3)))


def test_a_number_fills_a_part_of_an_array(device):
    def kernel(out):
        i = pk.global_id(0)
        out[i] = i
        out[i, 1, i::2] = -0.5
        out[i, :, :0] = 9

    check(device, kernel, 9, np.zeros((9, 3, 7), np.float32))


def test_a_range_contains_integers(device):
    texts = [
        "a in range(7)",
        "a in range(-7, 128, 5)",
        "a not in range(64, -9, -step)",
        "a in range(step, 0)",
    ]
    for type in int, np.int8, np.uint64:
        agree(device, texts, a=type, step=(int, [1, 3]))
