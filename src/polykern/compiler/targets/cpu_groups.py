"""Runs a work-group on one CPU thread: its skeleton once, and each region in a loop over the work-items."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.speculation import can_speculate, first_few, first_few_bounds, split_shared
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, Effect
from polykern.compiler.targets.cpu_machine import Cpu
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang
from polykern.native.builder import I64, Value, constant

StartGang = Callable[[Gang, Value | None, dict[ir.Value, Value]], Emitter]
"""Gives an emitter for so many work-items (None: a whole gang), and the values that are known so far."""

_CHAINS = 8  # independent vector operations that keep a core's multipliers busy
_SHORTEST_CHAIN = 8


class GroupEmitter(Emitter):
    def __init__(self, machine: Cpu, lanes: Lanes, start_gang: StartGang) -> None:
        super().__init__(machine)
        self._lanes = lanes
        self._start_gang = start_gang
        self._is_kept = machine.is_kept

    def if_(self, statement: ir.If) -> None:
        if statement.condition.op != "each_item":
            return super().if_(statement)
        f, machine = self.f, self.machine
        assert machine.kernel.local_size
        *outer, length = machine.kernel.local_size
        shared, body = split_shared(statement.then, partial(self._lanes.is_same_everywhere, in_group=True))
        self.block(shared)
        body, limit = self._trimmed(body, len(outer))
        gang, end = machine.gang, constant(I64, length)
        if limit and not limit.ref.startswith("%"):
            length = min(max(int(limit.ref), 0), length)
            limit, end = None, constant(I64, length)
            if length and not any(_keeps_lanes(value) for value in ir.instructions(body)):
                width = min(gang.width, 1 << (length - 1).bit_length())
                gang = gang._replace(width=width, pieces=min(gang.pieces, -(-length // width)))
        is_single = not limit and 0 < length <= gang.lanes
        rows = math.gcd(outer[-1], _CHAINS // gang.pieces) if outer and self._is_chain(body) else 1
        with ExitStack() as loops:
            steps = [*[1] * len(outer), rows][1:]
            ids = [
                loops.enter_context(f.for_range(0, constant(I64, size), step))
                for size, step in zip(outer, steps, strict=True)
            ]
            end = f.intrinsic("smin", limit, end) if limit else end
            first = constant(I64, 0) if is_single else loops.enter_context(f.for_range(0, end, gang.lanes))
            count = f.sub(end, first) if limit or length % gang.lanes else None
            places = [
                self._place([*ids[:-1], *(f.add(i, row) for i in ids[-1:]), first]) for row in range(rows)
            ]
            emitters = [self._start_gang(gang, count, self.values) for _ in places]
            for part in ([statement] for statement in body) if rows > 1 else [body]:
                for emitter, place in zip(emitters, places, strict=True):
                    machine.local_ids, machine.ids, machine.slot = place
                    emitter.block(part)
        return None

    def _place(self, local_ids: list[Value]) -> tuple[list[Value], list[Value], Value]:
        """The machine's local ids, ids and slot for a gang."""
        f, machine, shape = self.f, self.machine, self.machine.kernel.local_size or ()
        slot, padded = constant(I64, 0), [*shape[:-1], shape[-1] + -shape[-1] % machine.gang.lanes]
        for size, index in zip(padded, local_ids, strict=True):
            slot = f.add(f.mul(slot, size), index)
        triples = zip(machine.group_ids, shape, local_ids, strict=True)
        return local_ids, [f.add(f.mul(group, size), index) for group, size, index in triples], slot

    def _is_chain(self, region: ir.Block) -> bool:
        """Whether a region only sums products into its own variables, as a tile's inner loop does.

        Several rows then run abreast: each hides the others' latency, and they share their loads.
        """
        values = [statement for statement in region if isinstance(statement, ir.Value)]
        is_contained = len(values) == len(region) and all(
            OPERATIONS[v.op].effect is Effect.PURE
            or v.op == "load"
            or (v.op == "store" and self._is_kept(v.data))
            for v in values
        )
        return is_contained and _SHORTEST_CHAIN <= sum(v.op == "fma" for v in values) >= len(values) // 8

    def _trimmed(self, region: ir.Block, dimension: int) -> tuple[ir.Block, Value | None]:
        """A region that is all `if local_id < n:` and the like runs only for the first so many work-items."""
        if not (bounds := first_few_bounds(region, dimension)):
            return region, None
        if all(bound.op == "constant" for bound, _ in bounds):
            limit = constant(I64, min(max(bound.data + more for bound, more in bounds), ir.I32.high))
        elif len(bounds) == 1 and (bounds[0][0] in self.values or bounds[0][0].op == "word"):
            bound, more = bounds[0]
            limit = self.f.intrinsic("sadd.sat", self.widened(self.scalar(bound), bound.type), more)
        else:
            return region, None
        last = region[-1]
        is_settled = (
            len(bounds) == 1
            and isinstance(last, ir.If)
            and not last.otherwise
            and first_few(last.condition, dimension) is last.condition
            and not can_speculate([last], 1 << 10)
        )
        return [*region[:-1], *last.then] if is_settled and isinstance(last, ir.If) else region, limit


def _keeps_lanes(value: ir.Value) -> bool:
    """Whether an instruction uses what is laid out for the kernel's usual gang."""
    return value.op == "accumulate" or (value.op in ACCESSES and value.data.space == "private")
