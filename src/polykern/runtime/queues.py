"""Queues and events, as users see them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from polykern.errors import ArgumentTypeError, ArgumentValueError, Error

if TYPE_CHECKING:
    from polykern.runtime.devices import Device
    from polykern.runtime.streams import Stream


class Queue:
    """Work that runs in order on one device. Get one from `device.default_queue` or `device.queue()`."""

    __slots__ = ("__weakref__", "_stream")

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @property
    def device(self) -> Device:
        return self._stream.opened.device

    @property
    def native(self) -> int:
        """The driver's handle, such as a `CUstream`. It is valid while the queue lives."""
        return self._stream.handle

    def wait(self) -> None:
        """Block until the queue's work is done, and raise any fault in it."""
        try:
            self._stream.wait()
        except Error as error:
            raise error.with_traceback(None) from None

    def record(self) -> Event:
        """An event that is done when all the work queued so far is."""
        return Event(self._stream)

    def wait_for(self, event: Event) -> None:
        """Make later work wait for an event. For an event of another device, the caller waits."""
        if _checked(event).device is not self.device:
            event.wait()
        else:
            self._stream.order_after(event._marker)
            self._stream.cover(event._coverage)

    def __repr__(self) -> str:
        return f"<pk.Queue {self._stream.handle:#x} on {self.device}>"


class Event:
    """A point in a queue's work. `queue.record()` makes one."""

    __slots__ = ("_coverage", "_marker", "device")

    def __init__(self, stream: Stream) -> None:
        self.device = stream.opened.device
        self._coverage = stream.coverage(stream.launches)
        self._marker = stream.record(timed=True)

    @property
    def native(self) -> int:
        """The driver's handle, such as a `CUevent`. It is valid while the event lives."""
        return self._marker.handle

    @property
    def done(self) -> bool:
        return self.device.open().context.is_done(self._marker.handle)

    def wait(self) -> None:
        """Block until the event is done, and raise any fault in the work before it."""
        self.device.open().context.wait_event(self._marker.handle)
        for stream, launches in self._coverage.items():
            stream.release_finished()
            if fault := stream.take_fault(launches):
                raise fault

    def seconds_since(self, other: Event) -> float:
        """The device's time from another event to this one. It waits for both."""
        if _checked(other).device is not self.device:
            raise ArgumentValueError(f"events of {other.device} and {self.device} share no clock")
        other.wait()
        self.wait()
        return self.device.open().context.seconds_between(other._marker.handle, self._marker.handle)

    def __repr__(self) -> str:
        return f"<pk.Event on {self.device}>"


def _checked(event: object) -> Event:
    if not isinstance(event, Event):
        raise ArgumentTypeError(f"expected an event from queue.record(), not {type(event).__name__}")
    return event


def stream_of(queue: object) -> Stream | None:
    """The stream behind a `queue=` argument."""
    if not isinstance(queue, Queue | None):
        raise ArgumentTypeError(
            f"queue must come from device.default_queue or device.queue(), and is {type(queue).__name__}"
        )
    return queue._stream if queue else None
