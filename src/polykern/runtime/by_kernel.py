"""Copies and fills of strided arrays on a device, as launches of two kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from polykern.language.intrinsics import global_id
from polykern.runtime.array import over
from polykern.runtime.kernel import Kernel, kernel
from polykern.runtime.layout import Layout, merged, strided
from polykern.runtime.queues import Queue
from polykern.runtime.views import View
from polykern.spec import MAX_RANK

if TYPE_CHECKING:
    from polykern.runtime.streams import Stream

_SHORTEST_ROW = 8
_UNITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@kernel
def copy_elements(target: Any, source: Any) -> None:
    index = global_id()
    target[index] = source[index]


@kernel
def fill_elements(target: Any, value: Any) -> None:
    target[global_id()] = value


def copy(target: View, source: View, stream: Stream, *, as_shaped: bool = False) -> None:
    """They must not overlap. For `as_shaped`, see `_launch_each`."""
    unit = min(_unit(target), _unit(source))
    _launch_each(copy_elements, [target, source], unit, queue=Queue(stream), as_shaped=as_shaped)


def fill(target: View, element: NDArray[Any], stream: Stream | None, *, as_shaped: bool = False) -> None:
    unit = _unit(target)
    part = strided(_UNITS[unit], target.layout.shape, target.layout.strides)
    for number, piece in enumerate(np.frombuffer(element.tobytes(), part.dtype)):
        views = [target.moved(part, number * unit)]
        _launch_each(
            fill_elements, views, unit, piece, queue=Queue(stream) if stream else None, as_shaped=as_shaped
        )


def _launch_each(
    kernel: Kernel,
    views: Sequence[View],
    unit: int,
    *rest: Any,
    queue: Queue | None = None,
    as_shaped: bool = False,
) -> None:
    """Run a kernel over arrays of one shape, seen as unsigned integers of `unit` bytes.

    `as_shaped` keeps their dimensions where that costs little, so that the launch is like its neighbours.
    """
    size, layouts, outer = _dimensions(unit, *[view.layout for view in views])
    dtype, shape, strides = views[0].layout[:3]
    if (
        as_shaped
        and dtype.itemsize == unit
        and 0 < len(shape) <= MAX_RANK
        and strides[-1] == unit
        and (len(shape) == 1 or shape[-1] >= _SHORTEST_ROW)
    ):
        size, layouts, outer = (
            shape,
            [strided(_UNITS[unit], shape, view.layout.strides) for view in views],
            [],
        )
    for steps in itertools.product(*outer):
        offsets = map(sum, zip([0] * len(views), *steps, strict=True))
        parts = [
            over(view.block, view.owner, layout, view.offset + offset)
            if view.block
            else view.moved(layout, offset)
            for view, layout, offset in zip(views, layouts, offsets, strict=True)
        ]
        kernel.launch(size, *parts, *rest, queue=queue)


def _unit(view: View) -> int:
    """The size of the widest integer of which an array's elements are made, aligned."""
    return math.gcd(8, view.address, view.layout.dtype.itemsize, *view.layout.strides)


@lru_cache(maxsize=64)
def _dimensions(unit: int, *layouts: Layout) -> tuple[tuple[int, ...], list[Layout], list[list[list[int]]]]:
    """A global size and the layouts for it; and for each dimension that is left over, its offsets."""
    first = layouts[0]
    order = sorted(range(len(first.shape)), key=lambda d: -abs(first.strides[d]))
    runs = merged(
        [*(first.shape[d] for d in order), first.dtype.itemsize // unit],
        *([*(layout.strides[d] for d in order), unit] for layout in layouts),
    ) or [(1, (0,) * len(layouts))]
    longest = sorted(range(len(runs)), key=lambda d: runs[d][0])[-MAX_RANK:]
    size, strides = zip(*(run for d, run in enumerate(runs) if d in longest), strict=True)
    outer = [
        [[index * step for step in steps] for index in range(length)]
        for d, (length, steps) in enumerate(runs)
        if d not in longest
    ]
    return size, [strided(_UNITS[unit], size, each) for each in zip(*strides, strict=True)], outer
