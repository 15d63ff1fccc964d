"""Reads the data that `serial_format` describes, and lets through only IR that the passes can take."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, TypeVar

from polykern.compiler.ir import places, tiles
from polykern.compiler.ir.nodes import (
    Block,
    Buffer,
    If,
    Jump,
    Kernel,
    Loop,
    Scope,
    Value,
    address_word,
    constant,
    word,
)
from polykern.compiler.ir.operations import ACCESSES, ATOMICS, COLLECTIVES, TILE_OPERATIONS, WRITES
from polykern.compiler.ir.serial_format import (
    COMBINATIONS,
    MATHS,
    MOST_BUFFER_BYTES,
    MOST_NESTING,
    MOST_VALUES,
    STORED,
    TYPES,
    Detail,
)
from polykern.compiler.ir.types import BOOL, F32, I32, I64, UNSIGNED, VOID, Type
from polykern.compiler.ir.verifier import verify
from polykern.compiler.plan import Site
from polykern.compiler.signature import (
    ArrayType,
    ArrayWords,
    Options,
    Signature,
    flattened,
    total_words,
    word_count,
)
from polykern.compiler.tiling.soundness import are_tiles_sound
from polykern.errors import InternalError, Location
from polykern.spec import FaultKind, Record

T = TypeVar("T")


def read(data: Any, signature: Signature) -> Kernel:
    """The kernel that was written for this signature, else `ValueError`."""
    try:
        match data["options"]:
            case [bool(strict), bool(fastmath), bool(boundscheck), "float32" | "float64" as floats]:
                options = Options(strict, fastmath, boundscheck, TYPES[floats].dtype)
            case _:
                raise ValueError("its options are unknown")
        _require(isinstance(data["name"], str), "its name is no string")
        body = _Reader(data, signature).block(data["body"], 0)
        kernel = Kernel(
            data["name"], signature.rank, total_words(signature), options, body, signature.local_size
        )
        verify(kernel)
        _require(not tiles.uses_tiles(body) or are_tiles_sound(body), "its tiles do not fit together")
    except (InternalError, LookupError, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    return kernel


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _at(items: Sequence[T], number: object) -> T:
    if type(number) is not int or not 0 <= number < len(items):
        raise ValueError(f"it refers to item {number!r:.40} of {len(items)}")
    return items[number]


def _value_type(name: str) -> Type:
    _require(TYPES[name] is not VOID, "a value has no type")
    return TYPES[name]


class _Reader:
    def __init__(self, data: Any, signature: Signature) -> None:
        self.signature = signature
        self.arguments = list(flattened(signature.arguments))
        self.locations: list[tuple[Location, int]] = []  # each with the number of its callers
        for location in data["locations"]:
            self.locations.append(self.location(location))
        self.sites = [self.site(site) for site in data["sites"]]
        self.buffers = [self.buffer(buffer) for buffer in data["buffers"]]
        self.values = [self.leaf(leaf) for leaf in data["leaves"]]
        self.scopes: list[Scope] = []

    def location(self, data: Any) -> tuple[Location, int]:
        match data:
            case [str(file), int(line), str(function), str(text), int(start), int(end), called_from]:
                caller, depth = (None, 0) if called_from is None else _at(self.locations, called_from)
                _require(depth < MOST_NESTING, f"calls are nested more than {MOST_NESTING} deep")
                _require(0 <= start < 1 << 20 and 0 <= end < 1 << 20, "a location lies outside its line")
                return Location(file, line, function, text, start, end, caller), depth + 1
        raise ValueError("a location is malformed")

    def site(self, data: Any) -> Site:
        match data:
            case [int(kind), [_, *_] as pieces, location, [*unsigned]] if all(type(p) is str for p in pieces):
                shown = tuple(_at(range(len(pieces)), number) for number in unsigned)
                return Site(FaultKind(kind), tuple(pieces), _at(self.locations, location)[0], shown)
        raise ValueError("a site is malformed")

    def array(self, number: object) -> ArrayWords:
        argument, first = _at(self.arguments, number)
        if not isinstance(argument, ArrayType):
            raise ValueError("a number is used as an array")
        return ArrayWords.at(first, argument.ndim)

    def buffer(self, data: Any) -> Buffer:
        match data:
            case [str(name), type, "argument", number]:
                return Buffer(name, _value_type(type), self.array(number))
            case [str(name), type, "table", str(text)]:
                content = base64.b64decode(text, validate=True)
                _require(len(content) % _value_type(type).bytes == 0, "a table ends within an element")
                return Buffer(name, TYPES[type], content=content)
            case [str(name), type, "local" | "private" as space, int(length)]:
                _require(0 <= length * _value_type(type).bytes <= MOST_BUFFER_BYTES, "an array is too large")
                return Buffer(name, TYPES[type], space=space, length=int(length))
        raise ValueError("a buffer is malformed")

    def leaf(self, data: Any) -> Value:
        dimensions, local_size = range(self.signature.rank), self.signature.local_size or ()
        match data:
            case ["constant", "float32" | "float64" as type, str(digits)]:
                return constant(TYPES[type], float.fromhex(digits))
            case ["constant", type, int(number)] if not _value_type(type).is_float:
                return constant(TYPES[type], number)
            case ["argument", type, number, part]:
                argument, first = _at(self.arguments, number)
                _require(not isinstance(argument, ArrayType), "an array is used as a number")
                return word(_value_type(type), first + _at(range(word_count(argument)), part))
            case ["shape", number, dimension]:
                return word(I64, _at(self.array(number).shape, dimension), low=0)
            case ["stride", number, dimension]:
                return word(I64, _at(self.array(number).strides, dimension))
            case ["address" | "low" | "high" as name, number]:
                return address_word(getattr(self.array(number), name))
            case ["global_size", dimension]:
                return places.global_size(_at(dimensions, dimension))
            case ["global_id", dimension]:
                return places.global_id(_at(dimensions, dimension))
            case ["group_id", dimension]:
                return places.group_id(dimension, _at(local_size, dimension))
            case ["local_id", dimension]:
                return places.local_id(dimension, _at(local_size, dimension))
        raise ValueError("a leaf is malformed")

    def operands(self, numbers: Any) -> tuple[Value, ...]:
        return tuple(_at(self.values, number) for number in numbers)

    def block(self, data: Any, depth: int) -> Block:
        _require(depth <= MOST_NESTING, f"blocks are nested more than {MOST_NESTING} deep")
        _require(isinstance(data, list), "a block is malformed")
        block: Block = []
        for statement in data:
            _require(len(self.values) <= MOST_VALUES, f"it has more than {MOST_VALUES} values")
            match statement:
                case ["if", condition, then, otherwise]:
                    arms = self.block(then, depth + 1), self.block(otherwise, depth + 1)
                    block.append(If(_at(self.values, condition), *arms))
                case ["scope", [*types], body]:
                    self.scopes.append(scope := Scope())
                    scope.body = self.block(body, depth + 1)
                    scope.results = [Value("merge", _value_type(type)) for type in types]
                    self.values += scope.results
                    block.append(self.scopes.pop())
                case ["loop", [*first], body, [*following]]:
                    initial = self.operands(first)
                    parameters = [Value("merge", value.type) for value in initial]
                    self.values += parameters
                    block.append(
                        Loop(parameters, initial, self.block(body, depth + 1), self.operands(following))
                    )
                case ["jump", target, [*values]]:
                    block.append(jump := Jump(_at(self.scopes, target), self.operands(values)))
                    jump.scope.jumps.append(jump)
                case [str(op), type, [*args], detail] if op in STORED:
                    value = Value(op, TYPES[type], self.operands(args), self.detail(op, detail))
                    _require(self.is_sound(value), f"{op} has operands or a buffer that it cannot take")
                    self.values.append(value)
                    block.append(value)
                case _:
                    raise ValueError(f"the statement {statement!r:.60} is unknown")
        return block

    def detail(self, op: str, data: Any) -> Any:
        match STORED[op], data:
            case (Detail.NONE | Detail.FLAG | Detail.OVERFLOW, None) | (Detail.FLAG, bool()):
                return data
            case Detail.SITE | Detail.OVERFLOW, _:
                return _at(self.sites, data)
            case Detail.BUFFER, _:
                return _at(self.buffers, data)
            case Detail.FUNCTION, [str(name), result] if name in MATHS:
                return name, _at(range(2 if name == "frexp" else 1), result)
            case Detail.COMBINATION, str() if data in COMBINATIONS:
                return data
        raise ValueError(f"{op} has the detail {data!r:.40}")

    def is_sound(self, value: Value) -> bool:
        """The rules that the verifier takes on trust from the frontend."""
        op, types = value.op, [arg.type for arg in value.args]
        uses_groups = op in COLLECTIVES or (isinstance(value.data, Buffer) and value.data.space == "local")
        if uses_groups and not self.signature.local_size:
            return False
        if op in ACCESSES:
            barred = ("table", "private") if op in ATOMICS else ("table",) if op in WRITES else ()
            return types[0] is I64 and value.data.space not in barred
        if op in TILE_OPERATIONS:
            return not self.signature.local_size and tiles.is_sound(value)
        match op:
            case "allocate":
                return value.data.space in ("local", "private")
            case "check" | "checked":
                return len(types) - (1 if op == "check" else 2) <= Record.LENGTH - Record.VALUES
            case "exact_add" | "exact_sub" | "exact_mul":
                return value.type is I64
            case "cast":
                return value.type is not BOOL
            case "bitcast":
                return types[0].bits == value.type.bits
            case "to_integer":
                return types[0].is_float
            case "from_half":
                return (*types, value.type) == (UNSIGNED[16], F32)
            case "to_half" | "to_bfloat16":
                return (*types, value.type) == (F32, UNSIGNED[16])
            case "maths":
                name, result = value.data
                expected = [types[0], I32 if name == "ldexp" else types[0]][: MATHS[name]]
                return types == expected and value.type is (I32 if result else types[0])
        return True
