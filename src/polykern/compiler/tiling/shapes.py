"""Which values differ between the elements of a tile, and along which axes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from polykern.compiler import ir
from polykern.compiler.ir.nodes import blocks_of, defined_in, exits, inputs_of_merges, operands_of
from polykern.compiler.ir.tiles import SINGLE, Shape, stated_shape

SOURCES = "tile_load", "tile_index", "tile_product", "tile_reduce"
"""The operations whose shape is not that of their operands."""


def broadcast(shapes: Iterable[Shape]) -> Shape:
    rows, columns = zip(SINGLE, *shapes, strict=True)
    return max(rows), max(columns)


def results_of(statement: ir.Statement) -> Sequence[ir.Value]:
    if isinstance(statement, ir.Scope):
        return statement.results
    return (statement,) if isinstance(statement, ir.Value) else ()


class Shapes:
    """A *step* is a statement that each element runs for itself: an instruction, or a piece of control flow
    that elements take apart. All other control flow is the work-item's.

    `steps` are in the order written, each with the number of loops around it.
    """

    def __init__(self, body: ir.Block) -> None:
        self._shapes: dict[ir.Value, Shape] = {}
        self._merges = inputs_of_merges(body)
        self._changed = True
        while self._changed:
            self._changed = False
            self._spread(body)
        self.steps: dict[ir.Statement, int] = dict(self._find_steps(body, 0))
        self.makers = {value: step for step in self.steps for value in results_of(step)}
        self.inputs = {step: self._inputs(step) for step in self.steps}

    def of(self, value: ir.Value) -> Shape:
        return self._shapes.get(value, SINGLE)

    def varies(self, value: ir.Value) -> bool:
        return value in self._shapes

    def of_step(self, step: ir.Statement) -> Shape:
        return broadcast(map(self.of, results_of(step) or self.inputs[step]))

    def _widen(self, value: ir.Value, *shapes: Shape) -> None:
        if (shape := broadcast((self.of(value), *shapes))) != self.of(value):
            self._shapes[value], self._changed = shape, True

    def _spread(self, block: ir.Block, control: Shape = SINGLE) -> None:
        """`control` is the shape of the conditions around the block."""
        for statement in block:
            if isinstance(statement, ir.Value):
                self._widen(statement, self._own_shape(statement))
                continue
            if isinstance(statement, ir.Jump):
                for result in statement.scope.results:
                    self._widen(result, control, *map(self.of, self._merges[result]))
            for parameter in statement.parameters if isinstance(statement, ir.Loop) else ():
                self._widen(parameter, *map(self.of, self._merges[parameter]))
            own = self.of(statement.condition) if isinstance(statement, ir.If) else SINGLE
            for inner in blocks_of(statement):
                self._spread(inner, broadcast((control, own)))

    def _own_shape(self, value: ir.Value) -> Shape:
        if value.op == "tile_transpose":
            return self.of(value.args[0])[::-1]
        if value.op not in SOURCES:
            return broadcast(map(self.of, value.args))
        rows, columns = stated_shape(value)
        if value.op in ("tile_load", "tile_product"):
            return rows, columns
        keeps_rows = value.args[-3].data == (value.op == "tile_reduce")
        return (rows, 1) if keeps_rows else (1, columns)

    def _find_steps(self, block: ir.Block, depth: int) -> Iterator[tuple[ir.Statement, int]]:
        for statement in block:
            if self._is_step(statement):
                yield statement, depth
            else:
                for inner in blocks_of(statement):
                    yield from self._find_steps(inner, depth + isinstance(statement, ir.Loop))

    def _is_step(self, statement: ir.Statement) -> bool:
        match statement:
            case ir.Value():
                return self.varies(statement) and statement.op not in (
                    "tile_store",
                    "tile_reduce",
                    "tile_product",
                )
            case ir.If():
                return self.varies(statement.condition)
            case ir.Scope():
                branches = (s for s in ir.walk(statement.body) if isinstance(s, ir.If) and self._is_step(s))
                return any(statement in exits([branch]) for branch in branches)
        return False

    def _inputs(self, step: ir.Statement) -> list[ir.Value]:
        inside = defined_in([step])
        used = dict.fromkeys(value for statement in ir.walk([step]) for value in operands_of(statement))
        return [value for value in used if self.varies(value) and value not in inside]
