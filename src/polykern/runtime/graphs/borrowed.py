"""Other libraries' arrays in a graph. Between replays they may change streams, and tensors their memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from polykern.errors import ArgumentValueError
from polykern.interop import dlpack, pytorch
from polykern.runtime.views import View, view_of

if TYPE_CHECKING:
    from polykern.runtime.graphs.schedule import Arrays
    from polykern.runtime.streams import Stream


def as_it_is_now(view: View) -> View:
    """The view with its library's current stream. The one of its capture may be gone."""
    if view.stream and view.source is not None:
        opened = view.stream.opened
        handle = dlpack.current_stream(view.source, opened.device.info.dlpack_type, opened.device.index)
        return view._replace(stream=None if handle is None else opened.streams.borrow(handle, transient=True))
    if view.tensor is None:
        return view
    now = view_of(view.tensor, "a tensor of the graph")
    assert now
    low, high = view.address + view.layout.low, view.address + view.layout.high
    if not now.address + now.layout.low <= low <= high <= now.address + now.layout.high:
        raise ArgumentValueError(
            "a tensor of the graph has been resized or given other memory: capture it again"
        )
    return view._replace(stream=now.stream)


def _extents(tensors: Sequence[Any]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.numel()) for tensor in tensors]


class Tensors:
    """A graph's tensors, as a replay on their own stream has checked and leased them."""

    def __init__(self, arrays: Arrays, stream: Stream) -> None:
        self.arrays, self._stream = arrays, stream
        self._all = [view.tensor for view in arrays.foreign]
        self.written = [view.tensor for view in arrays.written if view.tensor is not None]
        self._extents = _extents(self._all)

    @staticmethod
    def of(arrays: Arrays, stream: Stream) -> Tensors | None:
        """None unless a later replay could do without events."""
        if any(view.tensor is None for view in arrays.foreign):
            return None
        tensors = Tensors(arrays, stream)
        return tensors if tensors.are_unchanged() else None

    def are_unchanged(self) -> bool:
        stream = self._stream
        return _extents(self._all) == self._extents and (
            stream.opened.is_host or pytorch.current_stream(self._all[0]) == stream.handle
        )
