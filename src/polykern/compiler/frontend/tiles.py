"""Tiles as operands. A tile holds one element, so each operation on numbers serves for tiles as it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import is_complex
from polykern.compiler.frontend.indexing import Index, is_ellipsis
from polykern.compiler.frontend.numbers import Kind, as_kind, kind_or_none, parts_of
from polykern.compiler.frontend.values import (
    NONE,
    Known,
    Method,
    Operand,
    Slice,
    Tile,
    Tuple,
    describe,
    is_none,
)
from polykern.compiler.ir.tiles import MOST_ELEMENTS, Shape

METHODS = "all", "any", "astype", "max", "mean", "min", "sum"


def has_tiles(operands: Sequence[Operand]) -> bool:
    return any(isinstance(operand, Tile) for operand in operands)


def rows_and_columns(shape: Sequence[int]) -> Shape:
    return (1, *shape)[-2], shape[-1]


def sizes(*numbers: int) -> tuple[ir.Value, ...]:
    return tuple(ir.constant(ir.I64, number) for number in numbers)


def checked_shape(context: Context, shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) not in (1, 2) or min(shape) < 1:
        context.fail(f"a tile has one or two lengths, each at least 1, so its shape cannot be {tuple(shape)}")
    if np.prod(shape, dtype=object) > MOST_ELEMENTS:
        context.fail(f"a tile of {tuple(shape)} is too large: the limit is {MOST_ELEMENTS} elements")
    return tuple(shape)


def kind_of_tile(context: Context, tile: Tile) -> Kind:
    kind = kind_or_none(context, tile.element)
    assert kind
    return kind


def bits_of(context: Context, tile: Tile) -> ir.Value:
    """The value that holds a tile's element."""
    return parts_of(context, tile.element, kind_of_tile(context, tile).type)[0]


def tile_of(context: Context, element: Operand, shape: Sequence[int]) -> Tile:
    kind = kind_or_none(context, element)
    if not kind or is_complex(kind.type):
        context.fail(f"a tile holds bools, integers or floats, and cannot hold {describe(element)}")
    return Tile(as_kind(context, element, Kind(kind.type)), checked_shape(context, shape))


def each(context: Context, operation: Callable[..., Operand], *operands: Operand) -> Operand:
    """An operation on numbers, for any of which a tile may stand. Tiles are broadcast together.

    Beside a tuple, a tile stays whole: only a NamedTuple's own operator can take it.
    """
    shapes = [operand.shape for operand in operands if isinstance(operand, Tile)]
    if not shapes or any(isinstance(operand, Tuple) for operand in operands):
        return operation(*operands)
    with suppress(ValueError):
        shapes = [np.broadcast_shapes(*shapes)]
    if shapes[1:]:
        context.fail(f"tiles of shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
    result = operation(*(operand.element if isinstance(operand, Tile) else operand for operand in operands))
    if isinstance(result, Tuple):
        return result._replace(items=tuple(tile_of(context, item, shapes[0]) for item in result.items))
    return tile_of(context, result, shapes[0])


def call_for_each(
    context: Context,
    call: Callable[[Sequence[Operand], Mapping[str, Operand]], Operand],
    arguments: Sequence[Operand],
    keywords: Mapping[str, Operand],
) -> Operand:
    """The same for a function, which may be given tiles by name."""

    def operation(*operands: Operand) -> Operand:
        return call(operands[: len(arguments)], dict(zip(keywords, operands[len(arguments) :], strict=True)))

    return each(context, operation, *arguments, *keywords.values())


def turned(context: Context, tile: Tile, shape: tuple[int, ...]) -> Tile:
    """A tile with its rows as columns, to have this shape."""
    bits = context.builder.unary("tile_transpose", bits_of(context, tile))
    return Tile(kind_of_tile(context, tile).number(bits), shape)


def attribute(context: Context, tile: Tile, name: str) -> Operand:
    match name:
        case "shape":
            return Tuple(tuple(map(Known, tile.shape)))
        case "ndim":
            return Known(len(tile.shape))
        case "size":
            return Known(int(np.prod(tile.shape)))
        case "dtype":
            return Known(kind_of_tile(context, tile).type.dtype)
        case "T":
            return turned(context, tile, tile.shape[::-1]) if tile.shape[1:] else tile
    if name not in METHODS:
        context.fail(
            f"a tile has no attribute {name}: it has shape, size, ndim, dtype, T, {', '.join(METHODS)}"
        )
    return Method(tile, name)


def subscript(context: Context, tile: Tile, indices: Sequence[Index]) -> Tile:
    """Only a new axis can be added."""
    is_new = [is_none(index.operand) for index in indices]
    rest = [index for index in indices if not is_none(index.operand)]
    is_whole = all(is_ellipsis(index) or index.operand == Slice(NONE, NONE, NONE) for index in rest)
    if not (is_whole and len(rest) <= len(tile.shape) and len(tile.shape) + sum(is_new) <= 2):
        context.fail(
            "a tile can be indexed only as t[:, None] or t[None, :]: load the part that you need, "
            "or choose elements with np.where and pk.tile_arange"
        )
    if not any(is_new):
        return tile
    return Tile(tile.element, (1, *tile.shape)) if is_new[0] else turned(context, tile, (*tile.shape, 1))
