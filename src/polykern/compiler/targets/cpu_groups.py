"""Runs a work-group on one CPU thread: its skeleton once, and each region in a loop over the work-items."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from polykern.compiler import ir
from polykern.compiler.analysis.speculation import can_speculate
from polykern.compiler.targets.llvm import operations
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.native.builder import I64, Value, constant

RunGang = Callable[[ir.Block, Value | None, dict[ir.Value, Value]], None]
"""Emits a block for so many work-items (None: a whole gang), given the values that are known so far."""


class GroupEmitter(Emitter):
    def __init__(self, machine: Machine, lanes: int, run_gang: RunGang) -> None:
        super().__init__(machine)
        self._lanes = lanes
        self._run_gang = run_gang

    def if_(self, statement: ir.If) -> None:
        if statement.condition.op != "each_item":
            return super().if_(statement)
        f, machine, lanes = self.f, self.machine, self._lanes
        assert machine.kernel.local_size
        *outer, length = shape = machine.kernel.local_size
        body, limit = self._trimmed(statement.then, len(outer))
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
        index, bound = (
            arg.args[0] if arg.op == "cast" and arg.args[0].op == "local_id" else arg for arg in test.args
        )
        is_first_few = test.op != "eq" or (bound.op == "constant" and bound.data == 0)
        if not (
            index.op == "local_id"
            and index.data.number == dimension
            and is_first_few
            and self._is_uniform(bound, start)
        ):
            return region, None
        limit = self.widened(self._early(bound), bound.type)
        return [*start, *last.then], limit if test.op == "lt" else self.f.intrinsic("sadd.sat", limit, 1)

    def _is_uniform(self, value: ir.Value, inside: Sequence[object]) -> bool:
        return (
            all(self._is_uniform(arg, inside) for arg in value.args)
            if value in inside
            else value.op != "local_id"
        )

    def _early(self, value: ir.Value) -> Value:
        """A uniform value of a region, computed ahead of its loop."""
        if value.serial and value not in self.values:
            return operations.emit(self.f, value, [self._early(arg) for arg in value.args])
        return self.scalar(value)
