"""What an expression stands for while a kernel is being read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from polykern.compiler import ir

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


class LargeInt(NamedTuple):
    """A Python int from -2**63 to 2**64 - 1: its low 64 bits, and whether it is negative."""

    low: ir.Value
    negative: ir.Value


class Tuple(NamedTuple):
    items: tuple[Operand, ...]
    cls: type[tuple[Any, ...]] = tuple


class View(NamedTuple):
    """An array or a part of one. Where branches merge, `choice` says at run time which buffer it is in."""

    buffers: tuple[ir.Buffer, ...]
    choice: ir.Value
    offset: ir.Value
    shape: tuple[ir.Value, ...]
    strides: tuple[ir.Value, ...]
    is_whole: bool = False


class Range(NamedTuple):
    start: ir.Value
    stop: ir.Value
    step: ir.Value


class Zip(NamedTuple):
    """The result of `zip`; `enumerate` is a zip with a range that does not end."""

    parts: tuple[Operand, ...]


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
    """A method of a NamedTuple, bound to it."""

    owner: Tuple
    name: str


class Unusable(NamedTuple):
    """A variable that it is an error to read. `reason` completes a sentence that begins with its name."""

    reason: str


Operand: TypeAlias = (
    Known | Number | LargeInt | Tuple | View | Range | Zip | Slice | Closure | Method | Unusable
)

NONE, ZERO, ONE = Known(None), Known(0), Known(1)
UNBOUND = Unusable("may be unbound here: give it a value on every path that leads here")


def weak(value: ir.Value) -> Known | Number:
    """The Python number that a value stands for."""
    if value.op != "constant":
        return Number(value, weak=True)
    return Known(bool(value.data) if value.type is ir.BOOL else value.data)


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
        case LargeInt():
            return "a Python int"
        case Tuple(items, cls):
            return f"a {cls.__name__} of {len(items)}"
        case View():
            return f"a {len(operand.shape)}-d array of {operand.buffers[0].type}"
    return "a function" if isinstance(operand, Closure) else f"a {type(operand).__name__.lower()}"
