"""Builds one stage: which axes its tiles have, and which of the nodes that it needs must be stored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from polykern.tensor.nodes import ELEMENT_WISE, REDUCTIONS, VIEWS, Node, Op, Role, base_of
from polykern.tensor.profiles import Limits
from polykern.tensor.terms import COLUMNS, ROWS, Axes, Axis, Span, Stage, Term

_ONE_FOR_ONE = *ELEMENT_WISE, Op.REPEAT, Op.ARRANGE
_HELD = Span.TILE, Span.WHOLE
HEAVY = Op.PRODUCT, *REDUCTIONS


class _Cut(Exception):
    """This node must be stored."""

    def __init__(self, node: Node) -> None:
        self.node = node


class _NeedsWholeRows(Exception):
    pass


def _nearest(node: Node, stored: Collection[Node]) -> list[Node]:
    """The products and reductions that give a node through element-wise functions alone."""
    found, seen, pending = [], {node}, [node]
    while pending:
        if (each := pending.pop()).op in HEAVY:
            found.append(each)
        elif each.op in _ONE_FOR_ONE:
            pending += (input for input in each.inputs if input not in seen and input not in stored)
            seen.update(each.inputs)
    return found


def _givers(root: Node, stored: Collection[Node]) -> Iterator[tuple[Node, Sequence[int | None]]]:
    """The products and reductions that give a node one for one, with its dimension for each of theirs."""
    pending: list[tuple[Node, Sequence[int | None]]] = [(root, range(len(root.shape)))]
    seen = {root}
    while pending:
        node, dimensions = pending.pop()
        if node.op in HEAVY:
            yield node, dimensions
        for each in node.inputs if node.op in _ONE_FOR_ONE else ():
            start, rank = len(dimensions) - len(each.shape), len(each.shape)
            if each in seen or each in stored:
                continue
            if node.op is Op.ARRANGE:
                own = dict(zip(node.data, dimensions, strict=True))
                pending.append((each, [*map(own.get, range(rank))]))
            elif each.shape == node.shape[start:] and each.size == root.size:
                pending.append((each, dimensions[start:]))
            else:
                continue
            seen.add(each)


def _folded(givers: Sequence[tuple[Node, Sequence[int | None]]]) -> set[int | None]:
    """The dimensions that folds have left with one element, unless other givers need a say in the tile."""
    found = set()
    for node, dimensions in givers:
        if node.op is not Op.FOLD:
            return set()
        while node.op is Op.FOLD:
            found.add(dimensions[node.data[1]])
            (node,) = node.inputs
    return found


def place_to_store(heavy: Node, candidates: Sequence[Node], stored: Collection[Node]) -> Node:
    """The first candidate that ends a product's or reduction's epilogue, which then stays fused with it."""
    for node in candidates:
        if node.op not in VIEWS and node not in stored and node.size == heavy.size:
            nearest = _nearest(node, stored)
            if heavy in nearest and all(each.op is heavy.op and each.shape == node.shape for each in nearest):
                return node
    return heavy


def stage_of(root: Node, stored: set[Node], limits: Limits) -> Stage:
    """It adds to `stored` what it cannot compute itself."""
    is_whole = False
    while True:
        try:
            return _Builder(root, stored, limits, is_whole).stage
        except _NeedsWholeRows:
            is_whole = True
        except _Cut as cut:
            assert cut.node not in stored
            stored.add(cut.node)
            is_whole = False


class _Builder:
    def __init__(self, root: Node, stored: set[Node], limits: Limits, is_whole: bool) -> None:
        self._root, self._stored, self._limits = root, stored, limits
        self._terms: dict[tuple[Node, Axes], Term] = {}
        self._shared: dict[tuple[Span, int, int], Axis] = {}
        self._path: list[Node] = []
        self._sides: list[Axis | None] = [None, None]
        axes = self._root_axes(is_whole)
        self._batch = [axis for axis in axes if axis and axis.span is Span.ONE]
        self.stage = Stage(self._term(root, axes), Term(root, axes, is_stored=True), self._batch, self._sides)

    def _root_axes(self, is_whole: bool) -> Axes:
        """A tile lies in the last two dimensions that folds leave, unless a side goes to a reduction."""
        shape, givers = self._root.shape, list(_givers(self._root, self._stored))
        folded = _folded(givers)
        axes = [None if n in folded else Axis(Span.ONE, length) for n, length in enumerate(shape)]
        sides = dict(zip((n for n in reversed(range(len(shape))) if axes[n]), (COLUMNS, ROWS), strict=False))
        for node, dimensions in reversed(givers):
            if node.op is Op.PRODUCT and dimensions[-2] is not None and dimensions[-1] is not None:
                sides = {dimensions[-2]: ROWS, dimensions[-1]: COLUMNS}
        if reduction := next((pair for pair in givers if pair[0].op is Op.REDUCE), None):
            (_, own, is_split), dimensions = reduction[0].data, [None, *reduction[1]]
            kept, side = (dimensions[-2], ROWS) if own == len(dimensions) - 2 else (dimensions[-1], COLUMNS)
            sides = {} if kept is None else {kept: side}
            if (gone := dimensions[own + 1]) is not None and not is_split:
                axes[gone] = None
        for dimension, side in sides.items():
            tiled = Axis(Span.TILE, shape[dimension], side)
            axes[dimension] = self._sides[side] = (
                self._whole(tiled.length, side) if is_whole and side else tiled
            )
        return tuple(axes)

    def _whole(self, length: int, side: int, span: Span = Span.WHOLE) -> Axis:
        """There is one such axis of each length, so that the terms along it are shared."""
        return self._shared.setdefault((span, length, side), Axis(span, length, side))

    def _within(self, sides: Sequence[Axis | None], build: Callable[[], Term]) -> Term:
        outer, self._sides = self._sides, list(sides)
        term = build()
        self._sides = outer
        return term

    def _term(self, node: Node, axes: Axes) -> Term:
        if node.op is Op.ARRANGE:
            own = dict(zip(node.data, axes, strict=True))
            return self._term(node.inputs[0], tuple(map(own.get, range(len(node.inputs[0].shape)))))
        if (node, axes) not in self._terms:
            self._path.append(node)
            self._terms[node, axes] = self._new_term(node, axes)
            self._path.pop()
        return self._terms[node, axes]

    def _new_term(self, node: Node, axes: Axes) -> Term:
        if self._is_stored(node):
            return Term(node, axes, is_stored=True)
        if node.op is Op.FOLD:
            return self._fold(node, axes)
        if node.op in HEAVY and any(each.op is Op.FOLD for each in self._path):
            raise self._store(node)
        if node.role is Role.TOTAL:
            return self._total(node, axes)
        if node.op is Op.REDUCE:
            return self._reduction(node, axes)
        if node.op is Op.PRODUCT:
            return self._product(node, axes)
        return Term(
            node, axes, tuple(self._term(each, _along(each.shape, node.shape, axes)) for each in node.inputs)
        )

    def _is_stored(self, node: Node) -> bool:
        node = node.inputs[0] if node.op is Op.ARRANGE else node
        return node.op in VIEWS or (node in self._stored and node is not self._root)

    def _store(self, heavy: Node) -> _Cut:
        return _Cut(place_to_store(heavy, self._path, self._stored))

    def _require_whole_rows(self, limit: int, otherwise: _Cut) -> None:
        """Else each tile of a row would compute the same again."""
        columns = self._sides[COLUMNS]
        if columns and columns.span is Span.TILE:
            raise _NeedsWholeRows if 0 < columns.length <= limit and len(self._root.shape) > 1 else otherwise

    def _is_once_for_each_batch(self, axes: Axes) -> bool:
        """The parts of a split reduction count as several, as they are for a larger batch."""
        if self._root.op is Op.REDUCE and self._root.data[2] and self._path[1:]:
            return False
        return all(axis in axes for axis in self._batch if axis.length > 1)

    def _reduction(self, node: Node, axes: Axes) -> Term:
        (operand,), (_, dimension, is_split) = node.inputs, node.data
        side, length = COLUMNS if dimension == len(axes) - 1 else ROWS, operand.shape[dimension]
        part, others = axes[dimension] if is_split else None, [*axes[:dimension], *axes[dimension + 1 :]]
        kept, along = self._sides[1 - side], self._sides[side]
        fits = all(not axis or axis.span is Span.ONE or axis is kept for axis in others) and (
            not kept or kept in others
        )
        if not (fits and self._is_once_for_each_batch(axes)) or (is_split and node is not self._root):
            raise _Cut(node) if is_split else self._store(node)
        is_whole = side == COLUMNS and dimension > 0 and not is_split and 0 < length <= self._limits.row
        if along and along.span is Span.TILE and not is_whole:
            raise self._store(node)
        if is_whole:
            self._require_whole_rows(self._limits.row, self._store(node))
        inner = self._whole(length, side) if is_whole else Axis(Span.LOOP, length, side, part, not dimension)
        sides = (kept, inner) if side == COLUMNS else (inner, kept)
        term = self._within(
            sides, lambda: self._term(operand, (*axes[:dimension], inner, *axes[dimension + 1 :]))
        )
        return Term(node, (*axes[:dimension], part, *axes[dimension + 1 :]), (term,), inner=inner)

    def _fold(self, node: Node, axes: Axes) -> Term:
        fills_the_tile = all(axis in axes for axis in self._sides if axis and axis.length > 1)
        if not (fills_the_tile and self._is_once_for_each_batch(axes)):
            raise self._store(node)
        (operand,), dimension = node.inputs, node.data[1]
        before, inner, after = (
            axes[:dimension],
            Axis(Span.ONE, operand.shape[dimension]),
            axes[dimension + 1 :],
        )
        term = self._term(operand, (*before, inner, *after))
        return Term(node, (*before, None, *after), (term,), inner=inner)

    def _total(self, node: Node, axes: Axes) -> Term:
        """A reduction or a product that sweeps along its operand's rows."""
        (rows, columns), (operand, *right) = self._sides, node.inputs
        fits = rows and rows.span is Span.TILE and axes[-2] is rows and self._is_once_for_each_batch(axes)
        if not fits or (right and not (columns and axes[-1] is columns and columns.span in _HELD)):
            raise self._store(node)
        if columns and columns.span is not Span.SWEEP and columns.length > self._limits.swept_width:
            raise self._store(node)
        self._require_whole_rows(self._limits.swept_width, self._store(node))
        inner = self._whole(operand.shape[-1], COLUMNS, Span.SWEEP)
        operands = [self._within((rows, inner), lambda: self._term(operand, (*axes[:-1], inner)))]
        for b in right:
            if not self._is_stored(b):
                raise _Cut(base_of(b))
            batch = _along(b.shape[:-2], node.shape[:-2], axes[:-2])
            operands.append(self._term(b, (*batch, Axis(Span.DEPTH, inner.length, ROWS), columns)))
        return Term(node, axes if right else (*axes[:-1], None), tuple(operands), inner=inner)

    def _product(self, node: Node, axes: Axes) -> Term:
        (a, b), limits, (rows, columns) = node.inputs, self._limits, self._sides
        depth, is_small = a.shape[-1], b.shape[-1] * b.shape[-2] <= limits.small_matrix
        if not (rows and columns and axes[-2:] == (rows, columns) and self._is_once_for_each_batch(axes)):
            raise self._store(node)
        is_too_wide = columns.span is Span.WHOLE and (columns.length > limits.product_row or not is_small)
        is_looped = columns.span is Span.LOOP or (columns.span is Span.SWEEP and node.role is not Role.SWEPT)
        if is_too_wide or is_looped or rows.span is not Span.TILE:
            raise _Cut(base_of(a)) if node is self._root and not self._is_stored(a) else self._store(node)
        batches = [_along(operand.shape[:-2], node.shape[:-2], axes[:-2]) for operand in (a, b)]
        operands = []
        for side, operand in enumerate((a, b)):
            own, sides = Axis(Span.DEPTH, depth, 1 - side), [rows, columns]
            if not self._is_stored(operand):
                self._require_fusable(operand, side, depth, is_small)
                own = sides[1 - side] = self._whole(depth, 1 - side)
            along = (*batches[side], *((own, columns) if side else (rows, own)))
            if operand.op is Op.ARRANGE and operand.data == (None, 0) and own.span is Span.DEPTH and not side:
                operands.append(Term(operand, along, is_stored=True))  # A GPU fetches matrices, not vectors.
            else:
                operands.append(self._within(sides, partial(self._term, operand, along)))
        return Term(
            node, axes, tuple(operands), inner=Axis(Span.DEPTH, depth, part=axes[0] if node.data else None)
        )

    def _require_fusable(self, operand: Node, side: int, depth: int, is_small: bool) -> None:
        """Of what computes a product's operand. One of the two must be an array, which tells the depth."""
        cut, limits = _Cut(base_of(operand)), self._limits
        is_heavy = bool(_nearest(operand, self._stored))
        if self._path[-1].role is Role.SWEPT and (side or is_heavy):  # Each trip would compute it again.
            raise cut
        if side and (is_heavy or not is_small or not self._is_stored(self._path[-1].inputs[0])):
            raise cut
        if not 0 < depth <= (limits.product_row if is_heavy or side else limits.producer_depth):
            raise cut
        if side and depth * limits.product_row > limits.small_matrix * 4:
            raise cut
        if is_heavy:
            if not is_small or (self._sides[COLUMNS] or Axis(Span.ONE, 0)).length > limits.product_row:
                raise cut
            self._require_whole_rows(limits.product_row, cut)


def _along(own: Sequence[int], shape: Sequence[int], axes: Axes) -> Axes:
    """An operand's axes, where it is broadcast to a shape."""
    start = len(shape) - len(own)
    return tuple(
        axis if n == length else None
        for n, length, axis in zip(own, shape[start:], axes[start:], strict=True)
    )
