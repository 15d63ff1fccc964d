"""Where a work-item is, local and private arrays, barriers, and group and sub-group operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from polykern.compiler import ir
from polykern.compiler.frontend import complex_numbers, indexing
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import is_complex
from polykern.compiler.frontend.forms import flatten, rebuild, unify
from polykern.compiler.frontend.functions.numpy_scalars import as_dtype
from polykern.compiler.frontend.numbers import (
    LARGE_INT,
    PYTHON_INT,
    Kind,
    any_kind_of,
    as_integer,
    as_kind,
    convert,
    kind_of,
    known_integer,
    truth,
)
from polykern.compiler.frontend.values import NONE, Known, Operand, Tuple, describe, weak
from polykern.compiler.ir import places
from polykern.errors import ArgumentValueError
from polykern.language import groups, intrinsics
from polykern.language.groups import SUBGROUP_SIZE
from polykern.spec import MAX_ARRAY_DIMENSIONS, FaultKind

MAX_BYTES = {"local": 1 << 20, "private": 32 << 10}  # of all of a kernel's arrays; a device may have less


def _local_size(context: Context, name: str) -> tuple[int, ...]:
    if context.signature.local_size is None:
        raise ArgumentValueError(
            f"this kernel uses pk.{name}, so its launch needs a local_size that divides the global size\n"
            + context.location().render()
        )
    context.uses_groups = True
    return context.signature.local_size


# Geometry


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
        return places.global_id(dimension) if name == "global_id" else places.global_size(dimension)
    size = _local_size(context, name)[dimension]
    if name == "group_count":
        return context.builder.binary("floor_divide", places.global_size(dimension), size)
    if name == "local_size":
        return ir.constant(ir.I64, size)
    return places.local_id(dimension, size) if name == "local_id" else places.group_id(dimension, size)


def _own_index(context: Context, name: str) -> ir.Value:
    return places.local_index(context.builder, _local_size(context, name))


def _subgroup_place(name: str, op: str, context: Context) -> Operand:
    return weak(context.builder.binary(op, _own_index(context, name), SUBGROUP_SIZE))


# Memory


def _new_array(space: str, context: Context, shape: Operand, dtype: Operand) -> Operand:
    name = f"{space}_array"
    if space == "local":
        _local_size(context, name)
    lengths = shape.items if isinstance(shape, Tuple) else (shape,)
    extents = [known_integer(context, length, f"the shape of a {space} array") for length in lengths]
    if min(extents, default=0) < 0 or len(extents) > MAX_ARRAY_DIMENSIONS:
        context.fail(
            f"{tuple(extents)} is no shape: it needs at most {MAX_ARRAY_DIMENSIONS} lengths, none negative"
        )
    element = as_dtype(context, dtype)
    if (size := math.prod(extents) * element.itemsize) > MAX_BYTES[space]:
        context.fail(f"this array takes {size} bytes, and the limit of {space} memory is {MAX_BYTES[space]}")

    def allocate(type: ir.Type, length: int) -> ir.Buffer:
        label = f"pk.{name}() of line {context.location().line}"
        buffer = ir.Buffer(label, type, space=space, length=length)
        context.located("allocate", ir.VOID, (), buffer)
        return buffer

    return indexing.new_array(context, element, extents, allocate)


def _barrier(context: Context) -> Operand:
    _local_size(context, "barrier")
    context.located("barrier", ir.VOID, ())
    return NONE


def _fence(context: Context) -> Operand:
    context.builder.emit("fence", ir.VOID, ())
    return NONE


# Group and sub-group operations


def _combine(scope: str, name: str, context: Context, value: Operand) -> Operand:
    """`scope` is "group" or "subgroup"."""
    size = math.prod(_local_size(context, f"{scope}_{name}"))
    op = f"{scope}_{'scan' if name == 'scan' else 'reduce'}"
    if name in ("any", "all"):
        flag = context.builder.cast(truth(context, value), ir.I32)
        combined = context.located(op, ir.I32, (flag,), "max" if name == "any" else "min")
        return weak(context.builder.cast(combined, ir.BOOL))
    if (is_sum := name in ("sum", "scan")) and is_complex((kind := any_kind_of(context, value)).type):
        parts = (complex_numbers.part(context, value, part) for part in ("real", "imag"))
        return complex_numbers.construct(context, kind, *(_combine(scope, name, context, p) for p in parts))
    kind = kind_of(context, value)
    kind = PYTHON_INT if kind == LARGE_INT else kind
    wide = kind.type if kind.type.bits >= 32 else {"u": ir.U32, "f": ir.F32}.get(kind.type.kind, ir.I32)
    operand = convert(context, value, wide)
    if is_sum and kind == PYTHON_INT:
        limit = ir.I64.high // size
        fits = context.builder.and_(
            *(context.builder.compare(*pair) for pair in (("le", operand, limit), ("ge", operand, -limit)))
        )
        context.check(
            fits, FaultKind.OVERFLOW, f"a sum of {size} Python ints like ", operand, " could pass 64 bits"
        )
    result = context.located(op, wide, (operand,), "add" if is_sum else name)
    if wide is kind.type:
        return kind.number(result)
    return Kind(wide).number(result) if is_sum else as_kind(context, Kind(wide).number(result), kind)


def _fetch(context: Context, op: str, value: Operand, source: ir.Value) -> Operand:
    """Another work-item's number, or tuple of them."""
    if isinstance(value, Tuple):
        return Tuple(tuple(_fetch(context, op, item, source) for item in value.items), value.cls)
    any_kind_of(context, value)
    form, builder = unify(context, [value], may_change=True), context.builder
    fetched = []
    for part in flatten(context, form, value):
        bits = (
            part
            if part.type is ir.BOOL
            else builder.emit("bitcast", ir.types.UNSIGNED[part.type.bits], (part,))
        )
        word = builder.cast(bits, ir.U64 if part.type.bits == 64 else ir.U32)
        word = builder.cast(context.located(op, word.type, (word, source)), bits.type)
        fetched.append(word if part.type is ir.BOOL else builder.emit("bitcast", part.type, (word,)))
    return rebuild(form, iter(fetched))


