"""Native handles that come in, and commands of the user's own: on the driver's queue, or on the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from polykern.adapters.interface import Memory
from polykern.errors import ArgumentTypeError, ArgumentValueError, Error
from polykern.interop import dlpack
from polykern.runtime import backlog, capturing, creation, ordering
from polykern.runtime.array import Array
from polykern.runtime.layout import contiguous, integers, strided
from polykern.runtime.queues import Queue, stream_of
from polykern.runtime.streams import Marker
from polykern.runtime.views import View, view_of, view_over
from polykern.spec import Feature, MemoryKind

if TYPE_CHECKING:
    from polykern.runtime.devices import Device, OpenDevice
    from polykern.runtime.streams import Stream

Result = TypeVar("Result")


def _handle(value: Any, what: str, bits: int = 63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ArgumentTypeError(f"{what} must be an integer, not {type(value).__name__}")
    if not 0 <= number < 2**bits:
        raise ArgumentValueError(f"{what} cannot be {number}")
    return number


def _with_handles(device: Device | str, kind: Literal["queue", "event"], handle: int) -> OpenDevice:
    found = creation.device_of(device)
    if Feature.NATIVE_HANDLES not in found.info.features:
        raise ArgumentValueError(f"{found} has no native queues or events")
    found.admit(kind, handle)
    return found.open()


def adopt_stream(handle: int, device: Device | str, own: bool) -> Stream:
    opened = _with_handles(device, "queue", handle := _handle(handle, "a queue's handle"))
    handle = dlpack.stream_handle(opened.device.info.dlpack_type, handle)
    return opened.streams.take_over(handle) if own else opened.streams.borrow(handle, transient=True)


def adopt_marker(handle: int, device: Device | str, own: bool) -> Marker:
    if not (handle := _handle(handle, "an event's handle")):
        raise ArgumentValueError("an event's handle cannot be null")
    return Marker(_with_handles(device, "event", handle), handle, owned=own)


class _Allocation:
    """Frees device memory that the user gave away. It is held until the work on that memory is done."""

    def __init__(self, opened: OpenDevice, memory: Memory) -> None:
        self.opened, self.memory = opened, memory

    def __del__(self) -> None:
        if not self.opened.abandoned:
            with suppress(Error):
                self.opened.context.free(self.memory, MemoryKind.DEVICE)


def adopt_array(
    address: int,
    shape: Any,
    dtype: Any,
    device: Device | str,
    strides: Any,
    owner: object,
    own: bool,
    writable: bool,
    queue: Queue | None,
) -> Array[Any]:
    home, stream, address = creation.device_of(device), stream_of(queue), _handle(address, "the address", 64)
    layout = contiguous(creation.dtype_of(dtype), creation.shape_of(shape))
    if strides is not None:
        if len(steps := integers(strides, "strides")) != len(layout.shape):
            raise ArgumentValueError(f"strides {steps} do not match shape {layout.shape}")
        layout = strided(layout.dtype, layout.shape, steps)
    if layout.size and address + layout.low <= 0:
        raise ArgumentValueError("an array with elements cannot lie at a null address")
    if own and home.info.is_host:
        raise ArgumentValueError("host memory has no one way to be freed: pass an owner= that frees it")
    view = view_over(home, address, 0, layout, owner, writable, stream)
    if view.address >= 2**63:  # The adapter of a device with such addresses makes their words negative.
        raise ArgumentValueError(f"the address cannot be {address}")
    ordering.common_device([("the array", view)], stream)
    array = creation.borrow(view, home)
    if own:  # Only now, so that a refusal leaves the memory with the caller.
        creation.keep_with(array, (view.owner, _Allocation(home.open(), Memory(address + layout.low, None))))
    return array


def _check_callable(function: object) -> None:
    if not callable(function):
        raise ArgumentTypeError(f"expected a function, not {type(function).__name__}")


def _views(stream: Stream, arrays: Iterable[Any], what: str) -> list[View]:
    if not isinstance(arrays, list | tuple):
        raise ArgumentTypeError(f"{what} must be a list or tuple of arrays, not {type(arrays).__name__}")
    views = []
    for position, array in enumerate(arrays):
        view = view_of(array, name := f"{what}[{position}]")
        if view is None:
            raise ArgumentTypeError(f"{name} must be an array, not {type(array).__name__}")
        ordering.common_device([(name, view)], stream)
        if view.device is None and not stream.opened.is_host:
            raise ArgumentValueError(f"{name} is on the host: move it with pk.asarray(x, device=...)")
        if what == "writes" and not view.writable:
            raise ArgumentValueError(f"{name} is read-only")
        views.append(view)
    return views


def command(
    stream: Stream, function: Callable[[int], Result], reads: Iterable[Any], writes: Iterable[Any]
) -> Result:
    """Call a function now, on this thread, to put work on the driver's queue."""
    _check_callable(function)
    read, written = _views(stream, reads, "reads"), _views(stream, writes, "writes")
    if capture := capturing.on(stream.opened.device):
        return cast(Result, capture.add_native(stream, function, read, written))
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            with stream.context.current(), backlog.native_command():
                results.append(function(stream.handle))
        except BaseException as error:  # It may have queued work first, which must be followed all the same.
            errors.append(error)

    ordering.enqueue(stream, read, written, run, now=True)
    if errors:
        raise errors.pop()
    return results[0]


def callback(stream: Stream, function: Callable[..., object], arguments: Sequence[Any]) -> None:
    """Have the host call a function in the stream's order, with NumPy views for polykern's arrays."""
    _check_callable(function)
    views = {n: value._polykern_view() for n, value in enumerate(arguments) if isinstance(value, Array)}
    for position, view in views.items():
        ordering.common_device([(name := f"argument {position}", view)], stream)
        if view.block and view.block.memory.host_address is None:
            raise ArgumentValueError(
                f"{name} is in device memory: a callback needs 'host' or 'shared' memory"
            )
    values = [views[n].numpy() if n in views else value for n, value in enumerate(arguments)]
    ordering.enqueue_callback(stream, list(views.values()), lambda: function(*values))
