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


@contextmanager
def staged(
    stream: Stream, arguments: Arguments, views: Mapping[int, View], written: Collection[int]
) -> Iterator[None]:
    """Around a launch, which is finished afterwards: replace some of its arrays with copies on the device."""
    views = {first: _bare(view, first in written) for first, view in views.items()}
    sources: list[View] = []
    try:
        copies = _upload(stream, views, sources)
        for first, view in copies.items():
            arguments.place(first, view)
        yield
    except BaseException:
        stream.hold_for_queued_work(sources)
        raise
    ordering.finish(stream, sources)
    _download(stream, views, copies, written)


def _bare(view: View, writes: bool) -> View:
    """An array as a plain host array. Queued work on a device's host memory is waited for."""
    if not view.block:
        return view
    ordering.settle(view.block, writes=writes)
    return host_view(view.numpy())


def _upload(stream: Stream, views: Mapping[int, View], sources: list[View]) -> dict[int, View]:
    """Queue copies of host arrays, and give the arrays on the device. Those that overlap still do."""
    device, copies = stream.opened.device, {}
    for group, count in _overlapping(views):
        first = next(iter(group.values()))
        layout = first.layout
        if len(group) == 1 and layout.is_dense and count:  # The usual case, at half the cost.
            room = copies[next(iter(group))] = allocate(device, MemoryKind.DEVICE, layout)._polykern_view()
            sources.append(first)
            transfers.copy_bytes(stream, room, first)
            continue
        alone = all(view[:2] == first[:2] for view in group.values())
        if alone and count > layout.nbytes and not layout.may_overlap_itself:
            first = host_view(first.numpy().copy())  # Leave out the gaps.
            group, count = dict.fromkeys(group, first), layout.nbytes
        padding = _low(first) % max(alignment_of(view.layout.dtype) for view in group.values())
        room = allocate(device, MemoryKind.DEVICE, contiguous(_BYTE, (padding + count,)))._polykern_view()
        if count:
            sources.append(source := _span(first, count))
            transfers.copy_bytes(stream, room.moved(source.layout, padding), source)
        for key, view in group.items():
            copies[key] = room.moved(view.layout, padding + view.address - _low(first))
    return copies


def _download(
    stream: Stream, views: Mapping[int, View], copies: Mapping[int, View], written: Collection[int]
) -> None:
    """Bring back the elements of the written arrays, and no bytes between them."""
    for key, view in views.items():
        if key not in written or not view.layout.size:
            continue
        there = copies[key]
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
