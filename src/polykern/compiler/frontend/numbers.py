"""NumPy 2's rules for the types of numbers: promotion, and conversion with its checks."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.values import (
    Known,
    LargeInt,
    Number,
    Operand,
    Range,
    Tuple,
    View,
    describe,
    weak,
)
from polykern.compiler.ir.types import from_dtype
from polykern.spec import FaultKind


class Kind(NamedTuple):
    """The type of a number. A weak uint64 is a `LargeInt`."""

    type: ir.Type
    weak: bool = False

    def number(self, value: ir.Value) -> Operand:
        return weak(value) if self.weak else Number(value)


PYTHON_BOOL, PYTHON_INT, LARGE_INT = Kind(ir.BOOL, True), Kind(ir.I64, True), Kind(ir.U64, True)
TOO_LARGE = "a Python int needs more than 64 bits"


def kind_or_none(context: Context, operand: Operand) -> Kind | None:
    match operand:
        case Number(value, is_weak):
            return Kind(value.type, is_weak)
        case Known(bool()):
            return PYTHON_BOOL
        case Known(int() as number):
            return PYTHON_INT if ir.I64.holds(number, number) else LARGE_INT
        case Known(float()):
            return Kind(context.float_type, True)
        case LargeInt():
            return LARGE_INT
    return None


def kind_of(context: Context, operand: Operand) -> Kind:
    if kind := kind_or_none(context, operand):
        return kind
    hint = ": a kernel works on single elements, so index it" if isinstance(operand, View) else ""
    context.fail(f"expected a number here, not {describe(operand)}{hint}")


def promote(context: Context, kinds: Iterable[Kind]) -> Kind:
    """The kind in which numbers of these kinds are added."""
    return _promote(frozenset(kinds), context.float_type)


@cache
def _promote(kinds: frozenset[Kind], float_type: ir.Type) -> Kind:
    weakest_first = sorted(
        (kind for kind in kinds if kind.weak), key=lambda kind: "biuf".index(kind.type.kind)
    )
    strong = [kind.type.dtype for kind in kinds if not kind.weak]
    if not strong:
        return weakest_first[-1]
    type = from_dtype(np.result_type(*strong))
    assert type
    python = weakest_first[-1].type if weakest_first else ir.BOOL
    if python.is_float and not type.is_float:
        return Kind(float_type)
    return Kind(ir.I64 if type is ir.BOOL and python.is_integer else type)


def constant_of(operand: Operand) -> Any:
    """The Python number that an operand is known to equal, or None."""
    match operand:
        case Known(int() | float() as number):
            return number
        case Number(value) if value.op == "constant":
            return value.data
    return None


def as_large(context: Context, operand: Operand) -> LargeInt:
    """Any integer, as a `LargeInt`."""
    if isinstance(operand, LargeInt):
        return operand
    if isinstance(operand, Known):
        if not ir.I64.low <= operand.object <= ir.U64.high:
            context.fail(f"{TOO_LARGE}: only constant expressions may be larger")
        return LargeInt(ir.constant(ir.U64, operand.object), ir.constant(ir.BOOL, operand.object < 0))
    assert isinstance(operand, Number)
    builder, value = context.builder, operand.value
    return LargeInt(
        builder.cast(value, ir.U64), builder.compare("lt", value, 0) if value.type.is_signed else ir.FALSE
    )


def fits(context: Context, operand: Operand, type: ir.Type) -> ir.Value:
    """Whether an integer is a value of an integer type."""
    builder = context.builder
    match operand:
        case Known(number):
            return ir.constant(ir.BOOL, type.holds(number, number))
        case LargeInt(low, negative):
            above = builder.compare("ge", low, type.low) if type.is_signed else ir.FALSE
            return builder.select(negative, above, builder.compare("le", low, type.high))
    assert isinstance(operand, Number)
    value = operand.value
    above = builder.compare("ge", value, type.low) if value.type.low < type.low else ir.TRUE
    return builder.and_(
        above, builder.compare("le", value, type.high) if value.type.high > type.high else ir.TRUE
    )


def unchecked(context: Context, operand: Operand, type: ir.Type) -> ir.Value:
    """A number as another type, as `astype` converts: integers wrap, and floats saturate."""
    builder = context.builder
    if type is ir.BOOL:
        return truth(context, operand)
    match operand:
        case Known(float() as number) if type.is_integer:
            return builder.cast(ir.constant(ir.F64, number), type)
        case Known(int() | float() as number):
            return ir.constant(type, number)
        case LargeInt(low, negative) if type.is_float:
            signed = builder.cast(builder.cast(low, ir.I64), type)
            return builder.select(negative, signed, builder.cast(low, type))
        case LargeInt(low):
            return builder.cast(low, type)
    kind_of(context, operand)
    assert isinstance(operand, Number)
    value = operand.value
    if operand.weak and value.op == "word" and value.type is ir.F64 and type is ir.F32:
        return ir.nodes.word(ir.F32, value.data.number + 1)  # the host has rounded it already
    return builder.cast(value, type)


def out_of_range(operand: Operand, type: ir.Type) -> tuple[str | ir.Value, ...]:
    shown = (
        operand.value
        if isinstance(operand, Number)
        else str(operand.object)
        if isinstance(operand, Known)
        else ""
    )
    return "the integer ", shown, f"{' ' if shown else ''}does not fit in {type}"


def require_fit(context: Context, operand: Operand, type: ir.Type) -> None:
    context.check(fits(context, operand, type), FaultKind.OVERFLOW, *out_of_range(operand, type))


def convert(context: Context, operand: Operand, type: ir.Type) -> ir.Value:
    """A number as another type, as NumPy's constructors convert: a Python int must fit."""
    kind = kind_of(context, operand)
    if kind.weak and kind.type.is_integer and type.is_integer:
        require_fit(context, operand, type)
    return unchecked(context, operand, type)


def as_integer(context: Context, operand: Operand, what: str) -> ir.Value:
    """An integer as int64, as `operator.index` gives it."""
    kind = kind_or_none(context, operand)
    if not kind or not (kind.type.is_integer or kind == PYTHON_BOOL):
        hint = ": use // or int()" if kind and kind.type.is_float else ""
        context.fail(f"{what} must be an integer, not {describe(operand)}{hint}")
    require_fit(context, operand, ir.I64)
    return unchecked(context, operand, ir.I64)


def known_integer(context: Context, operand: Operand, what: str) -> int:
    value = as_integer(context, operand, what)
    if value.op != "constant":
        context.fail(f"{what} must be known when compiling: use a literal, a global or a pk.Const parameter")
    return int(value.data)


def truth(context: Context, operand: Operand) -> ir.Value:
    """What `bool(operand)` gives."""
    match operand:
        case Number(value):
            return context.builder.cast(value, ir.BOOL)
        case LargeInt(low, negative):
            return context.builder.or_(context.builder.cast(low, ir.BOOL), negative)
        case Known(object) if object is None or isinstance(object, int | float | str) or callable(object):
            return ir.constant(ir.BOOL, bool(object))
        case Tuple(items):
            return ir.constant(ir.BOOL, bool(items))
    hint = ": test its elements or its length" if isinstance(operand, View | Range) else ""
    context.fail(f"{describe(operand)} cannot be used as a condition{hint}")
