"""sin, cos and tan: x = k pi/2 + r with |r| about pi/4 at most, and a polynomial in r."""

from collections.abc import Callable

import numpy as np

from polykern.language.intrinsics import bitcast, fma, mulhi, rarely
from polykern.language.maths.coefficients import COS, SIN, TAN
from polykern.language.maths.formats import FORMATS, Bits, Format, Real, negate_if_odd, polynomial

HALF_PI_PARTS = (
    (1.5707963, 7.5497894e-08, 5.390303e-15),
    (1.5707963267948966, 6.123233995736765e-17, 1.082856673921914e-32),
)
"""All are positive, so that subtracting zero times each keeps the sign of -0.0."""
HUGE_EXPONENT = (18, 40)
"""Three parts of pi/2 are enough up to this power of two."""

TWO_OVER_PI = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1deb"
    "1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b5a0a"
    "6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b6bab",
    16,
)
"""2/pi, times 2**1216."""


def _expansion(form: Format, count: int) -> tuple[Bits, ...]:
    """The words of a quarter of 2/pi times the last place of the least huge number."""
    point = 1216 + 2 + form.fraction - HUGE_EXPONENT[form.wide]
    ends = range(point - form.width, 0, -form.width)[:count]
    return tuple(form.unsigned((TWO_OVER_PI >> end) % (1 << form.width)) for end in ends)


EXPANSIONS = (_expansion(FORMATS[32], 7), _expansion(FORMATS[64], 19))


def _window(start: Bits, form: Format) -> tuple[Bits, Bits, Bits]:
    """Three words of the expansion, from a bit on. Selects find them, as a table would need gathers."""
    words = EXPANSIONS[form.wide]
    for step in (8, 4, 2, 1) if form.wide else (2, 1):
        words = words[step:] if start & (step * form.width) else words[:-step]
    left, right = start & (form.width - 1), ~start & (form.width - 1)
    return (
        words[0] << left | words[1] >> 1 >> right,
        words[1] << left | words[2] >> 1 >> right,
        words[2] << left | words[3] >> 1 >> right,
    )


def _one_point(bits: Bits, form: Format) -> Real:
    """The number from 1 to 2 whose fraction is the low bits of an integer."""
    return bitcast(bits & ((1 << form.fraction) - 1) | form.bias << form.fraction, form.real)


def _reduce_huge(x: Real, form: Format) -> tuple[Real, Bits]:
    """Payne and Hanek's reduction: multiplies by just those bits of 2/pi that decide x 2/pi modulo 4."""
    bits = bitcast(abs(x), form.unsigned)
    top, middle, bottom = _window((bits >> form.fraction) - (form.bias + HUGE_EXPONENT[form.wide]), form)
    mantissa = (bits & ((1 << form.fraction) - 1)) | (1 << form.fraction)
    low = mantissa * middle + mulhi(mantissa, bottom)
    high = mantissa * top + mulhi(mantissa, middle) + form.unsigned(low < mantissa * middle)
    high = high + (1 << (form.width - 3))  # rounds k to nearest
    quadrant = high >> (form.width - 2)
    # The rest of the product, cut into three pieces that floats hold exactly.
    spare = form.width - 2 - form.fraction
    used = form.fraction - spare
    coarse = _one_point(high >> spare, form) - 1.5
    fine = (_one_point(high << used | low >> (form.width - used), form) - 1.0) * 0.5**form.fraction
    finest = _one_point(low << (form.fraction + used - form.width), form) - 1.0
    leading = coarse + fine
    rest = fma(finest, 0.25**form.fraction, fine - (leading - coarse))
    first, second, _ = HALF_PI_PARTS[form.wide]
    r = fma(leading, first, fma(leading, second, rest * first))
    r = fma(x, 0.0, r)  # NaN for an infinite x
    return (-r, form.unsigned(4) - quadrant) if x < 0 else (r, quadrant)


def _periodic(x: Real, finish: Callable[[Real, Bits, Format], Real], form: Format) -> Real:
    """Reduces x, and hands `finish` r and an integer whose low two bits are those of k.

    The usual case comes whole before the branch, so that sin and cos of one argument share it.
    """
    biased = fma(x, 2 / np.pi, form.rounder)
    k = biased - form.rounder
    r = x
    for part in HALF_PI_PARTS[form.wide]:
        r = fma(k, -part, r)
    result = finish(r, bitcast(biased, form.unsigned), form)
    if rarely(abs(x) > 2.0 ** HUGE_EXPONENT[form.wide]):
        r, quadrant = _reduce_huge(x, form)
        result = finish(r, quadrant, form)
    return result


def _is_odd(count: Bits, form: Format) -> Bits:
    return bitcast(count << (form.width - 1), form.signed) < 0


def _sine_and_cosine(r: Real, form: Format) -> tuple[Real, Real]:
    square = r * r
    return polynomial(square, SIN[form.wide]) * r, polynomial(square, COS[form.wide])


def _finish_sin(r: Real, quadrant: Bits, form: Format) -> Real:
    sine, cosine = _sine_and_cosine(r, form)
    return negate_if_odd(cosine if _is_odd(quadrant, form) else sine, quadrant >> 1, form)


def _finish_cos(r: Real, quadrant: Bits, form: Format) -> Real:
    sine, cosine = _sine_and_cosine(r, form)
    return negate_if_odd(sine if _is_odd(quadrant, form) else cosine, (quadrant + 1) >> 1, form)


def _finish_tan(r: Real, quadrant: Bits, form: Format) -> Real:
    square = r * r
    tangent = fma(polynomial(square, TAN[form.wide]) * square, r, r)
    return -1.0 / tangent if _is_odd(quadrant, form) else tangent


def sin(x: Real, form: Format) -> Real:
    return _periodic(x, _finish_sin, form)


def cos(x: Real, form: Format) -> Real:
    return _periodic(x, _finish_cos, form)


def tan(x: Real, form: Format) -> Real:
    return _periodic(x, _finish_tan, form)
