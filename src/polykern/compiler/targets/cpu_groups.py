"""Runs a work-group on one CPU thread: its skeleton once, and each region in a loop over the work-items."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.speculation import can_speculate, split_shared
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.native.builder import I64, Value, constant

RunGang = Callable[[ir.Block, Value | None, dict[ir.Value, Value]], None]
"""Emits a block for so many work-items (None: a whole gang), given the values that are known so far."""


class GroupEmitter(Emitter):
    def __init__(self, machine: Machine, lanes: Lanes, run_gang: RunGang) -> None:
        super().__init__(machine)
        self._lanes = lanes
        self._run_gang = run_gang

    def if_(self, statement: ir.If) -> None:
        if statement.condition.op != "each_item":
            return super().if_(statement)
        f, machine, lanes = self.f, self.machine, self.machine.gang.lanes
        assert machine.kernel.local_size
        *outer, length = shape = machine.kernel.local_size
        shared, body = split_shared(statement.then, partial(self._lanes.is_same_everywhere, in_group=True))
        self.block(shared)
        body, limit = self._trimmed(body, len(outer))
        end = constant(I64, length) if limit is None else f.intrinsic("smin", limit, length)
        with ExitStack() as loops:
            machine.local_ids = [loops.enter_context(f.for_range(0, constant(I64, size))) for size in outer]
            row = constant(I64, 0)
            for size, index in zip(outer, machine.local_ids, strict=True):
                row = f.add(f.mul(row, size), index)
            first = loops.enter_context(f.for_range(0, end, lanes))
            machine.local_ids.append(first)
            machine.slot = f.add(f.mul(row, length + -length % lanes), first)
            triples = zip(machine.group_ids, shape, machine.local_ids, strict=True)
            machine.ids = [f.add(f.mul(group, size), index) for group, size, index in triples]
            self._run_gang(
                body, None if limit is None and length % lanes == 0 else f.sub(end, first), self.values
            )
        return None

    def _trimmed(self, region: ir.Block, dimension: int) -> tuple[ir.Block, Value | None]:
        """A region that is all one `if local_id < n:` runs as the arm alone, for the first n work-items."""
        start, last = region[:-1], region[-1]
        if not isinstance(last, ir.If) or last.otherwise or not can_speculate(start, 1 << 10):
            return region, None
        test = last.condition
        if test.op not in ("lt", "le", "eq") or not test.args[0].type.is_signed:
            return region, None
        index, bound = test.args
        index = index.args[0] if index.op == "cast" and index.type.bits >= 32 else index
        is_known = bound in self.values or bound.op in ("constant", "word")
        is_first_few = test.op != "eq" or (bound.op == "constant" and bound.data == 0)
        if not (index.op == "local_id" and index.data.number == dimension and is_known and is_first_few):
            return region, None
        limit = self.widened(self.scalar(bound), bound.type)
        return [*start, *last.then], limit if test.op == "lt" else self.f.intrinsic("sadd.sat", limit, 1)
