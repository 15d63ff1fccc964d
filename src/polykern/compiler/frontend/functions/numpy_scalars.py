"""NumPy's scalar types and its ufuncs. NumPy itself says in which type each call computes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import arithmetic, complex_numbers, prelude
from polykern.compiler.frontend.comparisons import compare
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import COMPLEX, is_complex, part_types
from polykern.compiler.frontend.functions import float_functions
from polykern.compiler.frontend.numbers import (
    Kind,
    any_kind_of,
    as_integer,
    as_kind,
    rounded,
    truth,
    unchecked,
)
from polykern.compiler.frontend.values import ZERO, Complex, Known, Number, Operand, Tuple, describe
from polykern.compiler.signature import named_dtype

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
    "spacing": prelude.spacing,
    "gcd": prelude.greatest_common_divisor,
    "lcm": prelude.least_common_multiple,
}
_OTHERS = """
    square sign reciprocal divmod modf frexp conjugate bitwise_count
    logical_and logical_or logical_xor logical_not
"""
_ON_COMPLEX = (*complex_numbers.FUNCTIONS, "isnan", "isinf", "isfinite")


def as_dtype(context: Context, operand: Operand) -> np.dtype[Any]:
    try:
        if isinstance(operand, Known) and operand.object is not None:
            return named_dtype(operand.object)
    except TypeError:
        pass
    context.fail(f"expected a dtype such as np.float32 here, not {describe(operand)}")


def _construct(cls: type, context: Context, real: Operand = ZERO, imag: Operand | None = None, /) -> Operand:
    try:
        kind = Kind(context.type_of(np.dtype(cls)))
    except TypeError:
        context.fail(f"np.{cls.__name__} is abstract: use a type such as np.float32")
    if imag is not None and not is_complex(kind.type):
        context.fail(f"{kind.type}() takes one number")
    return complex_numbers.construct(context, kind, real, imag)


@cache
def _loop(function: np.ufunc, kinds: tuple[Kind, ...], float_type: ir.Type) -> tuple[np.dtype[Any], ...]:
    """The dtypes to which NumPy converts the operands."""
    python = {"b": np.dtype(bool), "f": float, "c": complex}
    given: list[Any] = [python.get(kind.type.kind, int) if kind.weak else kind.type.dtype for kind in kinds]
    dtypes = function.resolve_dtypes((*given, *[None] * function.nout))[: function.nin]
    if any(not kind.weak and ir.F64 in part_types(kind.type) for kind in kinds):
        return dtypes
    narrowed = {"float64": float_type, "complex128": COMPLEX[float_type]}
    return tuple(narrowed[dtype.name].dtype if dtype.name in narrowed else dtype for dtype in dtypes)


def ufunc(name: str, context: Context, /, *operands: Operand) -> Operand:
    function = getattr(np, name)
    if len(operands) != function.nin:
        context.fail(f"np.{name}() takes {function.nin} numbers in a kernel, not {len(operands)}")
    builder, kinds = context.builder, tuple(any_kind_of(context, operand) for operand in operands)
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
    loop = [Kind(context.type_of(dtype)) for dtype in dtypes]
    numbers = [as_kind(context, *pair) for pair in zip(operands, loop, strict=True)]
    result = _of_any(context, name, loop[0], *numbers) or _of_one_kind(context, name, loop[0], *numbers)
    return result or context.fail(f"np.{name}() of {describe(numbers[0])} is not supported in kernels")


def _of_any(context: Context, name: str, kind: Kind, *numbers: Operand) -> Operand | None:
    first = numbers[0]
    if name in _OPERATORS:
        return arithmetic.binary(context, _OPERATORS[name], *numbers)
    if name in _UNARY_OPERATORS:
        return arithmetic.unary(context, _UNARY_OPERATORS[name], first)
    match name:
        case "square":
            return arithmetic.binary(context, "mul", first, first)
        case "conjugate":
            return complex_numbers.conjugate(context, first)
        case "reciprocal" if kind.type.kind in "fc":
            return arithmetic.binary(context, "truediv", Known(1), first)
    return None


def _of_one_kind(context: Context, name: str, kind: Kind, *numbers: Operand) -> Operand | None:
    builder, first, type = context.builder, numbers[0], kind.type
    if isinstance(first, Complex):
        return complex_numbers.apply(context, name, first) if name in _ON_COMPLEX else None
    if name in ("minimum", "maximum", "fmin", "fmax") and type.is_integer:
        values = (unchecked(context, number, type) for number in numbers)
        return Number(builder.binary("min" if "min" in name else "max", *values))
    if name in _IN_PRELUDE:
        return as_kind(context, context.call(_IN_PRELUDE[name], *numbers), kind)
    if name in _FLOAT_FUNCTIONS and type.is_float:
        return float_functions.apply(context, _FLOAT_FUNCTIONS[name], kind, *numbers)
    match name:
        case "floor" | "ceil" | "trunc":
            return first
        case "isnan" | "isinf" | "isfinite":
            return Number(ir.constant(ir.BOOL, name == "isfinite"))
        case "fmod":
            return context.call(prelude.truncated_remainder, *numbers)
        case "sign":
            return context.call(prelude.sign, first, as_kind(context, Known(1), kind))
        case "divmod":
            return Tuple(tuple(arithmetic.binary(context, op, *numbers) for op in ("floordiv", "mod")))
        case "modf" | "frexp":
            results = getattr(float_functions, name)(context, unchecked(context, first, type))
            return Tuple(tuple(rounded(context, r, kind) if r.type.is_float else Number(r) for r in results))
        case "bitwise_count":
            size = unchecked(context, arithmetic.unary(context, "abs", first), type)
            return Number(builder.cast(builder.unary("popcount", size), ir.types.UNSIGNED[8]))
    return None


def _ldexp(context: Context, x: Operand, exponent: Operand, /) -> Operand:
    kind, power = (
        any_kind_of(context, ufunc("fabs", context, x)),
        as_integer(context, exponent, "the exponent"),
    )
    return rounded(context, float_functions.ldexp(context, unchecked(context, x, kind.type), power), kind)


def _describe_dtype(function: Callable[[Any], object], context: Context, dtype: Operand, /) -> Operand:
    try:
        return Known(function(as_dtype(context, dtype)))
    except ValueError as error:
        context.fail(str(error))


def is_scalar_class(object: object) -> bool:
    return isinstance(object, type) and issubclass(object, np.generic)


def class_handler(cls: type) -> Callable[..., Operand] | None:
    """For NumPy's classes and those of ml_dtypes, which is not imported until a kernel needs it."""
    if is_scalar_class(cls):
        return partial(_construct, cls)
    describes = issubclass(cls, np.dtype | np.finfo | np.iinfo) or cls.__module__.startswith("ml_dtypes")
    return partial(_describe_dtype, cls) if describes else None


_UFUNCS = [*_FLOAT_FUNCTIONS, *_OPERATORS, *_UNARY_OPERATORS, *_COMPARISONS, *_IN_PRELUDE, *_OTHERS.split()]
HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{getattr(np, name): partial(ufunc, name) for name in _UFUNCS},
    np.ldexp: _ldexp,
}
