"""sinh, cosh and tanh, on the exponentials' reduction."""

from polykern.language.intrinsics import bitcast, fma
from polykern.language.maths.coefficients import COSH, SINH
from polykern.language.maths.exponential import LN2, LN2_REST, small_expm1, split_multiple
from polykern.language.maths.formats import Format, Real, polynomial, power_of_two, times_sign


def _addition_terms(x: Real, form: Format) -> tuple[Real, Real, Real, Real]:
    """For |x| = y + r with y a multiple of log(2): sinh(y) / 2, cosh(y) / 2, sinh(r) and cosh(r) - 1.

    The halves stay finite wherever the result does.
    """
    biased, k, r = split_multiple(min(abs(x), form.real((form.bias + 2.4) * LN2)), form.bias - 2, form)
    r = fma(k, -LN2_REST[form.wide], r)
    rising = power_of_two(biased, form)
    falling_bits = ((2 * form.bias - 4) << form.fraction) - bitcast(
        min(rising, form.real(2.0**60)), form.signed
    )
    falling = bitcast(falling_bits, form.real)
    square = r * r
    odd = fma(polynomial(square, SINH[form.wide]) * square, r, r)
    return rising - falling, rising + falling, odd, polynomial(square, COSH[form.wide]) * square


def sinh(x: Real, form: Format) -> Real:
    sine, cosine, odd, even = _addition_terms(x, form)
    half = sine + fma(cosine, odd, sine * even)
    return x if abs(x) < 2.0**-60 else times_sign(half + half, x, form)


def cosh(x: Real, form: Format) -> Real:
    sine, cosine, odd, even = _addition_terms(x, form)
    half = cosine + fma(sine, odd, cosine * even)
    return half + half


def tanh(x: Real, form: Format) -> Real:
    """t / (t + 2) with t = expm1(2|x|). The quotient damps t's error, so one part of log(2) is enough."""
    size = min(abs(x), form.real(20))
    biased, _, r = split_multiple(size + size, form.bias, form)
    power = power_of_two(biased, form)
    t = fma(small_expm1(r, form), power, power - 1.0)
    return times_sign(t / (t + 2.0), x, form)
