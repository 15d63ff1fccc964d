"""Loads, stores and atomics, each shown to the race detector first."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from polykern.adapters.python.collectives import COMBINE
from polykern.adapters.python.races import Shadow, Touch
from polykern.errors import Error, Location

if TYPE_CHECKING:
    from polykern.adapters.python.launch import WorkItem
    from polykern.compiler.script import Array

_atomic = threading.RLock()  # Launches on other threads may share an array.
os.register_at_fork(before=_atomic.acquire, after_in_parent=_atomic.release, after_in_child=_atomic.release)


class Memory:
    """A `compiler.script.Memory`. `origin` is the byte at which element 0 lies. No shadow means no races."""

    def __init__(self, name: str, content: NDArray[np.uint8], origin: int, shadow: Shadow | None) -> None:
        self.name = name
        self.layout: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        self.owner: object = None
        self._content: NDArray[np.uint8] | None = content
        self._origin = origin
        self._shadow = shadow
        self.address = content.ctypes.data + origin
        self._typed: dict[np.dtype[Any], NDArray[Any]] = {}

    def close(self) -> None:
        """The launch is over, and a debugger may still hold an array."""
        self._content, self._typed = None, {}

    def load(self, item: WorkItem, offset: int, dtype: np.dtype[Any], location: Location) -> Any:
        elements, index = self._element(item, Touch.READ, offset, dtype, location)
        return elements[index]

    def store(self, item: WorkItem, offset: int, value: Any, location: Location) -> None:
        elements, index = self._element(item, Touch.WRITE, offset, value.dtype, location, value)
        elements[index] = value

    def atomic(
        self, item: WorkItem, op: str, offset: int, dtype: np.dtype[Any], location: Location, *operands: Any
    ) -> Any:
        with _atomic:
            touch = Touch.ATOMIC_READ if op == "load" else Touch.ATOMIC_WRITE
            elements, index = self._element(item, touch, offset, dtype, location)
            old = elements[index]
            if op in COMBINE:
                elements[index] = COMBINE[op](old, operands[0])
            elif op in ("exchange", "store") or (op == "cas" and old == operands[0]):
                elements[index] = operands[-1]
        item.after_atomic((id(self), offset, old))
        return old

    def view(self, array: Array) -> NDArray[Any]:
        if self._content is None:
            raise Error(f"the array {self.name} belongs to a launch that has finished")
        if 0 in array.shape:
            return np.empty(array.shape, array.dtype)
        return np.ndarray(array.shape, array.dtype, self._content, self._origin + array.offset, array.strides)

    def describe(self, address: int) -> str:
        """The element that holds a byte."""
        assert self.layout
        shape, steps = self.layout
        rest, index = address - self.address + self._origin, [0] * len(shape)
        for d in sorted(range(len(shape)), key=lambda d: -abs(steps[d])):
            if steps[d]:
                count = min(rest // abs(steps[d]), shape[d] - 1)
                rest -= count * abs(steps[d])
                index[d] = count if steps[d] > 0 else shape[d] - 1 - count
        return f"element {index[0] if len(index) == 1 else tuple(index)} of array {self.name}"

    def _element(
        self,
        item: WorkItem,
        touch: Touch,
        offset: int,
        dtype: np.dtype[Any],
        location: Location,
        new: Any = None,
    ) -> tuple[NDArray[Any], int]:
        size = dtype.itemsize
        if dtype not in self._typed:
            assert self._content is not None
            self._typed[dtype] = self._content.view(dtype)
        if self._shadow:
            repeats = (
                new is not None
                and new.tobytes() == self._typed[dtype][offset + self._origin // size].tobytes()
            )
            self._shadow.touch(
                item.clock, touch, self.address + offset * size, size, self, location, repeats=repeats
            )
        return self._typed[dtype], offset + self._origin // size
