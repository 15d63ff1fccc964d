"""NumPy's scalar types and functions. NumPy itself says in which type each call computes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import arithmetic, prelude
from polykern.compiler.frontend.comparisons import compare
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.functions import float_functions
from polykern.compiler.frontend.numbers import Kind, as_integer, convert, kind_of, promote, truth, unchecked
from polykern.compiler.frontend.values import ZERO, Known, Number, Operand, Tuple, describe

_SAME_NAME = """
    sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs rint floor ceil trunc
    degrees radians isnan isinf isfinite signbit copysign hypot nextafter logaddexp logaddexp2 fmod
"""
_FLOAT_FUNCTIONS = {
    **{name: name for name in _SAME_NAME.split()},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "deg2rad": "radians",
    "rad2deg": "degrees",
    "float_power": "pow",
}
_OPERATORS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"},
    **{"remainder": "mod", "power": "pow", "left_shift": "lshift", "right_shift": "rshift"},
    **{f"bitwise_{op}": op for op in ("and", "or", "xor")},
}
_UNARY_OPERATORS = {"negative": "neg", "positive": "pos", "invert": "invert", "absolute": "abs"}
_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_IN_PRELUDE = {
    **{name: getattr(prelude, name) for name in ("minimum", "maximum", "fmin", "fmax", "heaviside")},
    "gcd": prelude.greatest_common_divisor,
    "lcm": prelude.least_common_multiple,
}
_OTHERS = (
    "square sign reciprocal divmod modf frexp logical_and logical_or logical_xor logical_not bitwise_count"
)


def as_dtype(context: Context, operand: Operand) -> np.dtype[Any]:
    try:
        if isinstance(operand, Known) and operand.object is not None:
            return cast(np.dtype[Any], np.dtype(operand.object))
    except TypeError:
        pass
    context.fail(f"expected a dtype such as np.float32 here, not {describe(operand)}")


def _construct(dtype: np.dtype[Any], context: Context, number: Operand = ZERO, /) -> Operand:
    return Number(convert(context, number, context.type_of(dtype)))


@cache
def _loop(function: np.ufunc, kinds: tuple[Kind, ...], float_type: ir.Type) -> tuple[np.dtype[Any], ...]:
    """The dtypes to which NumPy converts the operands."""
    python = {"b": np.dtype(bool), "f": float}
    given: list[Any] = [python.get(kind.type.kind, int) if kind.weak else kind.type.dtype for kind in kinds]
    dtypes = function.resolve_dtypes((*given, *[None] * function.nout))[: function.nin]
    if any(not kind.weak and kind.type is ir.F64 for kind in kinds):
        return dtypes
    return tuple(float_type.dtype if dtype == np.float64 else dtype for dtype in dtypes)


def _ufunc(name: str, context: Context, /, *operands: Operand) -> Operand:
    function = getattr(np, name)
    if len(operands) != function.nin:
        context.fail(f"np.{name}() takes {function.nin} numbers in a kernel, not {len(operands)}")
    builder, kinds = context.builder, tuple(kind_of(context, operand) for operand in operands)
    if name in _COMPARISONS:
        return Number(truth(context, compare(context, _COMPARISONS[name], *operands)))
    if name.startswith("logical_"):
        return Number(
            builder.emit(name.removeprefix("logical_"), ir.BOOL, tuple(truth(context, o) for o in operands))
        )
    try:
        dtypes = _loop(function, kinds, context.float_type)
    except TypeError:
        context.fail(f"np.{name}() does not take {' and '.join(map(describe, operands))}")
    types = [
        context.type_of(dtype, f"the result of np.{name}() on {describe(operands[0])}") for dtype in dtypes
    ]
    return _apply(
        context, name, *(Number(convert(context, *pair)) for pair in zip(operands, types, strict=True))
    )


def _apply(context: Context, name: str, *numbers: Number) -> Operand:
    first, type = numbers[0], numbers[0].value.type
    if name in _OPERATORS:
        return arithmetic.binary(context, _OPERATORS[name], *numbers)
    if name in _UNARY_OPERATORS:
        return arithmetic.unary(context, _UNARY_OPERATORS[name], first)
    if name in ("minimum", "maximum", "fmin", "fmax") and type.is_integer:
        return Number(context.builder.binary("min" if "min" in name else "max", *(n.value for n in numbers)))
    if name in _IN_PRELUDE:
        return Number(unchecked(context, context.call(_IN_PRELUDE[name], *numbers), type))
    if name in _FLOAT_FUNCTIONS and type.is_float:
        return Number(float_functions.apply(context, _FLOAT_FUNCTIONS[name], *(n.value for n in numbers)))
    match name:
        case "floor" | "ceil" | "trunc":
            return first
        case "isnan" | "isinf" | "isfinite":
            return Number(ir.constant(ir.BOOL, name == "isfinite"))
        case "fmod":
            return context.call(prelude.truncated_remainder, *numbers)
        case "square":
            return arithmetic.binary(context, "mul", first, first)
        case "sign":
            return context.call(prelude.sign, first, Number(ir.constant(type, 1)))
        case "reciprocal" if type.is_float:
            return arithmetic.binary(context, "truediv", Known(1), first)
        case "divmod":
            return Tuple(tuple(arithmetic.binary(context, op, *numbers) for op in ("floordiv", "mod")))
        case "modf" | "frexp":
            return Tuple(tuple(map(Number, getattr(float_functions, name)(context, first.value))))
        case "bitwise_count":
            size = unchecked(context, arithmetic.unary(context, "abs", first), type)
            return Number(context.builder.cast(context.builder.unary("popcount", size), ir.types.UNSIGNED[8]))
    context.fail(f"np.{name}() of {describe(first)} is not supported in kernels: convert it to a float")


def _ldexp(context: Context, x: Operand, exponent: Operand, /) -> Operand:
    number = _ufunc("copysign", context, x, x)
    assert isinstance(number, Number)
    return Number(float_functions.ldexp(context, number.value, as_integer(context, exponent, "the exponent")))


def _clip(context: Context, a: Operand, a_min: Operand, a_max: Operand) -> Operand:
    """Python ints beyond an integer's type limit nothing, as in NumPy."""
    kind = kind_of(context, a)
    result: Operand = Number(convert(context, a, kind.type))
    for name, limit, inner in ("maximum", a_min, "max"), ("minimum", a_max, "min"):
        if isinstance(limit, Known) and limit.object is None:
            continue
        if kind.type.is_integer and kind_of(context, limit) == Kind(ir.I64, weak=True):
            end = max(kind.type.low, ir.I64.low) if inner == "max" else min(kind.type.high, ir.I64.high)
            limit = Kind(ir.I64, weak=True).number(
                context.builder.binary(inner, unchecked(context, limit, ir.I64), end)
            )
        result = _ufunc(name, context, result, limit)
    return result


