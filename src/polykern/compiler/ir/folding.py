"""Constant folding and algebraic identities, applied to each instruction as it is built."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from polykern.compiler.ir.nodes import FALSE, TRUE, Value, constant
from polykern.compiler.ir.operations import WRAPPING
from polykern.compiler.ir.types import BOOL, Type

if TYPE_CHECKING:
    from polykern.compiler.ir.builder import Builder

_ON_PYTHON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "rarely": bool,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "below": lambda a, b: 0 <= a < b,
    "copysign": math.copysign,
}
_ON_NUMPY_FLOATS = {name: getattr(np, name) for name in ("divide", "sqrt", "floor", "ceil", "trunc", "rint")}


def evaluate(op: str, type: Type, args: tuple[Value, ...]) -> Any:
    """The result of an operation on constants, before it is wrapped to its type; None to leave it be."""
    numbers = [arg.data for arg in args]
    if op in _ON_PYTHON_NUMBERS and not (type.is_float and op in ("min", "max")):
        return _ON_PYTHON_NUMBERS[op](*numbers)
    if op in _ON_NUMPY_FLOATS:
        with np.errstate(all="ignore"):
            return _ON_NUMPY_FLOATS[op](*numbers)
    if op == "from_half":
        return np.uint16(numbers[0]).view(np.float16)
    first, last, source = numbers[0], numbers[-1], args[0].type
    match op:
        case "exact_add" | "exact_sub" | "exact_mul":
            exact = _ON_PYTHON_NUMBERS[WRAPPING[op]](first, last)
            return exact if type.holds(exact, exact) else None
        case "to_half":
            with np.errstate(all="ignore"):
                return np.float16(first).view(np.uint16)
        case "to_bfloat16":
            bits = source.bits_of(first)
            return (bits | 1 << 22 if math.isnan(first) else bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        case "saturating_add":
            return min(max(first + last, type.low), type.high)
        case "floor_divide" | "quotient" if last:
            return first // last
        case "modulo" if last:
            return first % last
        case "shift_left":
            return first << last % type.bits
        case "shift_right":
            return first >> last % type.bits
        case "cast" | "to_integer" if source.is_float and type.is_integer:
            return 0 if math.isnan(first) else min(max(first, type.low), type.high)
        case "cast":
            # Rounding a large integer to float64 first could change the float32 that it becomes.
            return (
                source.dtype.type(first).astype(type.dtype) if type.is_float and source.is_integer else first
            )
        case "bitcast" if first == first:
            result = np.array(first, source.dtype).view(type.dtype).item()
            return result if result == result else None
    return None


def simplify(builder: Builder, op: str, type: Type, args: tuple[Value, ...], data: Any) -> Value | None:
    """A simpler value that equals the instruction's, if there is one. A commutative constant comes last."""
    first, last = args[0], args[-1]
    if last.op == "constant" and len(args) == 2 and (found := _with_constant(builder, op, type, first, last)):
        return found
    match op:
        case "tile_transpose" if first.op == op or not first.serial:
            return first.args[0] if first.serial else first
        case "select":
            return _select(builder, *args)
        case "cast" | "bitcast" if first.type is type:
            return first
        case "cast" if first.op == "cast" and _is_exact_cast(first):
            inner = first.args[0]
            if inner.type.is_float == first.type.is_float or type.is_float:
                return builder.cast(inner, type)
        case "cast" if (
            first.op == "cast"
            and _between_integers(first)
            and type.is_integer
            and type.bits <= first.type.bits
        ):
            return builder.cast(first.args[0], type)
        case "not" | "neg" if first.op == op:
            return first.args[0]
        case "not" if first.op in ("eq", "ne"):
            return builder.compare("ne" if first.op == "eq" else "eq", *first.args)
        case "not" if first.op in ("lt", "le") and first.args[0].type.is_integer:
            return builder.compare("le" if first.op == "lt" else "lt", *reversed(first.args))
        case "and" if (
            first.op == last.op == "lt" and first.args[0] is last.args[0] and first.args[0].op == "merge"
        ):
            if first.args[0].type.is_integer:
                return builder.compare(
                    "lt", first.args[0], builder.binary("min", first.args[1], last.args[1])
                )
        case "and" | "or" | "min" | "max" if first is last:
            return first
        case "eq" | "ne" | "lt" | "le" if first is last and not first.type.is_float:
            return constant(BOOL, op in ("eq", "le"))
        case "eq" | "ne" if all(arg.op == "cast" and arg.args[0].type is BOOL for arg in args):
            differ = builder.binary("xor", first.args[0], last.args[0])
            return differ if op == "ne" else builder.not_(differ)
        case "check" if first is TRUE:
            return TRUE
        case "checked" if args[1] is TRUE:
            return first
    return None


def _between_integers(cast: Value) -> bool:
    return cast.type.is_integer and cast.args[0].type.is_integer


def _is_exact_cast(cast: Value) -> bool:
    source = cast.args[0].type
    if source.is_float:
        return cast.type.is_float and cast.type.bits > source.bits
    return cast.type.holds(source.low, source.high)


def _with_constant(builder: Builder, op: str, type: Type, first: Value, last: Value) -> Value | None:
    number = last.data
    if type.is_float:
        if op == "mul" and number == 1:
            return first
        if op == "divide" and abs(math.frexp(number)[0]) == 0.5 and 2.0**-126 <= abs(number) <= 2.0**126:
            return builder.binary("mul", first, 1 / number)
        return None
    ones = type.wrap(-1)
    match WRAPPING.get(op, op):
        case "add" | "sub" | "or" | "xor" | "shift_left" | "shift_right" if number == 0:
            return first
        case "mul" | "floor_divide" if number == 1:
            return first
        case "mul" | "and" if number == 0:
            return last
        case "and" if number == ones:
            return first
        case "or" if number == ones:
            return last
        case "modulo" if number > 0 and number.bit_count() == 1:
            return builder.binary("and", first, number - 1)
        case "floor_divide" if number > 0 and number.bit_count() == 1:
            return builder.binary("shift_right", first, number.bit_length() - 1)
    return None


def _select(builder: Builder, condition: Value, chosen: Value, otherwise: Value) -> Value | None:
    if condition is TRUE or chosen is otherwise:
        return chosen
    if condition is FALSE:
        return otherwise
    if condition.op == "not":
        return builder.select(condition.args[0], otherwise, chosen)
    if chosen.type is BOOL and "constant" in (chosen.op, otherwise.op):
        if chosen.op != "constant":
            condition, chosen, otherwise = builder.not_(condition), otherwise, chosen
        if chosen is TRUE:
            return builder.or_(condition, otherwise)
        return builder.and_(builder.not_(condition), otherwise)
    return None
