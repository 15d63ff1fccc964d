"""Finds loops in which each work-item of a gang walks along a row of its own.

Read across the gang, such elements lie far apart. A gang should instead move them in blocks, or take the
rows one at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from itertools import takewhile
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing, unchanging
from polykern.compiler.analysis.counted_loops import Counted, counted
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP, Lanes
from polykern.compiler.analysis.totals import totals_of
from polykern.compiler.ir.idioms import distance
from polykern.compiler.ir.nodes import defined_in, has_loops
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, Effect


class RowWalk(NamedTuple):
    """A loop whose trips may access the elements in `along` in any order."""

    counted: Counted
    along: list[ir.Value]  # accesses, made in every trip, that go on along the work-item's row
    is_independent: bool  # no trip needs anything from another, and every access goes along a row or stays
    totals: Mapping[ir.Value, str]  # if it would be independent but for these, how each is combined
    # The loads of rows that never change, and that are walked again straight away:
    in_next_trip: Set[ir.Value] = frozenset()  # of the loop around this one
    in_next_row: Set[ir.Value] = frozenset()  # of the launch


def row_walks(kernel: ir.Kernel, lanes: Lanes, aliasing: Aliasing) -> dict[ir.Loop, RowWalk]:
    loops = [statement for statement in ir.walk(kernel.body) if isinstance(statement, ir.Loop)]
    walks = (_row_walk(loop, lanes, aliasing) for loop in map(counted, loops) if loop)
    return {
        walk.counted.loop: walk
        if walk.is_independent
        else _with_rereads(walk, kernel, loops, lanes, aliasing)
        for walk in walks
        if walk
    }


def _with_rereads(
    walk: RowWalk, kernel: ir.Kernel, loops: list[ir.Loop], lanes: Lanes, aliasing: Aliasing
) -> RowWalk:
    around = [loop for loop in loops if walk.counted.loop in ir.walk(loop.body)]
    changing = defined_in(around[-1:]) - {walk.counted.counter}

    def changes(value: ir.Value) -> bool:
        return value in changing and (value.op not in ("add", "sub", "cast") or any(map(changes, value.args)))

    def of_inputs(loads: Iterable[ir.Value]) -> set[ir.Value]:
        return {load for load in loads if unchanging([load.data], kernel, aliasing)}

    in_next_trip = of_inputs(load for load in walk.along if around and not changes(load.args[0]))
    outer = () if kernel.local_size else kernel.dimensions[-2:-1]
    alike = (load for load in walk.along for d in outer if not lanes.varies_along(load.args[0], d))
    in_next_row = of_inputs(load for load in alike if not around or load in in_next_trip)
    return walk._replace(in_next_trip=in_next_trip, in_next_row=in_next_row)


def _row_walk(loop: Counted, lanes: Lanes, aliasing: Aliasing) -> RowWalk | None:
    values = list(ir.instructions(loop.rest))
    if lanes.varies(loop.counter) or lanes.varies(loop.stop):
        return None
    if any(OPERATIONS[value.op].effect is Effect.REQUIRED and value.op != "store" for value in values):
        return None
    accesses = [value for value in values if value.op in ACCESSES]
    along = [access for access in accesses if access in loop.rest and _goes_along_a_row(access, loop, lanes)]
    written = {access.data: access for access in along if access.op == "store"}
    buffers = {access.data for access in accesses}
    stored = {access.data for access in accesses if access.op == "store"}
    for buffer in dict.fromkeys(access.data for access in along):
        own = [access for access in accesses if access.data is buffer]
        if buffer in stored and not (buffer in written and _keep_order(own, written[buffer], along)):
            return None
        if not aliasing.apart(buffer, (buffers if buffer in stored else stored) - {buffer}):
            return None
    is_simple = all(
        access in along
        or (
            access.op == "load"
            and access.data.space != "private"
            and (access.args[0] not in loop.inside or loop.counts_along(access.args[0]))
        )
        for access in accesses
    )
    is_simple = is_simple and not has_loops(loop.rest)
    totals = totals_of(loop) if is_simple and sum(map(lanes.is_scalar, loop.loop.parameters)) == 1 else {}
    return RowWalk(loop, along, is_simple and len(loop.loop.parameters) == 1, totals) if along else None


def _keep_order(accesses: list[ir.Value], store: ir.Value, along: list[ir.Value]) -> bool:
    """Whether each is to the store's element, or loads one further on before a trip has stored anything."""
    first_loads = list(takewhile(lambda access: access.op == "load", accesses))
    return all(
        access in along
        and (
            access.args[0] is store.args[0]
            or (access in first_loads and (distance(store.args[0], access.args[0]) or 0) > 0)
        )
        for access in accesses
    )


def _goes_along_a_row(access: ir.Value, loop: Counted, lanes: Lanes) -> bool:
    offset = access.args[0]
    if access.data.space == "private" or offset not in lanes.steps or not loop.counts_along(offset):
        return False
    step = lanes.steps[offset]
    return offset.type is ir.I64 and (step is None or abs(step) > LONGEST_SHUFFLED_STEP)
