"""Arithmetic of Python ints once one of them may pass 2**63 - 1, as the constants of a hash do.

Each overflow check hangs on the result's sign. Masking drops the sign, and with it the check.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context, Deferred
from polykern.compiler.frontend.numbers import TOO_LARGE
from polykern.compiler.frontend.values import Known, LargeInt, Number, Operand, weak
from polykern.compiler.ir.idioms import when
from polykern.compiler.ir.operations import WRAPPING

_SIGN = 1 << 63
_MOST_DEFERRED = 32  # operations in an expression that is computed again
_LEAST_WIDE_CONSTANT = 1 << 16
_PLACES = ("global_id", "group_id", "local_id")


def defer(
    context: Context,
    op: str,
    result: Operand,
    operands: tuple[Operand, Operand],
    again: Callable[[], LargeInt],
) -> None:
    """Shifts and products of Python ints are int64, which is fast. Note how to compute one, and what is made
    of it, with the top bit, in case it meets a uint64. The first form is then unused, and cannot fault.
    """
    values = [operand.value for operand in operands if isinstance(operand, Number)]
    parts = [context.as_large[value] for value in values if value in context.as_large]
    size = 1 + sum(part.size for part in parts)
    grows = op in ("lshift", "mul") or (op in ("add", "or", "xor") and size > 1)
    if grows and size <= _MOST_DEFERRED and isinstance(result, Number) and result.value not in values:
        is_wide = any(part.is_wide for part in parts) or (
            op == "mul" and all(_is_wide(context, o) for o in operands)
        )
        context.as_large[result.value] = Deferred(again, size, is_wide)


def _is_wide(context: Context, factor: Operand) -> bool:
    """Ids, counters and small constants make indices, whose arithmetic the prover must see plainly."""
    if isinstance(factor, Known):
        return bool(abs(factor.object) >= _LEAST_WIDE_CONSTANT)
    return not (
        isinstance(factor, Number) and (factor.value.op in _PLACES or factor.value in context.counters)
    )


def when_small(context: Context, value: ir.Value, bits: int = 62) -> tuple[ir.Value, Callable[[], ir.Value]]:
    """A condition under which a deferred int is at most 2**bits in size, and how to compute it then,
    unchecked. The condition tests only what the int is made from, so ranges usually prove it.
    """
    builder = context.builder
    if value not in context.as_large:
        limit = 1 << max(bits, 0)
        holds = builder.and_(builder.compare("ge", value, -limit), builder.compare("le", value, limit))
        return holds if bits >= 0 else ir.FALSE, lambda: value
    if value.op not in ("exact_add", "exact_mul", "or", "xor"):
        return ir.FALSE, lambda: value
    shares = [bits // 2, bits - bits // 2] if value.op == "exact_mul" else [bits - 1] * 2
    for side, factor in enumerate(value.args):
        if value.op == "exact_mul" and factor.op == "constant":
            shares[side] = min(factor.data.bit_length(), bits)
            shares[1 - side] = bits - shares[side]
    (first, left), (second, right) = map(partial(when_small, context), value.args, shares)
    return builder.and_(first, second), lambda: builder.binary(
        WRAPPING.get(value.op, value.op), left(), right()
    )


def _result(context: Context, low: ir.Value, negative: ir.Value, fits: ir.Value = ir.TRUE) -> LargeInt:
    builder = context.builder
    fits = builder.and_(fits, builder.or_(builder.not_(negative), builder.compare("ge", low, _SIGN)))
    return LargeInt(low, context.checked(negative, fits, TOO_LARGE))


def _negated_if(builder: ir.Builder, condition: ir.Value, value: ir.Value) -> ir.Value:
    return builder.select(condition, builder.unary("neg", value), value)


def magnitude(builder: ir.Builder, number: LargeInt) -> ir.Value:
    return _negated_if(builder, number.negative, number.low)


def never_negative(builder: ir.Builder, number: LargeInt) -> ir.Value:
    """False, in a form that keeps the number's overflow check."""
    return builder.binary("xor", number.negative, number.negative)


def add_or_subtract(context: Context, op: str, left: LargeInt, right: LargeInt) -> LargeInt:
    builder = context.builder
    low = builder.binary(op, left.low, right.low)
    carry = (
        builder.compare("lt", low, left.low) if op == "add" else builder.compare("lt", left.low, right.low)
    )
    left_sign, right_sign, carried = (
        builder.cast(bit, ir.I32) for bit in (left.negative, right.negative, carry)
    )
    high = builder.binary(
        "sub",
        builder.binary(op, ir.constant(ir.I32, 0), builder.binary("sub", carried, right_sign)),
        left_sign,
    )
    fits = builder.compare("below", builder.binary("add", high, 1), 2)
    return _result(context, low, builder.compare("lt", high, 0), fits)


def multiply(context: Context, left: LargeInt, right: LargeInt) -> LargeInt:
    builder = context.builder
    low = builder.binary("mul", left.low, right.low)
    high = builder.binary("mulhi", magnitude(builder, left), magnitude(builder, right))
    negative = builder.and_(builder.binary("xor", left.negative, right.negative), builder.cast(low, ir.BOOL))
    return _result(context, low, negative, builder.compare("eq", high, 0))


