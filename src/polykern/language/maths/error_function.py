"""erf and erfc, each by one formula over its whole range."""

from polykern.language.intrinsics import fma
from polykern.language.maths.coefficients import ERF, ERFC
from polykern.language.maths.exponential import unscaled_exp
from polykern.language.maths.formats import Format, Real, polynomial, scale, times_sign

ERF_SATURATES = (4.0, 6.0)
ERFC_VANISHES = (10.2, 27.4)


def erf(x: Real, form: Format) -> Real:
    """1 - (1 - u/4)**4, where u is a polynomial: a root of erfc is far smoother than erfc itself.

    Each squaring works on the distance from one, so small arguments keep their relative accuracy.
    """
    size = min(abs(x), form.real(ERF_SATURATES[form.wide]))
    u = fma(polynomial(size, ERF[form.wide]), size, size)
    for factor in (-1 / 8, -1 / 4):
        u = fma(u * factor, u, u)
    return times_sign(u, x, form)


def erfc(x: Real, form: Format) -> Real:
    """exp(-x**2) / (1 + |x| s), where the slope s goes smoothly from 2/sqrt(pi) to sqrt(pi)."""
    size = min(abs(x), form.real(ERFC_VANISHES[form.wide]))
    square = size * size
    gaussian, exponent = unscaled_exp(-square, fma(-size, size, square), form)
    slope = polynomial(fma(size / (size + 3.0), 2.0, -1.0), ERFC[form.wide])
    tail = scale(gaussian / fma(size, slope, 1.0), exponent, form)
    return 2.0 - tail if x < 0 else tail
