"""Decides whether a CPU runs work-items in gangs, or alone with the trips of their loops in the lanes.

Alone is better where each goes along rows of its own, and where a few long ones would leave cores idle.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import counted
from polykern.compiler.analysis.prover import Prover
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.guards import Assumptions, Condition, all_of, any_of, at_least_zero
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.targets.gang_width import Weighed, is_scattered
from polykern.compiler.targets.llvm.vectors import Gang
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.targets.cpu_bodies import Body
    from polykern.compiler.targets.parallel_loops import Parallel

_HANDFUL, _FEW = 16, 512  # work-items
_LONG = 256  # trips, or elements of an array for each work-item
_ENOUGH_TRIPS = 32  # to fill vectors
_CLEAR_GAIN = 1.2


class Decision:
    def __init__(
        self, body: Body, weighed: Weighed, parallel: list[Parallel], assumptions: Assumptions
    ) -> None:
        self._body, self._weighed, self._parallel, self._assumptions = body, weighed, parallel, assumptions

    def gang(self) -> Gang:
        gang = self._weighed.gang
        if gang.lanes == 1 or self._body.kernel.local_size or not self._weighed.trips:
            return gang
        return Gang(1) if self._is_cheaper_alone() else self._for_few_items(gang)

    def _is_cheaper_alone(self) -> bool:
        """A loop whose length the launch does not show counts as long half the time."""
        weighed = self._weighed
        needed = weighed.one_by_one - weighed.together / _CLEAR_GAIN
        if sum(each.saving for each in self._parallel) <= needed:
            return False
        saving = 0.0
        for walk, own in self._parallel:
            is_long = self._has_trips(walk.counted.loop, _ENOUGH_TRIPS)
            saving += own / 2 if is_long is None else own * self._assumptions.wish(is_long)
        return saving > needed

    def _for_few_items(self, gang: Gang) -> Gang:
        """Lanes that go their own ways in memory cost the same however few of them run."""
        kernel, loops = self._body.kernel, list(self._weighed.trips)
        accesses = [value for value in ir.instructions(loops) if value.op in ACCESSES]
        items = tuple(Word.GLOBAL_SIZE + dimension for dimension in range(kernel.rank))

        def has_at_most(count: int) -> bool:
            sizes = (tuple(access.data.words.shape) for access in accesses if access.data.words)
            signs = [at_least_zero([(1, size), (-_LONG, items)]) for size in sizes]
            signs += filter(None, (self._has_trips(loop, _LONG) for loop in loops))
            return self._assumptions.finds(all_of([at_least_zero([(count, ()), (-1, items)]), any_of(signs)]))

        if not any(is_scattered(access, self._body.lanes) for access in accesses):
            return Gang(1) if self._parallel and has_at_most(1) else gang
        in_lanes = set(ir.walk([each.walk.counted.loop for each in self._parallel]))
        needs_no_gang = all(loop in in_lanes or has_loops(loop.body) for loop in loops)
        if has_at_most(_FEW if needs_no_gang else _HANDFUL):
            return Gang(1)
        return gang._replace(pieces=1) if gang.pieces > 1 and has_at_most(_FEW) else gang

    def _has_trips(self, loop: ir.Loop, least: int) -> Condition | None:
        """None unless their number follows from the launch."""
        if not (found := counted(loop)):
            return None
        prover = self._prover
        terms = prover.in_values(prover.polynomial(found.stop) - prover.polynomial(found.start))
        if any(factor.op != "word" or factor.type is ir.U64 for _, factors in terms for factor in factors):
            return None
        words = ((number, tuple(factor.data.number for factor in factors)) for number, factors in terms)
        return at_least_zero([*words, (-least, ())])

    @cached_property
    def _prover(self) -> Prover:
        kernel, shared, *_ = self._body
        return Prover(whole := kernel._replace(body=[*kernel.prologue, *shared, *kernel.body]), Ranges(whole))
