"""Loading, storing, reducing and multiplying tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from polykern.compiler import ir
from polykern.compiler.frontend import arithmetic, tiles
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import BFLOAT16, FLOAT16, is_complex, part_types
from polykern.compiler.frontend.functions.numpy_scalars import as_dtype
from polykern.compiler.frontend.numbers import (
    Kind,
    as_integer,
    as_kind,
    known_integer,
    parts_of,
    truth,
    unchecked,
)
from polykern.compiler.frontend.tiles import rows_and_columns, sizes
from polykern.compiler.frontend.values import (
    NONE,
    Known,
    Number,
    Operand,
    Tile,
    Tuple,
    View,
    describe,
    is_none,
)
from polykern.compiler.ir.tiles import Encoding, Factor, Product
from polykern.language import tiles as language
from polykern.spec import FaultKind

_ZERO, _ONE = sizes(0, 1)
_NO = Known(False)
_TESTS = {"any": "max", "all": "min"}
_REDUCTIONS = "sum", "mean", "min", "max", *_TESTS
_ENCODINGS: dict[ir.Type, Encoding] = {FLOAT16: Encoding.FLOAT16, BFLOAT16: Encoding.BFLOAT16}


def _items(operand: Operand) -> Sequence[Operand]:
    return operand.items if isinstance(operand, Tuple) else (operand,)


def _shape(context: Context, shape: Operand) -> tuple[int, ...]:
    return tiles.checked_shape(context, [known_integer(context, n, "a tile's shape") for n in _items(shape)])


def _origin(context: Context, origin: Operand, shape: Sequence[int]) -> list[ir.Value]:
    starts = [as_integer(context, start, "a tile's origin") for start in _items(origin)]
    if len(starts) != len(shape):
        context.fail(
            f"a tile of {tuple(shape)} needs an origin of {len(shape)} integers, not of {len(starts)}"
        )
    for start in starts if context.options.boundscheck else ():
        message = "a tile cannot start at the negative index ", start
        context.check(context.builder.compare("ge", start, 0), FaultKind.INDEX, *message)
    return starts


class _Array(NamedTuple):
    """A view whose offset and strides count its buffer's elements."""

    buffer: ir.Buffer
    type: ir.Type
    offset: ir.Value
    shape: Sequence[ir.Value]
    strides: Sequence[ir.Value]


