"""asin, acos, atan and atan2: an identity brings the argument near zero, where a polynomial serves."""

import numpy as np

from polykern.language.intrinsics import fma
from polykern.language.maths.coefficients import ASIN, ATAN
from polykern.language.maths.formats import Format, Real, polynomial, times_sign


def _reduced_asin(size: Real, form: Format) -> Real:
    """asin(size) up to 1/2, and above that half of acos(size)."""
    square = fma(size, -0.5, 0.5) if size > 0.5 else size * size
    sine = np.sqrt(square) if size > 0.5 else size
    return fma(polynomial(square, ASIN[form.wide]) * square, sine, sine)


def asin(x: Real, form: Format) -> Real:
    angle = _reduced_asin(abs(x), form)
    return times_sign(fma(angle, -2.0, np.pi / 2) if abs(x) > 0.5 else angle, x, form)


def acos(x: Real, form: Format) -> Real:
    angle = times_sign(_reduced_asin(abs(x), form), x, form)
    return fma(angle, 2.0, form.real(np.pi) if x < 0 else form.real(0)) if abs(x) > 0.5 else np.pi / 2 - angle


def _reduced_atan(ratio: Real, form: Format) -> Real:
    square = ratio * ratio
    return fma(polynomial(square, ATAN[form.wide]) * square, ratio, ratio)


def atan(x: Real, form: Format) -> Real:
    size = abs(x)
    angle = _reduced_atan(min(size, 1.0 / size), form)
    return times_sign(np.pi / 2 - angle if size > 1 else angle, x, form)


def atan2(y: Real, x: Real, form: Format) -> Real:
    rise, run = abs(y), abs(x)
    # The operands' order lets a NaN in either reach the quotient.
    ratio = min(rise, run) / max(run, rise)
    if rise == run:
        ratio = form.real(0) if run == 0 else form.real(1)
    angle = _reduced_atan(ratio, form)
    angle = np.pi / 2 - angle if rise > run else angle
    return times_sign(np.pi - angle if np.signbit(x) else angle, y, form)
