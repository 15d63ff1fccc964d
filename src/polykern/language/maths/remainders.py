"""fmod and remainder, both exact."""

import numpy as np

from polykern.language.intrinsics import bitcast, fma, rarely
from polykern.language.maths.formats import Format, Real, times_sign


def _short_modulo(a: Real, b: Real) -> Real:
    """a modulo b, for a quotient that the format holds as an integer. Rounding may make it one too large."""
    rest = fma(-np.trunc(a / b), b, a)
    return rest + b if rest < 0 else rest


def _shorten(a: Real, b: Real, form: Format) -> Real:
    """Takes multiples of b off a, most of a significand at a time, until the quotient is short.

    A zero b or an infinite a ends the loop through NaN.
    """
    normal = b * 2.0**form.width if b < form.tiny else b
    fraction = bitcast(normal, form.unsigned) & ((1 << form.fraction) - 1)
    while a > b * 2.0**form.fraction:
        exponent = bitcast(a, form.unsigned) & ((2 * form.bias + 1) << form.fraction)
        a = _short_modulo(a, bitcast(exponent | fraction, form.real) * 0.5 ** (form.fraction - 1))
    return a


def _modulo(a: Real, b: Real, form: Format) -> Real:
    """a modulo b, neither negative."""
    if rarely(a > b * 2.0**form.fraction):
        a = _shorten(a, b, form)
    return a if a < b else _short_modulo(a, b)


def fmod(x: Real, y: Real, form: Format) -> Real:
    return times_sign(_modulo(abs(x), abs(y), form), x, form)


def remainder(x: Real, y: Real, form: Format) -> Real:
    """IEEE's: the quotient is rounded to nearest, ties to even."""
    b = abs(y)
    rest = _modulo(abs(x), b + b, form)
    if rest + rest > b:
        rest = rest - b
        rest = rest - b if rest + rest >= b else rest
    return times_sign(rest, x, form)
