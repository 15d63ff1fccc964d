"""Finds the comparisons that single out the edges of a row, such as `j > 0` or the `min` of a clamp.

Between the edges they all come out the usual way, so a target can run a copy of the kernel without them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import Counted, counted
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.ir.nodes import blocks_of
from polykern.compiler.ir.operations import OPERATIONS, Effect

_MOST_EDGES = 24


class Edge(NamedTuple):
    """That `moving`, which rises by one along the row, is at most `limit + gap`, or else at least."""

    moving: ir.Value
    limit: ir.Value
    gap: int
    is_lower: bool
    loop: Counted | None = None  # in whose trips `moving` also rises or falls by one


class Interior:
    """Wherever all the `edges` hold, each value in `usual` equals what it is mapped to."""

    def __init__(self, body: ir.Block, lanes: Lanes) -> None:
        self._lanes = lanes
        self.edges: list[Edge] = []
        self.usual: dict[ir.Value, ir.Value] = {}
        self._loops: list[Counted] = []
        self._block(body)

    def _block(self, block: ir.Block) -> None:
        for position, statement in enumerate(block):
            if isinstance(statement, ir.Value):
                self._instruction(statement)
            elif isinstance(statement, ir.If):
                other = block[position + 1 :] if ir.terminates(statement.then) else statement.otherwise
                self._expect(statement.condition, _work(statement.then) > _work(other))
            loop = counted(statement) if isinstance(statement, ir.Loop) else None
            is_fixed = loop and all(
                not self._lanes.varies(end) and _is_known_early(end) for end in (loop.start, loop.stop)
            )
            self._loops += [loop] if loop and is_fixed else []
            for inner in blocks_of(statement):
                self._block(inner)
            del self._loops[len(self._loops) - bool(is_fixed) :]

    def _instruction(self, value: ir.Value) -> None:
        if value.op == "check":
            self._expect(value.args[0], True)
        elif value.op in ("min", "max"):
            for moving, limit in value.args, value.args[::-1]:
                if self._add(Edge(moving, limit, 0, value.op == "max")):
                    self.usual[value] = moving
        elif value.op == "select":
            condition, *choices = value.args
            # What was compared is the usual choice: the other one replaces it, or wraps it around.
            plain = [self._usually(choice) in condition.args and self._moves(choice) for choice in choices]
            varying = list(map(self._lanes.varies, choices))
            if (verdict := plain if any(plain) else varying)[0] != verdict[1]:
                self._expect(condition, verdict[0])
                if condition in self.usual:
                    self.usual[value] = choices[self.usual[condition] is ir.FALSE]

    def _usually(self, value: ir.Value) -> ir.Value:
        return self._usually(self.usual[value]) if value in self.usual else value

    def _expect(self, condition: ir.Value, truth: bool) -> None:
        if condition in self.usual:
            return
        if condition.op in ("not", "rarely"):
            self._expect(condition.args[0], truth == (condition.op == "rarely"))
        elif condition.op == ("and" if truth else "or"):
            for arg in condition.args:
                self._expect(arg, truth)
        elif any(all(map(self._add, edges)) for edges in _edges(condition, truth)):
            self.usual[condition] = ir.constant(ir.BOOL, truth)

    def _add(self, edge: Edge) -> bool:
        moving, limit = self._usually(edge.moving), edge.limit
        if not (self._moves(moving) and not self._lanes.varies(limit) and _is_known_early(limit)):
            return False
        if len(self.edges) >= _MOST_EDGES:
            return False
        self.edges.append(edge._replace(moving=moving, loop=self._loop_of(moving)))
        return True

    def _moves(self, value: ir.Value) -> bool:
        value = self._usually(value)
        is_affine = self._lanes.is_scalar(value) and self._lanes.step(value) == 1
        return (
            is_affine
            and value.type.is_signed
            and value.type.bits >= 32
            and (_is_known_early(value) or bool(self._loop_of(value)))
        )

    def _loop_of(self, value: ir.Value) -> Counted | None:
        return next(
            (loop for loop in self._loops if loop.slope(value) and _is_known_early(value, loop.counter)), None
        )


def _edges(comparison: ir.Value, truth: bool) -> Iterator[list[Edge]]:
    """Ways to make a comparison come out so: one for each operand that could be the moving one."""
    if comparison.op in ("lt", "le"):
        low, high = comparison.args if truth else comparison.args[::-1]
        gap = int((comparison.op == "lt") == truth)
        yield from ([Edge(low, high, -gap, False)], [Edge(high, low, gap, True)])
    elif comparison.op == ("ne" if truth else "eq"):
        for moving, point in comparison.args, comparison.args[::-1]:
            is_start = point.op == "constant"
            yield [Edge(moving, point, 1 if is_start else -1, is_start)]
    elif comparison.op == "below" and truth:
        index, length = comparison.args
        yield [Edge(index, length, -1, False), Edge(index, ir.constant(index.type, 0), 0, True)]


def _is_known_early(value: ir.Value, given: ir.Value | None = None, depth: int = 6) -> bool:
    """Whether a value can be computed before a row starts."""
    if not value.serial or value is given:
        return True
    is_pure = depth > 0 and value.op != "merge" and OPERATIONS[value.op].effect is Effect.PURE
    return is_pure and all(_is_known_early(arg, given, depth - 1) for arg in value.args)


def _work(block: ir.Block) -> int:
    return sum(1 if OPERATIONS[value.op].effect is Effect.PURE else 4 for value in ir.instructions(block))
