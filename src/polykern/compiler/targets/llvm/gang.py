"""Emits a kernel's body for a gang of work-items, one in each lane of a vector.

Uniform values stay scalars, and an affine one is its first lane and its step. Branches that lanes may take
apart are run one after the other under masks; all other control flow stays as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.speculation import can_speculate
from polykern.compiler.ir.nodes import escapes
from polykern.compiler.targets.llvm import gang_arithmetic, operations
from polykern.compiler.targets.llvm.gang_memory import Addresses, GangMemory
from polykern.compiler.targets.llvm.machine import Machine, stored_type
from polykern.compiler.targets.llvm.masks import Masks
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.native.builder import I64, Type, Value, Variable, constant, vector

_CHEAPER_THAN_A_TEST = 4


class _Line(NamedTuple):
    """Lane `n` is `first + n * step`: always, or if `holds`."""

    first: Value
    step: int | Value
    holds: Value | None = None


class _Waiting:
    """The lanes that have jumped to a masked scope's end. Most scopes lose no lane, and need no `mask`."""

    def __init__(self, mask: Variable | None, loop_depth: int) -> None:
        self.mask = mask
        self.loop_depth = loop_depth
        self.is_empty = True


class GangEmitter(Emitter):
    """`values` holds a vector for each varying value that is not affine; a vector of bools is a mask."""

    def __init__(self, machine: Machine, lanes: Lanes, masks: Masks, *, alignment: int = 0) -> None:
        super().__init__(machine)
        self.lanes = lanes
        self.masks = masks
        self._memory = GangMemory(self.f, masks)
        self._alignment = alignment
        self._lines: dict[ir.Value, _Line] = {}
        self._waiting: dict[ir.Scope, _Waiting] = {}
        self._resume: list[str] = []  # where other lanes may be waiting, for when the running ones are gone
        self._loop_depth = 0

    # Values

    def line(self, value: ir.Value) -> _Line | None:
        if not self.lanes.varies(value) or value.op == "global_id":
            return _Line(self.scalar(value), int(self.lanes.varies(value)))
        return self._lines.get(value)

    def vector(self, value: ir.Value) -> Value:
        if not self.lanes.is_scalar(value):
            return self.values[value]
        line = self.line(value)
        assert line
        if value.type is ir.BOOL:
            return self.f.splat(self.f.cast("sext", line.first, self.masks.type.element), self.masks.lanes)
        return self._spread(line)

    def _spread(self, line: _Line) -> Value:
        f, lanes, (first, step, _) = self.f, self.masks.lanes, line
        firsts = f.splat(first, lanes)
        if isinstance(step, int):
            return f.add(firsts, self.masks.numbers(first.type, step)) if step else firsts
        return f.add(firsts, f.mul(self.masks.numbers(first.type), f.splat(step, lanes)))

    def _operand(self, value: ir.Value) -> Value:
        """A vector as LLVM's instructions take it."""
        return self.masks.to_bools(self.vector(value)) if value.type is ir.BOOL else self.vector(value)

    def _define(self, value: ir.Value, result: Value) -> None:
        f, masks = self.f, self.masks
        self.values[value] = masks.from_bools(result) if result.type.bits == 1 else result
        if value in self.lanes.likely:
            line = self._linear(value) if self.lanes.is_linear(value) else None
            if not line:
                line = _Line(f.extract(result, 0), self.lanes.likely[value])
                line = line._replace(
                    holds=masks.all(masks.from_bools(f.compare("eq", result, self._spread(line))))
                )
            self._lines[value] = line

    def _linear(self, value: ir.Value) -> _Line | None:
        """The line of a linear operation, from its operands' lines."""
        f, lines = self.f, [line for arg in value.args if (line := self.line(arg))]
        if len(lines) < len(value.args):
            return None
        first = operations.emit(f, value, [line.first for line in lines])
        conditions = [line.holds for line in lines if line.holds]
        holds = f.and_(*conditions) if len(conditions) == 2 else next(iter(conditions), None)
        if (step := self.lanes.step(value)) is not None:
            return _Line(first, step, holds)
        # The operation maps steps as it maps values, except that a uniform factor counts whole.
        steps = [
            line.first
            if value.op in ("mul", "shift_left") and not self.lanes.varies(arg)
            else (constant(line.first.type, line.step) if isinstance(line.step, int) else line.step)
            for arg, line in zip(value.args, lines, strict=True)
        ]
        return _Line(first, operations.emit(f, value, steps), holds)

    # Instructions

    def instruction(self, value: ir.Value) -> None:
        lanes, args = self.lanes, value.args
        if value.op == "check" and lanes.varies(args[0]):
            failing = self.f.and_(self.masks.current, self.f.not_(self.vector(args[0])))
            with self.f.if_(self.masks.any(failing), likely=False):
                self._fault_in(failing, value)
        elif value.op == "check" or not lanes.varies(value):
            super().instruction(value)
        elif value.op == "load":
            self._define(value, self.from_memory(self._memory.load(self._addresses(value)), value.type))
        elif value.op == "store" and lanes.varies(args[0]):
            self._memory.store(self._addresses(value), self.to_memory(self._operand(args[1])))
        elif value.op == "store":  # the lanes race for one element, so any of them may win
            self.store(
                value, self.f.extract(self._operand(args[1]), self.masks.first_lane(self.masks.current))
            )
        elif value in lanes.steps:
            line = self._linear(value)
            assert line
            self._lines[value] = line
        else:
            self._define(value, self._compute(value))

    def _compute(self, value: ir.Value) -> Value:
        args = value.args
        if value.type is ir.BOOL and value.op in ("and", "or", "xor", "not"):
            return operations.emit(self.f, value, [self.vector(arg) for arg in args])
        if value.op == "select" and not self.lanes.varies(args[0]):
            return self.f.select(self.scalar(args[0]), self.vector(args[1]), self.vector(args[2]))
        return gang_arithmetic.emit(self.f, self.masks, value, [self._operand(arg) for arg in args])

    def fault(self, check: ir.Value) -> None:
        self._fault_in(self.masks.current, check)

    def _fault_in(self, failing: Value, check: ir.Value) -> None:
        """One lane's fault ends the whole launch, so no other lane needs to go on."""
        f, lane = self.f, self.masks.first_lane(failing)
        *outer, last = self.machine.ids
        shown = [self.widened(self._in_lane(arg, lane), arg.type) for arg in check.args[1:]]
        self.machine.fault(check.data, [*outer, f.add(last, f.cast("zext", lane, I64))], shown)

    def _in_lane(self, value: ir.Value, lane: Value) -> Value:
        f, line = self.f, self.line(value)
        if not line or line.holds:
            return f.extract(self.values[value], lane)
        return f.add(line.first, f.mul(f.resize(lane, line.first.type, signed=False), line.step))

    def _addresses(self, access: ir.Value) -> Addresses:
        offset, buffer, machine = access.args[0], access.data, self.machine
        notes = machine.access_notes(buffer, is_load=access.op == "load")
        at = Addresses(
            stored_type(buffer.type), machine.base(buffer), lambda: self.vector(offset), notes=notes
        )
        line = self.line(offset)
        if not line or (offset.type.bits < 64 and not isinstance(line.step, int)):
            return at
        first = self.element_address(buffer, line.first)
        alignment = self._alignment and min(self._alignment, self.masks.lanes * buffer.type.bytes)
        return at._replace(first=first, step=line.step, is_even=line.holds, alignment=alignment)

    # Control flow

    def merge_type(self, merge: ir.Value) -> Type:
        type = operations.type_of(merge.type)
        if not self.lanes.varies(merge):
            return type
        return self.masks.type if merge.type is ir.BOOL else vector(type, self.masks.lanes)

    def passed(self, merge: ir.Value, value: ir.Value) -> Value:
        return self.vector(value) if self.lanes.varies(merge) else self.scalar(value)

    def receive(self, merges: Sequence[ir.Value]) -> None:
        super().receive(merges)
        for merge in merges:
            if merge in self.lanes.likely:
                self._define(merge, self.values[merge])

    def loop(self, loop: ir.Loop) -> None:
        """Lanes that have left keep computing garbage in the parameters, which is cheaper than masking them."""
        self._loop_depth += 1
        super().loop(loop)
        self._loop_depth -= 1

    def if_(self, statement: ir.If) -> None:
        if not self.lanes.varies(statement.condition):
            return super().if_(statement)
        f, masks = self.f, self.masks
        entering, was_full, condition = masks.current, masks.is_full, self.vector(statement.condition)
        going_on = f.variable(masks.type, 0)
        for arm, taken in (statement.then, condition), (statement.otherwise, f.not_(condition)):
            mask, end = f.and_(entering, taken), f.block()
            if not can_speculate(arm, _CHEAPER_THAN_A_TEST):
                f.jump_if(f.not_(masks.any(mask)), end)
            masks.set(mask)
            self._run(arm, end, going_on)
        if not escapes([statement]):
            return masks.set(entering, was_full)
        return f.jump(self._resume[-1]) if ir.terminates([statement]) else self._go_on_with(going_on.get())

    def _run(self, block: ir.Block, end: str, survivors: Variable | None = None) -> None:
        """Emit a block, behind which other lanes are waiting."""
        self._resume.append(end)
        self.block(block)
        self._resume.pop()
        if survivors and not ir.terminates(block):
            survivors.set(self.f.or_(survivors.get(), self.masks.current))
        self.f.start(end)

    def _go_on_with(self, mask: Value) -> None:
        self.f.jump_if(self.f.not_(self.masks.any(mask)), self._resume[-1])
        self.masks.set(mask)

    def scope(self, scope: ir.Scope) -> None:
        if not self.lanes.is_masked(scope):
            return super().scope(scope)
        f, masks = self.f, self.masks
        entering, was_full = masks.current, masks.is_full
        waiting = self._waiting[scope] = _Waiting(
            f.variable(masks.type, 0) if escapes([scope]) else None, self._loop_depth
        )
        self.declare(scope.results)
        for result in scope.results:
            self.variables[result].set(0)
        self._run(scope.body, f.block())
        if waiting.mask:
            self._go_on_with(waiting.mask.get())
        else:
            masks.set(entering, was_full)
        return self.receive(scope.results)

    def jump(self, jump: ir.Jump) -> None:
        waiting = self._waiting.get(jump.scope)
        if waiting is None:
            return super().jump(jump)
        f, mask = self.f, self.masks.current
        is_first = waiting.is_empty and waiting.loop_depth == self._loop_depth
        for result, value in zip(jump.scope.results, jump.values, strict=True):
            variable, new = self.variables[result], self.vector(value)
            variable.set(new if is_first else f.select(self.masks.to_bools(mask), new, variable.get()))
        if waiting.mask:
            waiting.mask.set(f.or_(waiting.mask.get(), mask))
        waiting.is_empty = False
        return f.jump(self._resume[-1])
