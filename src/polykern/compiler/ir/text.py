"""The IR as text, for `explain`, for tests, and as the key of the cache."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

from polykern.compiler.ir.nodes import Buffer, If, Jump, Kernel, Loop, Scope, Statement, Value
from polykern.compiler.ir.types import VOID
from polykern.compiler.plan import Site


def render(kernel: Kernel, *, complete: bool = False) -> str:
    """With `complete`, the text tells apart any two kernels that could compile differently."""
    printer = _Printer(complete)
    printer.block(kernel.body, "  ")
    for title, block in ("prologue", kernel.prologue), ("epilogue", kernel.epilogue):
        if block:
            printer.lines.append(f"{title}:")
            printer.block(block, "  ")
    head = f"kernel {kernel.name}, rank {kernel.rank}" + (
        f", groups of {kernel.local_size}" if kernel.local_size else ""
    )
    if complete:
        head += f", {kernel.words} words, {kernel.options}"
    buffers = [f"  {name} = {_describe(buffer)}" for buffer, name in printer.buffers.items()]
    return "\n".join([head + ":", *buffers, *printer.lines])


def digest(kernel: Kernel, remark: str) -> str:
    """Equal only for kernels that compile alike, and have the same remark."""
    text = f"{remark}\n{render(kernel, complete=True)}"
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _describe(buffer: Buffer) -> str:
    if buffer.words:
        detail = f"{len(buffer.words.shape)}-d, at word {buffer.words.address}"
    else:
        detail = (
            f"sha256 {hashlib.sha256(buffer.content).hexdigest()}"
            if buffer.content
            else f"{buffer.length} long"
        )
    return f"{buffer.space} {buffer.name}: {buffer.type}, {detail}"


class _Printer:
    def __init__(self, complete: bool) -> None:
        self.complete = complete
        self.lines: list[str] = []
        self.buffers: dict[Buffer, str] = {}
        self.values: dict[Value, str] = {}
        self.scopes: dict[Scope, str] = {}

    def name(self, value: Value) -> str:
        if value.op == "constant":
            return f"{value.type}({value.data!r})"
        if not value.serial:
            return f"{value.op}.{value.type}[{value.data.number}]"
        return self.values.setdefault(value, f"%{len(self.values)}")

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def detail(self, data: object) -> str:
        if type(data) is tuple and isinstance(data[0], Buffer):
            return "".join(map(self.detail, data))
        if isinstance(data, Buffer):
            return " " + self.buffers.setdefault(data, f"@{len(self.buffers)}")
        if isinstance(data, Site) and not self.complete:
            return f" [{data.kind.name.lower()}, line {data.location.line}]"
        return "" if data is None else " [fusable]" if data is True else f" [{data!r}]"

    def block(self, block: Sequence[Statement], indent: str) -> None:
        add, deeper = self.lines.append, indent + "  "
        for statement in block:
            match statement:
                case Value():
                    result = "" if statement.type is VOID else f"{self.name(statement)}: {statement.type} = "
                    operation = statement.op + self.detail(statement.data)
                    add(f"{indent}{result}{operation} {self.names(statement.args)}".rstrip())
                case If():
                    add(f"{indent}if {self.name(statement.condition)}:")
                    self.block(statement.then, deeper)
                    if statement.otherwise:
                        add(f"{indent}else:")
                        self.block(statement.otherwise, deeper)
                case Scope():
                    label = self.scopes[statement] = f"^{len(self.scopes)}"
                    results = ", ".join(f"{self.name(result)}: {result.type}" for result in statement.results)
                    add(f"{indent}scope {label} -> ({results}):")
                    self.block(statement.body, deeper)
                case Loop():
                    pairs = zip(statement.parameters, statement.initial, strict=True)
                    starts = ", ".join(f"{self.name(p)}: {p.type} = {self.name(v)}" for p, v in pairs)
                    add(f"{indent}loop ({starts}):")
                    self.block(statement.body, deeper)
                    add(f"{deeper}repeat ({self.names(statement.following)})")
                case Jump():
                    add(f"{indent}jump {self.scopes[statement.scope]} ({self.names(statement.values)})")
