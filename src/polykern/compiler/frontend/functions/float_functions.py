"""The functions of floats that `math` and NumPy share, by their names in C."""

from __future__ import annotations

import math

from polykern.compiler import ir
from polykern.compiler.frontend import arithmetic, prelude
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import FLOAT16, NarrowType
from polykern.compiler.frontend.numbers import Kind, as_kind, rounded, unchecked
from polykern.compiler.frontend.values import Number, Operand

_INSTRUCTIONS = {
    "fabs": "abs",
    **{name: name for name in ("floor", "ceil", "trunc", "rint", "copysign", "fma")},
}
_SCALES = {"degrees": 180 / math.pi, "radians": math.pi / 180}


def apply(context: Context, name: str, kind: Kind, *operands: Operand) -> Operand:
    """A function of numbers that are converted to a kind of float. It gives that kind, or a NumPy bool."""
    if isinstance(kind.type, NarrowType) and name in ("nextafter", "fma"):
        numbers = [as_kind(context, operand, kind) for operand in operands]
        if name == "nextafter":
            return context.call(prelude.next_narrow, *numbers)
        exact = Kind(ir.F32 if kind.type is FLOAT16 else ir.F64)  # holds any product
        return as_kind(
            context, context.call(prelude.fma_to_odd, *(as_kind(context, n, exact) for n in numbers)), kind
        )
    result = _compute(context, name, *(unchecked(context, operand, kind.type) for operand in operands))
    return Number(result) if result.type is ir.BOOL else rounded(context, result, kind)


def _compute(context: Context, name: str, *values: ir.Value) -> ir.Value:
    builder, first = context.builder, values[0]
    if name in _INSTRUCTIONS:
        return builder.emit(_INSTRUCTIONS[name], first.type, values)
    if name in _SCALES:
        return builder.binary("mul", first, _SCALES[name])
    match name:
        case "pow":
            return arithmetic.float_power(context, *values)
        case "sqrt":
            return arithmetic.square_root(context, first)
        case "rsqrt":
            return arithmetic.inverse_square_root(context, first)
        case "isnan":
            return builder.compare("ne", first, first)
        case "isinf" | "isfinite":
            return builder.compare("eq" if name == "isinf" else "lt", builder.unary("abs", first), math.inf)
        case "signbit":
            bits = builder.emit("bitcast", ir.types.SIGNED[first.type.bits], (first,))
            return builder.compare("lt", bits, 0)
    return arithmetic.maths(context, name, *values)


def ldexp(context: Context, value: ir.Value, exponent: ir.Value) -> ir.Value:
    """`exponent` is an int64. Past a few thousand, every exponent gives the same."""
    builder = context.builder
    clamped = builder.binary("max", builder.binary("min", exponent, 1 << 20), -(1 << 20))
    return arithmetic.maths(context, "ldexp", value, builder.cast(clamped, ir.I32))


def frexp(context: Context, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    return arithmetic.maths(context, "frexp", value), arithmetic.maths(
        context, "frexp", value, result=1, type=ir.I32
    )


def modf(context: Context, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    builder = context.builder
    whole = builder.unary("trunc", value)
    fraction = builder.select(_compute(context, "isinf", value), 0, builder.binary("sub", value, whole))
    return builder.binary("copysign", fraction, value), whole
