"""What lies behind a queue: the adapter's handle, its fault record, and what its work keeps alive."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from polykern.adapters.interface import Place
from polykern.errors import DriverError, Error
from polykern.spec import Record

if TYPE_CHECKING:
    from polykern.adapters.interface import Context
    from polykern.runtime.backlog import Backlog, Kind, Step
    from polykern.runtime.devices import OpenDevice
    from polykern.runtime.queues import Queue
    from polykern.runtime.relay import Relay

PROGRAM_BITS = 24
"""A launch's tag is its number within its stream, above this many bits that tell the program."""

FaultRecord = ctypes.c_int64 * Record.LENGTH

SLOT_BYTES = ctypes.sizeof(FaultRecord)
_MOST_HELD = 256  # launches by which the host may run ahead while it keeps their arguments alive
ALWAYS_FAULTED, _NEVER_FAULTED = FaultRecord(1), FaultRecord()


class State(IntEnum):
    """The words of `Stream.state`, which the native launcher shares."""

    HANDLE = 0
    CLAIM = 1
    RECORD = 2
    RECORD_ON_HOST = 3  # a record that shows a fault, while launches must go through Python
    LAUNCHES = 4
    THREADED = 5
    CHECKED = 6  # counts the launches that can fault


# A member of an enumeration takes several times as long to find as a global.
LAUNCHES, CHECKED, SITE = map(int, (State.LAUNCHES, State.CHECKED, Record.SITE))


class Slot(NamedTuple):
    """A stream's fault claim and record, and zeros with which to reset the claim."""

    claim: Place
    record: Place
    zeros: Place
    remote: Place | None  # the record that kernels write, if they cannot reach the host's


class Marker:
    """An adapter's event, released with this object if it is ours.

    One in a backlog has no handle yet. If it never gets one, the work before it is done or lost.
    """

    __slots__ = ("handle", "opened", "owned", "step")

    def __init__(self, opened: OpenDevice, handle: int | None, *, owned: bool = True) -> None:
        self.opened = opened
        self.handle = handle
        self.owned = owned
        self.step: Step | None = None

    def __del__(self) -> None:
        try:
            if self.owned and self.handle is not None and not self.opened.abandoned:
                self.opened.context.release_event(self.handle)
        except (Error, AttributeError):  # Ctrl-C may have come before anything was set.
            return

    @property
    def is_pending(self) -> bool:
        return self.step is not None and not self.step.done

    def recorded(self) -> int:
        """The handle, once there is one."""
        if self.step:
            self.step.wait()
        if self.handle is None:
            raise DriverError(f"an event of {self.opened.device} was never recorded")
        return self.handle

    def is_done(self) -> bool:
        context = self.opened.device.open().context
        return not (self.step and self.is_pending) and (self.handle is None or context.is_done(self.handle))

    def wait(self) -> None:
        if self.step:
            self.step.wait()
        if self.handle is not None:
            self.opened.device.open().context.wait_event(self.handle)

    def precede(self, queue: int) -> None:
        """Make a queue's later work wait for it."""
        if self.step:
            self.step.wait()
        if self.handle is not None:
            self.opened.device.open().context.order_after(queue, self.handle)


