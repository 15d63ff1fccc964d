"""Brings a stream's fault record to the host, on a device whose kernels cannot reach the host's memory.

A launch queues nothing more. The next wait or event queues a copy of the record, if a launch since the last
one can have faulted. Each copy has its own place to land, so the host never reads one that is under way.
"""

from __future__ import annotations

import ctypes
from collections import deque
from typing import NamedTuple

from polykern.adapters.interface import Place
from polykern.runtime.streams import FaultRecord, Marker, Stream
from polykern.spec import MemoryKind, Record

_LANDINGS_PER_SLAB = 64


class _Copy(NamedTuple):
    landing: Place
    done: Marker
    resets: int  # of the record, before this was queued


class Relay:
    """One stream's. It does not hold the stream, which would then outlive its last user."""

    def __init__(self, remote: Place, address: int, nbytes: int) -> None:
        """`address` is that of the host's record, which the launcher reads."""
        self._remote = remote
        self._address = address
        self._nbytes = nbytes
        self._copies: deque[_Copy] = deque()
        self._covered = self._resets = 0

    def fetch(self, stream: Stream, checked: int) -> None:
        """Queue a copy, unless one already follows so many launches that can fault."""
        if checked <= self._covered:
            return
        self.deliver(stream)
        context, resets, landing = stream.context, self._resets, self._landing(stream)
        context.copy(stream.handle, landing, self._remote, self._nbytes)
        self._copies.append(
            _Copy(landing, Marker(stream.opened, context.record(stream.handle, False)), resets)
        )
        self._covered = max(self._covered, checked)

    def deliver(self, stream: Stream) -> None:
        """Fill the host's record from the first finished copy that shows a fault."""
        if not self._copies:
            return
        streams = stream.opened.streams
        with streams.lock:
            # Threads may have listed theirs out of order, and a finalizer may come here at any point.
            for copy in [copy for copy in self._copies.copy() if copy.done.is_done()]:
                if copy in self._copies:
                    self._copies.remove(copy)
                    assert copy.landing.memory and copy.landing.memory.host_address
                    landed = copy.landing.memory.host_address + copy.landing.offset
                    if copy.resets == self._resets and FaultRecord.from_address(landed)[Record.SITE]:
                        ctypes.memmove(self._address, landed, self._nbytes)
                    streams.landings.append(copy.landing)

    def reset(self, stream: Stream, handle: int, zeros: Place) -> None:
        """Clear the device's record. The copies that are under way show the fault that was just taken."""
        stream.context.copy(handle, self._remote, zeros, 8)
        self._resets += 1

    def _landing(self, stream: Stream) -> Place:
        landings = stream.opened.streams.landings
        try:
            return landings.pop()
        except IndexError:
            slab = stream.context.allocate(self._nbytes * _LANDINGS_PER_SLAB, MemoryKind.HOST)
            landings += [Place(slab, n * self._nbytes) for n in range(1, _LANDINGS_PER_SLAB)]
            return Place(slab, 0)
