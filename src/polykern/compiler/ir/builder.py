"""Builds IR, folding constants, sharing equal instructions and leaving out needless structure."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, TypeAlias

from polykern.compiler.ir import folding
from polykern.compiler.ir.nodes import (
    Block,
    If,
    Jump,
    Loop,
    Scope,
    Statement,
    Value,
    constant,
    terminates,
    walk,
)
from polykern.compiler.ir.operations import COMMUTATIVE, OPERATIONS, WRAPPING, Effect
from polykern.compiler.ir.types import BOOL, Type

Operand: TypeAlias = Value | int | float
"""A value, or a Python number that takes the type of the value beside it."""


class Builder:
    """Appends statements to `block`. Equal loads from the `unchanging` buffers are always shared."""

    def __init__(self, unchanging: Container[object] = ()) -> None:
        self._unchanging = unchanging
        self.block: Block = []
        self.count = 0  # instructions built so far
        self._visible: dict[Hashable, Value] = {}
        self._memory_state = 0  # changes wherever memory may, so that equal loads give equal values

    def emit(self, op: str, type: Type, args: tuple[Value, ...], data: Any = None) -> Value:
        if op in COMMUTATIVE and args[0].op == "constant":
            args = args[::-1]
        if args:
            if (
                all(a.op == "constant" for a in args)
                and (number := folding.evaluate(op, type, args)) is not None
            ):
                return constant(type, number)
            if simpler := folding.simplify(self, op, type, args, data):
                return simpler
        key: Hashable
        if op in ("load", "tile_load", "tile_product"):
            key = op, args, data, None if data in self._unchanging else self._memory_state
        elif op == "check":
            key = op, args[0]
        elif OPERATIONS[op].effect is Effect.REQUIRED:
            self._memory_state += 1
            key = self._memory_state
        else:
            key = op, type, args, None if op in WRAPPING else data
        value = self._visible.get(key)
        if value is None:
            value = self._visible[key] = Value(op, type, args, data)
            self.block.append(value)
            self.count += 1
        if op == "store":
            self._visible["load", args[:1], data, self._memory_state] = args[1]
        return value

    def forget_memory(self) -> None:
        """Say that memory may have been changed by statements that were placed by hand."""
        self._memory_state += 1

    def unary(self, op: str, value: Value) -> Value:
        return self.emit(op, value.type, (value,))

    def binary(self, op: str, left: Operand, right: Operand, data: Any = None) -> Value:
        args = _alike(left, right)
        return self.emit(op, args[0].type, args, data)

    def compare(self, op: str, left: Operand, right: Operand) -> Value:
        """Also takes "gt" and "ge", which the IR writes the other way round."""
        if op in ("gt", "ge"):
            op, left, right = "l" + op[1], right, left
        return self.emit(op, BOOL, _alike(left, right))

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        args = _alike(chosen, otherwise)
        return self.emit("select", args[0].type, (condition, *args))

    def cast(self, value: Value, type: Type) -> Value:
        if type is BOOL:
            return value if value.type is BOOL else self.compare("ne", value, 0)
        return self.emit("cast", type, (value,))

    def not_(self, value: Value) -> Value:
        return self.unary("not", value)

    def and_(self, left: Value, right: Operand) -> Value:
        return self.binary("and", left, right)

    def or_(self, left: Value, right: Operand) -> Value:
        return self.binary("or", left, right)

    # Structure

    @property
    def terminated(self) -> bool:
        """Whether what would be appended now could never run."""
        return terminates(self.block)

    @contextmanager
    def nested(self, *, repeats: bool = False) -> Iterator[Block]:
        """Build a new block, for the caller to place. A block that `repeats` may see its own stores."""
        outer, size = self.block, len(self._visible)
        self.block = []
        self._memory_state += repeats
        try:
            yield self.block
        finally:
            self.block = outer
            while len(self._visible) > size:
                self._visible.popitem()

    @contextmanager
    def apart(self) -> Iterator[Block]:
        """Build a block that will be placed somewhere else, and so may share nothing with this one."""
        outer = self.block, self._visible
        self.block, self._visible = [], {}
        try:
            yield self.block
        finally:
            self.block, self._visible = outer

    def branch(self, condition: Value, then: Block, otherwise: Block) -> None:
        """Place an `If`. When one arm jumps away the other follows it, where its values stay visible."""
        if (terminates(otherwise) and not terminates(then)) or (otherwise and not then):
            condition, then, otherwise = self.not_(condition), otherwise, then
        if terminates(then):
            self.block += [If(condition, then, []), *otherwise]
        elif then:
            self.block.append(If(condition, then, otherwise))

    def jump(self, scope: Scope, values: Sequence[Value] = ()) -> Jump:
        jump = Jump(scope, values)
        scope.jumps.append(jump)
        self.block.append(jump)
        return jump

    def close(self, scope: Scope, body: Block, results: Sequence[Value]) -> Sequence[Value]:
        """Place a scope, or its bare body if that does as well. Gives what stands for each result."""
        jumps = scope.jumps
        if not jumps:
            self.block += body
            return results
        if jumps == body[-1:]:
            self.block += body[:-1]
            return jumps[0].values
        columns = list(zip(*(jump.values for jump in jumps), strict=True))
        agreed = {column[0] for column in columns if len(set(column)) == 1}
        inner = {value for value in agreed if value.serial > scope.serial}
        if inner:  # What is computed ahead of every jump moves out, so as not to seem to depend on them.
            ahead = list(takewhile(lambda statement: set(jumps).isdisjoint(walk([statement])), body))
            early = inner & {v for s in ahead for v in (s.results if isinstance(s, Scope) else (s,))}
            if early:
                self.block += ahead
                body = body[len(ahead) :]
            agreed -= inner - early
        settled = [len(set(column)) == 1 and column[0] in agreed for column in columns]
        scope.body = body
        scope.results = [result for result, same in zip(results, settled, strict=True) if not same]
        for jump in jumps:
            jump.values = [value for value, same in zip(jump.values, settled, strict=True) if not same]
        if (
            not scope.results
            and len(jumps) <= _MOST_ARMS
            and (plain := self._without_jumps(scope)) is not None
        ):
            self.block += plain
        else:
            self.block.append(scope)
        return [c[0] if same else result for result, c, same in zip(results, columns, settled, strict=True)]

    def _without_jumps(self, scope: Scope) -> Block | None:
        """A scope's body as plain `If`s, if each of its jumps only skips the other arms."""
        removed: list[Statement] = []

        def strip(block: Block) -> Block:
            for position, statement in enumerate(block):
                if isinstance(statement, Jump) and statement.scope is scope:
                    removed.append(statement)
                    return block[:position]
                if isinstance(statement, If) and not statement.otherwise and terminates(statement.then):
                    before = len(removed)
                    then = strip(statement.then)
                    if len(removed) > before:
                        otherwise = strip(block[position + 1 :])
                        return block[:position] + (
                            [If(statement.condition, then, otherwise)] if then or otherwise else []
                        )
            return block

        plain = strip(scope.body)
        return plain if len(removed) == len(scope.jumps) else None

    def loop(
        self, parameters: Sequence[Value], initial: Sequence[Value], body: Block, following: Sequence[Value]
    ) -> None:
        self.block.append(Loop(parameters, initial, body, following))


_MOST_ARMS = 16  # bounds the nesting that replacing jumps by arms adds


def _alike(left: Operand, right: Operand) -> tuple[Value, Value]:
    if isinstance(left, Value):
        return left, right if isinstance(right, Value) else constant(left.type, right)
    assert isinstance(right, Value)
    return constant(right.type, left), right
