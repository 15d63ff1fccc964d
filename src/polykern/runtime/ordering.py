"""Putting a command on a stream: choosing the stream, ordering it with others, and keeping arrays alive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from polykern.errors import ArgumentValueError, DriverError
from polykern.interop import pytorch
from polykern.runtime.devices import Device, host_device

if TYPE_CHECKING:
    from polykern.runtime.pool import Block
    from polykern.runtime.streams import Marker, Stream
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
    stream: Stream,
    read: Sequence[View],
    written: Sequence[View],
    command: Callable[[], None],
    *,
    now: bool = False,
) -> bool:
    """Queue a command after all the work on its arrays that it could disturb; true if that took events.

    It may be left to the stream's thread, unless `now` is set or others can see one of its arrays.
    """
    blocks: dict[Block, bool] = {}  # with whether each is written
    foreign: list[View] = []
    streams, others, is_unfollowed = stream.opened.streams, set(), False
    for writes, views in (False, read), (True, written):
        for view in views:
            if block := view.block:
                blocks[block], now = writes, now or block.exposed
                continue
            now = True
            if view.device:
                foreign.append(view)
                others.add(view.stream or streams.default)
                is_unfollowed |= writes and not view.stream
            if writes and view.tensor is not None:
                pytorch.mark_written([view.tensor])
    now = now or stream.transient
    if stream.opened.is_host and (now or not stream.threaded):
        _wait_for_turn(stream, blocks)
        command()
        return False
    others.discard(stream)
    if backlog := stream.backlog:
        backlog.make_room()
    while True:
        with streams.lock:
            if not (now and streams.backlogs and (behind := _behind(stream, others, blocks))):
                stream.raise_fault()
                for other in others:
                    stream.order_after(other.record())
                crossed = _run_in_order(stream, blocks, _place, command, (read, written))
                owners = _hand_back(stream, foreign, others) if foreign or stream.transient else ()
                break
        behind.flush()
    if is_unfollowed:
        stream.wait()  # Its library does not say which stream will read it next.
    return crossed or bool(others or owners) or stream.threaded


def _behind(stream: Stream, others: set[Stream], blocks: dict[Block, bool]) -> Stream | None:
    """A stream that concerns a command, and has work that the adapter has yet to get."""
    return next((each for each in (stream, *others, *_earlier(stream, blocks)) if each.backlog), None)


def _place(stream: Stream, command: Callable[[], None], kept: object) -> None:
    if stream.backlog or stream.threaded:
        stream.defer("command", command, kept)
    else:
        command()


def run_if_in_order(
    stream: Stream,
    read: Sequence[Block],
    written: Sequence[Block],
    command: Callable[..., None],
    *arguments: object,
) -> bool:
    """Queue a command if that takes no ordering, as the native launcher does. Gives whether it did."""
    if stream.opened.is_host:
        if stream.threaded:
            return False
        for blocks in read, written:
            for block in blocks:
                if block.users:
                    return False
        command(*arguments)
        return True
    with stream.opened.streams.lock:
        if stream.backlog or stream.transient:
            return False
        for block in read:
            if stream not in block.users:
                return False
        for block in written:
            if block.writer is not stream or len(block.users) != 1:
                return False
        stream.raise_fault()
        command(*arguments)
        number = stream.launches
        for block in written:
            block.written_by = number
    return True


def enqueue_callback(stream: Stream, written: Sequence[View], function: Callable[[], object]) -> None:
    """Have the host call a function once the stream's earlier work is done, and before its later work."""
    blocks = {view.block: True for view in written if view.block}
    synchronous = stream.transient or (stream.opened.is_host and not stream.threaded)
    if synchronous or any(block.exposed for block in blocks):
        if stream.transient:
            stream.tail = stream.record()
        _wait_for_turn(stream, blocks)
        function()
        return

    def call_after(earlier: Marker) -> None:
        earlier.wait()
        function()

    def place(stream: Stream) -> None:
        stream.defer("callback", partial(call_after, stream.record()), written)

    if backlog := stream.backlog:
        backlog.make_room()
    with stream.opened.streams.lock:
        stream.raise_fault()
        _run_in_order(stream, blocks, place)


