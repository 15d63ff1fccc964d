"""gamma and lgamma, both from log|gamma(x)| held as a sum of two numbers."""

import numpy as np

from polykern.language.intrinsics import fma
from polykern.language.maths.coefficients import LGAMMA, REFLECTION, STIRLING
from polykern.language.maths.exponential import precise_exp
from polykern.language.maths.formats import Format, Pair, Real, exact_sum, polynomial
from polykern.language.maths.power import precise_log

STIRLING_FROM = 8.0
STIRLING_CONSTANT = ((0.41893855, -1.4168145e-08), (0.4189385332046727, 1.6728209650585413e-17))
"""(log(2 pi) - 1) / 2"""


def _add(a: Pair, b: Pair) -> Pair:
    total, rest = exact_sum(a[0], b[0])
    return total, rest + (a[1] + b[1])


def _multiply(a: Pair, b: Real) -> Pair:
    product = a[0] * b
    return product, fma(a[1], b, fma(a[0], b, -product))


def _precise_polynomial(x: Real, coefficients: tuple[float, ...], constant: float) -> Pair:
    """constant + polynomial, where the constant is the larger part."""
    rest = polynomial(x, coefficients[:-1])
    total = fma(rest, x, constant)
    return total, fma(rest, x, constant - total) + coefficients[-1]


def _log(x: Pair, form: Format) -> Pair:
    high, low = precise_log(abs(x[0]), form)
    return high, low + x[1] / x[0]


def _unreflected(x: Real, form: Format) -> Pair:
    """For x from -1/2 up. Stirling's series and the recurrence to 2 + t both have the form
    base + factor * log(product), so they share one logarithm."""
    zero, one = form.real(0), form.real(1)
    if x >= STIRLING_FROM:
        inverse = 1.0 / x
        high, low = STIRLING_CONSTANT[form.wide]
        base = form.real(high), fma(polynomial(inverse * inverse, STIRLING[form.wide]), inverse, low)
        product, factor, offset = (x, zero), x - 0.5, one
    else:
        nearest = np.rint(x)
        base = _multiply(_precise_polynomial(x - nearest, LGAMMA[form.wide], 27 / 64), x - nearest)
        product, factor, offset = (one, zero), one, zero
        term = x - 1.0
        while term > x - nearest + 1.0:
            product = _multiply(product, term)
            term = term - 1.0
        if nearest < 2:
            product = (x, zero) if nearest == 1 else _multiply(exact_sum(x, one), x)
            factor = -one
    high, low = _log(product, form)
    return _add(_multiply((high - offset, low), factor), base)


def _log_gamma(x: Real, form: Format) -> Pair:
    """NaN at the poles, at infinities and where the result overflows."""
    high, low = _unreflected(-x if x < -0.5 else x, form)
    if x < -0.5:
        # |gamma(x) gamma(-x) x t| = 1 / sinc(pi t), where t is x's distance from an integer.
        t = x - np.rint(x)
        bend = _multiply(_multiply(_precise_polynomial(t * t, REFLECTION[form.wide], 13 / 8), t), t)
        high, low = _add((high, low), _log(_multiply((x, form.real(0)), t), form))
        high, low = _add(bend, (-high, -low))
    return high, low


def lgamma(x: Real, form: Format) -> Real:
    high, low = _log_gamma(x, form)
    return form.real(np.inf) if np.isnan(high + low) and not np.isnan(x) else high + low


def gamma(x: Real, form: Format) -> Real:
    high, low = _log_gamma(min(x, form.real(200)), form)
    total = high + low
    result = precise_exp(total, low - (total - high), form)
    half = np.floor(x) * 0.5
    result = -result if x < 0 and np.floor(half) != half else result
    return 1.0 / x if abs(x) < form.tiny else result
