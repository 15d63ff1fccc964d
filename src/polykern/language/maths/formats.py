"""What the library needs to know of float32 and float64, and the small steps that all families share."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polykern.language.intrinsics import bitcast, fma

Real: TypeAlias = Any
"""A NumPy scalar of the format at hand."""
Bits: TypeAlias = Any
"""A NumPy integer as wide as the format at hand."""
Pair: TypeAlias = tuple[Real, Real]
"""A number, and a far smaller correction to it."""


class Format(NamedTuple):
    """A binary floating-point format. It is a constant in kernels, so all that depends on it folds."""

    wide: int
    """0 for float32 and 1 for float64: the index into every pair of constants."""
    real: Any
    signed: Any
    unsigned: Any
    width: int
    fraction: int
    """The number of bits below the exponent."""
    bias: int
    tiny: float
    """The least normal number."""
    rounder: float
    """Adding this rounds a small number to an integer, and leaves that integer in the sum's low bits."""


FORMATS = {
    32: Format(0, np.float32, np.int32, np.uint32, 32, 23, 127, 2.0**-126, 1.5 * 2.0**23),
    64: Format(1, np.float64, np.int64, np.uint64, 64, 52, 1023, 2.0**-1022, 1.5 * 2.0**52),
}


def polynomial(x: Real, coefficients: tuple[float, ...]) -> Real:
    """Highest power first. A long one runs as two chains, of even and of odd powers, which halves the wait
    for each step; the last steps, which decide the error, are always Horner's."""
    if len(coefficients) < 12:
        return _horner(x, coefficients)
    head = coefficients[:-3]
    even, odd = _horner(x * x, head[::-2][::-1]), _horner(x * x, head[-2::-2][::-1])
    return _horner(x, (fma(odd, x, even), *coefficients[-3:]))


def _horner(x: Real, coefficients: tuple[Real, ...]) -> Real:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def exact_sum(a: Real, b: Real) -> Pair:
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def clamp(x: Real, low: float, high: float, form: Format) -> Real:
    """NaN passes through."""
    return min(max(x, form.real(low)), form.real(high))


def power_of_two(biased: Real, form: Format) -> Real:
    """2**k, from `k + form.rounder + form.bias`; k must be the exponent of a normal number."""
    return bitcast(bitcast(biased, form.unsigned) << form.fraction, form.real)


def scale(x: Real, exponent: Bits, form: Format) -> Real:
    """x * 2**k for x near 1, from an unsigned integer whose low bits hold k + 2 * bias, in [0, 4 * bias].

    Two factors reach overflow and subnormal results with one rounding and no special case.
    """
    first = (exponent << (form.fraction - 1)) & ((2 * form.bias + 1) << form.fraction)
    second = (exponent << form.fraction) - first
    return x * bitcast(first, form.real) * bitcast(second, form.real)


def negate_if_odd(x: Real, count: Bits, form: Format) -> Real:
    """x * (-1)**count, for an unsigned count."""
    return bitcast(bitcast(x, form.unsigned) ^ (count << (form.width - 1)), form.real)


def times_sign(x: Real, source: Real, form: Format) -> Real:
    """x, negated if the source's sign bit is set: one instruction fewer than copysign."""
    sign = bitcast(source, form.unsigned) & (1 << (form.width - 1))
    return bitcast(bitcast(x, form.unsigned) ^ sign, form.real)
