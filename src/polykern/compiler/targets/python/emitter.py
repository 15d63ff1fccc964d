"""Writes the IR of one operation as a Python function of the work-item and the operation's operands."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any

from polykern.compiler import ir
from polykern.compiler.ir.operations import ATOMICS, COLLECTIVES, WRAPPING
from polykern.compiler.plan import Site
from polykern.compiler.targets.python import arithmetic
from polykern.compiler.targets.python.arithmetic import from_python, to_numpy
from polykern.errors import Location


@lru_cache(maxsize=1 << 12)
def _compiled(text: str) -> CodeType:
    return compile(text, "<polykern operation>", "exec")


class Emitter:
    """`spellings` holds the Python expressions for the values and buffers that come from outside the IR."""

    def __init__(self, location: Callable[[], Location], overflows: Container[Site]) -> None:
        self.spellings: dict[ir.Value | ir.Buffer, str] = {}
        self._location = location
        self._overflows = overflows
        self._namespace = {**arithmetic.NAMESPACE, "__name__": __name__}
        self._lines: list[str] = []
        self._first_lines: list[str] = []
        self._depth = 1
        self._loops = 0

    def constant(self, value: object) -> str:
        name = f"k{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def spell(self, value: ir.Value) -> str:
        match value.op:
            case "constant" if value.type.is_float:
                return self.constant(value.type.dtype.type(value.data))
            case "constant":
                return f"({bool(value.data) if value.type is ir.BOOL else value.data})"
            case "word" if value.type.is_float:
                bits = f"np.uint{value.type.bits}(item.words[{value.data.number}] % 2**{value.type.bits})"
                return f"{bits}.view(np.{value.type})"
            case "word":
                word = arithmetic.wrapped(value.type, f"item.words[{value.data.number}]")
                return from_python(value.type, word)
            case "global_id" | "local_id" | "group_id":
                return f"item.{value.op}[{value.data.number}]"
        return self.spellings.setdefault(value, f"v{len(self.spellings)}")

    def memory(self, buffer: ir.Buffer) -> str:
        if buffer not in self.spellings:
            name = self.spellings[buffer] = f"m{len(self.spellings)}"
            given = self.constant((buffer.name, buffer.type.dtype, buffer.words or buffer.content))
            self._first_lines.append(f" {name} = item.{buffer.space}(*{given})")
        return self.spellings[buffer]

    def function(self, parameters: Sequence[str], result: Callable[[], str]) -> Callable[..., Any]:
        self.line(f"return {result()}")
        header = f"def operation({', '.join(['item', *parameters])}):"
        exec(_compiled("\n".join([header, *self._first_lines, *self._lines])), self._namespace)
        function: Callable[..., Any] = self._namespace.pop("operation")
        return function

    def line(self, text: str) -> None:
        self._lines.append(" " * self._depth + text)

    def block(self, block: ir.Block, custom: Mapping[ir.Value, Callable[[], str]]) -> None:
        """`custom` gives the lines for instructions that are not the IR's own. Jumps leave `while` loops."""

        def nested(header: str, body: ir.Block, after: Callable[[], None] = lambda: None) -> None:
            self.line(header)
            self._depth += 1
            self._loops += header.startswith("while")
            self.line("pass")
            self.block(body, custom)
            after()
            self._loops -= header.startswith("while")
            self._depth -= 1

        for statement in block:
            match statement:
                case ir.Value() if statement in custom:
                    self.line(custom[statement]())
                case ir.Value():
                    self._instruction(statement)
                case ir.If():
                    nested(f"if {self.spell(statement.condition)}:", statement.then)
                    nested("else:", statement.otherwise)
                case ir.Scope():
                    nested("while True:", statement.body)
                    if self._loops:
                        self.line(f"if goal is not {self.constant(statement)}: break")
                case ir.Loop():
                    self._assign(statement.parameters, statement.initial)
                    repeat = partial(self._assign, statement.parameters, statement.following)
                    nested("while True:", statement.body, repeat)
                    self.line("break" if self._loops else "pass")
                case ir.Jump():
                    self._assign(statement.scope.results, statement.values)
                    self.line(f"goal = {self.constant(statement.scope)}; break")

    def _assign(self, merges: Iterable[ir.Value], values: Iterable[ir.Value]) -> None:
        left, right = ("".join(f"{self.spell(value)}, " for value in side) for side in (merges, values))
        self.line(f"({left}) = ({right})")

    def _instruction(self, value: ir.Value) -> None:
        operands = list(map(self.spell, value.args))
        if value.op == "check":
            self._check(value.data, *operands)
        elif value.op == "checked" and value.data in self._overflows:
            self._check(value.data, *operands[1:])
        elif value.op in WRAPPING and value.data in self._overflows:
            self._check(
                value.data, f"{value.type.low} <= {arithmetic.exact(value, operands)} <= {value.type.high}"
            )
        if effect := self._effect(value, operands):
            self.line(
                effect
                if value.type is ir.VOID
                else f"{self.spell(value)} = {from_python(value.type, effect)}"
            )
        elif value.type is not ir.VOID:
            self.line(f"{self.spell(value)} = {arithmetic.expression(value, operands)}")

    def _check(self, site: Site, condition: str, *shown: str) -> None:
        self.line(f"if not ({condition}): raise item.fault({', '.join([self.constant(site), *shown])})")

    def _effect(self, value: ir.Value, operands: Sequence[str]) -> str | None:
        """The call that performs an instruction, if it is the adapter's to perform."""
        op, data = value.op, value.data
        numbers = [to_numpy(arg.type, text) for arg, text in zip(value.args, operands, strict=True)]
        if op == "fence":
            return "item.fence()"
        if op in COLLECTIVES:
            return f"item.cooperate({', '.join([repr(op), repr(data), *numbers])})"
        if op == "allocate":
            name = self.spellings[data] = f"m{len(self.spellings)}"
            return f"{name} = item.allocate(*{self.constant((data.name, data.type.dtype, data.length, data.space))})"
        if op == "store":
            return f"{self.memory(data)}.store(item, {operands[0]}, {numbers[1]}, {self.constant(self._location())})"
        if op == "load" or op in ATOMICS:
            type = value.args[1].type if value.type is ir.VOID else value.type
            place = f"{operands[0]}, {self.constant(type.dtype)}, {self.constant(self._location())}"
            if op == "load":
                return f"{self.memory(data)}.load(item, {place})"
            given = ", ".join([repr(op.removeprefix("atomic_")), place, *numbers[1:]])
            return f"{self.memory(data)}.atomic(item, {given})"
        return None
