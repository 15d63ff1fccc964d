"""What a kernel is compiled for, and how a launch's arguments are laid out as 64-bit words."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polykern.spec import Word


class Options(NamedTuple):
    """The settings of `@pk.kernel(...)`."""

    strict: bool = False
    fastmath: bool = False
    boundscheck: bool = True
    float_type: np.dtype[Any] = np.dtype(np.float64)


class PythonScalar(Enum):
    """A Python number, which is weak: it takes the type of the NumPy value that it meets."""

    BOOL = "bool"  # one word: 0 or 1
    INT = "int"  # one word, signed
    LARGE_INT = "large int"  # one word, unsigned: 2**63 to 2**64 - 1
    # Two words: its bits as float64; then as two float32, rounded to nearest and (above that) to odd.
    FLOAT = "float"
    COMPLEX = "complex"  # four words: each part as a float


class NumpyScalar(NamedTuple):
    """A NumPy scalar. An integer is one word, sign- or zero-extended; anything else is its bytes, padded."""

    dtype: np.dtype[Any]


class ArrayType(NamedTuple):
    """An array. Its words are described by `ArrayWords`."""

    dtype: np.dtype[Any]
    ndim: int


class TupleType(NamedTuple):
    """A tuple or NamedTuple: the words of its items, in order."""

    cls: type[tuple[Any, ...]]
    items: tuple[ArgumentType, ...]


class ConstType:
    """The value of a `pk.Const` parameter. It takes no words. Two are equal if their types and bits are."""

    __slots__ = ("key", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        self.key = _constant_key(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstType) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"ConstType({self.value!r})"


def _constant_key(value: object) -> object:
    if isinstance(value, tuple):
        return type(value), tuple(map(_constant_key, value))
    if isinstance(value, float | complex | np.generic):
        return type(value), np.asarray(value).tobytes()
    if isinstance(value, int | str | np.dtype):
        return type(value), value
    return type(value), id(value)


ArgumentType: TypeAlias = PythonScalar | NumpyScalar | ArrayType | TupleType | ConstType


class Signature(NamedTuple):
    """Everything about a launch that the frontend sees: one argument type for each parameter."""

    rank: int
    arguments: tuple[ArgumentType, ...]
    local_size: tuple[int, ...] | None = None


class ArrayWords(NamedTuple):
    """The indices of an array's words.

    `address` is that of element (0, ..., 0). `low` and `high` bound the bytes that the array covers,
    `high` excluded; they equal `address` if it is empty. Strides count elements. The stride of a dimension
    with at most one element is 1, whatever the array says, and so is every stride of an empty array.
    """

    address: int
    low: int
    high: int
    shape: range
    strides: range

    @staticmethod
    def at(first: int, ndim: int) -> ArrayWords:
        shape = range(first + 3, first + 3 + ndim)
        return ArrayWords(first, first + 1, first + 2, shape, range(shape.stop, shape.stop + ndim))


_PLAIN = int, float, complex, tuple
_OWN = bool, Enum, np.generic  # subclasses that kernels know, as they do NamedTuples
_INERT = {"__new__", "__repr__", "__format__", "__hash__", "__getnewargs__"}


def overridden_by(cls: type) -> str | None:
    """An operator that a subclass of a number or a tuple has changed. A kernel takes it for its base."""
    if cls in _PLAIN or not issubclass(cls, _PLAIN) or issubclass(cls, _OWN) or hasattr(cls, "_fields"):
        return None
    (base,) = (base for base in _PLAIN if issubclass(cls, base))
    own = (name for name in vars(base) if isinstance(getattr(cls, name), FunctionType))
    return next((name for name in own if name not in _INERT), None)


def named_dtype(name: Any) -> np.dtype[Any]:
    """`np.dtype`, which knows the name "bfloat16" only once its package has been imported."""
    if isinstance(name, str) and name == "bfloat16":
        importlib.import_module("ml_dtypes")
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def scalars_in(dtype: np.dtype[Any], step: int = 0) -> Iterator[tuple[np.dtype[Any], int]]:
    """Each unstructured dtype within an element, with the alignment that it has in every element."""
    step = step or dtype.itemsize
    if dtype.shape:
        yield from scalars_in(dtype.base, math.gcd(step, dtype.base.itemsize))
    elif dtype.fields:
        for field, offset, *_ in dtype.fields.values():
            yield from scalars_in(field, math.gcd(step, offset))
    else:
        yield dtype, math.gcd(step, dtype.alignment)


def alignment_of(dtype: np.dtype[Any]) -> int:
    """What compiled code needs of an array's address. NumPy asks nothing of a packed record's."""
    return max(alignment for _, alignment in scalars_in(dtype)) if dtype.names else dtype.alignment


def word_count(argument: ArgumentType) -> int:
    """How many words an argument of this type takes."""
    match argument:
        case ArrayType():
            return ArrayWords.at(0, argument.ndim).strides.stop
        case TupleType():
            return sum(map(word_count, argument.items))
        case ConstType():
            return 0
        case NumpyScalar():
            return -(-argument.dtype.itemsize // 8)
        case _:
            return {PythonScalar.FLOAT: 2, PythonScalar.COMPLEX: 4}.get(argument, 1)


def placed(
    arguments: tuple[ArgumentType, ...], first: int = Word.ARGUMENTS
) -> Iterator[tuple[ArgumentType, int]]:
    """Each argument with the index of its first word."""
    for argument in arguments:
        yield argument, int(first)
        first += word_count(argument)


def flattened(
    arguments: tuple[ArgumentType, ...], first: int = Word.ARGUMENTS
) -> Iterator[tuple[ArgumentType, int]]:
    """The arrays and numbers, within tuples too, each with the index of its first word."""
    for argument, word in placed(arguments, first):
        if isinstance(argument, TupleType):
            yield from flattened(argument.items, word)
        elif not isinstance(argument, ConstType):
            yield argument, word


def total_words(signature: Signature) -> int:
    """The length of a launch's block of words."""
    return Word.ARGUMENTS + sum(map(word_count, signature.arguments))
