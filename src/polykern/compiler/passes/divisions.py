"""Python's floored division in terms of an unsigned one, using what ranges say of the signs."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.intervals import Interval
from polykern.compiler.ir.types import UNSIGNED


def divide(
    builder: ir.Builder, op: str, dividend: ir.Value, divisor: ir.Value, bounds: list[Interval]
) -> ir.Value:
    """`op` is "floor_divide" or "modulo"; `bounds` are the two operands'."""
    quotient = _floored(builder, dividend, divisor, bounds[0][0] < 0, bounds[1][0] < 0)
    return (
        quotient
        if op == "floor_divide"
        else builder.binary("sub", dividend, builder.binary("mul", quotient, divisor))
    )


def _floored(
    builder: ir.Builder, dividend: ir.Value, divisor: ir.Value, signed_dividend: bool, signed_divisor: bool
) -> ir.Value:
    type = dividend.type

    def unsigned(first: ir.Value, second: ir.Value) -> ir.Value:
        operands = (builder.cast(value, UNSIGNED[type.bits]) for value in (first, second))
        return builder.cast(builder.binary("quotient", *operands), type)

    if signed_divisor:
        size, unit = builder.unary("abs", dividend), builder.unary("abs", divisor)
        whole = unsigned(size, unit)
        is_exact = builder.compare("eq", builder.binary("mul", whole, unit), size)
        negated = builder.select(is_exact, builder.unary("neg", whole), builder.not_(whole))
        return builder.select(
            builder.compare("lt", builder.binary("xor", dividend, divisor), 0), negated, whole
        )
    if signed_dividend:  # for a negative a, a // b is ~(~a // b)
        sign = builder.binary("shift_right", dividend, type.bits - 1)
        return builder.binary("xor", unsigned(builder.binary("xor", dividend, sign), divisor), sign)
    return unsigned(dividend, divisor)