def _group_broadcast(context: Context, value: Operand, local_index: Operand) -> Operand:
    shape, builder = _local_size(context, "group_broadcast"), context.builder
    indices = local_index.items if isinstance(local_index, Tuple) else (local_index,)
    if isinstance(local_index, Tuple) and len(indices) != len(shape):
        context.fail(
            f"a local id of this launch has {len(shape)} entries, so it cannot be {describe(local_index)}"
        )
    source = ir.constant(ir.I64, 0)
    for index, length in zip(indices, shape if len(indices) > 1 else (math.prod(shape),), strict=True):
        position = as_integer(context, index, "a local index")
        message = "local index ", position, f" is out of bounds for a group of {length}"
        context.check(builder.compare("below", position, length), FaultKind.INDEX, *message)
        source = builder.binary("exact_add", builder.binary("exact_mul", source, length), position)
    return _fetch(context, "group_broadcast", value, source)


def _shuffle(name: str, context: Context, value: Operand, operand: Operand) -> Operand:
    builder, size = context.builder, math.prod(_local_size(context, f"subgroup_{name}"))
    own, number = _own_index(context, name), as_integer(context, operand, "a lane or a distance")
    start = builder.and_(own, -SUBGROUP_SIZE)
    lanes = builder.binary("min", builder.binary("sub", size, start), SUBGROUP_SIZE)
    if op := {"shuffle_up": "sub", "shuffle_down": "add", "shuffle_xor": "xor"}.get(name):
        lane = builder.binary(op, builder.and_(own, SUBGROUP_SIZE - 1), number)
        source = builder.select(builder.compare("below", lane, lanes), builder.binary(op, own, number), own)
    else:
        message = "lane ", number, " is out of bounds for a sub-group of ", lanes
        context.check(builder.compare("below", number, lanes), FaultKind.INDEX, *message)
        source = builder.binary("add", start, number)
    return _fetch(context, "shuffle", value, source)


_GEOMETRY = ("global_id", "global_size", "local_id", "local_size", "group_id", "group_count")
HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{getattr(intrinsics, name): partial(_geometry, name) for name in _GEOMETRY},
    **{
        getattr(groups, f"{scope}_{name}"): partial(_combine, scope, name)
        for scope in ("group", "subgroup")
        for name in ("sum", "min", "max", "any", "all", "scan")
    },
    groups.local_array: partial(_new_array, "local"),
    groups.private_array: partial(_new_array, "private"),
    groups.barrier: _barrier,
    groups.fence: _fence,
    groups.group_broadcast: _group_broadcast,
    groups.subgroup_size: lambda context: Known(SUBGROUP_SIZE),
    groups.subgroup_id: partial(_subgroup_place, "subgroup_id", "floor_divide"),
    groups.subgroup_local_id: partial(_subgroup_place, "subgroup_local_id", "modulo"),
    groups.subgroup_broadcast: lambda context, value, lane: _shuffle("broadcast", context, value, lane),
    groups.subgroup_shuffle: lambda context, value, lane: _shuffle("shuffle", context, value, lane),
    groups.subgroup_shuffle_up: lambda context, value, distance: _shuffle(
        "shuffle_up", context, value, distance
    ),
    groups.subgroup_shuffle_down: lambda context, value, distance: _shuffle(
        "shuffle_down", context, value, distance
    ),
    groups.subgroup_shuffle_xor: lambda context, value, mask: _shuffle("shuffle_xor", context, value, mask),
}
