"""Moves what every trip of a loop computes alike to before it: arithmetic, checks and loads.

The loop's first test is repeated in front, so that nothing runs for a loop of no trips.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.guards import Assumptions, all_of, at_least_zero
from polykern.compiler.ir.nodes import blocks_of, escapes, has_loops, word
from polykern.compiler.ir.operations import OPERATIONS, WRITES, Effect
from polykern.compiler.ir.rewriter import InPlace, Rewriter
from polykern.compiler.passes.settings import Settings
from polykern.compiler.printing import OUTPUT_NAME

_LONGEST_TEST = 40


def hoist_invariants(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Hoisting(kernel, settings.assumptions).rewrite(kernel) if has_loops(kernel.body) else kernel


def _first_exit(body: ir.Block, start: int = 0) -> int:
    """The position of the first statement from `start` on that may jump out of a loop's body."""
    leaving = (
        n for n in range(start, len(body)) if not isinstance(body[n], ir.Value) and escapes(body[n : n + 1])
    )
    return next(leaving, len(body))


def _test_length(loop: ir.Loop) -> int:
    """How many statements make up a loop's opening test, if that is short and has no effect but to leave."""
    length = _first_exit(loop.body) + 1
    statements = list(ir.walk(loop.body[:length]))
    is_quiet = not any(
        isinstance(s, ir.Loop)
        or (isinstance(s, ir.Value) and s.op != "check" and OPERATIONS[s.op].effect is Effect.REQUIRED)
        for s in statements
    )
    return length if is_quiet and len(statements) <= _LONGEST_TEST and length < len(loop.body) else 0


def _repeat_test(rewriter: Rewriter, loop: ir.Loop, length: int) -> None:
    """Build the opening test on the initial values."""
    starts = (rewriter.value(first) for first in loop.initial)
    rewriter.replacements.update(zip(loop.parameters, starts, strict=True))
    rewriter.block(loop.body[:length])


class _Hoisting(Rewriter):
    """Works from the inside out: each loop is copied as it is, and then the copy is taken apart."""

    def __init__(self, kernel: ir.Kernel, assumptions: Assumptions) -> None:
        super().__init__()
        self._assumptions = assumptions
        self._aliasing = Aliasing(assumptions)
        writes = (value for value in ir.instructions(kernel.body) if value.op in WRITES)
        self._shared = {write.data for write in writes if write.data.space != "private"}
        self._unsure: set[ir.Value] = set()  # loads that are moved although no trip may make them

    def loop(self, old: ir.Loop) -> None:
        super().loop(old)
        block = self.builder.block
        loop = block[-1] if block else None
        if not isinstance(loop, ir.Loop):
            return
        length = _test_length(loop)
        always = loop.body[: _first_exit(loop.body, length)]
        moved = self._invariants(loop, always)
        if not moved:
            return
        block.pop()
        if any(OPERATIONS[value.op].effect is not Effect.PURE for value in moved):
            _repeat_test(InPlace(self.builder), loop, length)
            if self.builder.terminated:  # the loop never runs, and takes its jumps with it
                for jump in ir.walk(loop.body):
                    if isinstance(jump, ir.Jump):
                        jump.scope.jumps.remove(jump)
                return
        _remove(loop.body, set(moved))
        for value in moved:
            if value in self._unsure:
                value.args = (self._within(value.data, value.args[0]),)
            block.append(value)
        block.append(loop)

    def _within(self, buffer: ir.Buffer, offset: ir.Value) -> ir.Value:
        """The offset if it lies in the array, as it does wherever the load is really made; else the first."""
        assert buffer.words
        with self.builder.apart() as computed:
            builder = self.builder
            span = builder.binary("sub", word(ir.I64, buffer.words.high), word(ir.I64, buffer.words.low))
            length = builder.cast(builder.binary("floor_divide", span, buffer.type.bytes), offset.type)
            safe = builder.select(builder.compare("below", offset, length), offset, 0)
        self.builder.block += computed
        return safe

    def _has_a_first_element(self, buffer: ir.Buffer) -> bool:
        """Whether an argument is not empty, and its offsets are not negative."""
        if not buffer.words:
            return False
        address, low, high = buffer.words[:3]
        ordered = [(1, (low,)), (-1, (address,))], [(1, (high,)), (-1, (low,)), (-1, ())]
        return self._assumptions.wish(all_of(map(at_least_zero, ordered)))

    def _invariants(self, loop: ir.Loop, always: ir.Block) -> list[ir.Value]:
        """`always` is what runs in the first trip, once the test is passed."""
        values = list(ir.instructions(loop.body))
        written = {value.data for value in values if value.op in WRITES or value.op == "allocate"}
        written |= {buffer for value in values if value.op == "machine" for buffer in value.data.written}
        if any(value.op == "fence" for value in values):  # it may be waiting for anything to change
            written |= {value.data for value in values if value.op == "load"}
        if any(value.op == "barrier" for value in values):  # it shows what others wrote ahead of the loop
            written |= self._shared
        inside = set(loop.parameters)
        reached = set(_unconditional(always))
        moved = []
        for statement in ir.walk(loop.body):
            if isinstance(statement, ir.Value):
                if inside.isdisjoint(statement.args) and self._can_move(
                    statement, statement in reached, written
                ):
                    moved.append(statement)
                else:
                    inside.add(statement)
                    if statement.op == "check":
                        reached.clear()  # what follows may have been proved safe by it
                    elif statement.op in WRITES and statement.data.name == OUTPUT_NAME:
                        reached.clear()  # what is printed ahead of a fault must appear
            elif isinstance(statement, ir.Scope | ir.Loop):
                inside.update(statement.results if isinstance(statement, ir.Scope) else statement.parameters)
        return moved

    def _can_move(self, value: ir.Value, is_reached: bool, written: Collection[ir.Buffer]) -> bool:
        operation = OPERATIONS[value.op]
        if value.op == "load":
            can_move = self._aliasing.apart(value.data, written) and (
                is_reached or self._has_a_first_element(value.data)
            )
            self._unsure |= {value} if can_move and not is_reached else set()
            return can_move
        if value.op == "check" or operation.effect is Effect.GUARDED:
            return is_reached
        return operation.effect is Effect.PURE and (is_reached or operation.cost <= 2)


def _unconditional(block: ir.Block) -> Iterator[ir.Value]:
    """The instructions that run whenever a block that does not jump out does."""
    for statement in block:
        if isinstance(statement, ir.Value):
            yield statement
        elif isinstance(statement, ir.Scope):
            yield from _unconditional(statement.body[: _first_exit(statement.body)])


def _remove(block: ir.Block, values: set[ir.Value]) -> None:
    block[:] = [statement for statement in block if statement not in values]
    for statement in block:
        for inner in blocks_of(statement):
            _remove(inner, values)
