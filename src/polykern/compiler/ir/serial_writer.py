"""Writes a traced kernel as the data that `serial_format` describes."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable
from typing import Any

from polykern.compiler.ir.nodes import Block, Buffer, If, Jump, Kernel, Loop, Scope, Value, operands_of, walk
from polykern.compiler.ir.serial_format import STORED, Detail
from polykern.compiler.plan import Site
from polykern.compiler.signature import ArrayType, ArrayWords, Signature, flattened, word_count
from polykern.errors import Location
from polykern.spec import Word


def write(kernel: Kernel, signature: Signature, rename: Callable[[str], str] = str) -> dict[str, Any]:
    """`rename` gives the name under which a source file is stored."""
    writer, options = _Writer(kernel, signature), kernel.options
    body = writer.block(kernel.body)
    sites = [
        [int(site.kind), list(site.message), writer.location(site.location), list(site.unsigned)]
        for site in writer.sites
    ]
    return {
        "name": kernel.name,
        "options": [options.strict, options.fastmath, options.boundscheck, options.float_type.name],
        "locations": [
            [rename(at.file), at.line, at.function, at.text, at.start, at.end, caller]
            for at, (_, caller) in writer.locations.items()
        ],
        "sites": sites,
        "buffers": [writer.buffer(buffer) for buffer in writer.buffers],
        "leaves": [writer.leaf(leaf) for leaf in writer.leaves],
        "body": body,
    }


class _Writer:
    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        statements = list(walk(kernel.body))
        self.leaves = dict.fromkeys(v for s in statements for v in operands_of(s) if not v.serial)
        self.values = {leaf: number for number, leaf in enumerate(self.leaves)}
        used = {s.data for s in statements if isinstance(s, Value) and isinstance(s.data, Buffer)}
        self.buffers = {buffer: n for n, buffer in enumerate(sorted(used, key=lambda b: b.serial))}
        self.sites: dict[Site, int] = {}
        self.locations: dict[Location, tuple[int, int | None]] = {}  # its number, and its caller's
        self.scopes: list[Scope] = []
        self.arrays: dict[int, int] = {}
        self.words: dict[int, list[Any]] = {
            Word.GLOBAL_SIZE + d: ["global_size", d] for d in range(kernel.rank)
        }
        for number, (argument, first) in enumerate(flattened(signature.arguments)):
            if isinstance(argument, ArrayType):
                layout = ArrayWords.at(first, argument.ndim)
                self.arrays[layout.address] = number
                self.words |= {getattr(layout, name): [name, number] for name in ("address", "low", "high")}
                self.words |= {word: ["shape", number, d] for d, word in enumerate(layout.shape)}
                self.words |= {word: ["stride", number, d] for d, word in enumerate(layout.strides)}
            else:
                self.words |= {first + n: ["argument", number, n] for n in range(word_count(argument))}

    def leaf(self, leaf: Value) -> list[Any]:
        if leaf.op == "constant":
            return ["constant", leaf.type.name, leaf.data.hex() if leaf.type.is_float else int(leaf.data)]
        if leaf.op != "word":
            return [leaf.op, leaf.data.number]
        kind, *place = self.words[leaf.data.number]
        return [kind, leaf.type.name, *place] if kind == "argument" else [kind, *place]

    def buffer(self, buffer: Buffer) -> list[Any]:
        detail: int | str = buffer.length
        if buffer.words:
            detail = self.arrays[buffer.words.address]
        elif buffer.space == "table":
            detail = base64.b64encode(buffer.content).decode()
        return [buffer.name, buffer.type.name, buffer.space, detail]

    def location(self, location: Location) -> int:
        if location not in self.locations:
            caller = self.location(location.caller) if location.caller else None
            self.locations[location] = len(self.locations), caller
        return self.locations[location][0]

    def numbers(self, values: Iterable[Value]) -> list[int]:
        return [self.values[value] for value in values]

    def define(self, values: Iterable[Value]) -> None:
        for value in values:
            self.values[value] = len(self.values)

    def detail(self, value: Value) -> Any:
        match STORED[value.op]:
            case Detail.SITE | Detail.OVERFLOW if value.data:
                return self.sites.setdefault(value.data, len(self.sites))
            case Detail.BUFFER:
                return self.buffers[value.data]
            case Detail.FUNCTION:
                return [value.data[0], int(value.data[1])]
        return value.data

    def block(self, block: Block) -> list[Any]:
        written: list[Any] = []
        for each in block:
            match each:
                case Value():
                    written.append([each.op, each.type.name, self.numbers(each.args), self.detail(each)])
                    self.define([each])
                case If():
                    arms = self.block(each.then), self.block(each.otherwise)
                    written.append(["if", self.values[each.condition], *arms])
                case Scope():
                    self.scopes.append(each)
                    written.append(["scope", [r.type.name for r in each.results], self.block(each.body)])
                    self.define(self.scopes.pop().results)
                case Loop():
                    self.define(each.parameters)
                    body = self.block(each.body)
                    written.append(["loop", self.numbers(each.initial), body, self.numbers(each.following)])
                case Jump():
                    written.append(["jump", self.scopes.index(each.scope), self.numbers(each.values)])
        return written
