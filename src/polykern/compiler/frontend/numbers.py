"""NumPy 2's rules for the types of numbers: promotion, and conversion with its checks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import narrow_floats
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import (
    BFLOAT16,
    COMPLEX,
    FLOAT16,
    NarrowType,
    is_complex,
    part_types,
    scalar_type,
)
from polykern.compiler.frontend.values import (
    AnyArray,
    Complex,
    Known,
    LargeInt,
    Narrow,
    Number,
    Operand,
    Range,
    Tile,
    Tuple,
    describe,
    is_record,
    weak,
)
from polykern.compiler.ir.types import UNSIGNED
from polykern.spec import FaultKind


class Kind(NamedTuple):
    """The type of a number. A weak uint64 is a `LargeInt`."""

    type: ir.Type
    weak: bool = False

    @property
    def cls(self) -> Any:
        """The class of such numbers."""
        python = {"b": bool, "f": float, "c": complex}.get(self.type.kind, int)
        return python if self.weak else self.type.dtype.type

    def number(self, *parts: ir.Value) -> Operand:
        """The number that these values hold (see `dtypes.part_types`)."""
        if isinstance(self.type, NarrowType):
            return Narrow(self.type, *parts)
        if is_complex(self.type):
            return Complex(parts[0], parts[1], self.weak)
        return weak(*parts) if self.weak else Number(parts[0])


PYTHON_BOOL, PYTHON_INT, LARGE_INT = Kind(ir.BOOL, True), Kind(ir.I64, True), Kind(ir.U64, True)
TOO_LARGE = "a Python int needs more than 64 bits, counting its sign"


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
        case Narrow(type):
            return Kind(type)
        case Complex(real, _, is_weak):
            return Kind(COMPLEX[real.type], is_weak)
        case Known(complex()):
            return Kind(COMPLEX[context.float_type], True)
    return None


def kind_of(context: Context, operand: Operand) -> Kind:
    """The kind of a real number."""
    kind = any_kind_of(context, operand)
    if is_complex(kind.type):
        context.fail(f"expected a real number here, not {describe(operand)}: take its .real, .imag or abs()")
    return kind


def any_kind_of(context: Context, operand: Operand) -> Kind:
    if kind := kind_or_none(context, operand):
        return kind
    hint = ": index it, or use NumPy's function" if isinstance(operand, AnyArray) else ""
    hint = ": take one of its fields" if is_record(operand) else hint
    context.fail(f"expected a number here, not {describe(operand)}{hint}")


def promote(context: Context, kinds: Iterable[Kind]) -> Kind:
    """The kind in which numbers of these kinds are added."""
    return _promote(frozenset(kinds), context.float_type)


@cache
def _promote(kinds: frozenset[Kind], float_type: ir.Type) -> Kind:
    weakest_first = sorted(
        (kind for kind in kinds if kind.weak), key=lambda kind: "biufc".index(kind.type.kind)
    )
    strong = {kind.type for kind in kinds if not kind.weak}
    if not strong:
        return weakest_first[-1]
    # bfloat16 promotes as float16 does, except that neither holds the other.
    type = scalar_type(np.result_type(*((FLOAT16 if t is BFLOAT16 else t).dtype for t in strong)))
    assert type
    if type is FLOAT16 and BFLOAT16 in strong:
        type = ir.F32 if FLOAT16 in strong else BFLOAT16
    python = weakest_first[-1].type if weakest_first else ir.BOOL
    if is_complex(type):
        return Kind(type)
    if is_complex(python):
        return Kind(COMPLEX.get(type, COMPLEX[ir.F32]) if type.is_float else python)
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
    operand = in_full(context, operand)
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


def in_full(context: Context, operand: Operand) -> Operand:
    """A Python int as a `LargeInt`, if `large_integers.defer` has noted that it may pass 2**63 - 1."""
    if isinstance(operand, Number) and operand.weak and operand.value in context.as_large:
        return context.as_large[operand.value].again()
    return operand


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
    """A number as another type, as `astype` converts: integers wrap, and floats saturate.

    For a 16-bit float type, this is the float32 that equals the rounded number.
    """
    builder = context.builder
    if type is ir.BOOL:
        return truth(context, operand)
    if isinstance(type, NarrowType):
        return narrow_floats.widen(builder, Narrow(type, _narrow_bits(context, operand, type)))
    match operand:
        case Narrow():
            return builder.cast(narrow_floats.widen(builder, operand), type)
        case Known(float() as number) if type.is_integer:
            return builder.cast(ir.constant(ir.F64, number), type)
        case Known(int() as number) if type.is_float and math.isinf(ir.F64.wrap(number)):
            return context.checked(ir.constant(type, 0), ir.FALSE, "an int is too large to convert to float")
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
    if operand.weak and type is ir.F32 and value in context.python_floats:
        return ir.nodes.word(ir.F32, value.data.number + 1)  # the host has rounded it already
    return builder.cast(value, type)


def _narrow_bits(context: Context, operand: Operand, type: ir.Type) -> ir.Value:
    builder = context.builder
    match operand:
        case Narrow(own, bits) if own is type:
            return bits
        case Number(value, weak=True) if value in context.python_floats:
            odd = builder.binary("shift_right", ir.nodes.word(ir.U64, value.data.number + 1), 32)
            return narrow_floats.narrow(builder, from_bits(builder, odd, ir.F32), type)
        case Number(value):
            return narrow_floats.narrow(builder, value, type)
        case Known(int() | float() as number):
            return narrow_floats.narrow(builder, ir.constant(ir.F32, type.wrap(number)), type)
        case LargeInt(low, negative):
            signed = narrow_floats.narrow(builder, builder.cast(low, ir.I64), type)
            return builder.select(negative, signed, narrow_floats.narrow(builder, low, type))
    return narrow_floats.narrow(builder, unchecked(context, operand, ir.F32), type)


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
        operand = in_full(context, operand) if type is ir.U64 else operand
        require_fit(context, operand, type)
    return unchecked(context, operand, type)


def parts_of(context: Context, operand: Operand, type: ir.Type) -> list[ir.Value]:
    """The values that hold a number once it is converted to a type."""
    if isinstance(type, NarrowType):
        return [_narrow_bits(context, operand, type)]
    if type is ir.BOOL:
        any_kind_of(context, operand)
        return [truth(context, operand)]
    if not is_complex(type):
        return [convert(context, operand, type)]
    parts: tuple[Operand, Operand] = operand, Known(0)
    if isinstance(operand, Complex):
        parts = Number(operand.real, operand.weak), Number(operand.imag, operand.weak)
    elif isinstance(operand, Known) and isinstance(operand.object, complex):
        parts = Known(operand.object.real), Known(operand.object.imag)
    return [unchecked(context, part, part_types(type)[0]) for part in parts]


def as_kind(context: Context, operand: Operand, kind: Kind) -> Operand:
    return kind.number(*parts_of(context, operand, kind.type))


def rounded(context: Context, value: ir.Value, kind: Kind) -> Operand:
    """The result of an operation in a kind, which for a 16-bit float was computed in float32."""
    return as_kind(context, Number(value), kind)


def to_bits(builder: ir.Builder, value: ir.Value) -> ir.Value:
    """A value as the unsigned integer that it is in memory."""
    type = UNSIGNED[8 * value.type.bytes]
    return builder.cast(value, type) if value.type is ir.BOOL else builder.emit("bitcast", type, (value,))


def from_bits(builder: ir.Builder, bits: ir.Value, type: ir.Type) -> ir.Value:
    """The value in the low bits of an unsigned integer."""
    bits = builder.cast(bits, UNSIGNED[8 * type.bytes])
    return builder.cast(bits, type) if type is ir.BOOL else builder.emit("bitcast", type, (bits,))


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
        case Narrow(_, bits):
            return context.builder.cast(context.builder.and_(bits, 0x7FFF), ir.BOOL)
        case Complex(real, imag):
            return context.builder.or_(*(context.builder.cast(part, ir.BOOL) for part in (real, imag)))
        case Known(object) if (
            object is None or isinstance(object, int | float | complex | str) or callable(object)
        ):
            return ir.constant(ir.BOOL, bool(object))
        case Tuple(items):
            own = context.own_method(operand, "__bool__") or context.own_method(operand, "__len__")
            return truth(context, own) if own else ir.constant(ir.BOOL, bool(items))
    hint = ": test its elements or its length" if isinstance(operand, AnyArray | Range) else ""
    hint = ": use np.where, or reduce it to a number" if isinstance(operand, Tile) else hint
    context.fail(f"{describe(operand)} cannot be used as a condition{hint}")
