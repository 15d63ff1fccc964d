"""Comparisons, which are exact between integers of any types and between Python numbers."""

from __future__ import annotations

import operator
from functools import reduce

from polykern.compiler import ir
from polykern.compiler.frontend import complex_numbers, large_integers, prelude
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import is_complex
from polykern.compiler.frontend.numbers import (
    LARGE_INT,
    Kind,
    any_kind_of,
    as_large,
    constant_of,
    kind_of,
    promote,
    truth,
    unchecked,
)
from polykern.compiler.frontend.values import (
    Known,
    LargeInt,
    Number,
    OneOf,
    Operand,
    Range,
    Tuple,
    describe,
    is_none,
    is_passed_record,
    weak,
)
from polykern.compiler.ir.types import SIGNED, UNSIGNED

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


def compare(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    """`op` is "eq", "ne", "lt", "le", "gt" or "ge"."""
    if isinstance(left, Known) and isinstance(right, Known):
        try:
            return Known(bool(getattr(operator, op)(left.object, right.object)))
        except TypeError as error:
            context.fail(str(error))
    if own := _by_own_method(context, op, left, right):
        return own
    if isinstance(left, Tuple) and isinstance(right, Tuple) and not any(map(is_passed_record, (left, right))):
        return weak(_compare_tuples(context, op, left.items, right.items))
    if op in ("eq", "ne") and (is_none(left) or is_none(right)):
        return Known(op == "ne")
    for one, other in (left, right), (right, left):
        if op in ("eq", "ne") and isinstance(one, OneOf) and isinstance(other, Known):
            number = one.strings.index(other.object) if other.object in one.strings else -1
            return weak(context.builder.compare(op, one.choice, number))
    kinds = any_kind_of(context, left), any_kind_of(context, right)
    common = promote(context, kinds)
    if is_complex(common.type):
        return complex_numbers.compare(context, op, left, right)
    if not any(kind.type.is_float for kind in kinds):
        result = _compare_integers(context, op, left, right)
    elif common.weak and not kinds[0].type.is_float:
        result = _compare_int_with_float(context, op, left, unchecked(context, right, common.type))
    elif common.weak and not kinds[1].type.is_float:
        result = _compare_int_with_float(context, _MIRRORED[op], right, unchecked(context, left, common.type))
    else:
        result = context.builder.compare(op, *(unchecked(context, o, common.type) for o in (left, right)))
    return Kind(ir.BOOL, common.weak).number(result)


def _by_own_method(context: Context, op: str, left: Operand, right: Operand) -> Operand | None:
    """The right side's method counts only where the left's cannot: a plain tuple's takes any tuple."""
    own = context.own_method(left, f"__{op}__", right)
    if not own and (
        not isinstance(left, Tuple)
        or (isinstance(right, Tuple) and issubclass(right.cls, left.cls) and right.cls is not left.cls)
    ):
        return context.own_method(right, f"__{_MIRRORED[op]}__", left)
    return own


def bounds_of(context: Context, operand: Operand) -> tuple[int, int]:
    """What an integer's type, or its being constant, says of its value."""
    if (number := constant_of(operand)) is not None:
        return number, number
    kind = kind_of(context, operand)
    return ir.I64.low if kind == LARGE_INT else kind.type.low, kind.type.high


def type_holding(low: int, high: int, *preferred: ir.Type) -> ir.Type | None:
    """The first of the preferred integer types that holds these bounds, or else the narrowest that does."""
    candidates = (*preferred, *SIGNED.values(), UNSIGNED[64])
    return next((type for type in candidates if type.is_integer and type.holds(low, high)), None)


def _compare_integers(context: Context, op: str, left: Operand, right: Operand) -> ir.Value:
    if isinstance(left, Known) and not isinstance(right, Known):
        op, left, right = _MIRRORED[op], right, left
    (left_low, left_high), (right_low, right_high) = bounds_of(context, left), bounds_of(context, right)
    if kind_of(context, left).weak and not isinstance(left, Known) and left_low < 0:
        # Its bounds hold only if it has not overflowed, so the answer must still depend on it.
        if right_low > ir.U64.high:
            op, right = "le" if op in ("lt", "le", "ne") else "gt", Known(ir.U64.high)
        elif right_high < ir.I64.low:
            op, right = "ge" if op in ("gt", "ge", "ne") else "lt", Known(ir.I64.low)
        right_low, right_high = bounds_of(context, right)
    elif left_high < right_low or right_high < left_low:
        return ir.constant(ir.BOOL, getattr(operator, op)(left_low, right_low))
    own = [operand.value.type for operand in (left, right) if isinstance(operand, Number)]
    if type := type_holding(min(left_low, right_low), max(left_high, right_high), *own):
        return context.builder.compare(op, unchecked(context, left, type), unchecked(context, right, type))
    return large_integers.compare(context.builder, op, as_large(context, left), as_large(context, right))


def _compare_int_with_float(context: Context, op: str, integer: Operand, real: ir.Value) -> ir.Value:
    """Rounding the int can only make unequal numbers look equal; those are compared again as integers."""
    builder = context.builder
    rounded = unchecked(context, integer, real.type)
    plain = builder.compare(op, rounded, real)
    low, high = bounds_of(context, integer)
    if real.type.holds(low, high) or (real.op == "constant" and real.type.holds(-abs(real.data) - 1, 0)):
        return plain
    if isinstance(integer, Known):
        tie = ir.constant(ir.BOOL, getattr(operator, op)(integer.object, rounded.data))
        return builder.select(builder.compare("eq", rounded, real), tie, plain)
    negative = builder.compare("lt", real, 0)
    bits = builder.select(
        negative, builder.cast(builder.cast(real, ir.I64), ir.U64), builder.cast(real, ir.U64)
    )
    tie = large_integers.compare(builder, op, as_large(context, integer), LargeInt(bits, negative))
    tie = builder.select(
        builder.compare("ge", real, 2.0**64), ir.constant(ir.BOOL, op in ("lt", "le", "ne")), tie
    )
    doubtful = builder.and_(
        builder.compare("eq", rounded, real), builder.not_(is_small(context, integer, real.type))
    )
    return builder.select(doubtful, tie, plain)


def is_small(context: Context, integer: Operand, type: ir.Type) -> ir.Value:
    """Whether an integer is among those that a float type holds without gaps. Ranges usually prove it."""
    limit = 2**type.precision
    above, under = (
        _compare_integers(context, op, integer, Known(n)) for op, n in (("ge", -limit), ("le", limit))
    )
    return context.builder.and_(above, under)


def _compare_tuples(
    context: Context, op: str, left: tuple[Operand, ...], right: tuple[Operand, ...]
) -> ir.Value:
    """The first pair of items that differ decides, and the lengths do if none does."""
    result = ir.constant(ir.BOOL, getattr(operator, op)(len(left), len(right)))
    for pair in reversed(list(zip(left, right, strict=False))):
        equal = truth(context, compare(context, "eq", *pair))
        result = context.builder.select(equal, result, truth(context, compare(context, op, *pair)))
    return result


def contains(context: Context, container: Operand, item: Operand) -> ir.Value:
    if own := context.own_method(container, "__contains__", item):
        return truth(context, own)
    if isinstance(container, Range) and not kind_of(context, item).type.is_float:
        return truth(
            context, context.call(prelude.is_in_range, context.call(int, item), *map(weak, container))
        )
    if not isinstance(container, Tuple):
        context.fail(f"`in` needs a tuple or an array, not {describe(container)}: compare with < and <=")
    matches = (truth(context, compare(context, "eq", item, member)) for member in container.items)
    return reduce(context.builder.or_, matches, ir.FALSE)
