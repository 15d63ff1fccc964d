"""Reading and writing the elements of arrays: numbers of every type, rows, and the fields of records."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import prelude
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import fields_of, part_types
from polykern.compiler.frontend.forms import in_units
from polykern.compiler.frontend.merging import choose
from polykern.compiler.frontend.numbers import (
    Kind,
    from_bits,
    kind_of,
    kind_or_none,
    parts_of,
    require_fit,
    to_bits,
)
from polykern.compiler.frontend.values import NONE, AnyArray, Operand, Tile, Tuple, View, describe, is_record
from polykern.compiler.ir.types import UNSIGNED
from polykern.compiler.printing import Record
from polykern.spec import MAX_ARRAY_DIMENSIONS, FaultKind

_MOST_ASSIGNED = 1 << 10  # elements that one assignment to a part of an array may write

# Parts of arrays


def row(context: Context, view: View, position: ir.Value) -> View:
    """`view[position]`, for a position known to be in bounds."""
    builder = context.builder
    offset = builder.binary("add", view.offset, builder.binary("mul", position, view.strides[0]))
    return view.part(offset, view.shape[1:], view.strides[1:])


def require_rows(context: Context, view: AnyArray, count: int) -> None:
    matches = context.builder.compare("eq", view.shape[0], count)
    context.check(matches, FaultKind.VALUE, f"expected an array of length {count}, not ", view.shape[0])


def rows(context: Context, view: View, count: int) -> list[View]:
    """The rows of an array that must have this many."""
    require_rows(context, view, count)
    return [row(context, view, ir.constant(ir.I64, position)) for position in range(count)]


def field(context: Context, view: View, name: str) -> View:
    """`view[name]`."""
    for own, dtype, start in fields_of(view.dtype):
        if own == name:
            return _inside(context, view, dtype, start)
    known = f": its fields are {', '.join(view.dtype.names)}" if view.dtype.names else ""
    context.fail(f"{describe(view)} has no field {name!r}{known}")


def fields(context: Context, view: View) -> list[View]:
    return [_inside(context, view, dtype, start) for _, dtype, start in fields_of(view.dtype)]


def complex_part(context: Context, view: View, name: str) -> View:
    """`view.real` or `view.imag`."""
    if view.dtype.kind != "c":
        if name == "imag" or view.dtype.names:
            context.fail(f"{describe(view)} has no {name} part")
        return view
    part = part_types(context.type_of(view.dtype))[0]
    return _inside(context, view, part.dtype, part.bytes * (name == "imag"))


def _inside(context: Context, view: View, dtype: np.dtype[Any], start: int) -> View:
    """The bytes from `start` on in each element. A sub-array adds its dimensions."""
    base, lengths = dtype.base, dtype.shape
    while base.shape:
        base, lengths = base.base, lengths + base.shape
    if len(view.shape) + len(lengths) > MAX_ARRAY_DIMENSIONS:
        context.fail(f"an array may have at most {MAX_ARRAY_DIMENSIONS} dimensions")
    view = in_units(context, view, math.gcd(view.unit, start, base.itemsize if lengths else 0))
    steps = (math.prod(lengths[d + 1 :]) * base.itemsize // view.unit for d in range(len(lengths)))
    return view.part(
        context.builder.binary("add", view.offset, start // view.unit),
        (*view.shape, *(ir.constant(ir.I64, length) for length in lengths)),
        (*view.strides, *(ir.constant(ir.I64, step) for step in steps)),
    )._replace(dtype=context.element_dtype(base))


# Numbers in memory


def at_element(
    context: Context, view: View, access: Callable[[ir.Buffer, ir.Value], Operand], first: int = 0
) -> Operand:
    """Run code on the buffer that holds a number, and its offset there. Each access is naturally aligned:
    a number that may not be lies in several elements of a narrower buffer."""
    if first < len(view.buffers) - 1:
        return choose(
            context,
            context.builder.compare("eq", view.choice, first),
            lambda: at_element(context, view._replace(buffers=view.buffers[first : first + 1]), access),
            lambda: at_element(context, view, access, first + 1),
        )
    buffer, type = view.buffers[first], part_types(context.type_of(view.dtype))[0]
    if buffer.words:
        size = math.gcd(type.bytes, view.unit)
        buffer = context.buffer_as(buffer, type if size == type.bytes else UNSIGNED[8 * size])
    common = math.gcd(view.unit, buffer.type.bytes)
    offset = context.builder.binary("mul", view.offset, view.unit // common)
    return access(buffer, context.builder.binary("floor_divide", offset, buffer.type.bytes // common))


def _load(context: Context, buffer: ir.Buffer, offset: ir.Value) -> ir.Value:
    if buffer.space == "table" and offset.op == "constant":
        content = np.frombuffer(buffer.content, buffer.type.dtype)
        if 0 <= offset.data < len(content) and content[offset.data] == content[offset.data]:
            return ir.constant(buffer.type, content[offset.data])
    return context.located("load", buffer.type, (offset,), buffer)


def _load_number(context: Context, type: ir.Type, buffer: ir.Buffer, offset: ir.Value) -> Operand:
    builder, count = context.builder, type.bytes // buffer.type.bytes
    pieces = [_load(context, buffer, builder.binary("add", offset, n)) for n in range(count)]
    types = part_types(type)
    each = count // len(types)
    return Kind(type).number(*(joined(builder, pieces[n * each :][:each], t) for n, t in enumerate(types)))


def joined(builder: ir.Builder, pieces: Sequence[ir.Value], type: ir.Type) -> ir.Value:
    """The value whose bytes are in these unsigned pieces, lowest first."""
    if pieces[0].type is type:
        return pieces[0]
    bits = ir.constant(UNSIGNED[8 * type.bytes], 0)
    for n, piece in enumerate(pieces):
        wide = builder.cast(piece, bits.type)
        bits = builder.or_(bits, builder.binary("shift_left", wide, n * piece.type.bits))
    return from_bits(builder, bits, type)


def split(builder: ir.Builder, value: ir.Value, type: ir.Type) -> list[ir.Value]:
    """A value's bytes in pieces of an unsigned type, lowest first."""
    if value.type is type:
        return [value]
    bits = to_bits(builder, value)
    shifts = range(0, bits.type.bits, type.bits)
    return [builder.cast(builder.binary("shift_right", bits, shift), type) for shift in shifts]


