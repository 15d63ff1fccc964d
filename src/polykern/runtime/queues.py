"""Queues and events, as users see them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from polykern.errors import ArgumentTypeError, ArgumentValueError, Error
from polykern.runtime import capturing

if TYPE_CHECKING:
    from polykern.runtime.devices import Device
    from polykern.runtime.graphs.graph import Graph
    from polykern.runtime.streams import Marker, Stream

Result = TypeVar("Result")


class Queue:
    """Work that runs in order on one device. Get one from `device.default_queue` or `device.queue()`."""

    __slots__ = ("__weakref__", "_stream")

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        stream.queues.add(self)
        stream.final = None

    @staticmethod
    def from_native(handle: int, device: Device | str, *, own: bool = False) -> Queue:
        """A queue over a driver's stream, which polykern destroys only with `own`.

        A borrowed one is touched only during calls that are given this queue.
        """
        from polykern.runtime import native

        return Queue(native.adopt_stream(handle, device, own))

    @property
    def device(self) -> Device:
        return self._stream.opened.device

    @property
    def native(self) -> int:
        """The driver's handle, such as a `CUstream`. It is valid while the queue lives.

        Reading it waits for pending callbacks, so that the driver has all of the queue's work.
        """
        self._stream.flush()
        return self._stream.handle

    def wait(self) -> None:
        """Block until the queue's work is done, and raise any fault in it."""
        capturing.refuse(self.device, "a wait")
        if self._stream.transient:
            self._stream.tail = self._stream.record()
        try:
            self._stream.wait()
        except Error as error:
            raise error.with_traceback(None) from None

    def record(self) -> Event:
        """An event that is done when all the work queued so far is."""
        capturing.refuse(self.device, "an event")
        coverage = self._stream.coverage(self._stream.issued)
        return Event(self._stream.record(timed=True), coverage)

    def wait_for(self, event: Event) -> None:
        """Make later work wait for an event of any device. Where no thread or driver can, the caller does."""
        capturing.refuse(self.device, "a wait for an event")
        stream, marker = self._stream, _checked(event)._marker
        if not stream.owned and (stream.opened.is_host or event.device is not self.device):
            event.wait()
            return
        if event.device is not self.device:
            stream.defer("ordering", marker.wait)
        else:
            if not stream.owned:  # Other libraries' work on it must wait too.
                marker.recorded()
            stream.order_after(marker)
        stream.cover(event._coverage)

    def call(self, function: Callable[..., object], /, *arguments: Any) -> None:
        """Queue `function(*arguments)` on the host. What it raises is raised like a fault of the queue.

        A `pk.Array` among the arguments arrives as a NumPy view, in order with its other uses.
        """
        from polykern.runtime import native

        capturing.refuse(self.device, "a callback")
        native.callback(self._stream, function, arguments)

    def native_command(
        self, function: Callable[[int], Result], *, reads: Sequence[Any] = (), writes: Sequence[Any] = ()
    ) -> Result:
        """Call `function(self.native)` now, with the device's context current, and give its result.

        The work that it queues is ordered with the other uses of these arrays, and keeps them alive.
        """
        from polykern.runtime import native

        return native.command(self._stream, function, reads, writes)

    def capture(self, *, fuse: bool = True) -> Graph:
        """`with queue.capture() as graph:` records what this thread asks of the device, and runs none."""
        from polykern.runtime.graphs.graph import Graph

        return Graph(self, fuse)

    def __repr__(self) -> str:
        return f"<pk.Queue {self._stream.handle:#x} on {self.device}>"


class Event:
    """A point in a queue's work. `queue.record()` makes one."""

    __slots__ = ("_coverage", "_marker", "device")

    def __init__(self, marker: Marker, coverage: dict[Stream, int]) -> None:
        self.device = marker.opened.device
        self._marker = marker
        self._coverage = coverage

    @staticmethod
    def from_native(handle: int, device: Device | str, *, own: bool = False) -> Event:
        """An event over a driver's event, which must outlive it. polykern destroys it only with `own`."""
        from polykern.runtime import native

        return Event(native.adopt_marker(handle, device, own), {})

    @property
    def native(self) -> int:
        """The driver's handle, such as a `CUevent`. It is valid while the event lives."""
        return self._marker.recorded()

    @property
    def done(self) -> bool:
        return self._marker.is_done()

    def wait(self) -> None:
        """Block until the event is done, and raise any fault in the work before it."""
        capturing.refuse(self.device, "a wait")
        self._marker.wait()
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
        return self.device.open().context.seconds_between(other.native, self.native)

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