class Stream:
    """An in-order queue of one device, polykern's own or another library's.

    A transient one may be destroyed by its library at any time. Its handle is used only during a call that
    was given one of that library's arrays; at other times `tail`, the end of our work on it, stands in.
    A threaded one is a queue of the host that puts its work in a backlog.
    """

    __slots__ = (
        "__weakref__", "backlog", "covered", "failure", "fault_words", "final", "handle", "held",
        "host_record", "interrupted", "opened", "owned", "promised", "queues", "relay", "replayed", "slot",
        "state", "tail", "threaded", "transient", "words",
    )  # fmt: skip

    def __init__(self, opened: OpenDevice, handle: int, slot: Slot | None) -> None:
        self.owned = False  # It is set once the stream is whole, which Ctrl-C may keep it from becoming.
        self.opened = opened
        self.handle = handle
        self.slot = slot
        self.transient = self.threaded = False
        self.backlog: Backlog | None = None
        self.promised = 0  # the number of the last launch or callback that went into a backlog
        self.failure: tuple[int, BaseException] | None = None  # the first that one of those raised
        self.replayed = 0  # the number of the first replay that no wait has covered
        self.host_record = _NEVER_FAULTED  # where the host sees the device's
        self.fault_words = 0, 0  # the claim and the record, as a launch has them
        self.interrupted = False
        self.tail: Marker | None = None
        self.queues: weakref.WeakSet[Queue] = weakref.WeakSet()  # through which users can give it work
        self.final: Marker | None = None  # the end of its work, once those are gone
        self.held: deque[tuple[Marker, object]] = deque()
        self.covered: dict[Stream, int] = {}  # the launches of other streams that a wait on this one covers
        self.state = np.zeros(len(State), np.int64)
        self.state[State.HANDLE] = handle
        self.words = self.state.data  # the same, as Python reads and writes it soonest
        self.relay: Relay | None = None
        if slot:
            written = slot.remote or slot.record
            assert (
                slot.claim.memory
                and written.memory
                and slot.record.memory
                and slot.record.memory.host_address
            )
            self.state[State.CLAIM] = claim = opened.context.word(slot.claim.memory, slot.claim.offset)
            self.state[State.RECORD] = record = opened.context.word(written.memory, written.offset)
            self.fault_words, address = (claim, record), slot.record.memory.host_address + slot.record.offset
            self.host_record = FaultRecord.from_address(address)
            if slot.remote:
                from polykern.runtime.relay import Relay

                self.relay = Relay(slot.remote, address, SLOT_BYTES)
        self.update_gate()

    def __del__(self) -> None:
        if getattr(self, "owned", False) and not self.opened.abandoned:
            self.final = None  # Work may have followed it.
            self.opened.streams.dropped.append(self)

    @property
    def context(self) -> Context:
        """The adapter's context; it raises in a process that inherited the device."""
        return self.opened.device.open().context

    @property
    def launches(self) -> int:
        return self.words[LAUNCHES]

    @property
    def issued(self) -> int:
        """The number of the last launch, be it in the backlog."""
        return max(self.words[LAUNCHES], self.promised)

    def count_to(self, number: int) -> None:
        self.words[LAUNCHES] = max(self.words[LAUNCHES], number)

    def note_replay(self, can_fault: bool) -> None:
        """Number a graph's replay. Its words are fixed, so its fault cannot tell which replay it was in."""
        words = self.words
        words[LAUNCHES] = number = words[LAUNCHES] + 1
        if can_fault:
            words[CHECKED] += 1
            self.replayed = self.replayed or number

    def update_gate(self) -> None:
        """Keep the native launcher off the stream while a launch takes more than a submit."""
        closed = self.backlog or self.failure or self.transient
        record = ALWAYS_FAULTED if closed else self.host_record
        self.words[State.RECORD_ON_HOST] = 0 if record is _NEVER_FAULTED else ctypes.addressof(record)

    def defer(self, kind: Kind, action: Callable[[], object], kept: object = None) -> Step:
        """Leave something to the stream's thread."""
        from polykern.runtime.backlog import Backlog

        self.opened.device.open()
        with self.opened.streams.lock:
            return (self.backlog or Backlog(self)).add(kind, action, kept)

    def flush(self) -> None:
        """Wait until the adapter has all the work. Never call it with the lock, which a backlog needs."""
        if backlog := self.backlog:
            backlog.flush()

    def record(self, *, timed: bool = False) -> Marker:
        marker = Marker(self.opened, None)
        if self.backlog:
            marker.step = self.defer("ordering", partial(self._record, marker, timed))
        else:
            self._record(marker, timed)
        return marker

    def _record(self, marker: Marker, timed: bool) -> None:
        context = self.opened.device.open().context
        try:
            if self.relay:
                self.relay.fetch(self, self.words[CHECKED])
            marker.handle = context.record(self.handle, timed)
        except DriverError:
            with suppress(Error):  # What was to be kept until the event may now be dropped.
                context.wait(self.handle)
            raise

    def end(self) -> Marker | None:
        """An event that is done when our work on the stream is."""
        return self.tail if self.transient else self.record()

    def order_after(self, marker: Marker | None) -> None:
        if marker and (self.backlog or marker.is_pending):
            self.defer("ordering", lambda: marker.precede(self.handle))
        elif marker:
            marker.precede(self.handle)

    def coverage(self, launches: int) -> dict[Stream, int]:
        """What a wait for this many of the stream's launches covers."""
        return {**self.covered, self: launches}

    def cover(self, coverage: Mapping[Stream, int]) -> None:
        for stream, launches in coverage.items():
            if stream is not self:
                self.covered[stream] = max(launches, self.covered.get(stream, 0))
        self._uncover(Stream.is_spent)

    def _uncover(self, is_needless: Callable[[Stream], bool]) -> None:
        """Another device's streams stay: asking them may take their lock while this one's is held."""
        for stream in list(self.covered):
            if stream.opened is self.opened and is_needless(stream):
                self.covered.pop(stream, None)

    @property
    def has_fault(self) -> bool:
        return bool(self.failure or (self.slot and self.fault_record()[SITE]))

    def is_spent(self) -> bool:
        """Whether its queue is gone and its work done with no fault, so that nothing need follow it.

        It then lets go of the streams that it has followed, or each would keep the one before it alive.
        """
        if not self.owned or self.backlog or any(self.queues):  # Its length may count collected ones.
            return False
        self.final = final = self.final or self.record()
        if not final.is_done():
            return False
        self._uncover(lambda stream: not stream.has_fault)
        return not self.has_fault

    def hold(self, kept: object, until: Marker | None) -> None:
        """Keep something alive until an event of this stream is done."""
        if until:
            self.held.append((until, kept))
        self.release_finished()

    def hold_for_queued_work(self, kept: object) -> None:
        """The same until all that is queued now is done, for a finalizer."""
        if not self.opened.abandoned:
            with suppress(Error):
                self.hold(kept, self.end())

    def release_finished(self) -> None:
        held = self.held
        try:
            while held:
                oldest = held[0]
                if len(held) > _MOST_HELD and not oldest[0].is_pending:
                    oldest[0].wait()
                elif not oldest[0].is_done():
                    return
                if held[0] is oldest and (taken := held.popleft()) is not oldest:
                    held.appendleft(taken)
        except IndexError:  # Another thread, or a finalizer, may empty the deque at any point.
            return

    def drain(self) -> None:
        """Wait for the work that the adapter has, without raising any fault."""
        try:
            if not self.transient:
                if self.relay:
                    self.relay.fetch(self, self.words[CHECKED])
                self.context.wait(self.handle)
                if self.relay:
                    self.relay.deliver(self)
            elif tail := self.tail:
                tail.wait()
        except KeyboardInterrupt:
            self.interrupted = True
            raise
        self.interrupted = False
        self.release_finished()

    def wait(self) -> None:
        """Wait, and raise the first fault among the launches that this covers."""
        covered, issued = self.covered.copy(), self.issued
        self.flush()
        self.drain()
        for stream, launches in covered.items():
            stream.raise_fault(launches)
            if self.covered.get(stream) == launches:
                self.covered.pop(stream, None)
        self.raise_fault()
        if self.replayed and self.issued == issued:
            self.replayed = 0

    def fault_record(self) -> ctypes.Array[ctypes.c_int64]:
        if self.relay:
            self.relay.deliver(self)
        return self.host_record

    def raise_fault(self, launches: int | None = None) -> None:
        if (self.failure or self.relay or self.host_record[SITE]) and (fault := self.take_fault(launches)):
            raise fault

    def fail(self, number: int, error: BaseException) -> None:
        """Keep what a step of the backlog raised, to be raised like a fault."""
        with self.opened.streams.lock:
            self.failure = self.failure or (number, error)
            self.opened.streams.failed.add(self)
            self.update_gate()

    def take_fault(self, launches: int | None = None) -> BaseException | None:
        """The stream's first fault, if it is among the first `launches`; given out once."""
        if self.failure:
            with self.opened.streams.lock:
                if (failure := self.failure) and (launches is None or failure[0] <= launches):
                    if earlier := self._take_recorded(failure[0]):
                        return earlier
                    self.failure = None
                    self.opened.streams.failed.discard(self)
                    self.update_gate()
                    return failure[1]
        return self._take_recorded(launches)

    def _take_recorded(self, launches: int | None) -> Error | None:
        if not self.slot or not (record := self.fault_record())[Record.SITE]:
            return None
        context, streams = self.context, self.opened.streams
        with streams.lock:
            number, program = divmod(record[Record.TAG], 1 << PROGRAM_BITS)
            if not record[Record.SITE] or (launches is not None and (number or self.replayed) > launches):
                return None
            fault = streams.plans[program].fault(list(record))
            # No launch is queued while the record is set, so none can fall between these two resets.
            handle = streams.default.handle if self.transient else self.handle
            if self.transient and self.tail:
                self.tail.precede(handle)
            context.copy(handle, self.slot.claim, self.slot.zeros, 4)
            if self.relay:
                self.relay.reset(self, handle, self.slot.zeros)
            if self.transient:
                streams.default.drain()
            record[Record.SITE], self.final = 0, None
        return fault
