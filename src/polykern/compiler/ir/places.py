"""The leaves that say where a work-item is in its launch."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler.ir.builder import Builder
from polykern.compiler.ir.nodes import Leaf, Value, constant, leaf, word
from polykern.compiler.ir.types import BOOL, I32, I64, Type
from polykern.spec import Word


def global_size(dimension: int) -> Value:
    return word(I64, Word.GLOBAL_SIZE + dimension, 1)


def global_id(dimension: int, most_items: int = I64.high) -> Value:
    return leaf("global_id", I64, Leaf(dimension, 0, most_items - 1))


def group_id(dimension: int, local_size: int, most_items: int = I64.high) -> Value:
    return leaf("group_id", I64, Leaf(dimension, 0, max(most_items // local_size - 1, 0)))


def local_id(dimension: int, local_size: int) -> Value:
    return leaf("local_id", I64, Leaf(dimension, 0, local_size - 1)) if local_size > 1 else constant(I64, 0)


def local_index(builder: Builder, local_size: Sequence[int], type: Type | None = None) -> Value:
    """A work-item's number in its group: as a Python int, or for code that is narrowed already in a type."""
    index, exact = constant(type or I64, 0), "" if type else "exact_"
    for dimension, length in enumerate(local_size):
        own = builder.cast(local_id(dimension, length), index.type)
        index = builder.binary(f"{exact}add", builder.binary(f"{exact}mul", index, length), own)
    return index


def in_grid(dimension: int) -> tuple[Value, ...]:
    """Where the adapter shapes the grid: the group's number, their count, and the same of its threads."""
    names = "group_id", "group_count", "local_id", "group_size"
    return tuple(leaf(name, I64, Leaf(dimension, 0, I32.high)) for name in names)


def each_item() -> Value:
    """The condition of an `If` that stands for a loop over the work-items of a group."""
    return leaf("each_item", BOOL, Leaf(0, 0, 1))


def is_hopeful() -> Value:
    """The condition of an `If` between two copies of a kernel. See `hope_small`."""
    return leaf("is_hopeful", BOOL, Leaf(0, 0, 1))


MOST_LOOPING_THREADS = 256
"""The most threads that share local memory in a kernel with an epilogue."""


def thread() -> Value:
    """In a kernel's prologue and epilogue: which of the threads that share local memory this is."""
    return leaf("thread", I64, Leaf(0, 0, 1023))


def thread_count() -> Value:
    return leaf("thread", I64, Leaf(1, 1, 1024))
