"""Arrays that a launch cannot use in place: copied to its device, and the written ones copied back."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from polykern.compiler.signature import alignment_of
from polykern.errors import ArgumentValueError
from polykern.runtime import ordering, transfers
from polykern.runtime.array import allocate
from polykern.runtime.layout import contiguous
from polykern.runtime.views import View, host_view
from polykern.spec import MemoryKind

if TYPE_CHECKING:
    from polykern.runtime.arguments import Arguments
    from polykern.runtime.streams import Stream

_BYTE = np.dtype(np.uint8)


def _low(view: View) -> int:
    return view.address + view.layout.low


def _span(view: View, count: int) -> View:
    """So many bytes, from an array's lowest on."""
    return view.moved(contiguous(_BYTE, (count,)), view.layout.low)


def _overlapping(views: Mapping[int, View]) -> Iterator[tuple[dict[int, View], int]]:
    """The arrays in groups whose bytes overlap, lowest first, each with the number of bytes it covers."""
    group: dict[int, View] = {}
    start = end = 0
    for key, view in sorted(views.items(), key=lambda item: _low(item[1])):
        if group and _low(view) >= end:
            yield group, end - start
            group = {}
        if not group:
            start = end = _low(view)
        group[key], end = view, max(end, view.address + view.layout.high)
    if group:
        yield group, end - start


def bare(view: View, writes: bool) -> View:
    """An array as a plain host array. Queued work on a device's host memory is waited for."""
    if not view.block:
        return view
    ordering.settle(view.block, writes=writes)
    return host_view(view.numpy())


def upload(stream: Stream, views: Mapping[int, View]) -> dict[int, View]:
    """Queue copies of host arrays, and give the arrays on the device. Those that overlap still do."""
    device, staged = stream.opened.device, {}
    for group, count in _overlapping(views):
        first = next(iter(group.values()))
        alone = all(view[:2] == first[:2] for view in group.values())
        if alone and count > first.layout.nbytes and not first.layout.may_overlap_itself:
            first = host_view(first.numpy().copy())  # Leave out the gaps.
            group, count = dict.fromkeys(group, first), first.layout.nbytes
        padding = _low(first) % max(alignment_of(view.layout.dtype) for view in group.values())
        room = allocate(device, MemoryKind.DEVICE, contiguous(_BYTE, (padding + count,)))._polykern_view()
        if count:
            source = _span(first, count)
            transfers.copy_bytes(stream, room.moved(source.layout, padding), source)
            stream.hold(source, stream.record())
        for key, view in group.items():
            staged[key] = room.moved(view.layout, padding + view.address - _low(first))
    return staged


def download(
    stream: Stream, views: Mapping[int, View], staged: Mapping[int, View], written: Collection[int]
) -> None:
    """Wait for the launch, and bring back the elements of the written arrays, and no bytes between them."""
    ordering.finish(stream, views)
    for key, view in views.items():
        if key not in written or not view.layout.size:
            continue
        there = staged[key]
        if view.layout.is_dense:
            transfers.copy(view, there, stream)
        else:
            span = transfers.on_host(_span(there, there.layout.high - there.layout.low), stream)
            transfers.copy(view, span.moved(there.layout, -there.layout.low), None)


@contextmanager
def realigned(
    stream: Stream, arguments: Arguments, odd: Collection[int], written: Collection[int], alignment: int
) -> Iterator[None]:
    """Around a launch: replace some contiguous arrays on the device with copies. Nothing waits."""
    views, copies = dict(arguments.views), dict[tuple[object, ...], View]()
    for first, other in ((first, other) for first in odd for other in views):
        is_part = views[first][:2] != views[other][:2] and views[first].overlaps(views[other])
        if is_part and (first in written or other in written):
            raise ArgumentValueError(
                f"{arguments.names[first]} overlaps {arguments.names[other]}, and a kernel on "
                f"{stream.opened.device} can start in a buffer only at multiples of {alignment} bytes: "
                "pass the whole array and an index"
            )
    for first in odd:
        if (view := views[first])[:2] not in copies:
            copies[view[:2]] = allocate(stream.opened.device, MemoryKind.DEVICE, view.layout)._polykern_view()
            transfers.copy(copies[view[:2]], view, stream)
        arguments.place(first, copies[view[:2]])
    yield
    for first in set(odd) & set(written):
        transfers.copy(views[first], arguments.views[first], stream)
