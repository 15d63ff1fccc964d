"""The operands of the operations on tiles.

A tile is no type: it is any value that depends on one of these operations, and so differs from one element
to the next, as a value differs between work-items. Arithmetic on it is the IR's own. Every tile has rows and
columns, and one of either is broadcast.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, TypeAlias

from polykern.compiler.ir.nodes import Block, Buffer, Value, instructions
from polykern.compiler.ir.operations import TILE_OPERATIONS
from polykern.compiler.ir.types import F64, I64

Shape: TypeAlias = tuple[int, int]

SINGLE: Shape = 1, 1
MOST_ELEMENTS = 1 << 19


class Encoding(IntEnum):
    """What the elements of a factor are. The numbers are stored in bundles."""

    PLAIN = 0
    FLOAT16 = 1
    BFLOAT16 = 2


class Factor(NamedTuple):
    """The operands of "tile_factor": matrices in a buffer, of which a product takes the rows or columns from
    `first` on. Those are its *outer* dimension, of this `extent`; the other is its *depth*.

    If it is in panels, `outer_stride` is from one panel to the next, and `depth_stride` is not used.
    """

    offset: Value
    batch_stride: Value
    outer_stride: Value
    depth_stride: Value
    first: Value
    extent: Value
    is_in_panels: Value


class Product(NamedTuple):
    """The operands of "tile_product". Each of `a` and `b` is a "tile_factor" or a tile."""

    a: Value
    b: Value
    batches: Value
    depth: Value
    tile_depth: Value  # of an operand that is a tile, which is no less
    a_encoding: Value
    b_encoding: Value
    rows: Value
    columns: Value


def stated_shape(value: Value) -> Shape:
    """The constants with which the operands of most operations on tiles end."""
    return value.args[-2].data, value.args[-1].data


def is_sound(value: Value) -> bool:
    """Whether an operation's constants and buffer are such as the frontend gives it."""
    op, args = value.op, value.args
    if op == "tile_transpose":
        return True
    if isinstance(buffer := value.data, Buffer):
        spaces = ("argument",) if op == "tile_store" else ("argument", "table")
        if buffer.space not in spaces or (args[0] if op == "tile_store" else value).type is not buffer.type:
            return False
    constants = args[-{"tile_factor": 1, "tile_product": 5, "tile_index": 3, "tile_reduce": 3}.get(op, 2) :]
    numbers = args[{"tile_product": 2, "tile_store": 1, "tile_reduce": 1}.get(op, 0) :]
    if any(arg.op != "constant" for arg in constants) or any(arg.type is not I64 for arg in numbers):
        return False
    if op == "tile_factor":
        return args[-1].data in (0, 1)
    *choices, rows, columns = (arg.data for arg in constants)
    if op == "tile_product":
        depth = choices.pop(0)
        if (value.type is F64) != any(operand.type is F64 for operand in args[:2]):
            return False
        for operand, encoding in zip(args[:2], choices, strict=True):
            if operand.type.name not in (("uint16",) if encoding else ("float32", "float64")):
                return False
            if operand.op != "tile_factor" and not 0 < depth <= MOST_ELEMENTS:
                return False
    if (op == "tile_index" and value.type is not I64) or (op == "tile_reduce" and value.type.bits < 32):
        return False
    most = max(Encoding) if op == "tile_product" else 1
    return (
        all(0 <= choice <= most for choice in choices)
        and min(rows, columns) > 0
        and rows * columns <= MOST_ELEMENTS
    )


def uses_tiles(block: Block) -> bool:
    return any(value.op in TILE_OPERATIONS for value in instructions(block))
