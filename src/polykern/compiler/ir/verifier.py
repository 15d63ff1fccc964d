"""Checks the IR's rules, so that a faulty pass is an `InternalError` and never a wrong program."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from polykern.compiler.ir.nodes import Block, If, Jump, Kernel, Loop, Scope, Value, terminates
from polykern.compiler.ir.operations import ACCESSES, ATOMICS, OPERATIONS
from polykern.compiler.ir.types import BOOL, VOID, Type
from polykern.errors import InternalError


def verify(kernel: Kernel) -> None:
    for block in kernel.prologue, kernel.body, kernel.epilogue:
        _Verifier().block(list(block))


def _require(condition: object, problem: str, subject: object) -> None:
    if not condition:
        raise InternalError(f"invalid IR: {problem}: {subject!r}")


def _matches(letter: str, type: Type, common: list[Type]) -> bool:
    if letter.isupper():
        common.append(type)
    kinds = {"T": "biuf", "?": "biuf", "N": "iuf", "I": "iu", "i": "iu", "F": "f", "L": "biu"}.get(
        letter, letter
    )
    return type.kind in kinds and (letter.islower() or letter == "?" or type is common[0])


class _Verifier:
    def __init__(self) -> None:
        self.visible: dict[Value, None] = {}
        self.open: dict[Scope, list[Jump]] = {}

    def use(self, values: Iterable[Value]) -> None:
        for value in values:
            _require(not value.serial or value in self.visible, "a value is not visible", value)
            _require(value.type is not VOID, "a statement is used as a value", value)

    def define(self, values: Iterable[Value]) -> None:
        for value in values:
            _require(value not in self.visible, "a value is defined twice", value)
            self.visible[value] = None

    def give(self, merges: Sequence[Value], values: Sequence[Value]) -> None:
        self.use(values)
        _require([m.type for m in merges] == [v.type for v in values], "a merge gets other types", values)

    def block(self, block: Block, loop: Loop | None = None) -> None:
        size = len(self.visible)
        self.define(loop.parameters if loop else ())
        for statement in block:
            _require(
                statement is block[-1] or not terminates([statement]), "code cannot be reached", statement
            )
            match statement:
                case Value():
                    self.instruction(statement)
                case If():
                    self.use([statement.condition])
                    _require(statement.condition.type is BOOL, "a condition is no bool", statement.condition)
                    self.block(statement.then)
                    self.block(statement.otherwise)
                case Scope():
                    self.open[statement] = []
                    self.block(statement.body)
                    found = self.open.pop(statement)
                    _require(terminates(statement.body), "a scope ends without a jump", statement)
                    _require(
                        found and set(found) == set(statement.jumps), "a scope lists other jumps", statement
                    )
                    self.define(statement.results)
                case Loop():
                    self.give(statement.parameters, statement.initial)
                    self.block(statement.body, statement)
                case Jump():
                    _require(statement.scope in self.open, "a jump is outside its scope", statement)
                    self.open[statement.scope].append(statement)
                    self.give(statement.scope.results, statement.values)
        if loop:
            self.give(loop.parameters, loop.following)
        while len(self.visible) > size:
            self.visible.popitem()

    def instruction(self, value: Value) -> None:
        _require(value.op in OPERATIONS, "an operation is unknown", value)
        self.use(value.args)
        operands, result = OPERATIONS[value.op].shape.split(":")
        if operands[-1:] == "*":
            operands = operands[:-1].ljust(len(value.args), "i")
        elif value.op == "maths":
            operands = operands[: len(value.args)]
        types = [*(arg.type for arg in value.args), value.type]
        common: list[Type] = []
        _require(len(operands) == len(value.args), "an operation has other operands", value)
        fitting = all(_matches(letter, t, common) for letter, t in zip(operands + result, types, strict=True))
        _require(fitting, f"an operation has the types {types}", value)
        if value.op in ACCESSES:
            widths = value.data.type.bits, max(value.data.type.bits, 32)
            suits = types[1].bits in widths if value.op in ATOMICS else types[1] is value.data.type
            _require(suits, "an access has another type than its buffer", value)
        self.define([value])
