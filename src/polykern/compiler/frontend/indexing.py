"""Subscripts of arrays and tuples: views and bounds checks."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import elements, prelude
from polykern.compiler.frontend.constants import table
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import storage_type
from polykern.compiler.frontend.merging import choose
from polykern.compiler.frontend.numbers import (
    LARGE_INT,
    as_integer,
    constant_of,
    fits,
    kind_or_none,
    known_integer,
    unchecked,
)
from polykern.compiler.frontend.values import (
    NONE,
    AnyArray,
    Known,
    LargeInt,
    Number,
    Operand,
    Slice,
    Tuple,
    View,
    describe,
    is_none,
    is_record,
    weak,
)
from polykern.compiler.printing import Record
from polykern.spec import MAX_ARRAY_DIMENSIONS, FaultKind

_MOST_CHOICES = 8  # a longer tuple of Python numbers is indexed as a table


class Index(NamedTuple):
    """One entry of a subscript. Only a negative literal counts from the end."""

    operand: Operand
    from_end: bool = False


def is_negative_literal(node: ast.expr) -> bool:
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as size)):
            return 0 < size <= ir.I64.high
    return False


def new_array(
    context: Context,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    allocate: Callable[[ir.Type, int], ir.Buffer],
) -> View:
    """A contiguous array in memory that `allocate` gives, for a type and a number of elements."""
    dtype = context.element_dtype(dtype, "this array")
    type = storage_type(dtype)
    return View.contiguous(allocate(type, math.prod(shape) * dtype.itemsize // type.bytes), dtype, shape)


def is_ellipsis(index: Index) -> bool:
    return isinstance(index.operand, Known) and index.operand.object is Ellipsis


def subscript(context: Context, view: View, indices: Sequence[Index]) -> View:
    """The part of an array that a subscript names; an element is a view with no dimensions."""
    match indices:
        case [Index(Known(str() as name))]:
            return elements.field(context, view, name)
        case [Index(operand)] if is_record(view) and kind_or_none(context, operand):
            return _field_at(context, view, known_integer(context, operand, "the number of a field"))
    indices = _with_every_dimension(context, view, indices)
    builder, dimensions = context.builder, zip(view.shape, view.strides, strict=True)
    offset, shape, strides = view.offset, [], []
    conditions: list[ir.Value] = []
    shown: list[str | ir.Value] = []
    for index in indices:
        if is_none(index.operand):
            shape.append(ir.constant(ir.I64, 1))
            strides.append(ir.constant(ir.I64, 0))
            continue
        extent, stride = next(dimensions)
        if isinstance(index.operand, Slice):
            position, length, step = _slice(context, index.operand, extent)
            shape.append(length)
            strides.append(builder.binary("mul", stride, step))
            shown.append(":")
        else:
            position, inside, value = _position(context, index, extent)
            conditions.append(inside)
            shown.append(value)
        offset = builder.binary("add", offset, builder.binary("mul", position, stride))
    if context.options.boundscheck and not context.frame.is_library:
        while shown and isinstance(shown[-1], str) and shown[-1] == ":":
            shown.pop()
        names = " or ".join(buffer.name for buffer in view.buffers)
        array = f"array {names}" if view.is_whole else f"a view of {names}"
        index_text = shown if len(shown) == 1 else _as_tuple(shown)
        message = "index ", *index_text, f" is out of bounds for {array} with shape ", *_as_tuple(view.shape)
        for inside in conditions:
            context.check(inside, FaultKind.INDEX, *message)
    if len(shape) > MAX_ARRAY_DIMENSIONS:
        context.fail(f"an array may have at most {MAX_ARRAY_DIMENSIONS} dimensions")
    return view.part(offset, shape, strides)


def _field_at(context: Context, record: View, position: int) -> View:
    names = record.dtype.names or ()
    if not -len(names) <= position < len(names):
        context.fail(f"{describe(record)} has no field number {position}")
    return elements.field(context, record, names[position])


def _as_tuple(items: Sequence[str | ir.Value]) -> list[str | ir.Value]:
    separated = [piece for item in items for piece in (", ", item)][1:]
    return ["(", *separated, ",)" if len(items) == 1 else ")"]


def _with_every_dimension(context: Context, view: View, indices: Sequence[Index]) -> list[Index]:
    ellipses = [n for n, index in enumerate(indices) if is_ellipsis(index)]
    if len(ellipses) > 1:
        context.fail("an index can have only one ellipsis")
    used = sum(not is_none(index.operand) for index in indices) - len(ellipses)
    if used > len(view.shape):
        context.fail(f"too many indices: {used} for {describe(view)}")
    at = ellipses[0] if ellipses else len(indices)
    return [*indices[:at], *[Index(Slice(NONE, NONE, NONE))] * (len(view.shape) - used), *indices[at + 1 :]]


def _position(context: Context, index: Index, extent: ir.Value) -> tuple[ir.Value, ir.Value, str | ir.Value]:
    """An index as int64, whether it is in bounds, and how a fault shows it."""
    builder, operand = context.builder, index.operand
    kind = kind_or_none(context, operand)
    if not kind or not kind.type.is_integer:
        hint = ": use // or int()" if kind and kind.type.is_float else ": use int()" if kind else ""
        context.fail(f"an index must be an integer or a slice, not {describe(operand)}{hint}")
    value = unchecked(context, operand, ir.I64)
    position = builder.binary("exact_add", extent, value) if index.from_end else value
    inside = builder.compare("below", position, extent)
    if isinstance(operand, LargeInt) and context.options.boundscheck:
        # Past this, the index is an int64, which a fault can show.
        is_signed = fits(context, operand, ir.I64)
        context.check(is_signed, FaultKind.INDEX, "index ", operand.low, " is out of bounds for any array")
    elif kind == LARGE_INT and isinstance(operand, Known):
        inside = ir.FALSE
    shown = operand.value if isinstance(operand, Number) else value
    return position, inside, str(int(operand.object)) if isinstance(operand, Known) else shown


def _slice(context: Context, part: Slice, extent: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The first index, the length and the step of a slice."""
    builder = context.builder
    step = ir.constant(ir.I64, 1) if is_none(part.step) else as_integer(context, part.step, "a slice's step")
    context.check(builder.compare("ne", step, 0), FaultKind.VALUE, "slice step cannot be zero")
    if is_none(part.start) and is_none(part.stop) and constant_of(weak(step)) == 1:
        return ir.constant(ir.I64, 0), extent, step
    backwards = builder.compare("lt", step, 0)
    defaults = (
        builder.select(backwards, builder.binary("exact_sub", extent, 1), 0),
        builder.select(backwards, -1, extent),
    )
    ends: list[Operand] = []
    for given, default in zip(part[:2], defaults, strict=True):
        if is_none(given):
            ends.append(weak(default))
        else:
            end = weak(as_integer(context, given, "a slice's end"))
            ends.append(context.call(prelude.clamp_slice_end, end, weak(extent), weak(backwards)))
    length = context.call(prelude.range_length, *ends, weak(step))
    return unchecked(context, ends[0], ir.I64), unchecked(context, length, ir.I64), step