def divide(context: Context, left: LargeInt, right: LargeInt) -> tuple[LargeInt, LargeInt]:
    """The floored quotient and the remainder; the divisor is not zero."""
    builder = context.builder
    dividend, divisor = magnitude(builder, left), magnitude(builder, right)
    quotient, rest = (builder.binary(op, dividend, divisor) for op in ("floor_divide", "modulo"))
    differ = builder.binary("xor", left.negative, right.negative)
    rounds = builder.and_(differ, builder.cast(rest, ir.BOOL))
    quotient = builder.binary("add", quotient, builder.cast(rounds, ir.U64))
    rest = builder.select(rounds, builder.binary("sub", divisor, rest), rest)

    def signed(size: ir.Value, negative: ir.Value) -> LargeInt:
        low = _negated_if(builder, negative, size)
        return _result(context, low, builder.and_(negative, builder.cast(size, ir.BOOL)))

    return signed(quotient, differ), signed(rest, right.negative)


def true_quotient(builder: ir.Builder, left: LargeInt, right: LargeInt) -> ir.Value:
    """`left / right` as a float64, rounded once: long division to 62 bits, and one more for all the rest."""
    sizes = magnitude(builder, left), magnitude(builder, right)
    shifts = [builder.unary("clz", size) for size in sizes]
    dividend, divisor = (builder.binary("shift_left", *pair) for pair in zip(sizes, shifts, strict=True))
    initial = [dividend, ir.FALSE, ir.constant(ir.U64, 0), ir.constant(ir.I32, 63)]
    rest, carry, quotient, count = parameters = [ir.Value("merge", value.type) for value in initial]
    end = ir.Scope()
    with builder.nested() as whole:
        with builder.nested(repeats=True) as trip:
            with when(builder, builder.compare("eq", count, 0)):
                is_inexact = builder.or_(carry, builder.cast(rest, ir.BOOL))
                builder.jump(end, [builder.or_(quotient, builder.cast(is_inexact, ir.U64))])
            goes = builder.or_(carry, builder.compare("ge", rest, divisor))
            left_over = builder.select(goes, builder.binary("sub", rest, divisor), rest)
            following = [
                builder.binary("shift_left", left_over, 1),
                builder.compare("ge", left_over, _SIGN),
                builder.or_(builder.binary("shift_left", quotient, 1), builder.cast(goes, ir.U64)),
                builder.binary("sub", count, 1),
            ]
        builder.loop(parameters, initial, trip, following)
    (digits,) = builder.close(end, whole, [ir.Value("merge", ir.U64)])
    exponent = builder.binary("add", builder.binary("sub", shifts[1], shifts[0]), 1023 - 62)
    scale = builder.emit("bitcast", ir.F64, (builder.binary("shift_left", exponent, 52),))
    size = builder.binary("mul", builder.cast(digits, ir.F64), scale)
    return _negated_if(builder, builder.binary("xor", left.negative, right.negative), size)


def bitwise(context: Context, op: str, left: LargeInt, right: LargeInt) -> Operand:
    builder = context.builder
    low = builder.binary(op, left.low, right.low)
    if op == "and" and any(n.low.op == "constant" and n.low.data < _SIGN for n in (left, right)):
        return weak(builder.cast(low, ir.I64))
    return _result(context, low, builder.binary(op, left.negative, right.negative))


def power_of_two(context: Context, amount: ir.Value, factor: LargeInt) -> LargeInt:
    """`1 << amount` for an int64 that is not negative; it may overflow if `factor` is zero."""
    builder = context.builder
    small = builder.compare("lt", amount, 64)
    low = builder.select(small, builder.binary("shift_left", 1, builder.cast(amount, ir.U64)), 0)
    zero = builder.and_(builder.compare("eq", factor.low, 0), builder.not_(factor.negative))
    return _result(context, low, ir.FALSE, builder.or_(small, zero))


def shift_right(context: Context, number: LargeInt, amount: ir.Value) -> Operand:
    """`amount` is an int64 that is not negative."""
    builder = context.builder
    signed = builder.binary(
        "shift_right", builder.cast(number.low, ir.I64), builder.binary("min", amount, 63)
    )
    unsigned = builder.binary("shift_right", number.low, builder.cast(amount, ir.U64))
    unsigned = builder.select(builder.compare("lt", amount, 64), unsigned, 0)
    low = builder.select(number.negative, builder.cast(signed, ir.U64), unsigned)
    if amount.op == "constant" and amount.data > 0:
        result = builder.cast(low, ir.I64)
        context.low_bits[result] = builder.cast(unsigned, ir.I64), 64 - amount.data
        return weak(result)
    return LargeInt(low, number.negative)


def compare(builder: ir.Builder, op: str, left: LargeInt, right: LargeInt) -> ir.Value:
    differ = builder.binary("xor", left.negative, right.negative)
    by_sign = {"eq": ir.FALSE, "ne": ir.TRUE}.get(op, left.negative if op[0] == "l" else right.negative)
    return builder.select(differ, by_sign, builder.compare(op, left.low, right.low))
