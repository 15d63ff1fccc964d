"""The tables that the routine reads. A record's fields are one word each, in order.

An `int` field holds itself, an `Object` the address of a Python object, and a tuple the address of its
length, which its records follow.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polykern.spec import MAX_WORDS

SPARE_WORD = MAX_WORDS
"""Where a number goes that is checked and not passed."""

MOST_GROUPS = 64
CALL, DEFAULTS = 0, 1
"""Steps find objects in groups: these two, and the items of each tuple."""


class Object:
    """A Python object in a record. Two are equal if they hold the very same one."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Object) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class Kind(IntEnum):
    """How a step reads its object."""

    SAME = 0  # it is `expected`, and its word is 0
    TUPLE = 1  # it has `length` items, which become group `word`
    QUEUE = 2
    INT = 3
    UNSIGNED_INT = 4
    SIGNED_BITS = 5  # the `itemsize` bytes after the object's header
    UNSIGNED_BITS = 6
    DOUBLE = 7
    SINGLE = 8
    NUMPY_ARRAY = 9
    OWN_ARRAY = 10
    TENSOR = 11
    RECORD = 12  # an `np.void` whose dtype is `expected`
    VIEW = 13


class Form(IntEnum):
    """How a step writes a number."""

    INTEGER = 0
    PYTHON_FLOAT = 1
    FLOAT64 = 2
    FLOAT32 = 3


class Step(NamedTuple):
    """Checks one object, which must be exactly of type `type`, and writes its words from `word` on."""

    kind: Kind
    group: int
    position: int
    type: Object
    word: int = SPARE_WORD
    expected: Object | int = 0  # an array's dtype; for a tensor, the bits of its DLDataType
    form: Form = Form.INTEGER
    low: int = 0  # the bounds of an integer
    high: int = 0
    length: int = 0  # for an array, its number of dimensions
    itemsize: int = 0
    alignment: int = 0
    written: bool = False
    offset: int = 0  # of a number's bytes, from the end of the object's header
    device: Object | int = 0  # a view's


class Holder(IntEnum):
    DICTIONARY = 0
    FIELD = 1  # `name` is the offset of a pointer in the holder
    ATTRIBUTE = 2


class Binding(NamedTuple):
    """A `Watch`. Its `value` is 0 for a name that must not be bound."""

    kind: Holder
    holder: Object
    name: Object | int
    value: Object | int


class Divisor(NamedTuple):
    word: int
    divisor: int


class Keyword(NamedTuple):
    name: Object


class Factor(NamedTuple):
    word: int


class Term(NamedTuple):
    coefficient: int
    factors: tuple[Factor, ...]


class Logic(IntEnum):
    ANY = 0
    ALL = 1
    SUM = 2


class Test(NamedTuple):
    """A guard's `Condition`. `depends` has a bit for each of its words: its place in `seen`, modulo 64."""

    logic: Logic
    depends: int
    constant_low: int  # the term without factors, in 128 bits
    constant_high: int
    modulus: int
    terms: tuple[Term, ...]
    parts: tuple[Test, ...]


class Seen(NamedTuple):
    """A word that a guard reads, and its value at the last verdict."""

    word: int
    value: int = 0


class Verdict(IntEnum):
    FAILS = 0
    HOLDS = 1
    UNKNOWN = 2


class Choice(NamedTuple):
    """A variant. It has no `submit` until the device has loaded it."""

    clauses: tuple[Test, ...]
    seen: tuple[Seen, ...]
    verdict: Verdict = Verdict.UNKNOWN
    submit: int = 0
    state: int = 0
    number: int = 0
    can_fault: int = 0
    failure: Object | int = 0  # `Program.failure`


class Tensors(NamedTuple):
    """How to treat an entry's PyTorch tensors."""

    describe: int  # two functions of the DLPack exchange table
    current_stream: int
    device: int  # the bits of their DLDevice
    lease_type: Object
    lease: Object
    bump_version: int


class Entry(NamedTuple):
    """One form of call."""

    positional: int
    keywords: tuple[Keyword, ...]
    defaults: Object
    steps: tuple[Step, ...]
    divisors: tuple[Divisor, ...]
    opened: Object
    is_host: bool
    has_host_array: bool  # so it is finished on return, on any queue
    stream: Object | int = 0  # unless a step gives a queue
    tensors: tuple[Tensors, ...] = ()  # none or one
    bindings: tuple[Binding, ...] = ()
    choices: tuple[Choice, ...] = ()
    given_back: int = 0  # unless 0, nothing runs: the call gives the entry's `Learned` and so many words


def pack(entry: tuple[Any, ...]) -> NDArray[np.int64]:
    """A record in memory. It holds addresses of objects that only the record keeps alive."""
    words: list[int] = []
    links: list[int] = []
    pending: list[tuple[int, tuple[Any, ...]]] = []

    def write(record: tuple[Any, ...]) -> None:
        for field in record:
            if isinstance(field, tuple):
                pending.append((len(words), field))
                field = 0
            words.append(id(field.value) if isinstance(field, Object) else field % 2**64)

    write(entry)
    while pending:
        link, records = pending.pop(0)
        words[link] = 8 * len(words)
        links.append(link)
        words.append(len(records))
        for record in records:
            write(record)
    table = np.array(words, np.uint64).view(np.int64)
    table[links] += table.__array_interface__["data"][0]
    return table
