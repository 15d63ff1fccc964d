"""Emits a kernel's body for one work-item at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polykern.compiler import ir
from polykern.compiler.ir.idioms import displaced
from polykern.compiler.ir.nodes import expectation
from polykern.compiler.ir.operations import ATOMICS, RETRY
from polykern.compiler.targets.llvm import atomics, operations
from polykern.compiler.targets.llvm.machine import Machine, stored_type
from polykern.native.builder import I8, I64, Value, Variable


class Emitter:
    """Merges become variables, which LLVM turns into phis."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.f = machine.function
        self.values: dict[ir.Value, Value] = {}
        self.variables: dict[ir.Value, Variable] = {}
        self._ends: dict[ir.Scope, str] = {}

    def scalar(self, value: ir.Value) -> Value:
        return self.values[value] if value.serial else self.machine.leaf(value)

    def early(self, value: ir.Value, given: Mapping[ir.Value, Value] | None = None) -> Value:
        """Compute plain arithmetic ahead of its place, from the leaves and what is `given`."""
        if given and value in given:
            return given[value]
        if not value.serial:
            return self.machine.leaf(value)
        return operations.emit(self.f, value, [self.early(arg, given) for arg in value.args])

    def is_uniform(self, value: ir.Value) -> bool:
        return True

    def block(self, block: Sequence[ir.Statement]) -> None:
        for statement in block:
            match statement:
                case ir.Value():
                    self.instruction(statement)
                case ir.If():
                    self.if_(statement)
                case ir.Scope():
                    self.scope(statement)
                case ir.Loop():
                    self.loop(statement)
                case ir.Jump():
                    self.jump(statement)

    # Instructions

    def instruction(self, value: ir.Value) -> None:
        f, machine = self.f, self.machine
        if value.op == "load":
            loaded = f.load(
                stored_type(value.type),
                self._address(value),
                align=self.machine.alignment(value),
                extra=machine.access_notes(value.data, is_load=True),
            )
            self.values[value] = self.from_memory(loaded, value.type)
        elif value.op == "store":
            self.store(value, self.scalar(value.args[1]))
        elif value.op == "check" and value.data is RETRY:
            f.jump_if(f.not_(self.scalar(value.args[0])), machine.retry, likely=False)
        elif value.op == "check":
            with f.if_(f.not_(self.scalar(value.args[0])), likely=False):
                self.fault(value)
        elif value.op in ATOMICS:
            self.values[value] = machine.atomic(
                value, self._address(value), [self.scalar(a) for a in value.args[1:]]
            )
        elif value.op == "machine":
            value.data.emit(machine, [self.scalar(arg) for arg in value.args])
        elif value.op == "accumulate":
            (total,), operand = machine.totals[value.data[0]], value.args[0]
            total.set(atomics.combine(f, value.data[1], operand.type, total.get(), self.scalar(operand)))
        elif value.op == "total":
            totals, op = machine.totals[value.data[0]], value.data[1]
            self.values[value] = atomics.combine_lanes(f, op, value.type, [total.get() for total in totals])
            for total in totals:
                total.set(atomics.neutral(op, value.type, total.type.lanes))
        else:
            args = [self.scalar(arg) for arg in value.args]
            self.values[value] = machine.special(value, args) or operations.emit(f, value, args)

    def store(self, store: ir.Value, element: Value) -> None:
        notes = self.machine.access_notes(store.data, is_load=False)
        self.f.store(
            self.to_memory(element), self._address(store), align=self.machine.alignment(store), extra=notes
        )

    def fault(self, check: ir.Value) -> None:
        shown = [self.widened(self.scalar(arg), arg.type) for arg in check.args[1:]]
        self.machine.fault(check.data, self.machine.ids, shown)

    def widened(self, integer: Value, type: ir.Type) -> Value:
        return self.f.resize(integer, I64, signed=type.is_signed)

    def from_memory(self, stored: Value, type: ir.Type) -> Value:
        return self.f.compare("ne", stored, 0) if type is ir.BOOL else stored

    def to_memory(self, element: Value) -> Value:
        return self.f.resize(element, I8, signed=False) if element.type.bits == 1 else element

    def element_address(self, buffer: ir.Buffer, offset: Value) -> Value:
        return self.f.offset(
            self.machine.base(buffer), self.widened(offset, ir.I64), stored_type(buffer.type)
        )

    def _address(self, access: ir.Value) -> Value:
        offset, shift = displaced(access.args[0]) or (access.args[0], 0)
        start = self.machine.along_row(access, self) or self.element_address(access.data, self.scalar(offset))
        return self.f.offset(start, shift, stored_type(access.data.type)) if shift else start

    # Control flow

    def declare(self, merges: Sequence[ir.Value]) -> None:
        self.variables |= {merge: self.f.variable(operations.type_of(merge.type)) for merge in merges}

    def give(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        for merge, value in zip(merges, values, strict=True):
            self.variables[merge].set(self.scalar(value))

    def receive(self, merges: Sequence[ir.Value]) -> None:
        for merge in merges:
            self.values[merge] = self.variables[merge].get()

    def if_(self, statement: ir.If) -> None:
        for taken in self.f.if_else(
            self.scalar(statement.condition), likely=expectation(statement.condition)
        ):
            self.block(statement.then if taken else statement.otherwise)
        if ir.terminates([statement]):
            self.f.terminate("unreachable")

    def scope(self, scope: ir.Scope, part: ir.Block | None = None) -> None:
        """Emit a scope, or only a `part` of it that ends by jumping to its end."""
        self._ends[scope] = self.f.block()
        self.declare(scope.results)
        self.block(part or scope.body)
        self.f.start(self._ends[scope])
        self.receive(scope.results)

    def jump(self, jump: ir.Jump) -> None:
        self.give(jump.scope.results, jump.values)
        self.f.jump(self._ends[jump.scope])

    def loop(self, loop: ir.Loop) -> None:
        self.declare(loop.parameters)
        self.give(loop.parameters, loop.initial)
        self.trips(loop)

    def trips(self, loop: ir.Loop) -> None:
        """A machine may break off a long run of them, do something rare, and enter the loop again."""
        f = self.f
        again, head = f.block(), f.block()
        walk = self.machine.runs_unbroken(loop)
        if walk := walk if walk and self.is_uniform(walk.counter) and self.is_uniform(walk.stop) else None:
            start, stop = (self.widened(self.scalar(end), end.type) for end in (walk.start, walk.stop))
            self.machine.spend(f.sub(f.intrinsic("smax", stop, start), start))
        f.start(again)
        self.machine.before_trips()
        f.start(head)
        self.receive(loop.parameters)
        self.block(loop.body)
        if not ir.terminates(loop.body):
            self.go_round(loop)
            self.repeat(loop, None if walk else self.machine.after_trip(), head, again)

    def go_round(self, loop: ir.Loop) -> None:
        self.give(loop.parameters, loop.following)

    def repeat(self, loop: ir.Loop, goes_on: Value | None, head: str, again: str) -> None:
        if goes_on:
            self.f.branch(goes_on, head, again, likely=True)
        else:
            self.f.jump(head, self.machine.loop_notes(loop))