def size(context: Context, view: AnyArray) -> ir.Value:
    builder = context.builder
    return reduce(lambda a, b: builder.binary("exact_mul", a, b), view.shape, ir.constant(ir.I64, 1))


def tuple_item(context: Context, sequence: Tuple, index: Index) -> Operand:
    items, builder = sequence.items, context.builder
    if isinstance(index.operand, Known) and isinstance(name := index.operand.object, str):
        if name not in (names := sequence.cls.dtype.names or () if issubclass(sequence.cls, Record) else ()):
            context.fail(f"{describe(sequence)} has no field {name!r}")
        return items[names.index(name)]
    if isinstance(index.operand, Slice):
        ends = (
            None if is_none(end) else known_integer(context, end, "a tuple's slice") for end in index.operand
        )
        part = slice(*ends)
        if part.step == 0:
            context.fail("slice step cannot be zero")
        return Tuple(items[part])
    if not items:
        context.fail("an empty tuple cannot be indexed")
    position = as_integer(context, index.operand, "a tuple's index")
    shown = position
    if index.from_end:
        position = builder.binary("add", position, len(items))
    if context.options.boundscheck and not context.frame.is_library:
        inside = builder.compare("below", position, len(items))
        context.check(
            inside, FaultKind.INDEX, "index ", shown, f" is out of bounds for a tuple of {len(items)}"
        )
    if position.op == "constant":
        return items[min(max(position.data, 0), len(items) - 1)]
    kinds = {kind_or_none(context, item) if constant_of(item) is not None else None for item in items}
    if len(items) > _MOST_CHOICES and len(kinds) == 1 and (kind := kinds.pop()) and kind != LARGE_INT:
        content = np.array([constant_of(item) for item in items], kind.type.dtype).tobytes()
        view = table(context, np.frombuffer(content, kind.type.dtype), "tuple")
        element = elements.read(context, elements.row(context, view, position))
        return kind.number(unchecked(context, element, kind.type))
    return _bisect(context, items, position, 0, len(items))


def _bisect(context: Context, items: Sequence[Operand], position: ir.Value, start: int, stop: int) -> Operand:
    if stop - start == 1:
        return items[start]
    middle = (start + stop) // 2
    return choose(
        context,
        context.builder.compare("lt", position, middle),
        lambda: _bisect(context, items, position, start, middle),
        lambda: _bisect(context, items, position, middle, stop),
    )
