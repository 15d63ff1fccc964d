"""polykern's own functions of numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from polykern.compiler import ir
from polykern.compiler.frontend import elements, large_integers
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import part_types
from polykern.compiler.frontend.functions import math_module
from polykern.compiler.frontend.functions.numpy_scalars import as_dtype
from polykern.compiler.frontend.numbers import (
    PYTHON_BOOL,
    Kind,
    any_kind_of,
    as_large,
    convert,
    from_bits,
    kind_of,
    parts_of,
    promote,
    to_bits,
    truth,
)
from polykern.compiler.frontend.values import LargeInt, Number, Operand, Tuple, describe, weak
from polykern.compiler.ir.types import UNSIGNED
from polykern.language import intrinsics


def _bitcast(context: Context, value: Operand, dtype: Operand) -> Operand:
    source, type = any_kind_of(context, value).type, context.type_of(as_dtype(context, dtype))
    if source.bits != type.bits:
        context.fail(
            f"cannot read the {source.bits} bits of {describe(value)} as {type}, which has {type.bits}"
        )
    parts = parts_of(context, value, source)
    if source is type:
        return Kind(type).number(*parts)
    bits = elements.joined(context.builder, [to_bits(context.builder, p) for p in parts], UNSIGNED[type.bits])
    pieces = elements.split(context.builder, bits, UNSIGNED[part_types(type)[0].bits])
    return Kind(type).number(*(from_bits(context.builder, piece, part_types(type)[0]) for piece in pieces))


def _halves(context: Context, number: Operand) -> Operand:
    kind, builder = kind_of(context, number), context.builder
    if not (kind.type.is_integer or kind == PYTHON_BOOL):
        context.fail(f"expected an integer here, not {describe(number)}")
    bits = to_bits(
        builder, as_large(context, number).low if kind.type is ir.U64 else convert(context, number, ir.I64)
    )
    if isinstance(number, LargeInt):
        bits = builder.or_(bits, builder.cast(large_integers.never_negative(builder, number), ir.U64))
    return Tuple(tuple(map(Number, elements.split(builder, bits, ir.U32))))


def _integers(context: Context, *operands: Operand) -> tuple[Kind, tuple[ir.Value, ...]]:
    kind = promote(context, [kind_of(context, operand) for operand in operands])
    if not kind.type.is_integer:
        context.fail(f"expected integers of one kind here, not {' and '.join(map(describe, operands))}")
    return kind, tuple(convert(context, operand, kind.type) for operand in operands)


def _count_bits(op: str, context: Context, value: Operand) -> Operand:
    return weak(context.builder.cast(context.builder.unary(op, *_integers(context, value)[1]), ir.I64))


def _mulhi(context: Context, a: Operand, b: Operand) -> Operand:
    kind, values = _integers(context, a, b)
    high = context.builder.binary("mulhi", *values)
    return Number(high) if kind.type is ir.U64 else kind.number(high)


HANDLERS: dict[Any, Callable[..., Operand]] = {
    intrinsics.bitcast: _bitcast,
    intrinsics.halves: _halves,
    intrinsics.popcount: partial(_count_bits, "popcount"),
    intrinsics.clz: partial(_count_bits, "clz"),
    intrinsics.mulhi: _mulhi,
    intrinsics.rarely: lambda context, condition: weak(
        context.builder.unary("rarely", truth(context, condition))
    ),
    intrinsics.fma: lambda context, a, b, c: math_module.apply("fma", context, a, b, c),
    intrinsics.rsqrt: lambda context, value: math_module.apply("rsqrt", context, value),
}
