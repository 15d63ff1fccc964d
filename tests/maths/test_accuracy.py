"""Each maths function, compiled, against a higher-precision reference."""

import math
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from maths.accuracy import FUNCTIONS, errors, evaluate, sample_arguments

both_widths = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_within_bound(device, name, arguments):
    results = evaluate(device, FUNCTIONS[name].spelling, *arguments)
    found = errors(name, arguments, results)
    worst = found.argmax()
    assert found[worst] <= FUNCTIONS[name].bound, ([x[worst] for x in arguments], results[worst])


@both_widths
@pytest.mark.parametrize("name", FUNCTIONS)
def test_whole_range_and_special_values(device, name, dtype):
    assert_within_bound(device, name, sample_arguments(name, dtype, 100_000 if dtype is np.float32 else 3000))


def nearest_to_multiples_of_half_pi(dtype):
    """For each exponent, a number that is unusually close to a multiple, by continued fractions."""
    limits = np.finfo(dtype)
    with mp.workprec(1300):
        two_over_pi = Fraction(int(mp.ldexp(2 / mp.pi, 1280)), 2**1280)
    for exponent in range(-limits.nmant, limits.maxexp - limits.nmant):
        turns = two_over_pi * Fraction(2) ** exponent % 1
        yield math.ldexp(turns.limit_denominator(2 ** (limits.nmant + 1) - 1).denominator, exponent)


@both_widths
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_arguments_that_cancel_most_in_the_reduction(device, name, dtype):
    hardest = np.array(list(nearest_to_multiples_of_half_pi(dtype)), dtype)
    assert_within_bound(device, name, [np.concatenate([hardest, -hardest])])


EXACT = {
    "exp": [(0, 1)],
    "exp2": [(k, 2.0**k) for k in range(-1074, 1024)],
    "log": [(1, 0)],
    "log2": [(2.0**k, k) for k in range(-1074, 1024)],
    "log10": [(10**k, k) for k in range(23)],
    "cos": [(0, 1), (2.0**-30, 1)],
    "cosh": [(0, 1)],
    "tanh": [(20, 1), (-1000, -1)],
    "erf": [(6, 1), (-1000, -1)],
    "erfc": [(0, 1), (-7, 2)],
    "cbrt": [(k**3, k) for k in range(-3000, 3000)],
    "gamma": [(k + 1, math.factorial(k)) for k in range(23)],
    "lgamma": [(1, 0), (2, 0)],
    "hypot": [(3 * 2.0**k, 4 * 2.0**k, 5 * 2.0**k) for k in range(-1074, 1021)],
    "pow": [(b, k, b**k) for b in range(-300, 300) for k in range(54)]
    + [(2, k, 2.0**k) for k in range(-1074, 1024)]
    + [(k * k, 0.5, k) for k in range(4096)]
    + [(k / 1024, 1, k / 1024) for k in range(4096)],
}


@both_widths
@pytest.mark.parametrize("name", EXACT)
def test_exact_cases(device, name, dtype):
    def fits(value):
        return abs(value) <= float(np.finfo(dtype).max) and float(dtype(value)) == value

    *arguments, expected = np.array([case for case in EXACT[name] if all(map(fits, case))], dtype).T.copy()
    np.testing.assert_array_equal(evaluate(device, FUNCTIONS[name].spelling, *arguments), expected)


@both_widths
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_never_pass_one(device, name, dtype):
    x = np.linspace(-25, 25, 1_000_000, dtype=dtype)
    assert abs(evaluate(device, FUNCTIONS[name].spelling, x)).max() <= 1
