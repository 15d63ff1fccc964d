"""What an expression stands for while a kernel is being read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.dtypes import COMPLEX
from polykern.compiler.printing import Record

if TYPE_CHECKING:
    from polykern.compiler.frontend.context import Frame
    from polykern.compiler.frontend.source import FunctionNode


class Known(NamedTuple):
    """An object known while compiling: a Python number, None, a string, a dtype, a function, a module."""

    object: Any


class Number(NamedTuple):
    """A NumPy scalar; or, if `weak`, a Python bool, int (as int64) or float that is not known yet."""

    value: ir.Value
    weak: bool = False


class Narrow(NamedTuple):
    """A float16 or bfloat16, as a uint16."""

    type: ir.Type
    bits: ir.Value


class Complex(NamedTuple):
    """A NumPy complex number; or, if `weak`, a Python one that is not known yet."""

    real: ir.Value
    imag: ir.Value
    weak: bool = False


class LargeInt(NamedTuple):
    """A Python int from -2**63 to 2**64 - 1: its low 64 bits, and whether it is negative."""

    low: ir.Value
    negative: ir.Value


class Tuple(NamedTuple):
    items: tuple[Operand, ...]
    cls: type[tuple[Any, ...]] = tuple


class View(NamedTuple):
    """An array or a part of one. Where branches merge, `choice` says at run time which buffer it is in.

    `offset` and `strides` count `unit` bytes, which is less than an element where a field makes it so.
    """

    buffers: tuple[ir.Buffer, ...]
    choice: ir.Value
    offset: ir.Value
    shape: tuple[ir.Value, ...]
    strides: tuple[ir.Value, ...]
    dtype: np.dtype[Any]
    unit: int
    is_whole: bool = False

    @staticmethod
    def whole(
        buffer: ir.Buffer, dtype: np.dtype[Any], shape: Iterable[ir.Value], strides: Iterable[ir.Value]
    ) -> View:
        zero = ir.constant(ir.I64, 0)
        return View((buffer,), zero, zero, tuple(shape), tuple(strides), dtype, dtype.itemsize, is_whole=True)

    @staticmethod
    def contiguous(buffer: ir.Buffer, dtype: np.dtype[Any], shape: Sequence[int]) -> View:
        strides = (ir.constant(ir.I64, math.prod(shape[d + 1 :])) for d in range(len(shape)))
        return View.whole(buffer, dtype, (ir.constant(ir.I64, length) for length in shape), strides)

    def part(self, offset: ir.Value, shape: Iterable[ir.Value], strides: Iterable[ir.Value]) -> View:
        return self._replace(offset=offset, shape=tuple(shape), strides=tuple(strides), is_whole=False)


class Computed(NamedTuple):
    """An element-wise function of numbers and of arrays, which all have its shape: see `computed`."""

    function: Callable[..., Any]
    operands: tuple[Operand, ...]
    dtype: np.dtype[Any]
    made_after: int  # so many of the context's `locations`
    loops_before: int  # that had been begun

    @property
    def shape(self) -> tuple[ir.Value, ...]:
        return next(operand.shape for operand in self.operands if isinstance(operand, View | Computed))


AnyArray: TypeAlias = View | Computed


class Tile(NamedTuple):
    """A small array, held as one element that stands for each: see `ir.tiles`."""

    element: Operand
    shape: tuple[int, ...]


class Text(NamedTuple):
    """A string that the host will make, by calling a function on what these operands turn out to be."""

    function: Callable[..., str]
    arguments: tuple[Operand, ...]


class OneOf(NamedTuple):
    """One of several known strings, chosen at run time."""

    strings: tuple[str, ...]
    choice: ir.Value


class Range(NamedTuple):
    start: ir.Value
    stop: ir.Value
    step: ir.Value


class Zip(NamedTuple):
    """The result of `zip`; `enumerate` is a zip with a range that does not end.

    That of `reversed` has one part, whose items it gives bare.
    """

    parts: tuple[Operand, ...]
    is_bare: bool = False


class Slice(NamedTuple):
    start: Operand
    stop: Operand
    step: Operand


class Closure(NamedTuple):
    """A function defined inside a kernel."""

    node: FunctionNode
    frame: Frame
    defaults: dict[str, Operand]


class Method(NamedTuple):
    """A method of a NamedTuple, a number, an array or a tile, bound to it."""

    owner: Operand
    name: str


class Unusable(NamedTuple):
    """A variable that it is an error to read. `reason` completes a sentence that begins with its name."""

    reason: str


Operand: TypeAlias = (
    Known | Number | Narrow | Complex | LargeInt | Tuple | View | Computed | Tile | Text | OneOf
    | Range | Zip | Slice | Closure | Method | Unusable
)  # fmt: skip

NONE, ZERO, ONE = Known(None), Known(0), Known(1)
UNBOUND = Unusable("may be unbound here: give it a value on every path that leads here")


def weak(value: ir.Value) -> Known | Number:
    """The Python number that a value stands for."""
    if value.op != "constant":
        return Number(value, weak=True)
    return Known(bool(value.data) if value.type is ir.BOOL else value.data)


def is_none(operand: Operand) -> bool:
    return isinstance(operand, Known) and operand.object is None


def has_more_parts(whole: Any, parts_of: Callable[[Any], Sequence[Any]], most: int) -> bool:
    """Whether it has more than so many parts at all depths. Sharing can hide billions, so it stops early."""
    pending = [whole]
    while pending and most >= 0:
        parts = parts_of(pending.pop())
        pending += parts
        most -= len(parts)
    return most < 0


def is_string(operand: Operand) -> bool:
    return isinstance(operand, Text | OneOf) or (
        isinstance(operand, Known) and isinstance(operand.object, str)
    )


def is_passed_record(operand: Operand) -> bool:
    """Whether it is a structured scalar argument, or a sub-array in one."""
    return isinstance(operand, Tuple) and issubclass(operand.cls, Record)


def is_record(operand: Operand) -> bool:
    """Whether it is one element of a structured array."""
    return isinstance(operand, View) and not operand.shape and bool(operand.dtype.names)


def describe(operand: Operand) -> str:
    """What an operand is, for an error message."""
    match operand:
        case Known(None):
            return "None"
        case Known(type() as cls):
            return f"the class {cls.__name__}"
        case Known(object):
            return f"a Python {type(object).__name__}"
        case Number(value, weak=True):
            return "a Python " + {"b": "bool", "i": "int", "f": "float"}[value.type.kind]
        case Number(value):
            return f"a NumPy {value.type}"
        case Narrow(type_):
            return f"a NumPy {type_}"
        case Complex(real, _, is_weak):
            return "a Python complex" if is_weak else f"a NumPy {COMPLEX[real.type]}"
        case Text() | OneOf():
            return "a string made at run time"
        case View() if is_record(operand):
            return f"a record ({', '.join(operand.dtype.names or ())})"
        case Tile(element, shape):
            return f"a {shape} tile of {describe(element).split()[-1]}"
        case Zip():
            return "an iterator"
        case LargeInt():
            return "a Python int"
        case Tuple(items, cls):
            return f"a {cls.__name__} of {len(items)}"
        case Computed():
            return f"a computed {len(operand.shape)}-d array of {operand.dtype}"
        case View():
            return f"a {len(operand.shape)}-d array of {operand.dtype}"
    return "a function" if isinstance(operand, Closure) else f"a {type(operand).__name__.lower()}"
