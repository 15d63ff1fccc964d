"""What `print` leaves in memory, and how the host makes text of it.

A kernel that prints takes one more argument after its own: a contiguous uint64 array, which begins with a
`Header`. Each call appends the number of its template, that of its work-item, and a word for each value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polykern.compiler.signature import ArrayType

OUTPUT_TYPE = ArrayType(np.dtype(np.uint64), 1)
OUTPUT_NAME = "the output of print"  # of its buffer; no parameter can be called so
OUTPUT_WORDS = 1 << 22


class Header(IntEnum):
    NEXT = 0  # where the next call writes, whether or not it fits
    END = 1  # where the first call that did not fit would have
    DROPPED = 2
    LENGTH = 3


EMPTY_HEADER = (Header.LENGTH, OUTPUT_WORDS, 0)


class Constant(NamedTuple):
    object: Any

    def value(self, words: Iterator[int]) -> Any:
        return self.object


class Scalar(NamedTuple):
    """The next word, as a NumPy scalar whose bytes are its lowest."""

    dtype: np.dtype[Any]

    def value(self, words: Iterator[int]) -> Any:
        return np.frombuffer(next(words).to_bytes(8, "little"), self.dtype, 1)[0]


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Template, ...]

    def value(self, words: Iterator[int]) -> Any:
        return self.function(*[argument.value(words) for argument in self.arguments])


Template: TypeAlias = Constant | Scalar | Call
"""Makes an object of as many words as it needs."""


class Record(tuple[Any, ...]):
    """The base of the tuples that stand for a structured scalar, or for a sub-array in one, of a `dtype`."""

    dtype: np.dtype[Any]


def text_of(templates: Sequence[Template], output: Sequence[int]) -> str:
    """The calls' text, as if the work-items had run one after another."""
    words = iter(output)
    calls = [(next(words), templates[number].value(words)) for number in words]
    return "".join(text for _, text in sorted(calls, key=lambda call: call[0]))