def _where(context: Context, condition: Operand, x: Operand, y: Operand, /) -> Operand:
    type = promote(context, (kind_of(context, x), kind_of(context, y))).type
    return Number(
        context.builder.select(
            truth(context, condition), convert(context, x, type), convert(context, y, type)
        )
    )


def _round(context: Context, a: Operand) -> Operand:
    kind = kind_of(context, a)
    return _ufunc("rint", context, a) if kind.type.is_float else Number(convert(context, a, kind.type))


def _describe_dtype(function: Callable[[Any], object], context: Context, dtype: Operand, /) -> Operand:
    try:
        return Known(function(as_dtype(context, dtype)))
    except ValueError as error:
        context.fail(str(error))


_UFUNCS = [*_FLOAT_FUNCTIONS, *_OPERATORS, *_UNARY_OPERATORS, *_COMPARISONS, *_IN_PRELUDE, *_OTHERS.split()]
HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{np.dtype(code).type: partial(_construct, np.dtype(code)) for code in "?bBhHiIlLqQefdFD"},
    **{getattr(np, name): partial(_ufunc, name) for name in _UFUNCS},
    **{function: partial(_describe_dtype, function) for function in (np.dtype, np.finfo, np.iinfo)},
    np.ldexp: _ldexp,
    np.clip: _clip,
    np.where: _where,
    np.round: _round,
    np.around: _round,
}
