"""Logarithms: x = m * 2**e with m between sqrt(1/2) and sqrt(2), and a polynomial in m - 1."""

import numpy as np

from polykern.language.intrinsics import bitcast, fma, rarely
from polykern.language.maths.coefficients import LOG
from polykern.language.maths.exponential import LN2, LN2_REST, LOG2_E, precise_exp
from polykern.language.maths.formats import Format, Real, exact_sum, polynomial

SQRT_HALF_BITS = (0x3F3504F3, 0x3FE6A09E667F3BCD)
LOG10_E = 0.4342944819032518
LOG10_2 = 0.3010299956639812
LOG10_2_REST = (-1.4320989e-08, -2.8037281277851704e-18)


def _split_normal(x: Real, form: Format) -> tuple[Real, Real]:
    offset = bitcast(x, form.signed) - SQRT_HALF_BITS[form.wide]
    mantissa = bitcast((offset & ((1 << form.fraction) - 1)) + SQRT_HALF_BITS[form.wide], form.real)
    if form.wide:
        # Most processors have no vector conversion from 64-bit integers.
        return form.real(np.int32(bitcast(offset, np.uint64) >> 32) >> 20), mantissa
    return form.real(offset >> form.fraction), mantissa


def split(x: Real, form: Format) -> tuple[Real, Real]:
    """e and m. Where the logarithm is infinite or NaN, e is that value and m is still finite."""
    exponent, mantissa = _split_normal(x, form)
    if rarely(bitcast(x, form.unsigned) - (1 << form.fraction) >= (2 * form.bias) << form.fraction):
        exponent, mantissa = _split_normal(x * 2.0**form.width, form)
        special = x if x > 0 else form.real(-np.inf) if x == 0 else form.real(np.nan)
        exponent = exponent - form.width if 0 < x < np.inf else special
    return exponent, mantissa


def _small_log1p(d: Real, form: Format) -> Real:
    return polynomial(d, LOG[form.wide]) * d


def log(x: Real, form: Format) -> Real:
    exponent, mantissa = split(x, form)
    return fma(exponent, LN2, _small_log1p(mantissa - 1.0, form))


def log2(x: Real, form: Format) -> Real:
    exponent, mantissa = split(x, form)
    return fma(_small_log1p(mantissa - 1.0, form), LOG2_E, exponent)


def log10(x: Real, form: Format) -> Real:
    exponent, mantissa = split(x, form)
    # The bound keeps an infinite exponent from meeting its own negative.
    rest = min(max(exponent, form.real(-2000)), form.real(2000)) * LOG10_2_REST[form.wide]
    return fma(exponent, LOG10_2, fma(_small_log1p(mantissa - 1.0, form), LOG10_E, rest))


def log1p(x: Real, form: Format) -> Real:
    total = x + 1.0
    exponent, mantissa = split(total, form)
    d = mantissa - 1.0
    if 0 < total < 2.0**form.fraction:
        # Put back what the sum lost, times 2**-e.
        shift = bitcast(mantissa, form.signed) - bitcast(total, form.signed)
        d = fma(x - (total - 1.0), bitcast(shift + (form.bias << form.fraction), form.real), d)
    return x if x == 0 else fma(exponent, LN2, _small_log1p(d, form))


def logaddexp(x: Real, y: Real, form: Format) -> Real:
    gap, rest = exact_sum(min(y, x), -max(x, y))
    total = max(x, y) + log1p(precise_exp(gap, rest, form), form)
    return x + LN2 if x == y else total


def logaddexp2(x: Real, y: Real, form: Format) -> Real:
    gap, rest = exact_sum(min(y, x), -max(x, y))
    rest = fma(rest, LN2, fma(gap, LN2_REST[form.wide], fma(gap, LN2, -(gap * LN2))))
    total = fma(log1p(precise_exp(gap * LN2, rest, form), form), LOG2_E, max(x, y))
    return x + 1.0 if x == y else total
