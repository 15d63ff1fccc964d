"""Notices that a function has overwritten an array that it used. Its kernels would read the new values."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

_MOST_COPIED_BYTES, _SAMPLES = 1 << 16, 128


class Borrowed(NamedTuple):
    """An array that the function can write, since it is no argument, and its state when it was used."""

    array: Any
    measure: Callable[[Any], object]
    state: object

    @staticmethod
    def of(array: Any, *, is_trusted: bool) -> Borrowed | None:
        """To read large weights takes longer than to multiply by them, so trusted ones are only sampled."""
        measure: Callable[[Any], object]
        if isinstance(array, np.ndarray):
            is_small = array.nbytes <= _MOST_COPIED_BYTES
            measure = np.ndarray.tobytes if is_small else _sample if is_trusted else _checksum
        elif (torch := sys.modules.get("torch")) and torch.is_tensor(array) and not array.is_inference():
            measure = attrgetter("_version")
        else:
            return None
        return Borrowed(array, measure, measure(array))

    def has_changed(self) -> bool:
        return self.measure(self.array) != self.state


def _sample(array: np.ndarray) -> bytes:
    return array.flat[:: array.size // _SAMPLES | 1].tobytes()


def _checksum(array: np.ndarray) -> int:
    unrepeated = np.asarray(array)[tuple(slice(None if stride else 1) for stride in array.strides)]
    return zlib.crc32(np.ascontiguousarray(unrepeated.ravel("K")).view(np.uint8).data)