def as_element(context: Context, operand: Operand, type: ir.Type) -> list[ir.Value]:
    """The parts of a number as NumPy stores it, which wraps an integer only into an unsigned element."""
    if type.is_signed and kind_of(context, operand).type.is_integer:
        require_fit(context, operand, type)
    return parts_of(context, operand, type)


def _store_number(context: Context, view: View, operand: Operand) -> None:
    builder, parts = context.builder, as_element(context, operand, context.type_of(view.dtype))

    def store(buffer: ir.Buffer, offset: ir.Value) -> Operand:
        if buffer.space == "table":
            context.fail(f"the array {buffer.name} is compiled in and read-only: pass it as an argument")
        pieces = [piece for part in parts for piece in split(builder, part, buffer.type)]
        for n, piece in enumerate(pieces):
            context.located("store", ir.VOID, (builder.binary("add", offset, n), piece), buffer)
        return NONE

    at_element(context, view, store)


# Anything that a subscript can name


def read(context: Context, view: View) -> Operand:
    """A number's value. A record, and a view with dimensions, stay views."""
    if view.shape or view.dtype.names:
        return view
    type = context.type_of(view.dtype)
    return at_element(context, view, lambda buffer, offset: _load_number(context, type, buffer, offset))


def write(context: Context, view: View, operand: Operand) -> None:
    """`view[...] = operand`. All is read before anything is written, since the two may overlap."""
    if isinstance(operand, Tuple) and len(operand.items) == 1 and _rank(view, operand) == len(view.shape) > 0:
        operand = operand.items[0]
    is_held = kind_or_none(context, operand) or isinstance(operand, Tuple)
    if is_held and _rank(view, operand) < len(view.shape) and not is_short(view) and not _has_arrays(operand):
        context.call(prelude.fill, view, operand)
        return
    for place, number in _assignments(context, view, operand):
        _store_number(context, place, number)


def _has_arrays(operand: Operand) -> bool:
    return (
        any(map(_has_arrays, operand.items)) if isinstance(operand, Tuple) else isinstance(operand, AnyArray)
    )


def _rank(view: View, operand: Operand) -> int:
    """How many of a view's dimensions an operand has of its own. It is repeated along the others."""
    if isinstance(operand, Tuple) and (not view.dtype.names or _is_sub_array(operand)):
        return 1 + max((_rank(view, item) for item in operand.items), default=0)
    return len(operand.shape) if isinstance(operand, AnyArray) else 0


def is_short(view: AnyArray, most: int = _MOST_ASSIGNED) -> bool:
    """Whether the elements are few enough, and known, to be assigned one by one."""
    is_known = all(length.op == "constant" for length in view.shape)
    return is_known and math.prod(length.data for length in view.shape) <= most


def _assignments(context: Context, view: View, operand: Operand) -> list[tuple[View, Operand]]:
    if not (view.shape or view.dtype.names):
        return [(view, operand)]
    if view.shape:
        items = _for_each_row(context, view, operand)
        places = rows(context, view, len(items))
    else:
        places = fields(context, view)
        items = _for_each_field(context, operand, len(places))
        if len(items) != len(places):
            context.fail(f"cannot assign {describe(operand)} to {describe(view)}")
    return [
        pair for place, item in zip(places, items, strict=True) for pair in _assignments(context, place, item)
    ]


def _for_each_field(context: Context, operand: Operand, count: int) -> Sequence[Operand]:
    if isinstance(operand, View) and is_record(operand):
        return [read(context, part) for part in fields(context, operand)]
    return operand.items if isinstance(operand, Tuple) else [operand] * count


def _is_sub_array(operand: Tuple) -> bool:
    return issubclass(operand.cls, Record) and bool(operand.cls.dtype.shape)


def _for_each_row(context: Context, view: View, operand: Operand) -> Sequence[Operand]:
    """A tuple has an item for each row. Anything else is broadcast, if the shapes are known."""
    is_rows = _rank(view, operand) >= len(view.shape)
    if isinstance(operand, Tuple) and is_rows and len(operand.items) > 1:
        return operand.items
    own = operand.shape if isinstance(operand, View) else ()
    if not is_short(view) or any(length.op != "constant" for length in own) or len(own) > len(view.shape):
        hint = "use pk.tile_store" if isinstance(operand, Tile) else "assign each part on its own"
        context.fail(f"cannot assign {describe(operand)} to {describe(view)}: {hint}")
    count = int(view.shape[0].data)
    if isinstance(operand, Tuple) and is_rows:
        return operand.items * count
    if isinstance(operand, View) and len(own) == len(view.shape):
        repeats = count if own[0].data == 1 else 1
        return [read(context, part) for part in rows(context, operand, own[0].data)] * repeats
    return [operand] * count
