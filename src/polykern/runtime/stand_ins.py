"""Other libraries' arrays, swapped for the NumPy arrays and `pk.Array`s that the native launcher reads.

The launch in Python notes which arguments of a call can be swapped. Later calls with arguments of the same
types swap them and start again, which costs far less.
"""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polykern.compiler.signature import ArrayType, TupleType, placed
from polykern.errors import Error
from polykern.interop import dlpack
from polykern.runtime import creation, torch_capture, views
from polykern.runtime.array import Array
from polykern.runtime.layout import strided
from polykern.runtime.queues import Queue

if TYPE_CHECKING:
    from polykern.runtime.launch import Launch


class Swaps(NamedTuple):
    """The positions in a call of the arrays that have stand-ins."""

    on_host: tuple[int, ...]
    of_cupy: tuple[int, ...]

    def apply(
        self, given: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The same launch with stand-ins, unless one of these values has none."""
        swapped, chosen = list(given), keywords.get("queue")
        for position in self.on_host:
            swapped[position] = array = _for_host(given[position])
            if array is None:
                return None
        queue = None
        for position in self.of_cupy:
            if not (borrowed := _for_cupy(given[position])) or (
                queue and queue._stream is not borrowed.queue._stream
            ):
                return None
            swapped[position], queue = borrowed.array, borrowed.queue
        if queue and chosen is not None:
            if type(chosen) is not Queue or chosen._stream is not queue._stream:
                return None
        elif queue and queue._stream.handle:
            torch_capture.check(queue._stream, "this launch")
            keywords = {**keywords, "queue": queue}
        return tuple(swapped), keywords


def swaps_for(launch: Launch) -> Swaps | None:
    """None unless every array of the launch is native or has a stand-in."""
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", None)
    on_host, of_cupy = [], []
    defaults = launch.arguments.types[len(launch.given) - 1 :]
    may_name_a_stream = any(isinstance(argument, ArrayType | TupleType) for argument in defaults)
    described = zip(launch.given[1:], placed(launch.arguments.types), strict=False)
    for position, (value, (argument, word)) in enumerate(described, 1):
        if not isinstance(argument, ArrayType) or isinstance(value, np.ndarray | Array):
            may_name_a_stream |= isinstance(argument, TupleType)
        elif type(value) is cupy_array:
            of_cupy.append(position)
        elif launch.arguments.views[word].tensor is not None:
            may_name_a_stream = True
        elif launch.arguments.views[word].device is None and _for_host(value) is not None:
            on_host.append(position)
        else:
            return None
    if not (on_host or of_cupy) or (of_cupy and may_name_a_stream):
        return None
    return Swaps(tuple(on_host), tuple(of_cupy))


def _for_host(value: Any) -> NDArray[Any] | None:
    try:
        if (buffer := views.buffer_of(value, "")) is not None:
            return buffer
        if hasattr(value, "__dlpack__") and dlpack.device_of(value, "") is None:
            return views.host_dlpack_view(value, "").numpy()
    except Error:  # The launch in Python names the argument.
        pass
    return None


class _Borrowed(NamedTuple):
    """A CuPy array on one stream. On another it has another stand-in, so that the two are not ordered."""

    array: Array[Any]
    queue: Queue
    pointer: object  # CuPy's, which owns the allocation
    form: tuple[Any, ...]
    watcher: object


_borrowed: dict[int, _Borrowed] = {}  # by the id of a CuPy array, for as long as that lives


def _for_cupy(value: Any) -> _Borrowed | None:
    pointer, key = value.data, id(value)
    stream = sys.modules["cupy"].cuda.get_current_stream(pointer.device_id)
    known, form = _borrowed.get(key), (value.dtype, value.shape, value.strides, stream.ptr)
    if known and known.pointer is pointer and known.form == form:
        return known
    base, forget = value.base, _borrowed.pop
    try:
        # A slice shares its base's block, so that its own end takes no event.
        if type(base) is type(value) and base.data.mem is pointer.mem and (whole := _for_cupy(base)):
            array, queue = (
                whole.array._moved(strided(*form[:3]), pointer.ptr - whole.array._address),
                whole.queue,
            )
        else:
            view = views.view_of(value, "")
            assert view and view.device and view.stream
            array, queue = creation.borrow(view, view.device), Queue(view.stream)
    except Error:
        return None
    known = _borrowed[key] = _Borrowed(
        array, queue, pointer, form, weakref.ref(value, lambda _: forget(key, None))
    )
    return known
