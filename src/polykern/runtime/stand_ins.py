"""Other libraries' arrays, swapped for the NumPy arrays and `pk.Array`s that the native launcher reads.

The launch in Python notes which arguments of a call can be swapped. Later calls with arguments of the same
types swap them and start again, which costs far less.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polykern.compiler.signature import ArrayType, TupleType, placed
from polykern.errors import Error
from polykern.interop import dlpack
from polykern.runtime import creation, views
from polykern.runtime.array import Array

if TYPE_CHECKING:
    from polykern.runtime.launch import Launch


class Swaps(NamedTuple):
    """For positions in a call, what gives the stand-in there, or None if that value has none."""

    makers: tuple[tuple[int, Callable[[Any], Any]], ...]
    on_default_queue: bool  # They hold only there.

    def apply(self, given: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[Any] | None:
        if self.on_default_queue and keywords.get("queue") is not None:
            return None
        swapped = list(given)
        for position, make in self.makers:
            swapped[position] = stand_in = make(given[position])
            if stand_in is None:
                return None
        return swapped


def swaps_for(launch: Launch) -> Swaps | None:
    """None unless every array of the launch is native or has a stand-in."""
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", None)
    makers: list[tuple[int, Callable[[Any], Any]]] = []
    defaults = launch.arguments.types[len(launch.given) - 1 :]
    may_name_a_stream = any(isinstance(argument, ArrayType | TupleType) for argument in defaults)
    described = zip(launch.given[1:], placed(launch.arguments.types), strict=False)
    for position, (value, (argument, word)) in enumerate(described, 1):
        if not isinstance(argument, ArrayType) or isinstance(value, np.ndarray | Array):
            may_name_a_stream |= isinstance(argument, TupleType)
        elif type(value) is cupy_array:
            makers.append((position, _for_cupy))
        elif launch.arguments.views[word].tensor is not None:
            may_name_a_stream = True
        elif launch.arguments.views[word].device is None and _for_host(value) is not None:
            makers.append((position, _for_host))
        else:
            return None
    has_cupy = any(make is _for_cupy for _, make in makers)
    if not makers or (has_cupy and may_name_a_stream):
        return None
    return Swaps(tuple(makers), has_cupy)


def _for_host(value: Any) -> NDArray[Any] | None:
    try:
        if (buffer := views.buffer_of(value, "")) is not None:
            return buffer
        if hasattr(value, "__dlpack__") and dlpack.device_of(value, "") is None:
            return views.View(*dlpack.consume(value, "", None)).numpy()
    except Error:  # The launch in Python names the argument.
        pass
    return None


class _Borrowed(NamedTuple):
    array: Array[Any]
    memory: object  # CuPy's pointer, which owns the allocation
    form: tuple[Any, ...]
    watcher: object


_borrowed: dict[int, _Borrowed] = {}  # by the id of a CuPy array, for as long as that lives


def _for_cupy(value: Any) -> Array[Any] | None:
    """Only while CuPy works on the default stream. Any other may be destroyed between two launches."""
    memory, form, key = value.data, (value.shape, value.strides, value.dtype), id(value)
    if sys.modules["cupy"].cuda.get_current_stream(memory.device_id).ptr:
        return None
    known = _borrowed.get(key)
    if known is None or known.memory is not memory or known.form != form:
        try:
            array = creation.asarray(value)
        except Error:
            return None
        creation.keep_with(array, memory)  # Its capsule would keep the CuPy array, and so this entry, alive.
        forget = _borrowed.pop
        watcher = weakref.ref(value, lambda _: forget(key, None))
        known = _borrowed[key] = _Borrowed(array, memory, form, watcher)
    return known.array
