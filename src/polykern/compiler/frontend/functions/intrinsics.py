"""polykern's own functions: where a work-item is, and operations on bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.functions import math_module
from polykern.compiler.frontend.functions.numpy_scalars import as_dtype
from polykern.compiler.frontend.numbers import Kind, convert, kind_of, known_integer, promote
from polykern.compiler.frontend.values import Number, Operand, Tuple, describe, weak
from polykern.compiler.ir.nodes import global_id, global_size
from polykern.errors import ArgumentValueError
from polykern.language import intrinsics


def _geometry(name: str, context: Context, dimension: Operand | None = None, /) -> Operand:
    rank = context.signature.rank
    if dimension is None:
        return Tuple(tuple(weak(_along(context, name, d)) for d in range(rank)))
    number = known_integer(context, dimension, "the dimension")
    if not 0 <= number < rank:
        context.fail(f"pk.{name}({number}) names no dimension of this launch, whose global size has {rank}")
    return weak(_along(context, name, number))


def _along(context: Context, name: str, dimension: int) -> ir.Value:
    if name.startswith("global"):
        return global_id(dimension) if name == "global_id" else global_size(dimension)
    if context.signature.local_size is None:
        raise ArgumentValueError(
            f"this kernel uses pk.{name}, so its launch needs a local_size that divides the global size\n"
            + context.location().render()
        )
    context.uses_groups = True
    size = ir.constant(ir.I64, context.signature.local_size[dimension])
    if name == "local_size":
        return size
    whole = global_size(dimension) if name == "group_count" else global_id(dimension)
    return context.builder.binary("modulo" if name == "local_id" else "floor_divide", whole, size)


def _bitcast(context: Context, value: Operand, dtype: Operand) -> Operand:
    source, type = kind_of(context, value).type, context.type_of(as_dtype(context, dtype))
    if source.bits != type.bits:
        context.fail(
            f"cannot read the {source.bits} bits of {describe(value)} as {type}, which has {type.bits}"
        )
    return Number(context.builder.emit("bitcast", type, (convert(context, value, source),)))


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


_GEOMETRY = ("global_id", "global_size", "local_id", "local_size", "group_id", "group_count")
HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{getattr(intrinsics, name): partial(_geometry, name) for name in _GEOMETRY},
    intrinsics.bitcast: _bitcast,
    intrinsics.popcount: partial(_count_bits, "popcount"),
    intrinsics.clz: partial(_count_bits, "clz"),
    intrinsics.mulhi: _mulhi,
    intrinsics.fma: lambda context, a, b, c: math_module.apply("fma", context, a, b, c),
    intrinsics.rsqrt: lambda context, value: math_module.apply("rsqrt", context, value),
}
