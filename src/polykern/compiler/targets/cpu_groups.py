"""Runs a work-group on one CPU thread: its skeleton once, and each region in a loop over the work-items."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.speculation import can_speculate, split_shared
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang
from polykern.native.builder import I64, Value, constant

RunGang = Callable[[Gang, ir.Block, Value | None, dict[ir.Value, Value]], None]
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
        gang, end = machine.gang, constant(I64, length)
        if limit and not limit.ref.startswith("%"):
            length = min(max(int(limit.ref), 0), length)
            limit, end = None, constant(I64, length)
            if length and not any(_keeps_lanes(value) for value in ir.instructions(body)):
                width = min(gang.width, 1 << (length - 1).bit_length())
                gang = gang._replace(width=width, pieces=min(gang.pieces, -(-length // width)))
        with ExitStack() as loops:
            machine.local_ids = [loops.enter_context(f.for_range(0, constant(I64, size))) for size in outer]
            row = constant(I64, 0)
            for size, index in zip(outer, machine.local_ids, strict=True):
                row = f.add(f.mul(row, size), index)
            end = f.intrinsic("smin", limit, end) if limit else end
            is_single = not limit and 0 < length <= gang.lanes
            first = constant(I64, 0) if is_single else loops.enter_context(f.for_range(0, end, gang.lanes))
            machine.local_ids.append(first)
            machine.slot = f.add(f.mul(row, shape[-1] + -shape[-1] % lanes), first)
            triples = zip(machine.group_ids, shape, machine.local_ids, strict=True)
            machine.ids = [f.add(f.mul(group, size), index) for group, size, index in triples]
            count = f.sub(end, first) if limit or length % gang.lanes else None
            self._run_gang(gang, body, count, self.values)
        return None

    def _trimmed(self, region: ir.Block, dimension: int) -> tuple[ir.Block, Value | None]:
        """A region that is all `if local_id < n:` and the like runs only for the first so many work-items."""
        branches = [statement for statement in region if not can_speculate([statement], 1 << 10)]
        tests = [
            _first_few(s.condition, dimension) if isinstance(s, ir.If) and not s.otherwise else None
            for s in branches
        ]
        bounds = [(test.args[1], int(test.op != "lt")) for test in tests if test]
        if not bounds or len(bounds) < len(branches):
            return region, None
        if all(bound.op == "constant" for bound, _ in bounds):
            limit = constant(I64, min(max(bound.data + more for bound, more in bounds), ir.I32.high))
        elif len(bounds) == 1 and (bounds[0][0] in self.values or bounds[0][0].op == "word"):
            bound, more = bounds[0]
            limit = self.f.intrinsic("sadd.sat", self.widened(self.scalar(bound), bound.type), more)
        else:
            return region, None
        last = region[-1]
        is_settled = branches == [last] and isinstance(last, ir.If) and last.condition is tests[0]
        return [*region[:-1], *last.then] if is_settled and isinstance(last, ir.If) else region, limit


def _first_few(condition: ir.Value, dimension: int) -> ir.Value | None:
    """A comparison that the condition implies, and that holds only for the lowest local ids."""
    if condition.op == "and":
        return next(filter(None, (_first_few(arg, dimension) for arg in condition.args)), None)
    if condition.op not in ("lt", "le", "eq") or not condition.args[0].type.is_signed:
        return None
    index, bound = condition.args
    index = index.args[0] if index.op == "cast" and index.type.bits >= 32 else index
    is_low = condition.op != "eq" or (bound.op == "constant" and bound.data == 0)
    return condition if index.op == "local_id" and index.data.number == dimension and is_low else None


def _keeps_lanes(value: ir.Value) -> bool:
    """Whether an instruction uses what is laid out for the kernel's usual gang."""
    return value.op == "accumulate" or (value.op in ACCESSES and value.data.space == "private")
