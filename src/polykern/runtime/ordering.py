"""Putting a command on a stream: choosing the stream, ordering it with others, and keeping arrays alive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from polykern.errors import ArgumentValueError
from polykern.interop import pytorch
from polykern.runtime.devices import Device, host_device

if TYPE_CHECKING:
    from polykern.runtime.pool import Block
    from polykern.runtime.streams import Stream
    from polykern.runtime.views import View


def common_device(named: Iterable[tuple[str, View]], stream: Stream | None) -> Device | None:
    """The one device of a stream and some arrays, if any of them has a device."""
    places = {stream.opened.device: "the queue"} if stream else {}
    for name, view in named:
        if view.device:
            places.setdefault(view.device, name)
    if len(places) > 1:
        (one, first), (other, second), *_ = places.items()
        raise ArgumentValueError(
            f"{first} is on {one} and {second} is on {other}: move one with pk.asarray(x, device=...)"
        )
    return next(iter(places), None)


def choose_stream(named: Sequence[tuple[str, View]], stream: Stream | None) -> Stream:
    """The stream given, else the current one of the arrays' library, else their device's default."""
    streams = (common_device(named, stream) or host_device()).open().streams
    return stream or next((view.stream for _, view in named if view.stream), streams.default)


def enqueue(
    stream: Stream, read: Sequence[View], written: Sequence[View], command: Callable[[], None]
) -> bool:
    """Queue a command after all the work on its arrays that it could disturb; true if that took events."""
    pytorch.mark_written([view.tensor for view in written if view.tensor is not None])
    if stream.opened.is_host:
        command()
        return False
    streams = stream.opened.streams
    foreign = [view for view in (*read, *written) if view.device and not view.block]
    others = {view.stream or streams.default for view in foreign} - {stream}
    blocks = {view.block: False for view in read if view.block}
    blocks.update((view.block, True) for view in written if view.block)
    with streams.lock:
        stream.raise_fault()
        for other in others:
            stream.order_after(other.record())
        crossed = _run_in_order(stream, blocks, command)
        if foreign:
            _hand_back(stream, foreign, others)
    if any(view.device and not view.block and not view.stream for view in written):
        stream.wait()  # Its library does not say which stream will read it next.
    return crossed or bool(others) or any(view.tensor is None for view in foreign)


def _run_in_order(stream: Stream, blocks: dict[Block, bool], command: Callable[[], None]) -> bool:
    before = {block: block.users for block in blocks}
    earlier: set[Stream] = set()
    try:
        for block, writes in blocks.items():
            # With no users, native launches on other threads come here and wait for the lock.
            block.users = ()
            if writes:
                earlier.update(before[block])
            if block.writer and (writes or stream not in before[block]):
                earlier.add(block.writer)
                if block.writer is not stream and block.written_by:
                    stream.cover(block.writer.coverage(block.written_by))
        earlier.discard(stream)
        for other in earlier:
            stream.order_after(other.end())
        command()
        for block, writes in blocks.items():
            if writes:
                block.writer, block.written_by, before[block] = stream, stream.launches, (stream,)
            elif stream not in before[block]:
                before[block] += (stream,)
    finally:
        for block, users in before.items():
            block.users = users
    return bool(earlier)


def _hand_back(stream: Stream, foreign: Sequence[View], others: set[Stream]) -> None:
    """Let other libraries' later work follow a command, and their memory outlast it."""
    for view in foreign:
        if view.tensor is not None and view.stream:
            pytorch.lease(view.tensor, view.stream)
    owners = [view.owner for view in foreign if view.tensor is None]
    if owners or others:
        stream.tail = end = stream.record()
        for other in others:
            other.order_after(end)
            other.cover(stream.coverage(stream.launches))
        if owners:
            stream.hold(owners, end)


def finish(stream: Stream, kept: object) -> None:
    """Wait for commands that use host memory, which stays alive if the wait is interrupted."""
    try:
        stream.wait()
    except KeyboardInterrupt:
        stream.hold(kept, stream.end())
        raise


def settle(block: Block) -> None:
    """Wait until the host may read and write a block."""
    block.opened.device.open()
    for stream in block.users:
        stream.wait()


def lend(view: View, handle: int | None) -> None:
    """Make another library's stream wait for the work on an array; `None` if it asks for no ordering."""
    assert view.block and view.device
    streams = view.device.open().streams
    if handle == streams.default.handle:
        enqueue(streams.default, (), (view,), lambda: None)
        return
    # That stream may be gone when the array is. Freeing the block, which waits for the device, is safe.
    view.block.reusable = False
    if handle is not None:
        for user in view.block.users:
            if end := user.end():
                user.context.order_after(handle, end.handle)
