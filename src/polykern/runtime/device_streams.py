"""Makes, borrows and destroys the streams of a device, and gives each a slot for its faults."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from polykern.adapters.interface import Place
from polykern.errors import ArgumentValueError
from polykern.interop.dlpack import DEFAULT_STREAMS
from polykern.runtime.streams import ALWAYS_FAULTED, SLOT_BYTES, Slot, State, Stream
from polykern.spec import Feature, MemoryKind

if TYPE_CHECKING:
    from polykern.adapters.interface import Memory
    from polykern.compiler.plan import Plan
    from polykern.runtime.backlog import Backlog
    from polykern.runtime.devices import OpenDevice

_SLOTS_PER_SLAB = 128


class Streams:
    """All the streams of one device."""

    def __init__(self, opened: OpenDevice) -> None:
        self.opened = opened
        self.lock = threading.RLock()  # held from ordering a command until it is queued
        self.plans: dict[int, Plan] = {}  # of the loaded programs, by the low bits of a tag
        self.dropped: list[Stream] = []
        self.backlogs: set[Backlog] = set()
        self.failed: set[Stream] = set()  # which must last until their failures are reported
        self._by_handle: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self._borrowed: dict[int, Stream] = {}
        self._free_slots: list[Slot] = []
        self.landings: list[Place] = []  # unused places in host memory for a `Relay`'s copies
        # What an attempt that failed had got from the adapter, and the next one goes on with.
        self._new_queue: int | None = None
        self._new_slab: list[Memory] = []

    def start(self) -> None:
        is_shared = self.opened.device.info.dlpack_type in DEFAULT_STREAMS
        self.default = self._add(0) if is_shared else self._make(owned=False)

    def all(self) -> list[Stream]:
        with self.lock:
            return [*self._by_handle.values(), *self.dropped]

    def create(self) -> Stream:
        is_host = self.opened.is_host
        if is_host and Feature.CONCURRENT_QUEUES not in self.opened.device.info.features:
            return self.default  # Its work is done on return, so all its queues are alike.
        with self.lock:
            self._destroy_dropped()
            stream = self._make(owned=True)
            stream.state[State.THREADED] = stream.threaded = is_host
            return stream

    def take_over(self, handle: int) -> Stream:
        """The stream for a handle that is now ours to destroy."""
        with self.lock:
            stream = self.borrow(handle, transient=False)
            if handle not in self._borrowed:
                raise ArgumentValueError("that queue is polykern's already, or the driver's default one")
            del self._borrowed[handle]
            stream.owned = True
            return stream

    def borrow(self, handle: int, *, transient: bool) -> Stream:
        """The stream for another library's handle."""
        known = self._borrowed.get(handle) or self.default
        if known.handle == handle and (transient or not known.transient):
            return known
        with self.lock:
            stream = self._by_handle.get(handle)
            if stream is None:
                stream = self._add(handle)
                stream.transient = transient
                stream.update_gate()
                self._borrowed[handle] = stream
            stream.transient &= transient
            stream.update_gate()
            return stream

    def release_finished(self) -> None:
        for stream in self.all():
            stream.release_finished()

    def last_faults(self) -> Iterator[BaseException]:
        """The faults that nobody has raised. Work that the user has interrupted is not waited for again."""
        streams = self.all()
        for stream in streams:
            if stream.issued and not any(other.interrupted for other in streams):
                stream.flush()
                stream.drain()
            if not (stream.threaded and stream.interrupted) and (fault := stream.take_fault()):
                yield fault

    def forget_threads(self) -> None:
        """In a forked child."""
        self.lock = threading.RLock()
        for backlog in list(self.backlogs):
            backlog.abandon()
        for stream in self.failed:
            stream.interrupted = True  # The parent reports what it queued.

    def disable(self) -> None:
        """Send every launch and wait to `Stream.context`, which raises."""
        for stream in self.all():
            stream.host_record, stream.relay = ALWAYS_FAULTED, None
            stream.update_gate()

    def _make(self, *, owned: bool) -> Stream:
        if self._new_queue is None:
            self._new_queue = self.opened.context.make_queue()
        stream = self._add(self._new_queue)
        stream.owned, self._new_queue = owned, None
        return stream

    def _add(self, handle: int) -> Stream:
        if not self.opened.is_host and not self._free_slots:
            self._add_slab(handle)
        slot = None if self.opened.is_host else self._free_slots.pop()
        stream = self._by_handle[handle] = Stream(self.opened, handle, slot)
        return stream

    def _add_slab(self, handle: int) -> None:
        """Slots come many at a time, so that meeting a new stream calls no driver: it may be capturing."""
        context, size = self.opened.context, SLOT_BYTES * (_SLOTS_PER_SLAB + 1)
        is_reached = self.opened.device.info.reaches_host_memory
        kinds = [MemoryKind.HOST, MemoryKind.DEVICE, *[MemoryKind.DEVICE] * (not is_reached)]
        for kind in kinds[len(self._new_slab) :]:
            self._new_slab.append(context.allocate(size, kind))
        records, claims, *remote = self._new_slab
        assert records.host_address
        ctypes.memset(records.host_address, 0, size)
        for zeroed in claims, *remote:
            context.copy(handle, Place(zeroed, 0), Place(records, 0), size)
        context.wait(handle)
        self._new_slab = []
        self._free_slots += [
            Slot(
                Place(claims, offset),
                Place(records, offset),
                Place(records, 0),
                Place(remote[0], offset) if remote else None,
            )
            for offset in range(SLOT_BYTES, size, SLOT_BYTES)
        ]

    def _destroy_dropped(self) -> None:
        """Destroy the dropped streams that have finished. One with a fault stays, to be reported."""
        for stream in list(self.dropped):
            if stream.is_spent():
                self.dropped.remove(stream)
                self._by_handle.pop(stream.handle, None)
                self._free_slots += [stream.slot] if stream.slot else []
                stream.slot, stream.relay, stream.transient, stream.tail = None, None, True, stream.final
                stream.context.release_queue(stream.handle)
