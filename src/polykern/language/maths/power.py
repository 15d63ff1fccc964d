"""Powers and roots."""

import numpy as np

from polykern.language.intrinsics import fma, rarely
from polykern.language.maths.coefficients import CBRT, LOG_TAIL
from polykern.language.maths.exponential import precise_exp
from polykern.language.maths.formats import Format, Pair, Real, polynomial, power_of_two, times_sign
from polykern.language.maths.logarithm import split

LN2_SHORT = (0.693145751953125, 0.6931471805598903)
"""log(2) in so few bits that its product with any exponent is exact."""
LN2_SHORT_REST = (1.4286068e-06, 5.497923018708371e-14)
CBRT_2 = 1.2599210498948732


def precise_log(x: Real, form: Format) -> Pair:
    """log(x) as a sum of two numbers, about ten bits beyond the format, for finite positive x.

    With s = (m - 1) / (m + 1), log(m) = 2s/3 * (3 + s**2 + 3/5 s**4 + ...), and fma recovers the rounding
    error of each of the leading terms.
    """
    exponent, mantissa = split(x, form)
    d = mantissa - 1.0
    inverse = 1.0 / (mantissa + 1.0)
    s = d * inverse
    s_rest = fma(-s, d, fma(s, -2.0, d)) * inverse
    square = s * s
    series = fma(s, s, 3.0)
    series_rest = fma(polynomial(square, LOG_TAIL[form.wide]), square * square, fma(s, s, 3.0 - series))
    factor = s * (2 / 3)
    whole = exponent * LN2_SHORT[form.wide]
    high = fma(factor, series, whole)
    low = fma(factor, series, whole - high)
    low = fma(s_rest, fma(square, 2.0, 2.0), low)
    low = fma(fma(factor, -1.5, s), series * (2 / 3), low)
    low = fma(exponent, LN2_SHORT_REST[form.wide], fma(factor, series_rest, low))
    total = high + low
    return total, low - (total - high)


def pow(x: Real, y: Real, form: Format) -> Real:
    size = abs(x)
    high, low = precise_log(size, form)
    product = y * high
    result = precise_exp(product, fma(y, low, fma(y, high, -product)), form)
    # The logarithm of zero or infinity came out as NaN, so one test finds every special case.
    if rarely(not (x > 0 and abs(product) < np.inf)):
        if not abs(product) < np.inf:
            result = form.real(np.inf) if (size > 1) == (y > 0) else form.real(0)
            result = x + y if np.isnan(x) or np.isnan(y) else result
            result = form.real(1) if y == 0 or x == 1 or (x == -1 and np.isinf(y)) else result
        if np.rint(y) != y:
            result = form.real(np.nan) if -np.inf < x < 0 else result
        elif np.rint(y * 0.5) != y * 0.5:
            result = np.copysign(result, x)
    return result


def cbrt(x: Real, form: Format) -> Real:
    exponent, mantissa = split(abs(x), form)
    biased = fma(exponent, 1 / 3, form.rounder + form.bias)
    left = fma(biased - (form.rounder + form.bias), -3.0, exponent)
    # 2**left and its cube root, from the parabolas through their values at -1, 0 and 1.
    cube = mantissa * polynomial(left, (0.25, 0.75, 1.0))
    step = polynomial(left, ((CBRT_2 + 1 / CBRT_2) / 2 - 1, (CBRT_2 - 1 / CBRT_2) / 2, 1.0))
    root = polynomial(mantissa - 1.0, CBRT[form.wide]) * step
    square = root * root
    root = fma(fma(square, root, -cube) / square, -1 / 3, root)
    return times_sign(root * power_of_two(biased, form), x, form) if abs(exponent) < np.inf else x


def hypot(x: Real, y: Real, form: Format) -> Real:
    larger = max(abs(x), abs(y))
    edge, shift = 2.0 ** (2 * form.bias // 5), 2.0 ** (3 * form.bias // 4)
    before = (
        form.real(1 / shift) if larger > edge else form.real(shift) if larger < 1 / edge else form.real(1)
    )
    after = form.real(shift) if larger > edge else form.real(1 / shift) if larger < 1 / edge else form.real(1)
    a, b = larger * before, min(abs(y), abs(x)) * before
    return form.real(np.inf) if np.isinf(x) or np.isinf(y) else np.sqrt(fma(a, a, b * b)) * after