def _array(context: Context, view: Operand, *dimensions: int) -> _Array:
    if not isinstance(view, View) or len(view.shape) not in dimensions:
        context.fail(f"expected a {' or '.join(f'{n}-d' for n in dimensions)} array, not {describe(view)}")
    if view.dtype.names or is_complex(type := context.type_of(view.dtype)) or view.unit % type.bytes:
        context.fail(
            f"a tile holds aligned bools, integers or floats, and cannot be part of {describe(view)}"
        )
    buffer, *others = view.buffers
    if others:
        context.fail("a tile's array must be known when compiling: move the tile operation into the branches")
    stored = part_types(type)[0]
    if not (buffer.words or (buffer.space == "table" and buffer.type is stored)):
        context.fail(f"a tile can be part of an argument or a compiled-in array, and not of {buffer.name}")
    offset, *strides = (
        context.builder.binary("mul", count, view.unit // type.bytes)
        for count in (view.offset, *view.strides)
    )
    return _Array(context.buffer_as(buffer, stored), type, offset, view.shape, strides)


def _window(context: Context, array: _Array, origin: Operand, shape: Sequence[int]) -> list[ir.Value]:
    """The operands that a load and a store share."""
    builder, offset, within = context.builder, array.offset, []
    for start, extent, stride, length in zip(
        _origin(context, origin, shape), array.shape, array.strides, shape, strict=True
    ):
        offset = builder.binary("add", offset, builder.binary("mul", start, stride))
        left = builder.binary("sub", extent, builder.binary("min", start, extent))
        within.append(builder.binary("max", builder.binary("min", left, length), 0))
    return [offset, *[_ZERO, *array.strides][-2:], *[_ONE, *within][-2:], *sizes(*rows_and_columns(shape))]


def load(context: Context, array: Operand, origin: Operand, shape: Operand) -> Tile:
    lengths = _shape(context, shape)
    source = _array(context, array, len(lengths))
    window = _window(context, source, origin, lengths)
    return Tile(
        Kind(source.type).number(context.located("tile_load", source.buffer.type, window, source.buffer)),
        lengths,
    )


def store(context: Context, array: Operand, origin: Operand, tile: Operand) -> Operand:
    if not isinstance(tile, Tile):
        context.fail(f"expected a tile here, not {describe(tile)}: pk.tile_full makes one of a number")
    target = _array(context, array, len(tile.shape))
    if not target.buffer.words:
        context.fail(f"the array {target.buffer.name} is compiled in and read-only: pass it as an argument")
    window = _window(context, target, origin, tile.shape)
    (element,) = parts_of(context, tile.element, target.type)  # integers wrap, as those of an array do
    context.located("tile_store", ir.VOID, [element, *window], target.buffer)
    return NONE


def _full(context: Context, shape: Operand, value: Operand, dtype: Operand) -> Operand:
    return tiles.tile_of(context, context.call(as_dtype(context, dtype).type, value), _shape(context, shape))


def _arange(context: Context, length: Operand) -> Operand:
    shape = _shape(context, Tuple((length,)))
    return Tile(Number(context.located("tile_index", ir.I64, sizes(1, 1, *shape))), shape)


# Reductions


def _refuse_if_strict(context: Context, what: str) -> None:
    if context.options.strict:
        context.fail(f"each device adds up {what} in an order of its own, which strict=True forbids")


def _reduce(
    name: str, context: Context, tile: Tile, axis: Operand = NONE, *, keepdims: Operand = _NO
) -> Operand:
    if name in _TESTS:
        name, tile = _TESTS[name], tiles.tile_of(context, Number(truth(context, tile.element)), tile.shape)
    rank, own = len(tile.shape), tiles.kind_of_tile(context, tile).type
    axes = (
        list(range(rank)) if is_none(axis) else [known_integer(context, n, "an axis") for n in _items(axis)]
    )
    if not all(-rank <= n < rank for n in axes) or len({n % rank for n in axes}) < len(axes):
        context.fail(f"{tuple(axes)} are not distinct axes of a tile of {rank} dimensions")
    if (keeps := truth(context, keepdims)).op != "constant":
        context.fail("keepdims must be known when compiling")
    op = "add" if name in ("sum", "mean") else name
    if own.is_float or op != "add":
        result, wide = own, own if own.bits >= 32 else ir.F32 if own.is_float else ir.I32
    else:
        result = wide = context.float_type if name == "mean" else ir.U64 if own.kind == "u" else ir.I64
    if op == "add" and wide.is_float:
        _refuse_if_strict(context, "a tile's floats")
    value, shape, count = unchecked(context, tile.element, wide), list(rows_and_columns(tile.shape)), 1
    for n in sorted((n % rank + 2 - rank for n in axes), reverse=True):
        if shape[n] > 1:
            value = context.located("tile_reduce", wide, [value, *sizes(n, *shape)], op)
        shape[n], count = 1, count * shape[n]
    total = (
        arithmetic.binary(context, "truediv", Number(value), Known(count))
        if name == "mean"
        else Number(value)
    )
    reduced = Tile(as_kind(context, total, Kind(result)), tuple(shape[-rank:]))
    if keeps.data or not axes:
        return reduced
    if len(axes) == rank:
        return reduced.element
    return tiles.turned(context, reduced, (shape[0],)) if axes[0] % 2 else reduced._replace(shape=(shape[1],))


# Products


class _Operand(NamedTuple):
    value: ir.Value
    type: ir.Type
    batches: ir.Value | None
    depth: ir.Value


def _operand(context: Context, operand: Operand, side: int, first: ir.Value, length: int) -> _Operand:
    """`side` is 0 for the left one, whose outer dimension is its rows, and 1 for the right one."""
    if isinstance(operand, Tile):
        if len(operand.shape) != 2 or operand.shape[side] != length or first is not _ZERO:
            context.fail(
                f"a tile in a product is used whole: it needs 2 dimensions with {length} "
                f"{('rows', 'columns')[side]}, and entry {side} of the origin must be 0"
            )
        type = tiles.kind_of_tile(context, operand).type
        return _Operand(tiles.bits_of(context, operand), type, None, *sizes(operand.shape[1 - side]))
    if side and isinstance(operand, Tuple) and operand.cls is language.Packed:
        return _packed(context, operand, first)
    array = _array(context, operand, 2, 3)
    batch_stride, *strides = [_ZERO, *array.strides][-3:]
    factor = Factor(
        array.offset, batch_stride, strides[side], strides[1 - side], first, array.shape[side - 2], _ZERO
    )
    value = context.located("tile_factor", array.buffer.type, factor, array.buffer)
    return _Operand(value, array.type, array.shape[0] if array.shape[2:] else None, array.shape[-1 - side])


def _packed(context: Context, packed: Tuple, first: ir.Value) -> _Operand:
    builder, array = context.builder, _array(context, packed.items[0], 2, 4)
    depth, extent = (as_integer(context, n, "a length of a packed matrix") for n in packed.items[1:])
    room = array.shape
    is_sound = builder.and_(builder.compare("ge", depth, 0), builder.compare("ge", extent, 0))
    factor = Factor(array.offset, _ZERO, array.strides[1], array.strides[0], first, extent, _ZERO)
    if array.shape[2:]:
        columns, rows = language.panel_shape(array.type.bytes)
        lines = builder.binary("mul", array.shape[1], rows)
        room = builder.and_(lines, -language.PACKED_DEPTH), builder.binary("mul", array.shape[0], columns)
        expected = (columns, rows), (columns * rows, rows, 1)
        is_empty = builder.compare("eq", builder.binary("min", *array.shape[:2]), 0)  # and so has no strides
        for value, number in zip((*array.shape[2:], *array.strides[1:]), sum(expected, ()), strict=True):
            is_sound = builder.and_(is_sound, builder.or_(builder.compare("eq", value, number), is_empty))
        factor = factor._replace(outer_stride=array.strides[0], depth_stride=_ZERO, is_in_panels=_ONE)
    for length, most in zip((depth, extent), room, strict=True):
        is_sound = builder.and_(is_sound, builder.compare("le", length, most))
    context.check(is_sound, FaultKind.VALUE, "this packed matrix is not as pk.pack made it")
    return _Operand(
        context.located("tile_factor", array.buffer.type, factor, array.buffer), array.type, None, depth
    )


def _require(context: Context, op: str, left: ir.Value, right: ir.Value, things: tuple[str, str]) -> None:
    message = "the left operand has ", left, f" {things[0]}, and the right one ", right, f" {things[1]}"
    if (agree := context.builder.compare(op, left, right)) is ir.FALSE and left.op == right.op == "constant":
        context.fail("".join(part if isinstance(part, str) else str(part.data) for part in message))
    context.check(agree, FaultKind.VALUE, *message)


def _matmul(context: Context, a: Operand, b: Operand, origin: Operand, shape: Operand) -> Operand:
    _refuse_if_strict(context, "the terms of a matrix product")
    lengths = _shape(context, shape)
    if len(lengths) != 2:
        context.fail(f"a tile of a product has 2 dimensions, so its shape cannot be {lengths}")
    places = zip((a, b), (0, 1), _origin(context, origin, lengths), lengths, strict=True)
    left, right = (_operand(context, *place) for place in places)
    if not (left.type.is_float and right.type.is_float):
        context.fail(f"a matrix product takes floats, not {left.type} and {right.type}")
    if (left.batches is None) != (right.batches is None):
        context.fail("a stack of matrices can be multiplied only by another stack")
    batches = left.batches or _ONE
    _require(context, "eq", batches, right.batches or _ONE, ("matrices", "matrices"))
    # A tile may be deeper than an array, as one that passes the array's end is.
    shallow, deep = (right, left) if isinstance(a, Tile) else (left, right)
    op = "eq" if isinstance(a, Tile) == isinstance(b, Tile) else "ge" if isinstance(a, Tile) else "le"
    _require(context, op, left.depth, right.depth, ("columns", "rows"))
    room = deep.depth.data if tiles.has_tiles((a, b)) else 0
    encodings = (_ENCODINGS.get(side.type, Encoding.PLAIN) for side in (left, right))
    product = Product(left.value, right.value, batches, shallow.depth, *sizes(room, *encodings, *lengths))
    type = ir.F64 if ir.F64 in (left.type, right.type) else ir.F32
    return Tile(Number(context.located("tile_product", type, product)), lengths)


def multiply(context: Context, a: Operand, b: Operand) -> Operand:
    """`a @ b`."""
    if not (isinstance(a, Tile) and isinstance(b, Tile) and a.shape[1:] and b.shape[1:]):
        context.fail(f"@ takes two 2-d tiles, not {describe(a)} and {describe(b)}: see pk.tile_matmul")
    return _matmul(context, a, b, Tuple((Known(0), Known(0))), Tuple((Known(a.shape[0]), Known(b.shape[1]))))


def _astype(context: Context, tile: Tile, dtype: Operand) -> Operand:
    return tiles.each(context, partial(context.call, as_dtype(context, dtype).type), tile)


METHODS: dict[str, Callable[..., Operand]] = {
    "astype": _astype,
    **{name: partial(_reduce, name) for name in _REDUCTIONS},
}
HANDLERS: dict[Any, Callable[..., Operand]] = {
    language.tile_load: load,
    language.tile_store: store,
    language.tile_full: _full,
    language.tile_arange: _arange,
    language.tile_matmul: _matmul,
}
