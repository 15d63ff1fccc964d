"""Where each stored node lies, and the view of it that a kernel takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from polykern.errors import ArgumentTypeError
from polykern.language.tiles import PANEL_BYTES
from polykern.runtime.layout import Layout, contiguous, strided
from polykern.tensor.nodes import Node, Op, base_of, in_order, viewed
from polykern.tensor.terms import COLUMNS, ROWS, Axis, Span, Stage, Term

_ONLY_ON_THE_RIGHT = "a packed matrix can only be the right operand of @, as it is"


class Placed(NamedTuple):
    """A view of an input's or a stage's array, so many bytes from its first element."""

    base: Node
    layout: Layout
    offset: int


class Places:
    """`allocations` has the contiguous array of each stage, which may be wider than its node."""

    def __init__(self, results: Sequence[Node], stages: Sequence[Stage]) -> None:
        dense = {base_of(node) for node in in_order(results) if node.op is Op.RESHAPE or node in results}
        terms = (term for stage in stages for term in stage.value.walk() if term.does(Op.PRODUCT))
        factors = {base_of(operand.node) for term in terms for operand in term.operands} - dense
        self._parts = {
            part: view for node in in_order(results) if node.op is Op.JOIN for part, view in _parts(node)
        }
        wholes = (base_of(self._parts.get(stage.node, stage.node)) for stage in stages)
        self.allocations = {whole: _allocation(whole, whole in factors) for whole in wholes}
        for placed in map(self.of, results):
            if placed.base.is_packed:
                raise ArgumentTypeError(_ONLY_ON_THE_RIGHT)

    def of(self, node: Node) -> Placed:
        base = base_of(node := self._parts.get(node, node))
        whole = (
            strided(base.dtype, base.shape, self.allocations[base].strides)
            if base in self.allocations
            else None
        )
        return Placed(base, *viewed(node, whole))

    def of_term(self, term: Term, stage: Stage) -> Placed:
        placed = self.of(term.node)
        if placed.base.is_packed:
            if not (
                term.node.is_packed
                and term.axes == term.sides
                and term.axes[0]
                and term.axes[0].span is Span.DEPTH
            ):
                raise ArgumentTypeError(_ONLY_ON_THE_RIGHT)
            return placed
        steps = []
        for axis in term.dimensions:
            # Of axes that were merged, the innermost that is longer than 1 tells the stride.
            long = (
                each
                for each in (axis, *stage.merged.get(axis, ()))
                if term.node.shape[term.axes.index(each)] > 1
            )
            steps.append(placed.layout.strides[term.axes.index(next(long, axis))])
        return placed._replace(
            layout=strided(term.node.dtype, [axis.length for axis in term.dimensions], steps)
        )

    def merge_axes(self, stage: Stage) -> None:
        """Make one axis of two that all arrays go through evenly, for longer rows or more of them."""
        terms = [stage.result, *(term for term in stage.value.walk() if term.is_stored)]
        rows, columns = stage.sides
        is_plain = not (stage.has(Op.PRODUCT) or stage.has(Op.REDUCE))
        while is_plain and rows and columns and self._merge(stage, terms, rows, columns):
            rows = stage.sides[ROWS] = stage.batch.pop() if stage.batch else None
            if rows:
                rows.span, rows.side = Span.TILE, ROWS
        while rows and stage.batch and self._merge(stage, terms, stage.batch[-1], rows):
            stage.batch.pop()

    def _merge(self, stage: Stage, terms: Sequence[Term], outer: Axis, inner: Axis) -> bool:
        for term in stage.value.walk():
            is_counted = term.does(Op.INDICES) and term.axes[0] in (outer, inner)
            has_one_row = term.does(Op.PRODUCT) and inner not in term.operands[0].axes
            if is_counted or has_one_row or (term.inner and term.inner.part is outer):
                return False
        for term in terms:
            if (outer in term.axes) != (inner in term.axes):
                return False
            whole = self.allocations.get(base := base_of(term.node))
            if outer in term.axes and whole and whole.shape != base.shape and inner.side == COLUMNS:
                return False  # Its rows are padded, and a batch of 1 is to go as others do.
            if outer in term.axes and min(outer.length, inner.length) > 1:
                strides = dict(zip(term.dimensions, self.of_term(term, stage).layout.strides, strict=True))
                if strides[outer] != strides[inner] * inner.length:
                    return False
        stage.merged.setdefault(inner, []).append(outer)
        inner.length *= outer.length
        outer.span, outer.side = Span.MERGED, None
        return True


def _parts(joined: Node) -> Iterator[tuple[Node, Node]]:
    """Each operand of a concatenation, with the view in which it is stored."""
    start = 0
    for part in joined.inputs:
        place = *[slice(None)] * joined.data, slice(start, start := start + part.shape[joined.data])
        yield part, Node(Op.INDEX, [joined], part.shape, part.dtype, place)


def _allocation(node: Node, is_factor: bool) -> Layout:
    """A product reads its left operand in place if rows are an odd number of whole cache lines apart."""
    if not (is_factor and node.shape[1:]):
        return contiguous(node.dtype, node.shape)
    lines = -(-node.shape[-1] * node.dtype.itemsize // PANEL_BYTES) | 1
    return contiguous(node.dtype, (*node.shape[:-1], lines * PANEL_BYTES // node.dtype.itemsize))
