"""One kernel's work: an expression over tiles, whose leaves are stored arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

from polykern.tensor.nodes import Node, Op


class Span(Enum):
    """How a work-item goes along an axis."""

    ONE = auto()  # it has one index
    TILE = auto()  # it has one tile's length
    WHOLE = auto()  # its tiles hold all of it
    LOOP = auto()  # a tile at a time, through all of it or one part
    SWEEP = auto()  # the same, through all of it, where a product gives each tile
    DEPTH = auto()  # within a product
    MERGED = auto()  # as part of another axis


ROWS, COLUMNS = 0, 1


@dataclass(eq=False)
class Axis:
    span: Span
    length: int
    side: int | None = None  # of a tile
    part: Axis | None = None  # whose index says which part a loop or a product goes through
    may_be_batch: bool = True  # so that no tile may follow its length


Axes: TypeAlias = tuple[Axis | None, ...]
"""For each dimension of a node, the axis that it goes along; None where its only element is repeated."""


@dataclass(eq=False)
class Term:
    """A node along some axes. One that `is_stored` is read, and has no operands."""

    node: Node
    axes: Axes
    operands: tuple[Term, ...] = ()
    is_stored: bool = False
    inner: Axis | None = None  # of a reduction or a product

    def walk(self) -> Iterator[Term]:
        """It and all that it needs, each once."""
        seen, pending = {self}, [self]
        while pending:
            yield (term := pending.pop())
            pending += (operand for operand in reversed(term.operands) if operand not in seen)
            seen.update(term.operands)

    @property
    def sides(self) -> tuple[Axis | None, ...]:
        """The axes of its tile's rows and columns."""
        return tuple(
            next((axis for axis in self.axes if axis and axis.side == side), None) for side in (ROWS, COLUMNS)
        )

    @property
    def dimensions(self) -> list[Axis]:
        """Those with which a kernel takes it, if it is stored."""
        return [axis for axis in self.axes if axis and axis.span is Span.ONE] + [
            axis for axis in self.sides if axis
        ]

    @property
    def is_total(self) -> bool:
        """Whether a sweep gives it."""
        return self.inner is not None and self.inner.span is Span.SWEEP

    @property
    def function(self) -> str:
        """Its name in a kernel, if it computes an element-wise one."""
        return str(self.node.data[0]) if self.does(Op.MAP) else ""

    def does(self, op: Op) -> bool:
        return self.node.op is op and not self.is_stored


@dataclass(eq=False)
class Stage:
    """Computes a node, a tile in each work-item. `batch` are the axes of which that has one index."""

    value: Term
    result: Term
    batch: list[Axis]
    sides: list[Axis | None]
    merged: dict[Axis, list[Axis]] = field(default_factory=dict)  # the outer axes that an axis has taken in
    bounded: Collection[Node] = ()  # those of which a maximum or minimum is taken, in any stage
    beside_softmax: Collection[Node] = ()  # those that any stage with a softmax computes

    @property
    def node(self) -> Node:
        return self.value.node

    def has(self, op: Op) -> bool:
        return any(term.does(op) for term in self.value.walk())
