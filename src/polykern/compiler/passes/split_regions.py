"""Splits a kernel at its barriers, for a target on which one thread runs a whole group.

What is left is a skeleton of uniform control flow, which runs once for the group, around regions without
barriers, each of which runs for every work-item in turn. A region is an `If` on `places.each_item()`.
A value that outlives its region is computed again if that is cheap, and otherwise kept in a private array.
"""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.variance import WITHIN_GROUP, Variance
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import load, store, when
from polykern.compiler.ir.nodes import defined_in
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, Effect
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.remove_dead import remove_dead
from polykern.compiler.passes.settings import Settings

_ZERO = ir.constant(ir.I64, 0)
_MOST_REPEATED = 12  # instructions


def split_regions(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    if not (settings.runs_gangs and kernel.local_size):
        return kernel
    if kernel.is_team:  # one gang, whose lanes run in step
        return kernel._replace(body=[ir.If(places.each_item(), kernel.body, [])])
    return remove_dead(_Skeleton(kernel).rewrite(kernel), settings)


class _Region(Rewriter):
    """Copies statements into one region. A work-item that jumps out of it is parked until it gets there."""

    def __init__(self, skeleton: _Skeleton) -> None:
        super().__init__()
        self._skeleton = skeleton
        self._end = ir.Scope()
        self.statement = ir.If(places.each_item(), [], [])
        for is_parked in skeleton.parked.values():
            with when(self.builder, load(self.builder, is_parked, _ZERO)):
                self.builder.jump(self._end)

    def value(self, old: ir.Value) -> ir.Value:
        if old in self.replacements and (
            old in self._skeleton.inner or self._skeleton.homes.get(old) is self
        ):
            return self.replacements[old]
        return self._skeleton.fetch(old, self)

    def jump(self, old: ir.Jump) -> None:
        if old.scope in self.scopes:
            return super().jump(old)
        skeleton = self._skeleton
        self.give(old.scope.results, old.values)
        skeleton.parked[old.scope] = skeleton.flags[old.scope]
        store(self.builder, skeleton.flags[old.scope], _ZERO, ir.TRUE)
        self.builder.jump(self._end)
        return None

    def give(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        """Keep the values of varying merges. All are read before any is written, since they may swap."""
        skeleton = self._skeleton
        given = [
            (m, self.value(value)) for m, value in zip(merges, values, strict=True) if skeleton.varies(m)
        ]
        for merge, value in given:
            store(self.builder, skeleton.memory_for(merge), _ZERO, value)

    def finish(self) -> None:
        """Until now, later regions could still ask this one to keep a value."""
        builder = self.builder
        if not builder.terminated:
            builder.jump(self._end)
        body, builder.block = builder.block, self.statement.then
        builder.close(self._end, body, [])


class _Skeleton(Rewriter):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__()
        self._variance = Variance(kernel)
        self._regions: list[_Region] = []
        self._open: _Region | None = None
        self._has_met_barrier = False  # since the open region last used shared memory
        self._memory: dict[ir.Value, ir.Buffer] = {}
        self._open_scopes: set[ir.Scope] = set()
        self.homes: dict[ir.Value, _Region] = {}  # of the values that a region defines at its top level
        self.inner: set[ir.Value] = set()  # those that it defines deeper
        self.flags: dict[ir.Scope, ir.Buffer] = {}
        self.parked: dict[ir.Scope, ir.Buffer] = {}  # the flags that may be set by now

    def rewrite(self, kernel: ir.Kernel) -> ir.Kernel:
        self.block(kernel.body)
        self._close()
        for region in self._regions:
            region.finish()
        return kernel._replace(body=self.builder.block)

    # Values

    def varies(self, value: ir.Value) -> bool:
        return bool(self._variance.of(value) & WITHIN_GROUP)

    def memory_for(self, value: ir.Value) -> ir.Buffer:
        """Where a value is kept between regions. The first call has its region store it."""
        if value not in self._memory:
            space = "private" if self.varies(value) else "local"
            self._memory[value] = ir.Buffer("kept", value.type, space=space, length=1)
            if (home := self.homes.get(value)) and not home.builder.terminated:
                store(home.builder, self._memory[value], _ZERO, home.replacements[value])
        return self._memory[value]

    def value(self, old: ir.Value) -> ir.Value:
        return self.fetch(old, self)

    def fetch(self, old: ir.Value, user: Rewriter) -> ir.Value:
        """A value from outside the region, or the skeleton, that needs it."""
        if not old.serial or old in self.replacements:
            return self.replacements.get(old, old)
        if self._work_to_repeat(old, _MOST_REPEATED) >= 0:
            return user.builder.emit(old.op, old.type, tuple(map(user.value, old.args)), old.data)
        return load(user.builder, self.memory_for(old), _ZERO)

    def _work_to_repeat(self, value: ir.Value, budget: int) -> int:
        """What is left of the budget; negative if the value cannot be computed again within it."""
        if not value.serial or value in self.replacements:
            return budget
        if value.op == "merge" or OPERATIONS[value.op].effect is not Effect.PURE:
            return -1
        budget -= OPERATIONS[value.op].cost
        for arg in value.args:
            budget = self._work_to_repeat(arg, budget) if budget >= 0 else budget
        return budget

    # Regions

    def _region(self) -> _Region:
        if not self._open:
            self._open = _Region(self)
            self._regions.append(self._open)
        return self._open

    def _close(self) -> None:
        if self._open:
            self.builder.block.append(self._open.statement)
            self.builder.forget_memory()
        self._open, self._has_met_barrier = None, False

    def _is_structure(self, statement: ir.Statement) -> bool:
        """Whether the group must run a statement together: for a barrier, or to jump past one."""
        return any(
            inner.op in ("barrier", "total")
            if isinstance(inner, ir.Value)
            else isinstance(inner, ir.Jump)
            and inner.scope in self._open_scopes
            and not self._variance.control[inner] & WITHIN_GROUP
            for inner in ir.walk([statement])
        )

    def block(self, block: ir.Block) -> None:
        for statement in block:
            if isinstance(statement, ir.Value) and statement.op == "barrier":
                self._has_met_barrier = self._open is not None
            elif not self._is_structure(statement):
                self._add_to_region(statement)
            else:
                if not isinstance(statement, ir.Jump | ir.Loop):
                    self._close()
                super().block([statement])
                if self.builder.terminated:
                    return

    def _add_to_region(self, statement: ir.Statement) -> None:
        """Code that shares no memory may as well run before a barrier, which spares keeping its operands."""
        values = list(ir.instructions([statement]))
        shares = (v.op == "fence" or (v.op in ACCESSES and v.data.space != "private") for v in values)
        if (self._has_met_barrier and any(shares)) or (self._open and self._open.builder.terminated):
            self._close()
        region = self._region()
        own = statement.results if isinstance(statement, ir.Scope) else [statement]
        self.homes |= {value: region for value in own if isinstance(value, ir.Value)}
        self.inner.update(value for value in defined_in([statement]) if value not in self.homes)
        region.block([statement])

    def _give(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        if any(map(self.varies, merges)):
            self._region().give(merges, values)
        self._close()

    # The skeleton's own statements. Only uniform merges are left in it.

    def keeps(self, old: ir.Value) -> bool:
        return not self.varies(old)

    def nested(self, block: ir.Block) -> ir.Block:
        with self.builder.nested() as copy:
            self.block(block)
            self._close()
        return copy

    def jump(self, old: ir.Jump) -> None:
        self._give(old.scope.results, old.values)
        super().jump(old)

    def scope(self, old: ir.Scope) -> None:
        builder, kept = self.builder, [result for result in old.results if self.keeps(result)]
        scope = self.scopes[old] = ir.Scope()
        self._open_scopes.add(old)
        with builder.nested() as body:
            if self._variance.scopes[old] & WITHIN_GROUP or any(
                self._variance.control[j] & WITHIN_GROUP for j in old.jumps
            ):
                self.flags[old] = ir.Buffer("parked", ir.BOOL, space="private", length=1)
                store(self._region().builder, self.flags[old], _ZERO, ir.FALSE)
            self.block(old.body)
            self._close()
            if not builder.terminated:  # every work-item has been parked
                builder.jump(scope, [ir.constant(result.type, 0) for result in kept])
        self._open_scopes.remove(old)
        self.parked.pop(old, None)
        results = builder.close(scope, body, [ir.Value("merge", result.type) for result in kept])
        self.replacements.update(zip(kept, results, strict=True))

    def loop(self, old: ir.Loop) -> None:
        self._give(old.parameters, old.initial)
        kept = [n for n, parameter in enumerate(old.parameters) if self.keeps(parameter)]
        initial, parameters = (
            [self.value(old.initial[n]) for n in kept],
            [ir.Value("merge", old.parameters[n].type) for n in kept],
        )
        self.replacements.update(zip((old.parameters[n] for n in kept), parameters, strict=True))
        with self.builder.nested(repeats=True) as body:
            self.block(old.body)
            following = initial
            if not self.builder.terminated:
                self._give(old.parameters, old.following)
                following = [self.value(old.following[n]) for n in kept]
        self.builder.loop(parameters, initial, body, following)
