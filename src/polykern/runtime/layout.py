"""The geometry of a strided array, apart from where it lies."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polykern.errors import ArgumentTypeError, ArgumentValueError, OutOfBoundsError


class Layout(NamedTuple):
    """Strides count bytes. `low` and `high` bound the bytes covered, relative to element (0, ..., 0)."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    low: int
    high: int
    may_overlap_itself: bool
    words: tuple[int, ...]  # for a launch: the shape, and the strides in elements
    packed: bytes  # for the native launcher: the number of dimensions, the shape and the strides

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.strides == contiguous(self.dtype, self.shape).strides

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill the bytes covered, in any order."""
        return self.high - self.low == self.nbytes and not self.may_overlap_itself

    def over(self, address: int, owner: object, writable: bool = True) -> NDArray[Any]:
        """A NumPy array of this layout at an address, which keeps `owner` alive."""
        interface = {
            "version": 3,
            "data": (address or 64, not writable),  # Only an empty array has none, and NumPy wants one.
            "typestr": f"V{self.dtype.itemsize}",
            "shape": self.shape,
            "strides": self.strides if self.size else None,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(self.dtype)

    def indexed(self, key: object) -> tuple[Layout, int]:
        """The layout and byte offset of a view taken with integers, slices, `...` and `None`."""
        parts = key if isinstance(key, tuple) else (key,)
        spare = len(self.shape) - sum(part is not None and part is not ... for part in parts)
        if spare < 0 or sum(part is ... for part in parts) > 1:
            raise OutOfBoundsError(f"too many indices for an array of shape {self.shape}")
        old = list(zip(self.shape, self.strides, strict=True))
        new: list[tuple[int, int]] = []
        offset = 0
        for part in parts:
            if part is ...:
                new, old = new + old[:spare], old[spare:]
            elif part is None:
                new.append((1, 0))
            else:
                length, stride = old.pop(0)
                taken = self._select(part, length)
                offset += stride * (taken.start if isinstance(taken, range) else taken)
                if isinstance(taken, range):
                    new.append((len(taken), stride * taken.step))
        view = strided(self.dtype, [n for n, _ in new + old], [s for _, s in new + old])
        return view, offset if view.size else 0

    def _select(self, part: Any, length: int) -> int | range:
        try:
            if not isinstance(part, bool):
                selected: int | range = range(length)[part]
                return selected
        except IndexError:
            raise OutOfBoundsError(f"index {part} is out of bounds for shape {self.shape}") from None
        except ValueError as error:
            raise ArgumentValueError(str(error)) from None
        except TypeError:
            pass
        raise ArgumentTypeError(f"a pk.Array is indexed with integers, slices, ... and None, not {part!r}")

    def reshaped(self, shape: tuple[int, ...]) -> Layout:
        """The same elements in C order under another shape, in which one length may be -1."""
        known = math.prod(n for n in shape if n != -1)
        lengths = [self.size // known if n == -1 and known and shape.count(-1) == 1 else n for n in shape]
        if min(lengths, default=0) < 0 or math.prod(lengths) != self.size:
            raise ArgumentValueError(f"cannot reshape an array of shape {self.shape} into {shape}")
        if self.is_contiguous:
            return contiguous(self.dtype, tuple(lengths))
        runs, strides = merged(self.shape, self.strides), []
        for length in reversed(lengths):
            left, (stride,) = runs.pop() if runs else (1, (0,))
            if left % length:
                raise ArgumentValueError(
                    f"no view of shape {shape} fits this array's strides: .copy() it first"
                )
            strides.append(stride)
            if left > length:
                runs.append((left // length, (stride * length,)))
        return strided(self.dtype, lengths, reversed(strides))


def strided(dtype: np.dtype[Any], shape: Iterable[int], strides: Iterable[int]) -> Layout:
    """A layout. Strides that are never used become the item size, so that equal views compare equal."""
    return _strided(dtype, tuple(shape), tuple(strides))


@lru_cache(maxsize=256)
def _strided(dtype: np.dtype[Any], lengths: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    size = math.prod(lengths)
    steps = tuple(s if n > 1 and size else dtype.itemsize for n, s in zip(lengths, strides, strict=True))
    reaches = [(n - 1) * s for n, s in zip(lengths, steps, strict=True)] if size else []
    low = sum(reach for reach in reaches if reach < 0)
    high = sum(reaches) - low + dtype.itemsize if size else 0
    if max(high - low, size, *lengths) >= 2**63:
        raise ArgumentValueError(f"an array of shape {lengths} and dtype {dtype} is too large")
    packed = struct.pack(f"{1 + 2 * len(lengths)}q", len(lengths), *lengths, *steps)
    words = *lengths, *(step // (dtype.itemsize or 1) for step in steps)
    return Layout(
        dtype, lengths, steps, size, low, high, _may_overlap(dtype.itemsize, lengths, steps), words, packed
    )


def _may_overlap(covered: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


@lru_cache(maxsize=256)
def contiguous(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Layout:
    """The layout in C order."""
    return strided(dtype, shape, [dtype.itemsize * math.prod(shape[d + 1 :]) for d in range(len(shape))])


def merged(shape: Iterable[int], *strides: Iterable[int]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest dimensions, as lengths with strides, that walk these arrays of one shape in C order."""
    runs: list[tuple[int, tuple[int, ...]]] = []
    for length, *steps in zip(shape, *strides, strict=True):
        if runs and runs[-1][1] == tuple(length * step for step in steps):
            runs[-1] = runs[-1][0] * length, tuple(steps)
        elif length != 1:
            runs.append((length, tuple(steps)))
    return runs


def integers(value: Any, what: str) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    if type(value) is int:
        return (value,)
    items = value if isinstance(value, tuple | list) else (value,)
    try:
        if bool not in map(type, items):
            return tuple(map(operator.index, items))
    except TypeError:
        pass
    shown = repr(value) if isinstance(value, tuple | int | float | str | None) else type(value).__name__
    raise ArgumentTypeError(f"{what} must be an integer or a tuple of integers, not {shown:.80}")
