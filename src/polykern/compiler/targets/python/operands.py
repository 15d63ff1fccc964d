"""Between the frontend's operands and the Python objects that a running kernel's variables hold."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import COMPLEX, part_types
from polykern.compiler.frontend.numbers import TOO_LARGE
from polykern.compiler.frontend.tiles import bits_of, kind_of_tile, rows_and_columns, sizes
from polykern.compiler.frontend.values import (
    Closure,
    Complex,
    Computed,
    Known,
    LargeInt,
    Method,
    Narrow,
    Number,
    OneOf,
    Operand,
    Range,
    Slice,
    Text,
    Tile,
    Tuple,
    View,
    Zip,
)
from polykern.compiler.ir.tiles import uses_tiles
from polykern.compiler.printing import Record
from polykern.compiler.script import Array
from polykern.compiler.signature import ArrayWords
from polykern.compiler.targets.python.arithmetic import from_python, to_numpy, wrapped
from polykern.compiler.targets.python.emitter import Emitter
from polykern.compiler.targets.python.instances import Deferred

_PYTHON_NUMBERS = {"b": "bool", "i": "int", "f": "float"}


class Zipped(NamedTuple):
    """What `zip`, `enumerate` and `reversed` give."""

    parts: tuple[object, ...]


class Unevaluated:
    """What a variable holds for a computed array."""

    def __init__(self, name: str, operands: tuple[object, ...], length: int) -> None:
        self.name = name
        self.operands = operands
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.operands))})"


def _listed(texts: Iterable[str]) -> str:
    return "(" + "".join(f"{text}, " for text in texts) + ")"


def _all_of(tile: Tile) -> tuple[ir.Value, ...]:
    """The window of a tile that lies in a buffer of its own."""
    shape = rows_and_columns(tile.shape)
    return sizes(0, shape[1], 1, *shape, *shape)


class Operands:
    """Spells the conversions for one function. `given` collects the values that the spellings use.

    A deferred int is held with its top bit. If it has passed 64 bits, it is held as some number that has too,
    and that has the same low bits.
    """

    def __init__(self, context: Context, emitter: Emitter, deferred: Deferred) -> None:
        self.given: list[ir.Value] = []
        self.closures: dict[object, str] = {}  # by their syntax
        self._context = context
        self._emitter = emitter
        self._deferred = deferred
        self._texts: dict[int, str] = {}
        self._in_full: dict[ir.Value, str] = {}

    def take(self, operand: Operand, text: str) -> Operand:
        """An operand of the same type, whose run-time parts are those of the object that `text` spells."""
        constant = self._emitter.constant
        match operand:
            case Number(value) if value in self._deferred and operand.weak:
                return operand._replace(value=self._take_deferred(value, text))
            case Number(value):
                return operand._replace(value=self._part(value, from_python(value.type, text)))
            case Narrow(type, bits):
                return Narrow(
                    type, self._part(bits, f"int({constant(type.dtype.type)}({text}).view(np.uint16))")
                )
            case Complex(real, imag, weak):
                real, imag = (
                    self._part(value, from_python(value.type, f"{text}.{name}"))
                    for name, value in (("real", real), ("imag", imag))
                )
                return Complex(real, imag, weak)
            case LargeInt():
                return self._take_large(operand, text)
            case Tuple(items):
                return operand._replace(items=self._each(items, text))
            case Zip(parts):
                return operand._replace(parts=self._each(parts, f"{text}.parts"))
            case Computed(_, operands):
                return operand._replace(operands=self._each(operands, f"{text}.operands"))
            case Range():
                return Range(*(self._part(v, f"{text}.{name}") for name, v in operand._asdict().items()))
            case Slice():
                return Slice(*(self.take(o, f"{text}.{name}") for name, o in operand._asdict().items()))
            case Method(owner, name):
                return Method(self.take(owner, f"{text}.__self__"), name)
            case OneOf(strings, choice):
                return OneOf(strings, self._part(choice, f"{constant(strings)}.index({text})"))
            case View():
                return self._take_view(operand, text)
            case Tile():
                return self._take_tile(operand, text)
            case Closure(node):
                self.closures[node] = text
            case Text():
                self._texts[id(operand)] = text
        return operand

    def _each(self, operands: Iterable[Operand], text: str) -> tuple[Operand, ...]:
        return tuple(
            self.take(operand, f"tuple.__getitem__({text}, {n})") for n, operand in enumerate(operands)
        )

    def _part(self, value: ir.Value, text: str) -> ir.Value:
        return value if value.op == "constant" else self._parameter(value.type, text)

    def _parameter(self, type: ir.Type, text: str) -> ir.Value:
        self._emitter.spellings[value := ir.Value("parameter", type)] = f"({text})"
        return value

    def _take_large(self, number: LargeInt, text: str) -> LargeInt:
        return LargeInt(self._part(number.low, f"{text} % 2**64"), self._part(number.negative, f"{text} < 0"))

    def _take_deferred(self, original: ir.Value, text: str) -> ir.Value:
        def in_full() -> LargeInt:
            negative = self._parameter(ir.BOOL, f"{text} < 0")
            fits = self._parameter(ir.BOOL, f"-2**63 <= {text} < 2**64")
            low = self._parameter(ir.U64, f"{text} % 2**64")
            return LargeInt(low, self._context.checked(negative, fits, TOO_LARGE))

        value = self._parameter(ir.I64, wrapped(ir.I64, f"int({text})"))
        self._context.as_large[value], self._in_full[value] = (
            self._deferred[original]._replace(again=in_full),
            text,
        )
        return value

    def _take_view(self, view: View, text: str) -> View:
        """The object knows its memory, so one argument stands for all the buffers that it may be in."""
        buffer = copy.copy(view.buffers[0])
        if buffer.space != "table" or view.buffers[1:]:
            buffer.name, buffer.space = " or ".join(each.name for each in view.buffers), "argument"
            buffer.words = ArrayWords.at(-1 - len(self._emitter.spellings), 0)
            self._emitter.spellings[buffer.words] = f"{text}.memory"
            self._context.addresses[buffer] = self._parameter(ir.I64, f"{text}.memory.address")
        return view._replace(
            buffers=(buffer,),
            choice=ir.constant(ir.I64, 0),
            offset=self._part(view.offset, f"{text}.offset // {view.unit}"),
            shape=tuple(self._part(v, f"{text}.shape[{d}]") for d, v in enumerate(view.shape)),
            strides=tuple(
                self._part(v, f"{text}.strides[{d}] // {view.unit}") for d, v in enumerate(view.strides)
            ),
        )

    def _take_tile(self, tile: Tile, text: str) -> Tile:
        """The object is a NumPy array."""
        kind, words = kind_of_tile(self._context, tile), ArrayWords.at(-1 - len(self._emitter.spellings), 0)
        buffer = ir.Buffer("tile", part_types(kind.type)[0], words)
        self._emitter.spellings[words] = f"item.holding({text})"
        bits = self._context.builder.emit("tile_load", buffer.type, _all_of(tile), buffer)
        return tile._replace(element=kind.number(bits))

    def _give_tile(self, tile: Tile) -> str:
        builder, bits = self._context.builder, bits_of(self._context, tile)
        buffer = ir.Buffer("tile", bits.type, space="private", length=math.prod(tile.shape))
        builder.emit("allocate", ir.VOID, (), buffer)
        builder.emit("tile_store", ir.VOID, (bits, *_all_of(tile)), buffer)
        dtype = kind_of_tile(self._context, tile).type.dtype
        return f"np.array({self.give(View.contiguous(buffer, dtype, tile.shape))})"

    def defer(self, value: ir.Value) -> None:
        """Give this int with its top bit, and leave its overflow to the operation that needs that bit."""
        if value in self._context.as_large and value not in self._in_full:
            block, start = self._context.builder.block, len(self._context.builder.block)
            large = self._context.as_large[value].again()
            fit = [
                self._spell(each.args[1]) for each in ir.instructions(block[start:]) if each.op == "checked"
            ]
            low, negative = self._spell(large.low), self._spell(large.negative)
            self._in_full[value] = (
                f"({low} - 2**64 * bool({negative}) if all({_listed(fit)}) else {low} + 2**64)"
            )

    def _spell(self, value: ir.Value) -> str:
        builder = self._context.builder
        if value.serial and uses_tiles(builder.block):  # Lowering them replaces every value.
            name = self._emitter.constant(None)
            builder.emit("machine", ir.VOID, (value,), name)
            return name
        self.given.append(value)
        return self._emitter.spell(value)

    def give(self, operand: Operand, *, as_text: bool = False) -> str:
        """The expression for the object that an operand stands for."""
        constant, spell = self._emitter.constant, self._spell

        def each(operands: Iterable[Operand], as_text: bool = as_text) -> str:
            return _listed(self.give(part, as_text=as_text) for part in operands)

        match operand:
            case Known(object):
                return constant(object)
            case Number(value, weak=False):
                return to_numpy(value.type, spell(value))
            case Number(value):
                number = f"{_PYTHON_NUMBERS[value.type.kind]}({spell(value)})"
                return self._in_full.get(value, number)
            case Narrow(type, bits):
                return f"np.uint16({spell(bits)}).view({constant(type.dtype)})"
            case Complex(real, imag, weak):
                number = f"complex({spell(real)}, {spell(imag)})"
                return number if weak else f"np.{COMPLEX[real.type]}({number})"
            case LargeInt(low, negative):
                return f"({spell(low)} - 2**64 * bool({spell(negative)}))"
            case Tuple(items, cls) if as_text and issubclass(cls, Record):
                content = f"list({each(items)})" if cls.dtype.shape else each(items)
                return f"np.array({content}, {constant(cls.dtype.base)})[()]"
            case Tuple(items, cls):
                return f"tuple.__new__({constant(cls)}, {each(items)})"
            case Zip(parts):
                return f"{constant(Zipped)}({each(parts)})"
            case Range():
                return f"range{_listed(map(spell, operand))}"
            case Slice():
                return f"slice{each(operand)}"
            case Computed(function, operands):
                held = repr(function.__name__), each(operands), spell(operand.shape[0])
                return f"{constant(Unevaluated)}{_listed(held)}"
            case Method(View() | Computed() as owner):
                return f"{constant(SimpleNamespace)}(__self__={self.give(owner)})"
            case Method(owner, name):
                return f"{self.give(owner)}.{name}"
            case OneOf(strings, choice):
                return f"{constant(strings)}[{spell(choice)}]"
            case Text(function, arguments):
                return self._texts.get(id(operand)) or f"{constant(function)}{each(arguments, as_text=True)}"
            case Tile():
                return self._give_tile(operand)
            case View(buffers, choice, offset, shape, strides, dtype, unit):
                memory = f"{_listed(map(self._emitter.memory, buffers))}[{spell(choice)}]"
                start, *steps = (f"{spell(value)} * {unit}" for value in (offset, *strides))
                fields = memory, constant(dtype), start, _listed(map(spell, shape)), _listed(steps)
                return f"{constant(Array)}{_listed(fields)}"
        assert isinstance(operand, Closure)
        return self.closures[operand.node]
