"""Writes the IR of one operation as a Python function of the work-item and the operation's operands."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from polykern.compiler import ir
from polykern.compiler.ir.operations import ATOMICS, COLLECTIVES, WRAPPING
from polykern.compiler.plan import Site
from polykern.compiler.targets.python import arithmetic
from polykern.compiler.targets.python.arithmetic import from_python, to_numpy
from polykern.errors import Location

_FOREVER = "while True:"


@lru_cache(maxsize=1 << 12)
def _compiled(text: str) -> CodeType:
    return compile(text, "<polykern operation>", "exec")


class Emitter:
    """`spellings` holds the Python expressions for the values and buffers that come from outside the IR."""

    def __init__(self, location: Location) -> None:
        self.spellings: dict[object, str] = {}
        self._location = location
        self.lines_for: dict[ir.Value, str] = {}  # written in place of these instructions
        self.live: Container[ir.Value] = ()
        self.exact: Container[ir.Value] = ()  # the instructions whose overflow matters
        self._namespace = {**arithmetic.NAMESPACE, "__name__": __name__}
        self._lines: list[str] = []
        self._first_lines: list[str] = []
        self._headers: list[str] = []  # of the blocks that are open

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
        """An argument is known by its words, since it has a buffer for each type in which it is read."""
        key = buffer.words or buffer
        if key not in self.spellings:
            name = self.spellings[key] = f"m{len(self.spellings)}"
            if buffer.space in ("argument", "table"):  # The others are made where they are allocated.
                given = self.constant((buffer.name, buffer.words or buffer.content))
                self._first_lines.append(f" {name} = item.{buffer.space}(*{given})")
        return self.spellings[key]

    def function(self, parameters: Sequence[str], body: ir.Block, result: str) -> Callable[..., Any]:
        self._block(body)
        self._line(f"return {result}")
        header = f"def operation({', '.join(['item', *parameters])}):"
        exec(_compiled("\n".join([header, *self._first_lines, *self._lines])), self._namespace)
        function: Callable[..., Any] = self._namespace.pop("operation")
        return function

    def _line(self, text: str) -> None:
        self._lines.append(" " * (1 + len(self._headers)) + text)

    def _nested(self, header: str, body: ir.Block, loop: ir.Loop | None = None) -> None:
        self._line(header)
        self._headers.append(header)
        self._line("pass")
        self._block(body)
        if loop:
            self._assign(loop.parameters, loop.following)
        self._headers.pop()

    def _block(self, block: ir.Block) -> None:
        """A scope is a `while` that a jump leaves, along with every `while` on the way to its goal."""
        is_enclosed = _FOREVER in self._headers
        for statement in block:
            match statement:
                case ir.Value() if statement in self.lines_for:
                    self._line(self.lines_for[statement])
                case ir.Value() if statement in self.live:
                    self._instruction(statement)
                case ir.If():
                    self._nested(f"if {self.spell(statement.condition)}:", statement.then)
                    self._nested("else:", statement.otherwise)
                case ir.Scope():
                    self._nested(_FOREVER, statement.body)
                    self._line(f"if goal is not {self.constant(statement)}: break" if is_enclosed else "pass")
                case ir.Loop():
                    self._assign(statement.parameters, statement.initial)
                    self._nested(_FOREVER, statement.body, statement)
                    self._line("break" if is_enclosed else "pass")
                case ir.Jump():
                    self._assign(statement.scope.results, statement.values)
                    self._line(f"goal = {self.constant(statement.scope)}; break")

    def _assign(self, merges: Iterable[ir.Value], values: Iterable[ir.Value]) -> None:
        pairs = [pair for pair in zip(merges, values, strict=True) if pair[0] in self.live]
        left, right = ("".join(f"{self.spell(pair[side])}, " for pair in pairs) for side in (0, 1))
        self._line(f"({left}) = ({right})")

    def _instruction(self, value: ir.Value) -> None:
        operands = list(map(self.spell, value.args))
        if value.op == "check":
            self._check(value.data, *operands)
        elif value.op == "checked" and value in self.exact:
            self._check(value.data, *operands[1:])
        elif value.op in WRAPPING and value.data and value in self.exact:
            self._check(
                value.data, f"{value.type.low} <= {arithmetic.exact(value, operands)} <= {value.type.high}"
            )
        if effect := self._effect(value, operands):
            self._line(
                effect
                if value.type is ir.VOID
                else f"{self.spell(value)} = {from_python(value.type, effect)}"
            )
        elif value.type is not ir.VOID:
            self._line(f"{self.spell(value)} = {arithmetic.expression(value, operands)}")

    def _check(self, site: Site, condition: str, *shown: str) -> None:
        self._line(f"if not ({condition}): raise item.fault({', '.join([self.constant(site), *shown])})")

    def _effect(self, value: ir.Value, operands: Sequence[str]) -> str | None:
        """The call that performs an instruction, if it is the adapter's to perform."""
        op, data = value.op, value.data
        numbers = [to_numpy(arg.type, text) for arg, text in zip(value.args, operands, strict=True)]
        if op == "machine":
            return f"{data} = {operands[0]}"
        if op == "fence":
            return "item.fence()"
        if op in COLLECTIVES:
            return f"item.cooperate({', '.join([repr(op), repr(data), *numbers])})"
        if op == "allocate":
            given = self.constant((data.name, data.bytes, data.space))
            return f"{self.memory(data)} = item.allocate(*{given})"
        if op == "store":
            location = self.constant(self._location)
            return f"{self.memory(data)}.store(item, {operands[0]}, {numbers[1]}, {location})"
        if op == "load" or op in ATOMICS:
            type = value.args[1].type if value.type is ir.VOID else value.type
            place = f"{operands[0]}, {self.constant(type.dtype)}, {self.constant(self._location)}"
            if op == "load":
                return f"{self.memory(data)}.load(item, {place})"
            given = ", ".join([repr(op.removeprefix("atomic_")), place, *numbers[1:]])
            return f"{self.memory(data)}.atomic(item, {given})"
        return None
