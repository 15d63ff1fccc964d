"""Turns operations into spans of time: the host's for every call, and the device's for what is queued."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.errors import Error
from polykern.interop import pytorch
from polykern.runtime.layers import text
from polykern.runtime.layers.stack import OPERATIONS, Call, Layer, bare, is_interrupted

if TYPE_CHECKING:
    from polykern.runtime.devices import OpenDevice

_MOST_PENDING = 1024  # for each device; beyond it the host waits, as it does for a driver's full queue
_ANCHOR_SECONDS = 1.0  # Drivers give intervals in single precision, and the two clocks drift.
_QUEUED = {"launch", "copy"}
_KINDS = {
    "launch": "kernel",
    "copy": "copy",
    "host_copy": "copy",
    "read_source": "compile",
    "compile": "compile",
    "load": "compile",
}


class Span(NamedTuple):
    """Something that took time. `start` is on the clock of `time.perf_counter`."""

    kind: str  # "kernel", "copy", "compile", or "call" for the host's side of anything else
    name: str
    device: str  # empty if none is involved
    queue: int | None  # set if the device ran it; otherwise the calling thread did
    start: float
    seconds: float
    details: dict[str, Any]


class _Event:
    """A timed event that no layer sees."""

    def __init__(self, opened: OpenDevice, queue: int) -> None:
        self.opened: OpenDevice | None = None
        self.handle = bare(opened).record(queue, True)
        self.opened = opened

    def __del__(self) -> None:
        if self.opened and not self.opened.abandoned:
            with suppress(Error):
                bare(self.opened).release_event(self.handle)


class _Pending(NamedTuple):
    span: Span  # its start is the host's time at the anchor
    anchor: _Event
    start: _Event
    end: _Event


class _Clock:
    """One device's spans that have not ended. Now and then an event on an idle queue ties it to the host."""

    def __init__(self, opened: OpenDevice) -> None:
        self.opened = opened
        self.pending: deque[_Pending] = deque()
        self._anchor: tuple[_Event, float] | None = None

    def anchor(self) -> tuple[_Event, float]:
        if not self._anchor or time.perf_counter() - self._anchor[1] > _ANCHOR_SECONDS:
            context = bare(self.opened)
            queue = context.make_queue()
            try:
                event = _Event(self.opened, queue)
                context.wait_event(event.handle)
                self._anchor = event, time.perf_counter()
            finally:
                context.release_queue(queue)
        return self._anchor

    def ended(self, most_pending: int) -> Iterator[Span]:
        """It takes no lock: finalizers and host callbacks launch and copy too."""
        context = bare(self.opened)
        with suppress(IndexError):
            while len(self.pending) > most_pending or context.is_done(self.pending[0].end.handle):
                span, anchor, start, end = self.pending.popleft()
                context.wait_event(end.handle)
                yield span._replace(
                    start=span.start + context.seconds_between(anchor.handle, start.handle),
                    seconds=context.seconds_between(start.handle, end.handle),
                )


def _describe(call: Call) -> Span:
    kind, name = _KINDS.get(call.operation, "call"), call.kernel or call.operation
    details = {key: call.arguments[key] for key in ("nbytes",) if key in call.arguments}
    if kind == "kernel":
        details["global_size"] = text.global_size(call)
    elif kind == "copy":
        name = text.direction(call)
    elif kind == "compile":
        details["step"] = call.operation
    return Span(kind, name, str(call.device or ""), None, 0.0, 0.0, details)


class Timing(Layer):
    """A layer that is given spans, on any thread. Those of queued work come some time after it ends."""

    operations = OPERATIONS - {"is_done", "release_event", "seconds_between"}
    innermost = True

    def __init__(self) -> None:
        self._clocks: dict[OpenDevice, _Clock] = {}
        self._ended: deque[Span] = deque()
        self._adding = threading.Lock()

    def add(self, span: Span) -> None:
        """Called for one span at a time."""

    def _deliver(self, span: Span) -> None:
        """It never waits: a finalizer that interrupts `add` may itself be waiting for this thread."""
        self._ended.append(span)
        while self._ended and self._adding.acquire(blocking=False):
            try:
                self._add_ended()
            finally:
                self._adding.release()

    def _add_ended(self) -> None:
        while self._ended:
            self.add(self._ended.popleft())

    def around(self, call: Call) -> Any:
        span = _describe(call)
        if call.operation not in _QUEUED or not call.opened:
            return self._on_host(span)
        queue = call.arguments["queue"]
        if call.opened.is_host:  # The calling thread does the work of its default queue.
            return self._on_host(
                span._replace(queue=queue if queue != call.opened.streams.default.handle else None)
            )
        if pytorch.is_capturing():
            return self._on_host(span._replace(kind="call", name=f"capture {span.name}"))
        clock = self._clocks.get(call.opened) or self._clocks.setdefault(call.opened, _Clock(call.opened))
        return self._on_device(span._replace(queue=queue), clock)

    @contextmanager
    def _on_host(self, span: Span) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._deliver(span._replace(start=start, seconds=time.perf_counter() - start))

    @contextmanager
    def _on_device(self, span: Span, clock: _Clock) -> Iterator[None]:
        assert span.queue is not None
        anchor, anchored = clock.anchor()
        with self._on_host(span._replace(kind="call", name=f"queue {span.name}", queue=None)):
            start = _Event(clock.opened, span.queue)
            yield
            # The work is queued, and the runtime must learn that. A lost device shows at the next wait.
            with suppress(Error):
                end = _Event(clock.opened, span.queue)
                clock.pending.append(_Pending(span._replace(start=anchored), anchor, start, end))
        self._collect(clock, _MOST_PENDING)

    def _collect(self, clock: _Clock, most_pending: int) -> None:
        with suppress(Error):
            for span in clock.ended(most_pending):
                self._deliver(span)

    def finish(self) -> None:
        try:
            while self._clocks:
                opened, clock = self._clocks.popitem()
                if not opened.abandoned:
                    self._collect(clock, _MOST_PENDING if is_interrupted() else 0)
        finally:
            with self._adding:
                self._add_ended()
