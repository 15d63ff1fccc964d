"""The tiles of a stage on a device. No tile's shape depends on the length of a batch, which would recompile.

A CPU's product has one large tile, of which each launch uses as much as divides its work best. Tensor cores
have a few shapes, which are compiled together.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from polykern.native.tensor_maps import FEATURE
from polykern.tensor.nodes import Node, Op, is_narrow
from polykern.tensor.terms import COLUMNS, ROWS, Axis, Limits, Span, Stage, Term

if TYPE_CHECKING:
    from polykern.adapters.interface import DeviceInfo

_MUCH_LOCAL_MEMORY = 160 << 10
_ROW_MULTIPLE, _COLUMN_MULTIPLE = 16, 64  # of a CPU's steps, which every micro-kernel fills
_LEAST_WORK = 1 << 17  # multiplications that are worth a thread
_SHORT_ROWS = range(2, 9)  # too short for a CPU's vectors


class Profile(NamedTuple):
    """What suits a kind of device."""

    limits: Limits
    elements: int  # in the tiles of a stage without products
    widest: int  # of those, unless they hold whole rows
    product_rows: int  # where a product has whole rows or computes an operand
    sweep: tuple[int, int]  # the tile of a product that is swept
    products: tuple[tuple[int, int], ...]  # the tiles of other products
    narrow_products: tuple[tuple[int, int], ...] = ()  # for 16-bit floats, if they differ
    packed_products: tuple[tuple[int, int], ...] = ()  # for a packed operand of wider floats, if they differ
    takes_steps: bool = False

    def halved(self) -> Profile:
        """For a function whose kernels have proved to need too much local memory."""
        tiles = min(self.products)
        return Profile(
            Limits(*(limit // 2 for limit in self.limits))._replace(swept_width=self.limits.swept_width),
            self.elements // 2,
            max(self.widest // 2, 4),
            max(self.product_rows // 2, 1),
            (max(self.sweep[0] // 2, 1), max(self.sweep[1] // 2, 1)),
            ((max(tiles[0] // 2, 1), max(tiles[1] // 2, 1)),),
        )


_CPU = Profile(
    Limits(1 << 15, 4096, 4096, 1 << 17, 256, 512, 512),
    *(4096, 1024, 32, (96, 256), ((256, 256),)),
    packed_products=((64, 512),),
    takes_steps=True,
)
_GPU = Profile(Limits(8192, 64, 64, 1 << 14, 64, 256, 2048), 2048, 1024, 16, (32, 64), ((64, 64),))
_LARGE_GPU = Profile(
    Limits(8192, 256, 256, 1 << 16, 256, 256, 2048), 2048, 1024, 32, (64, 64), ((128, 128), (32, 64))
)
_HOPPER = _LARGE_GPU._replace(narrow_products=((128, 128), (128, 64), (64, 64), (64, 32)))
_ONE_THREAD = Profile(Limits(1024, 64, 64, 1 << 14, 64, 256, 512), 1024, 256, 16, (16, 64), ((32, 64),))
_INTERPRETED = Profile(Limits(64, 16, 16, 256, 16, 32, 64), 32, 8, 4, (4, 8), ((4, 8),))


def profile_of(info: DeviceInfo) -> Profile:
    target = info.target
    if target.is_source:
        return _INTERPRETED
    if "cpu" in (target.name, target.processor):
        return _ONE_THREAD if target.is_portable else _CPU
    if target.has(FEATURE):
        return _HOPPER
    return _LARGE_GPU if info.local_memory_bytes >= _MUCH_LOCAL_MEMORY else _GPU


class Choice(NamedTuple):
    """A tile's length along each axis, and along some the shorter steps that work-items take."""

    lengths: Mapping[Axis, int]
    steps: Mapping[Axis, int]
    is_turned: bool = False  # each tile is held as its transpose, so that vectors run down the columns

    def count(self, axis: Axis) -> int:
        """Of work-items along an axis."""
        return -(-axis.length // self.steps.get(axis, self.lengths[axis]))


def _rounded(length: int) -> int:
    """Up to one of a few lengths, so that similar ones share a kernel."""
    if length <= 32:
        return 1 << max(length - 1, 0).bit_length()
    return length + -length % max(1 << length.bit_length() - 3, 32)


def choices(stage: Stage, info: DeviceInfo, profile: Profile) -> list[Choice]:
    """Those worth trying, the likely best first."""
    rows, columns = stage.sides
    terms = list(stage.value.walk())
    used = (axis for term in terms for axis in (*term.axes, term.inner))
    axes = dict.fromkeys(axis for axis in used if axis and axis.side is not None)
    lengths = {axis: _rounded(axis.length) for axis in axes if axis.span is Span.WHOLE}
    products = [term for term in terms if term.does(Op.PRODUCT)]
    if not products:
        # A GPU's threads exchange a whole row of partial results for each reduction down the columns.
        goes_down = not profile.takes_steps and any(term.inner and term.inner.side == ROWS for term in terms)
        widest = max(profile.widest // 8, 4) if goes_down else profile.widest
        for axis in axes:
            if axis.side == COLUMNS and axis not in lengths:
                is_alone = not any(other.side == ROWS for other in axes)
                lengths[axis] = profile.elements if is_alone else min(_rounded(axis.length), widest)
        height = 1 << max(profile.elements // max(lengths.values(), default=1), 1).bit_length() - 1
        if stage.has(Op.REDUCE):  # A GPU's threads exchange each row's result through local memory.
            height = min(height, profile.widest // 4)
        down = [axis for axis in axes if axis.side == ROWS]
        if profile.takes_steps and any(term.node.op is Op.PRODUCT and term.node.data for term in terms):
            return [Choice(lengths | dict.fromkeys(down, 4), {})]  # The parts of a split product may be few.
        is_short = bool(down and lengths) and all(axis.length in _SHORT_ROWS for axis in lengths)
        is_turned = profile.takes_steps and stage.has(Op.REDUCE) and is_short
        return [Choice(lengths | dict.fromkeys(down, height), {}, is_turned)]
    assert rows
    if any(term.is_total for term in terms):
        height, width = profile.sweep
        return [Choice(dict.fromkeys(axes, width) | lengths | {rows: height}, {})]
    columns = columns or next(iter(lengths))  # The stage's own are reduced.
    others = math.prod(axis.length for axis in stage.batch)
    depth, units = sum(_depth(term.node) for term in products), info.compute_units
    if lengths:
        width = lengths.get(columns) or (profile.packed_products or profile.products)[-1][1]
        loops = {
            axis: min(profile.limits.product_row, profile.widest) for axis in axes if axis.span is Span.LOOP
        }
        return [Choice(lengths | loops | {rows: profile.product_rows, columns: width}, {})]
    is_packed = all(term.operands[1].node.is_packed for term in products)
    found = [
        Choice({rows: height, columns: width}, {}) for height, width in _tiles(profile, products, is_packed)
    ]
    if profile.takes_steps:
        return _in_steps(found[0], rows, columns, others, depth, units, is_packed=is_packed)
    return sorted(found, key=lambda each: _time_on_gpu(each, rows, columns, others, depth, units))


def _depth(product: Node) -> int:
    """That one work-item goes through."""
    whole = product.inputs[0].shape[-1]
    return min(whole, product.data or whole)


def _tiles(profile: Profile, products: Sequence[Term], is_packed: bool) -> Sequence[tuple[int, int]]:
    """The sums of float64, or of several products, fill the registers with the smallest."""
    if all(is_narrow(term.node.dtype) for term in products):
        tiles = profile.narrow_products or profile.products
    else:
        tiles = profile.packed_products if is_packed and profile.packed_products else profile.products
    return tiles[-1:] if products[1:] or products[0].node.dtype.itemsize == 8 else tiles


def _in_steps(
    tile: Choice, rows: Axis, columns: Axis, others: int, depth: int, threads: int, *, is_packed: bool
) -> list[Choice]:
    def steps(axis: Axis, multiple: int) -> set[int]:
        fewest = max(-(-axis.length // tile.lengths[axis]), 1)
        evenly = (max(-(-axis.length // count), 1) for count in range(fewest, fewest + 2 * threads))
        return {min(step + -step % multiple, tile.lengths[axis]) for step in evenly}

    def time(choice: Choice) -> float:
        """In multiplications. Reading and packing an operand cost as much as some more rows or columns."""
        height, width = (min(choice.steps[axis], axis.length) for axis in (rows, columns))
        each = (height * width + 8 * height + (4 if is_packed else 12) * width) * depth + _LEAST_WORK // 8
        count = others * choice.count(rows) * choice.count(columns)
        return each * (-(-count // threads) + 0.1)

    pairs = itertools.product(steps(rows, _ROW_MULTIPLE), steps(columns, _COLUMN_MULTIPLE))
    return sorted(
        (tile._replace(steps={rows: height, columns: width}) for height, width in sorted(pairs)), key=time
    )


def _time_on_gpu(choice: Choice, rows: Axis, columns: Axis, others: int, depth: int, units: int) -> float:
    """In cycles of a multiprocessor with tensor cores. Other GPUs rank tiles much the same."""
    height, width = choice.lengths[rows], choice.lengths[columns]
    each = depth * max(height * width / 2048, (height + width) / 20) + height * width / 12
    return each * -(-others * choice.count(rows) * choice.count(columns) // units)
