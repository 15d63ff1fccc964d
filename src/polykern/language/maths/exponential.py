"""Exponentials: x = k log(2) + r with |r| <= log(2) / 2, a polynomial in r, and a scaling by 2**k."""

from polykern.language.intrinsics import bitcast, fma
from polykern.language.maths.coefficients import EXP, EXP2, EXPM1
from polykern.language.maths.formats import Bits, Format, Real, clamp, polynomial, power_of_two, scale

LOG2_E = 1.4426950408889634
LN2 = 0.6931471805599453
LN2_REST = (-1.9046542e-09, 2.3190468138462996e-17)
"""What rounding LN2 to each format leaves out."""
EXP_LIMIT = (176.0, 1418.0)
"""The widest range that `scale` serves. At its low end a factor is zero, which spares processors that are
slow to underflow when the argument is -inf."""


def split_multiple(x: Real, offset: int, form: Format) -> tuple[Real, Real, Real]:
    """`k + form.rounder + offset`, k and the exact `x - k * LN2`, for the k that makes the last least."""
    biased = fma(x, LOG2_E, form.rounder + offset)
    k = biased - (form.rounder + offset)
    return biased, k, fma(k, -LN2, x)


def small_expm1(r: Real, form: Format) -> Real:
    return fma(polynomial(r, EXPM1[form.wide]), r * r, r)


def exp(x: Real, form: Format) -> Real:
    limit = EXP_LIMIT[form.wide]
    biased, k, r = split_multiple(clamp(x, -limit, limit, form), 2 * form.bias, form)
    r = fma(k, -LN2_REST[form.wide], r)
    return scale(polynomial(r, EXP[form.wide]), bitcast(biased, form.unsigned), form)


def exp2(x: Real, form: Format) -> Real:
    x = clamp(x, -2.0 * form.bias, 2.0 * form.bias, form)
    biased = x + (form.rounder + 2 * form.bias)
    r = x - (biased - (form.rounder + 2 * form.bias))
    return scale(polynomial(r, EXP2[form.wide]), bitcast(biased, form.unsigned), form)


def expm1(x: Real, form: Format) -> Real:
    # Half the result is computed, since 2**k overflows a little before the result does.
    biased, k, r = split_multiple(clamp(x, -40.0, (form.bias + 1.4) * LN2, form), form.bias - 1, form)
    half_power = power_of_two(biased, form)
    half = fma(small_expm1(fma(k, -LN2_REST[form.wide], r), form), half_power, half_power - 0.5)
    return x if abs(x) < 2.0**-60 else half + half


def unscaled_exp(high: Real, low: Real, form: Format) -> tuple[Real, Bits]:
    """exp(high + low) as the arguments of `scale`. It errs by under half a ULP before the last rounding,
    which is what lets pow and gamma give whole numbers exactly."""
    limit = EXP_LIMIT[form.wide]
    low = low if abs(high) < limit else form.real(0)
    biased, k, r = split_multiple(clamp(high, -limit, limit, form), 2 * form.bias, form)
    r = r + fma(k, -LN2_REST[form.wide], low)
    return fma(fma(polynomial(r, EXPM1[form.wide]), r, 1.0), r, 1.0), bitcast(biased, form.unsigned)


def precise_exp(high: Real, low: Real, form: Format) -> Real:
    value, exponent = unscaled_exp(high, low, form)
    return scale(value, exponent, form)
