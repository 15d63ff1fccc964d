"""The tiles of a stage on a device. No new length of a batch may need a kernel that is not yet compiled.

So a CPU's product has one large tile, of which each launch uses as much as divides its work best, and a GPU's
has a few shapes, which are compiled together.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from polykern.compiler.tiling.layouts import power_of_two
from polykern.tensor.nodes import Node, Op, is_narrow
from polykern.tensor.profiles import Profile, Tile
from polykern.tensor.terms import COLUMNS, ROWS, Axis, Span, Stage, Term

_ROW_MULTIPLE, _COLUMN_MULTIPLE = 16, 64  # of a CPU's steps, which every micro-kernel fills
_SHORT_ROWS = range(2, 9)  # too short for a CPU's vectors
# Few rows take wide steps through a matrix with long ones.
_FEW_ROWS, _WIDEST_STEP, _LONG_ROW = 32, 2048, 512
_WORK_ITEM_COST, _LONG_ROW_COST = 1 << 14, 1 << 12  # in multiplications, to start on one
# Cores differ in speed, so a launch waits this part of a work-item longer for each doubling of them.
_WAIT = 0.3
_MOST_SWEPT_SUMS = 128 * 128  # of a tile, which must leave registers for the sweep


class Choice(NamedTuple):
    """A tile's length along each axis, and along some the shorter steps that work-items take."""

    lengths: Mapping[Axis, int]
    steps: Mapping[Axis, int]
    is_turned: bool = False  # each tile is held as its transpose, so that vectors run down the columns

    def count(self, axis: Axis) -> int:
        """Of work-items along an axis."""
        return -(-axis.length // self.steps.get(axis, self.lengths[axis]))


def choices(stage: Stage, profile: Profile, units: int) -> list[Choice]:
    """Those worth trying on a device with so many cores or multiprocessors, the likely best first."""
    chooser = _Chooser(stage, profile, units)
    if not chooser.products:
        return [chooser.without_products()]
    if any(term.is_total for term in chooser.terms):
        return chooser.for_sweeps()
    if chooser.wholes:
        return [chooser.for_whole_rows()]
    return chooser.in_steps() if profile.takes_steps else chooser.for_a_gpu()


def _rounded(length: int) -> int:
    """Up to one of a few lengths, so that similar ones share a kernel."""
    if length <= 32:
        return power_of_two(max(length, 1))
    return length + -length % max(1 << length.bit_length() - 3, 32)


def _fitted(height: int, axis: Axis) -> int:
    """No more than the power of two that holds the axis."""
    return min(height, power_of_two(max(axis.length, 2)))


class _Chooser:
    def __init__(self, stage: Stage, profile: Profile, units: int) -> None:
        self._stage, self._profile, self._units = stage, profile, units
        self.terms = list(stage.value.walk())
        used = (axis for term in self.terms for axis in (*term.axes, term.inner))
        self._axes = list(dict.fromkeys(axis for axis in used if axis and axis.side is not None))
        self.wholes = {axis: _rounded(axis.length) for axis in self._axes if axis.span is Span.WHOLE}
        self.products = [term for term in self.terms if term.does(Op.PRODUCT)]
        self._is_narrow = all(is_narrow(term.node.dtype) for term in self.products)
        self._depth = sum(_depth(term.node) for term in self.products)
        self._tiled = [axis for axis in stage.sides if axis and axis.span is Span.TILE]

    def _count(self, choice: Choice) -> int:
        """Of work-items."""
        return math.prod([*(axis.length for axis in self._stage.batch), *map(choice.count, self._tiled)])

    def _turns(self, choice: Choice) -> int:
        """That each core or multiprocessor takes."""
        return -(-self._count(choice) // self._units)

    def without_products(self) -> Choice:
        profile, lengths, reduces = self._profile, dict(self.wholes), self._stage.has(Op.REDUCE)
        down = [axis for axis in self._axes if axis.side == ROWS]
        # A GPU's threads exchange a whole row of partial results for each reduction down the columns.
        goes_down = not profile.takes_steps and any(term.inner in down for term in self.terms)
        widest = max(profile.widest // 8, 4) if goes_down else profile.widest
        for axis in self._axes:
            if axis.side == COLUMNS and axis not in lengths:
                lengths[axis] = min(_rounded(axis.length), widest) if down else profile.elements
        height = 1 << max(profile.elements // max(lengths.values(), default=1), 1).bit_length() - 1
        if reduces:  # A GPU's threads exchange each row's result through local memory.
            height = min(height, profile.widest // 4)
        if profile.takes_steps and any(term.node.op is Op.PRODUCT and term.node.data for term in self.terms):
            return Choice(lengths | dict.fromkeys(down, 4), {})  # The parts of a split product may be few.
        is_short = bool(down and lengths) and all(axis.length in _SHORT_ROWS for axis in lengths)
        lengths |= {axis: height if axis.may_be_batch else _fitted(height, axis) for axis in down}
        return Choice(lengths, {}, profile.takes_steps and reduces and is_short)

    def for_sweeps(self) -> list[Choice]:
        """The tallest tile that gives most units some work."""
        (rows,), width = self._tiled, max(self.wholes.values(), default=1)
        tiles = (self._is_narrow and self._profile.narrow_sweeps) or self._profile.sweeps
        most = tiles[0][0] if self._profile.takes_steps else 1 << (_MOST_SWEPT_SUMS // width).bit_length() - 1
        found = [
            Choice(dict.fromkeys(self._axes, columns) | self.wholes | {rows: min(height, most)}, {})
            for height, columns in tiles
        ]
        busy = [choice for choice in found if self._count(choice) >= 0.75 * self._units]
        return busy + [choice for choice in reversed(found) if choice not in busy]

    def for_whole_rows(self) -> Choice:
        profile, (rows, *columns) = self._profile, self._tiled
        loops = [axis for axis in self._axes if axis.span is Span.LOOP]
        lengths = dict.fromkeys(loops, min(profile.limits.product_row, profile.widest))
        lengths |= dict.fromkeys(columns, (profile.packed_product or profile.product)[1])
        is_per_head = profile.takes_steps and self._stage.batch  # as the one query of a decoder is
        height = _fitted(profile.product_rows, rows) if is_per_head else profile.product_rows
        return Choice(self.wholes | lengths | {rows: height}, {})

    def _of(self, tile: Tile) -> Choice:
        return Choice(dict(zip(self._tiled, tile, strict=True)), {})

    def for_a_gpu(self) -> list[Choice]:
        """The sums of float64, or of several products, would overfill the registers with a larger tile."""

        def time(tile: Tile) -> float:
            """In cycles, on the tensor cores or without them."""
            size, edge = tile[0] * tile[1], sum(tile)
            step = max(size / 2048, edge / 20) if self._is_narrow else size / 128 + edge / 4
            return (self._depth * step + size / 12) * self._turns(self._of(tile))

        profile, (first, *others) = self._profile, self.products
        tiles = profile.narrow_products if self._is_narrow else profile.wide_products
        if others or first.node.dtype.itemsize == 8 or not tiles:
            tiles = (tiles[-1],) if self._is_narrow and tiles else (profile.product,)
        return list(map(self._of, sorted(tiles, key=time)))

    def in_steps(self) -> list[Choice]:
        profile, (rows, columns) = self._profile, self._tiled
        is_packed = all(term.operands[1].node.is_packed for term in self.products)
        has_long_rows = all(map(_has_long_rows, self.products))
        tallest, widest = (is_packed and not self._is_narrow and profile.packed_product) or profile.product
        tile = self._of((tallest, _WIDEST_STEP if has_long_rows else widest))
        widest = tile.lengths[columns] if rows.length <= _FEW_ROWS else widest

        # For 16-bit floats, which multiply faster, smaller steps lose more in reading than they gain.
        wait = 0.1 + (0 if self._is_narrow else _WAIT * max(math.log2(self._units) - 1, 0))

        def steps(axis: Axis, longest: int, multiple: int) -> set[int]:
            fewest = max(-(-axis.length // longest), 1)
            evenly = (max(-(-axis.length // count), 1) for count in range(fewest, fewest + 2 * self._units))
            return {min(step + -step % multiple, longest) for step in evenly}

        def time(choice: Choice) -> float:
            """In multiplications. To read and pack an operand costs as much as more rows or columns."""
            height, width = (min(choice.steps[axis], axis.length) for axis in (rows, columns))
            reading = 8 * height + (4 if is_packed else 12) * width + _LONG_ROW_COST * has_long_rows
            return ((height * width + reading) * self._depth + _WORK_ITEM_COST) * (self._turns(choice) + wait)

        pairs = itertools.product(
            steps(rows, tallest, _ROW_MULTIPLE), steps(columns, widest, _COLUMN_MULTIPLE)
        )
        return sorted((tile._replace(steps=self._of(pair).lengths) for pair in sorted(pairs)), key=time)


def _depth(product: Node) -> int:
    """That one work-item goes through."""
    whole = product.inputs[0].shape[-1]
    return min(whole, product.data or whole)


def _has_long_rows(product: Term) -> bool:
    """Whether its right operand is an argument that lies in long rows, and neither has 16-bit floats."""
    left, right = product.node.inputs
    if right.op is not Op.ARRAY or is_narrow(left.dtype) or is_narrow(right.dtype):
        return False
    return bool(right.shape[-1] >= _LONG_ROW and right.data[1].layout.strides[-1] == right.dtype.itemsize)
