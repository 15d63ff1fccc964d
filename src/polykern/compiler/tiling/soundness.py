"""What the lowering of tiles takes on trust from the frontend, and must check in stored IR."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.ir.nodes import blocks_of, escapes, inputs_of_merges, operands_of
from polykern.compiler.ir.operations import OPERATIONS, TILE_OPERATIONS, Effect
from polykern.compiler.ir.tiles import MOST_ELEMENTS, SINGLE, Shape, stated_shape
from polykern.compiler.tiling.keeping import operand_shapes
from polykern.compiler.tiling.shapes import Shapes, results_of


def are_tiles_sound(body: ir.Block) -> bool:
    """Whether shapes agree, and tiles go only where a tile can."""
    shapes = Shapes(body)

    def fits(value: ir.Value, shape: Shape) -> bool:
        lengths = zip(shapes.of(value), shape, strict=True)
        return shape[0] * shape[1] <= MOST_ELEMENTS and all(own in (1, length) for own, length in lengths)

    def is_sound(statement: ir.Statement) -> bool:
        op = statement.op if isinstance(statement, ir.Value) else ""
        factors = [n for n, value in enumerate(operands_of(statement)) if value.op == "tile_factor"]
        if factors and (op != "tile_product" or max(factors) > 1):
            return False
        if isinstance(statement, ir.Value) and op in TILE_OPERATIONS - {"tile_transpose"}:
            wanted = dict(enumerate(_operand_shapes(statement)))
            return all(fits(arg, wanted.get(n, SINGLE)) for n, arg in enumerate(statement.args))
        if op == "tile_transpose":
            return True
        if statement not in shapes.steps:
            return all(is_sound(inner) for block in blocks_of(statement) for inner in block)
        used = (value for inner in ir.walk([statement]) for value in operands_of(inner))
        return (
            not escapes([statement])
            and all(map(_is_for_an_element, ir.instructions([statement])))
            and all(value.op != "tile_factor" and fits(value, shapes.of_step(statement)) for value in used)
            and all(map(shapes.varies, results_of(statement)))
        )

    merges = inputs_of_merges(body).items()
    return all(map(is_sound, body)) and all(
        fits(v, shapes.of(merge)) for merge, given in merges for v in given
    )


def _operand_shapes(value: ir.Value) -> Sequence[Shape]:
    """Those of the operands that may be tiles, which come first."""
    if value.op == "tile_product":
        return operand_shapes(value)
    return [stated_shape(value)] if value.op in ("tile_store", "tile_reduce") else []


def _is_for_an_element(value: ir.Value) -> bool:
    if value.op == "load":
        return bool(value.data.space == "table")
    is_required = OPERATIONS[value.op].effect is Effect.REQUIRED
    return value.op == "check" or not (is_required or value.op in TILE_OPERATIONS)
