"""The control flow of a gang. Branches that lanes may take apart run one after the other, under masks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import filterfalse, takewhile
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.ragged_loops import carried_results
from polykern.compiler.analysis.speculation import can_speculate
from polykern.compiler.ir.nodes import defined_in, escapes, exits, expectation, operands_of
from polykern.compiler.ir.operations import OPERATIONS, Effect
from polykern.compiler.targets.llvm import operations
from polykern.compiler.targets.llvm.gang_values import GangValues, Line
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Vectors, Wide, WideVariable, each
from polykern.native.builder import Value

_CHEAPER_THAN_A_TEST = 4
_LONGEST_IDLE_TRIP = 40


class _Entering(NamedTuple):
    """The lanes that reach a statement."""

    mask: Wide
    is_full: Value


class _Waiting:
    """The lanes that have jumped to a masked scope's end. Most scopes lose no lane, and need no `mask`."""

    def __init__(self, mask: WideVariable | None, loop_depth: int) -> None:
        self.mask = mask
        self.loop_depth = loop_depth
        self.is_empty = True


class GangEmitter(GangValues):
    def __init__(self, machine: Machine, lanes: Lanes, vectors: Vectors) -> None:
        super().__init__(machine, lanes, vectors)
        self._merges: dict[ir.Value, WideVariable] = {}
        self._waiting: dict[ir.Scope, _Waiting] = {}
        self._resume: list[str] = []  # where other lanes may be waiting, for when the running ones are gone
        self._loop_depth = 0
        self._tested_late: set[ir.Statement] = set()
        # A jump may also give its values to lanes that go on, since a later jump gives them theirs.
        self._overwritable: dict[ir.Jump, Wide] = {}
        self._carried: dict[ir.Value, ir.Value] = {}  # results that a loop's parameter holds for all lanes
        self._defaults: dict[ir.Value, ir.Value] = {}  # what results are in the lanes that are off

    # Merges

    def declare(self, merges: Sequence[ir.Value]) -> None:
        super().declare([merge for merge in merges if self.lanes.is_scalar(merge)])
        for merge in filterfalse(self.lanes.is_scalar, merges):
            element = self.vectors.flag if merge.type is ir.BOOL else operations.type_of(merge.type)
            self._merges[merge] = WideVariable(self.vectors, element)

    def give(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        for merge, value in zip(merges, values, strict=True):
            if not self.lanes.is_scalar(merge):
                self._merges[merge].set(self.wide(value))
            elif line := self.line(value):
                self.variables[merge].set(line.first)

    def receive(self, merges: Sequence[ir.Value]) -> None:
        for merge in merges:
            if not self.lanes.is_scalar(merge):
                self.define(merge, self._merges[merge].get())
            elif self.lanes.varies(merge):
                self.lines[merge] = Line(self.variables[merge].get(), self.lanes.step(merge) or 0)
            else:
                super().receive([merge])

    def _empty_mask(self) -> WideVariable:
        mask = WideVariable(self.vectors, self.vectors.flag)
        mask.set(None)
        return mask

    def _add_running(self, mask: WideVariable) -> None:
        mask.set(each(self.f.or_, mask.get(), self.vectors.mask))

    # Statements

    def loop(self, loop: ir.Loop) -> None:
        """Lanes that have left go on computing garbage, except in the parameters that are also results."""
        # If only arithmetic follows the last way out, a trip is one basic block with its test at the end.
        tail = list(takewhile(lambda s: can_speculate([s], _LONGEST_IDLE_TRIP), reversed(loop.body)))
        last = loop.body[-len(tail) - 1] if len(tail) < len(loop.body) else None
        is_exit = isinstance(last, ir.If) and self.lanes.varies(last.condition) and escapes([last])
        if last and is_exit and can_speculate(tail, _LONGEST_IDLE_TRIP) and not ir.terminates(loop.body):
            self._tested_late |= {last, loop}
        self._loop_depth += 1
        before, self.vectors.is_in_masked_loop = self.vectors.is_in_masked_loop, bool(self._resume)
        super().loop(loop)
        self.vectors.is_in_masked_loop = before
        self._loop_depth -= 1

    def go_round(self, loop: ir.Loop) -> None:
        super().go_round(loop)
        settled = takewhile(lambda statement: not escapes([statement]), reversed(loop.body))
        merges = {result for scope in settled if isinstance(scope, ir.Scope) for result in scope.results}
        for parameter, following in zip(loop.parameters, loop.following, strict=True):
            is_kept = following in merges and self._defaults.get(following) is parameter
            if parameter in self._carried.values() and not is_kept:
                kept = self.vectors.select(self.vectors.mask, self.wide(following), self.wide(parameter))
                self._merges[parameter].set(kept)

    def repeat(self, loop: ir.Loop, goes_on: Value | None, head: str, again: str) -> None:
        if loop not in self._tested_late:
            return super().repeat(loop, goes_on, head, again)
        is_running = self.vectors.any(self.vectors.mask)
        self.f.jump_if(self.f.and_(goes_on, is_running) if goes_on else is_running, head, likely=True)
        return self.f.branch(is_running, again, self._resume[-1], likely=False)

    def if_(self, statement: ir.If) -> None:
        if not self.lanes.varies(statement.condition):
            return super().if_(statement)
        with nullcontext() if statement.otherwise else self.unless_surely(statement.condition, False):
            return self._take_apart(statement)

    def _take_apart(self, statement: ir.If) -> None:
        vectors = self.vectors
        entering = _Entering(vectors.mask, vectors.is_full)
        going_on = self._empty_mask() if escapes([statement]) else None
        if statement.then and isinstance(statement.then[-1], ir.Jump) and not escapes(statement.then[:-1]):
            self._overwritable[statement.then[-1]] = entering.mask
        self._arm(statement, True, entering, going_on)
        if statement.otherwise or going_on:
            self._arm(statement, False, entering, going_on)
        if not going_on:
            return vectors.set_mask(*entering)
        if statement in self._tested_late:
            return vectors.set_mask(going_on.get())
        return (
            self.f.jump(self._resume[-1]) if ir.terminates([statement]) else self._go_on_with(going_on.get())
        )

    def _arm(
        self, statement: ir.If, truth: bool, entering: _Entering, survivors: WideVariable | None
    ) -> None:
        f, arm, end = self.f, statement.then if truth else statement.otherwise, self.f.block()
        condition, expected = statement.condition, expectation(statement.condition)
        mask = each(
            f.and_, entering.mask, self.wide(condition) if truth else each(f.not_, self.wide(condition))
        )
        if not can_speculate(arm, _CHEAPER_THAN_A_TEST):
            f.jump_if(
                f.not_(self.vectors.any(mask)), end, likely=None if expected is None else expected != truth
            )
        self.vectors.set_mask(mask)
        self._run(arm, end, survivors)

    def _run(self, block: ir.Block, end: str, survivors: WideVariable | None = None) -> None:
        """Emit a block, behind which other lanes are waiting."""
        self._resume.append(end)
        self.block(block)
        self._resume.pop()
        if survivors and not ir.terminates(block):
            self._add_running(survivors)
        self.f.start(end)

    def _go_on_with(self, mask: Wide) -> None:
        self.f.jump_if(self.f.not_(self.vectors.any(mask)), self._resume[-1])
        self.vectors.set_mask(mask)

    def scope(self, scope: ir.Scope, part: ir.Block | None = None) -> None:
        if not self.lanes.is_masked(scope):
            return super().scope(scope, part)
        entering = _Entering(self.vectors.mask, self.vectors.is_full)
        waiting = self._waiting[scope] = _Waiting(
            self._empty_mask() if any(map(self.lanes.is_masked, exits([scope]))) else None, self._loop_depth
        )
        self.vectors.may_lose_lanes()
        self.declare(scope.results)
        for result in scope.results:
            self._merges[result].set(None)
        if self._has_default(scope):
            *start, exception, default = scope.body
            assert isinstance(exception, ir.If) and isinstance(default, ir.Jump)
            self.block(start)
            self.give(scope.results, default.values)
            self._defaults.update(zip(scope.results, default.values, strict=True))
            waiting.is_empty = False
            if not self._lane_by_lane(scope, exception):
                self._arm(exception, True, entering, None)
        else:
            self._carried |= carried_results(scope, self.lanes)
            self._run(scope.body, self.f.block())
        if waiting.mask:
            self._go_on_with(waiting.mask.get())
        else:
            self.vectors.set_mask(*entering)
        return self.receive(scope.results)

    def _lane_by_lane(self, scope: ir.Scope, exception: ir.If) -> bool:
        """Emit a rare computation for one lane at a time, if that can be done. It compiles far sooner."""
        f, vectors, arm = self.f, self.vectors, exception.then
        inside = defined_in(arm)
        used = dict.fromkeys(
            value for statement in ir.walk(arm) for value in operands_of(statement) if value not in inside
        )
        is_rare = expectation(exception.condition) is False and not vectors.unit.is_simulated
        computes = (
            OPERATIONS[v.op].effect is Effect.PURE or (v.op == "load" and v.data.space == "table")
            for v in ir.instructions(arm)
        )
        if not (is_rare and all(computes)) or any(self.lanes.varies(v) and not v.serial for v in used):
            return False
        taking = each(f.and_, vectors.mask, self.wide(exception.condition))
        with f.if_(vectors.any(taking), likely=False):
            elements = [self._merges[result].get()[0].type.element for result in scope.results]
            memories = list(map(vectors.allocate, elements))
            for result, memory in zip(scope.results, memories, strict=True):
                vectors.store(self._merges[result].get(), memory)
            vectors.set_mask(taking)
            with vectors.each_running_lane() as lane:
                emitter = Emitter(self.machine)
                emitter.values = {value: self.in_lane(value, lane) for value in used if value.serial}
                emitter.scope(scope, arm)
                for result, memory, element in zip(scope.results, memories, elements, strict=True):
                    f.store(f.cast("sext", emitter.values[result], element), f.offset(memory, lane, element))
            for result, memory, element in zip(scope.results, memories, elements, strict=True):
                self._merges[result].set(vectors.load(memory, element))
        return True

    def _has_default(self, scope: ir.Scope) -> bool:
        """Whether a scope is `if c: ... jump` and a jump, whose values can then be given first and to all."""
        *start, exception, default = [None, *scope.body]
        if not (isinstance(exception, ir.If) and isinstance(default, ir.Jump)) or exception.otherwise:
            return False
        is_plain = not escapes([scope]) and not escapes(scope.body[: len(start) - 1])
        return is_plain and ir.terminates(exception.then) and self.lanes.varies(exception.condition)

    def jump(self, jump: ir.Jump) -> None:
        waiting = self._waiting.get(jump.scope)
        if waiting is None:
            return super().jump(jump)
        given = self._overwritable.get(jump) or self.vectors.mask
        is_first = waiting.is_empty and waiting.loop_depth == self._loop_depth
        for result, value in zip(jump.scope.results, jump.values, strict=True):
            variable, new = self._merges[result], self.wide(value)
            is_for_all = is_first or result in self._carried
            variable.set(new if is_for_all else self.vectors.select(given, new, variable.get()))
        if waiting.mask:
            self._add_running(waiting.mask)
        waiting.is_empty = False
        return self.f.jump(self._resume[-1])