def _wait_for_turn(stream: Stream, blocks: dict[Block, bool]) -> None:
    """Wait until the caller itself may do what comes next on a stream."""
    if stream.threaded or not stream.opened.is_host:
        stream.wait()
    for block, writes in blocks.items():
        if block.users:
            settle(block, writes=writes)


def _earlier(stream: Stream, blocks: dict[Block, bool]) -> set[Stream]:
    """The other streams whose work a command on these blocks must follow."""
    earlier: set[Stream] = set()
    for block, writes in blocks.items():
        if writes:
            earlier.update(block.users)
        if block.writer and (writes or stream not in block.users):
            earlier.add(block.writer)
    earlier.discard(stream)
    return earlier


def _run_in_order(
    stream: Stream, blocks: dict[Block, bool], command: Callable[..., None], *arguments: object
) -> bool:
    """`command` gets the stream and the arguments."""
    stream.final = None
    if not blocks:
        command(stream, *arguments)
        return False
    users = {block: block.users for block in blocks}
    try:
        earlier = _earlier(stream, blocks)
        for block in blocks:
            # Native launches on other threads then come here and wait for the lock. They do so on the host
            # for a block that has users, and elsewhere for one that lacks their stream.
            block.users = (*block.users, stream) if stream.opened.is_host else ()
            if block.writer in earlier and block.written_by:
                stream.cover(block.writer.coverage(block.written_by))
        for other in earlier:
            stream.order_after(other.end())
        try:
            command(stream, *arguments)
        finally:  # One that fails may have queued a part of its work.
            for block, writes in blocks.items():
                if writes:
                    block.writer, block.written_by, users[block] = stream, stream.issued, (stream,)
                elif stream not in users[block]:
                    users[block] += (stream,)
        for block, had in users.items():
            if len(had) > 1:
                users[block] = tuple([u for u in had if u is stream or u is block.writer or not u.is_spent()])
    finally:
        for block in blocks:
            block.users = users[block]
    return bool(earlier)


def _hand_back(stream: Stream, foreign: Sequence[View], others: set[Stream]) -> Sequence[object]:
    """Let other libraries' later work follow a command, and their memory outlast it. Gives what is held."""
    owners = []
    for view in foreign:
        if view.tensor is None:
            owners.append(view.owner)
        elif view.stream:
            pytorch.lease(view.tensor, view.stream)
    if owners or others or stream.transient:
        stream.tail = end = stream.record()
        try:
            for other in others:
                other.order_after(end)
                other.cover(stream.coverage(stream.issued))
        finally:
            if owners:
                stream.hold(owners, end)
    return owners


def finish(stream: Stream, kept: object) -> None:
    """Wait for commands that use host memory, which stays alive if the wait ends early."""
    try:
        stream.wait()
    except (KeyboardInterrupt, DriverError):
        stream.hold_for_queued_work(kept)
        raise


def settle(block: Block, *, writes: bool = True) -> None:
    """Wait until the host may write a block, or at least read it."""
    streams = block.opened.device.open().streams
    with streams.lock:
        awaited = block.users if writes else [block.writer] if block.writer else []
    for stream in awaited:
        stream.wait()
    if block.opened.is_host:
        with streams.lock:
            if not any(stream.backlog or stream.failure for stream in block.users):
                block.users, block.writer = (), None


def settle_on_host(view: View, *, writes: bool) -> None:
    """Wait for the host's own queues to be done with an array that the caller is about to touch."""
    if view.block and view.block.users and view.is_on_host:
        settle(view.block, writes=writes)


def lend(view: View, handle: int | None) -> None:
    """Make another library's stream wait for the work on an array; `None` if it asks for no ordering."""
    assert view.block and view.device
    streams = view.device.open().streams
    view.block.exposed = True
    if handle == streams.default.handle:
        enqueue(streams.default, (), (view,), lambda: None)
        return
    # That stream may be gone when the array is. Freeing the block, which waits for the device, is safe.
    view.block.reusable = False
    for user in view.block.users:
        user.flush()
        if handle is not None and (end := user.end()):
            end.precede(handle)
