"""Exact operations on a number's exponent and bits."""

import numpy as np

from polykern.language.intrinsics import bitcast
from polykern.language.maths.formats import Format, Real, scale


def frexp(x: Real, form: Format) -> tuple[Real, np.int32]:
    subnormal = abs(x) < form.tiny
    bits = bitcast(x * 2.0**form.width if subnormal else x, form.unsigned)
    field = bits & ((2 * form.bias + 1) << form.fraction)
    mantissa = bitcast((bits ^ field) | ((form.bias - 1) << form.fraction), form.real)
    offset = np.int32(form.bias - 1 + form.width) if subnormal else np.int32(form.bias - 1)
    return (mantissa, np.int32(field >> form.fraction) - offset) if 0 < abs(x) < np.inf else (x, np.int32(0))


def ldexp(x: Real, count: np.int32, form: Format) -> Real:
    mantissa, exponent = frexp(x, form)
    total = exponent + min(max(count, np.int32(-4 * form.bias)), np.int32(4 * form.bias)) + 2 * form.bias
    # At 2 or more neither factor is zero, so infinities stay.
    return scale(mantissa, form.unsigned(min(max(total, np.int32(2)), np.int32(4 * form.bias))), form)


def nextafter(x: Real, y: Real, form: Format) -> Real:
    bits = bitcast(x, form.signed)
    result = bitcast(bits + 1 if (x < y) == (x > 0) else bits - 1, form.real)
    result = np.copysign(form.real(form.tiny * 0.5**form.fraction), y) if x == 0 else result
    result = y if x == y else result
    return x + y if np.isnan(x) or np.isnan(y) else result
