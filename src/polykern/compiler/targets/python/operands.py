"""Between the frontend's operands and the Python objects that a running kernel's variables hold."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.frontend.values import (
    Closure,
    Known,
    LargeInt,
    Method,
    Number,
    Operand,
    Range,
    Slice,
    Tuple,
    View,
    Zip,
)
from polykern.compiler.script import Array
from polykern.compiler.targets.python.arithmetic import from_python, to_numpy
from polykern.compiler.targets.python.emitter import Emitter


class Zipped(NamedTuple):
    """What `zip` and `enumerate` give."""

    parts: tuple[object, ...]


def _listed(texts: Iterable[str]) -> str:
    return "(" + "".join(f"{text}, " for text in texts) + ")"


class Operands:
    """Spells the conversions, for one function of an emitter."""

    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter
        self._closures: dict[int, str] = {}

    def take(self, operand: Operand, text: str) -> Operand:
        """An operand of the same type, whose run-time parts are those of the object that `text` spells."""
        match operand:
            case Number(value):
                return operand._replace(value=self._part(value, from_python(value.type, text)))
            case LargeInt(low, negative):
                return LargeInt(self._part(low, f"({text} % 2**64)"), self._part(negative, f"({text} < 0)"))
            case Tuple(items):
                return operand._replace(items=self._each(items, text))
            case Zip(parts):
                return operand._replace(parts=self._each(parts, f"{text}.parts"))
            case Range():
                return Range(*(self._part(v, f"{text}.{name}") for name, v in operand._asdict().items()))
            case Slice():
                return Slice(*(self.take(o, f"{text}.{name}") for name, o in operand._asdict().items()))
            case Method(owner):
                return operand._replace(
                    owner=owner._replace(items=self._each(owner.items, f"{text}.__self__"))
                )
            case View():
                return self._view(operand, text)
            case Closure():
                self._closures[id(operand)] = text
        return operand

    def _each(self, operands: Iterable[Operand], text: str) -> tuple[Operand, ...]:
        return tuple(self.take(operand, f"{text}[{n}]") for n, operand in enumerate(operands))

    def _part(self, value: ir.Value, text: str) -> ir.Value:
        if value.op != "constant":
            value = ir.Value("merge", value.type)
            self._emitter.spellings[value] = text
        return value

    def _view(self, view: View, text: str) -> View:
        """The object knows its memory, so one buffer stands for all that it may be in."""
        buffer = copy.copy(view.buffers[0])
        if buffer.space != "table" or view.buffers[1:]:
            buffer.name, buffer.space = " or ".join(each.name for each in view.buffers), "argument"
            self._emitter.spellings[buffer] = f"{text}.memory"
        return view._replace(
            buffers=(buffer,),
            choice=ir.constant(ir.I64, 0),
            offset=self._part(view.offset, f"{text}.offset"),
            shape=tuple(self._part(v, f"{text}.shape[{d}]") for d, v in enumerate(view.shape)),
            strides=tuple(self._part(v, f"{text}.steps[{d}]") for d, v in enumerate(view.strides)),
        )

    def give(self, operand: Operand) -> str:
        """The expression for the object that an operand stands for."""
        constant, spell = self._emitter.constant, self._emitter.spell
        match operand:
            case Known(object):
                return constant(object)
            case Number(value, weak=False):
                return to_numpy(value.type, spell(value))
            case Number(value):
                return f"{type(value.type.dtype.type().item()).__name__}({spell(value)})"
            case LargeInt(low, negative):
                return f"({spell(low)} - (2**64 if {spell(negative)} else 0))"
            case Tuple(items, cls):
                return f"tuple.__new__({constant(cls)}, {_listed(map(self.give, items))})"
            case Zip(parts):
                return f"{constant(Zipped)}({_listed(map(self.give, parts))})"
            case Range():
                return f"range{_listed(map(spell, operand))}"
            case Slice():
                return f"slice{_listed(map(self.give, operand))}"
            case Method(owner, name):
                return f"{self.give(owner)}.{name}"
            case View():
                memory = f"{_listed(map(self._emitter.memory, operand.buffers))}[{spell(operand.choice)}]"
                shape, steps = (_listed(map(spell, part)) for part in (operand.shape, operand.strides))
                return f"{constant(Array)}({memory}, {spell(operand.offset)}, {shape}, {steps})"
        return self._closures[id(operand)]
