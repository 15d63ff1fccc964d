"""How long each tile is needed, so that a later one can have its memory."""

from __future__ import annotations

from collections import defaultdict

from polykern.compiler import ir
from polykern.compiler.ir.nodes import blocks_of, operands_of
from polykern.compiler.tiling.keeping import Keeping
from polykern.compiler.tiling.shapes import Shapes, results_of


class Lifetimes:
    """Statements are numbered by where they end, so a loop comes after all that is in it."""

    def __init__(self, body: ir.Block, shapes: Shapes, keeping: Keeping) -> None:
        self._ends: dict[ir.Statement, int] = {}
        self._last: defaultdict[ir.Value, int] = defaultdict(int)
        self._number(body)
        for step in reversed(shapes.steps):
            if step not in keeping.kept:  # It is computed where it is used.
                last = max((self._last[result] for result in results_of(step)), default=0)
                for value in shapes.inputs[step]:
                    self._last[value] = max(self._last[value], last)

    def outlives(self, tile: ir.Value, statement: ir.Statement) -> bool:
        """Whether a tile is needed after a statement of the block that makes it."""
        return self._last[tile] > self._ends[statement]

    def _number(self, block: ir.Block) -> None:
        for statement in block:
            for inner in blocks_of(statement):
                self._number(inner)
            self._ends[statement] = end = len(self._ends)
            self._last.update(dict.fromkeys(operands_of(statement), end))
