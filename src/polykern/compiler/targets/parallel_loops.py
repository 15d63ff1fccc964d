"""Finds the loops of one work-item whose trips can run side by side, and what that would save."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.counted_loops import Counted, counted
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.rows import RowWalk
from polykern.compiler.analysis.totals import totals_of
from polykern.compiler.ir.idioms import distance
from polykern.compiler.ir.nodes import blocks_of
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, Effect
from polykern.compiler.targets.llvm.vectors import VectorUnit
from polykern.compiler.targets.row_kernels import RowKernel

_LONGEST_BODY, _LONGEST_KERNEL = 600, 2000  # statements
_COUNTING = 2  # instructions in each trip


class Parallel(NamedTuple):
    walk: RowWalk
    saving: float  # in instructions, for each work-item


class ParallelLoops:
    """`trips` guesses how often the body of each loop that matters runs."""

    def __init__(
        self,
        kernel: ir.Kernel,
        walks: Mapping[ir.Loop, RowWalk],
        trips: Mapping[ir.Loop, float],
        unit: VectorUnit,
        aliasing: Aliasing,
    ) -> None:
        self._kernel, self._walks, self._trips, self._unit, self._aliasing = (
            kernel,
            walks,
            trips,
            unit,
            aliasing,
        )

    def best(self) -> list[Parallel]:
        """None of them lies within another."""
        is_long = sum(1 for _ in ir.walk(self._kernel.body)) > _LONGEST_KERNEL
        return [] if is_long or self._kernel.local_size else self._within(self._kernel.body)

    def _within(self, block: ir.Block) -> list[Parallel]:
        found = []
        for statement in block:
            inner = [each for part in blocks_of(statement) for each in self._within(part)]
            loop = counted(statement) if isinstance(statement, ir.Loop) and statement in self._trips else None
            own = loop and self._parallel(loop, sum(each.saving for each in inner))
            found += [own] if own else inner
        return found

    def _parallel(self, loop: Counted, least_saving: float) -> Parallel | None:
        totals = totals_of(loop)
        loop = loop._replace(rest=_with_stores_last(loop.rest))
        if len(totals) + 1 < len(loop.loop.parameters) or not _has_plain_effects(loop.rest):
            return None
        row = RowKernel.of(walk := RowWalk(loop, [], not totals, totals), self._kernel)
        weighed = row.weighed(self._unit)
        saving = self._trips[loop.loop] * (weighed.one_by_one + _COUNTING - weighed.together)
        if weighed.gang.lanes == 1 or saving <= least_saving:
            return None
        known = self._walks.get(loop.loop)
        is_apart = (known and (known.is_independent or known.totals)) or self._trips_stay_apart(
            row.kernel, row.lanes
        )
        return Parallel(walk, saving) if is_apart else None

    def _trips_stay_apart(self, row: ir.Kernel, lanes: Lanes) -> bool:
        accesses = [value for value in ir.instructions(row.body) if value.op in ACCESSES]
        buffers = {access.data for access in accesses}
        stored = list(dict.fromkeys(access.data for access in accesses if access.op == "store"))
        offsets = ([access.args[0] for access in accesses if access.data is buffer] for buffer in stored)
        return all(_lie_within_a_step(own, lanes) for own in offsets) and all(
            self._aliasing.apart(buffer, buffers - {buffer}) for buffer in stored
        )


def _with_stores_last(body: ir.Block) -> ir.Block:
    """A store waits for later checks, unless its array has other accesses after it."""
    values = list(ir.instructions(body))
    last = {value.data: value for value in values if value.op in ACCESSES}
    checks = [place for place, value in enumerate(values) if value.op == "check"]
    waiting = [
        v for v in values[: max(checks, default=0)] if v.op == "store" and last[v.data] is v and v in body
    ]
    return [*(statement for statement in body if statement not in waiting), *waiting]


def _has_plain_effects(body: ir.Block) -> bool:
    """Checks, then stores outside any inner loop: so a trip that faults can be run again alone."""
    statements = list(ir.walk(body))
    values = [statement for statement in statements if isinstance(statement, ir.Value)]
    effects = [value.op for value in values if OPERATIONS[value.op].effect is Effect.REQUIRED]
    inner = ir.instructions([statement for statement in statements if isinstance(statement, ir.Loop)])
    return (
        len(statements) <= _LONGEST_BODY
        and effects == ["check"] * effects.count("check") + ["store"] * effects.count("store")
        and not any(value.op == "store" for value in inner)
        and all(_is_plain(value) for value in values if OPERATIONS[value.op].effect is not Effect.PURE)
    )


def _is_plain(value: ir.Value) -> bool:
    if value.op in ("load", "store"):
        return bool(value.data.words or value.data.space == "table")
    return value.op == "check"


def _lie_within_a_step(offsets: Sequence[ir.Value], lanes: Lanes) -> bool:
    """Then no two trips meet at an element."""
    first = offsets[0]
    step = lanes.step(first) if lanes.is_scalar(first) and first.type.bits >= 32 else None
    places = [place for offset in offsets if (place := distance(first, offset)) is not None]
    return len(places) == len(offsets) and max(places) - min(places) < abs(step or 0)
