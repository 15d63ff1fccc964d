"""Unrolls two kinds of loop, whose steps then have constant indices.

One is around a barrier, as in a tree sum: each step runs for just the work-items that it needs. The other
goes along a row of a few elements, such as a point's coordinates: neighbours can then load theirs together.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import LONGEST_RECORD, LONGEST_SHUFFLED_STEP
from polykern.compiler.guards import Assumptions, between
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, Effect
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_MOST_STATEMENTS = 400  # once unrolled
_MOST_ALONG_A_ROW = 1200  # most of which are checks that will be proved


def unroll_loops(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    if not has_loops(kernel.body):
        return kernel
    if lengths := _short_rows(kernel, -1, settings.assumptions):
        kernel = _Fixing(lengths).rewrite(kernel)
    along = _along_rows(kernel)
    if not (lengths or along):
        return _Unrolling({}, 0).rewrite_if(kernel, "barrier")
    kernel = _Unrolling(along, LONGEST_SHUFFLED_STEP).rewrite(kernel)
    if lengths := _short_rows(kernel, -2, settings.assumptions):  # of small matrices
        kernel = _Unrolling({}, LONGEST_SHUFFLED_STEP).rewrite(_Fixing(lengths).rewrite(kernel))
    return kernel


def _along_rows(kernel: ir.Kernel) -> dict[ir.Loop, int]:
    """The loops over an array's last index that have few enough trips, as `range(3)` has, and how few.

    A longer row of narrow elements is better transposed.
    """
    values = list(ir.instructions(kernel.body))
    most = {
        buffer.words.strides[-1]: LONGEST_RECORD if buffer.type.bits >= 32 else LONGEST_SHUFFLED_STEP
        for buffer in (value.data for value in values if value.op in ACCESSES)
        if buffer.words and buffer.words.strides[1:]
    }
    limits: dict[ir.Value, int] = {}
    for index, stride in (value.args for value in values if value.op == "mul"):
        if stride.op == "word" and stride.data.number in most:
            limits[index] = min(most[stride.data.number], limits.get(index, LONGEST_RECORD))
    return {
        loop: limits[counter]
        for loop in ir.walk(kernel.body)
        if isinstance(loop, ir.Loop)
        for counter in loop.parameters
        if counter in limits and _ends_within(loop, list(loop.initial), limits[counter] + 1)
    }


def _short_rows(kernel: ir.Kernel, axis: int, assumptions: Assumptions) -> dict[int, int]:
    """The words that are such lengths along an axis, other than the first, with their values."""
    arrays = (value.data.words for value in ir.instructions(kernel.body) if value.op in ACCESSES)
    rows = {words.shape[axis] for words in arrays if words and words.shape[-axis:]}
    loops = (s for s in ir.walk(kernel.body) if isinstance(s, ir.Loop) and not has_loops(s.body))
    tests = (
        next((s.condition for s in loop.body if isinstance(s, ir.If)), ir.TRUE)
        for loop in loops
        if all(start.op == "constant" for start in loop.initial[:1])
        and sum(1 for _ in ir.walk(loop.body)) * LONGEST_SHUFFLED_STEP <= _MOST_STATEMENTS
    )
    ends = (test.args[0].data.number for test in tests if test.op == "le" and test.args[0].op == "word")
    lengths = {}
    for word in dict.fromkeys(end for end in ends if end in rows):
        if assumptions.wish(between(word, 2, LONGEST_SHUFFLED_STEP)):
            lengths[word] = next(n for n in count(2) if assumptions.wish(between(word, n, n)))
    return lengths


class _Fixing(Rewriter):
    def __init__(self, lengths: dict[int, int]) -> None:
        super().__init__()
        self._lengths = lengths

    def leaf(self, old: ir.Value) -> ir.Value:
        length = self._lengths.get(old.data.number) if old.op == "word" else None
        return old if length is None else ir.constant(old.type, length)


def _ends_within(loop: ir.Loop, initial: list[ir.Value], trips: int) -> bool:
    """Whether constants alone lead out of a loop."""
    builder, current = ir.Builder(), initial
    for _ in range(trips):
        known = dict(zip(loop.parameters, current, strict=True))
        for statement in loop.body:
            if isinstance(statement, ir.Value) and OPERATIONS[statement.op].effect is not Effect.REQUIRED:
                args = tuple(known.get(arg, arg) for arg in statement.args)
                if all(arg.op == "constant" for arg in args):
                    known[statement] = builder.emit(statement.op, statement.type, args, statement.data)
            elif (
                isinstance(statement, ir.If)
                and known.get(statement.condition) is ir.TRUE
                and ir.terminates(statement.then)
            ):
                return True
        current = [known.get(value, value) if value.op != "merge" else value for value in loop.following]
    return False


class _Unrolling(Rewriter):
    """Takes the most trips of some loops without a barrier, and of all the others."""

    def __init__(self, most: Mapping[ir.Loop, int], otherwise: int) -> None:
        super().__init__()
        self._most, self._otherwise = most, otherwise

    def loop(self, old: ir.Loop) -> None:
        statements = list(ir.walk([old]))
        values, trips = list(map(self.value, old.initial)), _MOST_STATEMENTS // len(statements)
        has_barrier = any(
            isinstance(statement, ir.Value) and statement.op == "barrier" for statement in statements
        )
        # An array that the body makes must stay one `allocate`.
        makes_array = any(
            isinstance(statement, ir.Value) and statement.op == "allocate" for statement in statements
        )
        if not has_barrier:
            most = self._most.get(old, self._otherwise)
            trips = most and min(_MOST_ALONG_A_ROW // len(statements), most + 1)
        if makes_array or not _ends_within(old, values, trips):
            return super().loop(old)
        while True:
            self.replacements.update(zip(old.parameters, values, strict=True))
            self.block(old.body)
            if self.builder.terminated:
                return None
            values = list(map(self.value, old.following))
