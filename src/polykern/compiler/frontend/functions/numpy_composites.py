"""NumPy's scalar functions that are no ufuncs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import complex_numbers, prelude
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import BFLOAT16, is_complex
from polykern.compiler.frontend.functions.numpy_scalars import ufunc
from polykern.compiler.frontend.numbers import (
    PYTHON_INT,
    Kind,
    any_kind_of,
    as_kind,
    kind_of,
    known_integer,
    parts_of,
    promote,
    truth,
    unchecked,
)
from polykern.compiler.frontend.values import NONE, ZERO, Known, Number, Operand, describe, is_none

MOST_DIGITS = 22  # the last power of ten that a float64 holds exactly
_NO, _RELATIVE, _ABSOLUTE = Known(False), Known(1e-5), Known(1e-8)


def _strong(context: Context, operand: Operand) -> Operand:
    """A number as a NumPy scalar."""
    return as_kind(context, operand, Kind(any_kind_of(context, operand).type))


def _clip(context: Context, a: Operand, a_min: Operand, a_max: Operand) -> Operand:
    """Python ints beyond an integer's type limit nothing, as in NumPy."""
    type, result = kind_of(context, a).type, _strong(context, a)
    if type is BFLOAT16 and not (is_none(a_min) or is_none(a_max)):  # ml_dtypes has no clip of its own
        result = as_kind(context, a, Kind(ir.F32))
    for name, limit, inner in ("maximum", a_min, "max"), ("minimum", a_max, "min"):
        if is_none(limit):
            continue
        if type.is_integer and kind_of(context, limit) == PYTHON_INT:
            end = max(type.low, ir.I64.low) if inner == "max" else min(type.high, ir.I64.high)
            limit = PYTHON_INT.number(context.builder.binary(inner, unchecked(context, limit, ir.I64), end))
        result = ufunc(name, context, result, limit)
    return result


def _where(context: Context, condition: Operand, x: Operand, y: Operand, /) -> Operand:
    type, test = promote(context, (any_kind_of(context, o) for o in (x, y))).type, truth(context, condition)
    pairs = zip(parts_of(context, x, type), parts_of(context, y, type), strict=True)
    return Kind(type).number(*(context.builder.select(test, *pair) for pair in pairs))


def digits_of(context: Context, operand: Operand, most: int = MOST_DIGITS) -> int:
    digits = known_integer(context, operand, "the number of digits")
    if abs(digits) > most:
        context.fail(f"this number can be rounded to at most {most} digits, on either side of the point")
    return digits


def round_to(context: Context, a: Operand, decimals: Operand = ZERO) -> Operand:
    digits, kind = digits_of(context, decimals), any_kind_of(context, a)
    if is_complex(kind.type):
        parts = (round_to(context, complex_numbers.part(context, a, n), decimals) for n in ("real", "imag"))
        return complex_numbers.construct(context, Kind(kind.type), *parts)
    if kind.type.is_float:
        return context.call(prelude.round_by_scaling, _strong(context, a), Known(digits))
    if digits < 0:
        context.fail(f"NumPy rounds {describe(a)} by way of a float, inexactly: use round(int(x), {digits})")
    return _strong(context, a)


def _angle(context: Context, z: Operand, deg: Operand = _NO) -> Operand:
    parts = (complex_numbers.part(context, _strong(context, z), name) for name in ("imag", "real"))
    radians = ufunc("arctan2", context, *parts)
    return context.call(prelude.in_degrees_if, radians, deg)


def _isclose(
    context: Context,
    a: Operand,
    b: Operand,
    rtol: Operand = _RELATIVE,
    atol: Operand = _ABSOLUTE,
    equal_nan: Operand = _NO,
) -> Operand:
    if (kind := any_kind_of(context, b)).type.kind not in "fc":
        b = as_kind(context, b, Kind(context.float_type, kind.weak))
    return Number(truth(context, context.call(prelude.is_close_to, a, b, rtol, atol, equal_nan)))


def _nan_to_num(
    context: Context, x: Operand, *, nan: Operand = ZERO, posinf: Operand = NONE, neginf: Operand = NONE
) -> Operand:
    kind = Kind(kind_of(context, x).type)
    if not kind.type.is_float:
        return _strong(context, x)
    if kind.type is BFLOAT16:
        context.fail("np.nan_to_num() leaves a bfloat16 as it is: convert it to float32 first")
    infinity = as_kind(context, Known(np.inf), kind)
    largest = ufunc("nextafter", context, infinity, ZERO)
    ends = (largest, posinf), (ufunc("negative", context, largest), neginf)
    replacements = (as_kind(context, usual if is_none(o) else o, kind) for usual, o in ((ZERO, nan), *ends))
    return context.call(prelude.replace_specials, _strong(context, x), *replacements)


def _is_infinity(sign: float, context: Context, x: Operand) -> Operand:
    kind_of(context, x)
    return ufunc("equal", context, x, Known(sign * np.inf))


def _part(name: str, context: Context, val: Operand) -> Operand:
    return complex_numbers.part(context, val, name)


HANDLERS: dict[Any, Callable[..., Operand]] = {
    np.angle: _angle,
    np.around: round_to,
    np.clip: _clip,
    np.imag: partial(_part, "imag"),
    np.isclose: _isclose,
    np.isneginf: partial(_is_infinity, -1),
    np.isposinf: partial(_is_infinity, 1),
    np.nan_to_num: _nan_to_num,
    np.real: partial(_part, "real"),
    np.round: round_to,
    np.sinc: lambda context, x: context.call(prelude.sinc, _strong(context, x)),
    np.where: _where,
}
