"""PyOpenCL's arrays and buffers as arguments, and polykern's arrays as PyOpenCL's."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.interop import dlpack
from polykern.runtime import devices
from polykern.runtime.layout import contiguous, strided
from polykern.runtime.queues import stream_of
from polykern.runtime.views import View, view_over

if TYPE_CHECKING:
    from polykern.runtime.array import Array
    from polykern.runtime.queues import Queue

_BACKEND = "opencl"


def view_of(value: Any, name: str) -> View | None:
    """Describe an array, or a buffer as bytes. An array is used on its own queue, after its events."""
    library = importlib.import_module("pyopencl")
    if isinstance(value, library.MemoryObjectHolder):
        device = _owner("memory", value.int_ptr)
        return view_over(device, value.int_ptr, 0, contiguous(np.dtype(np.uint8), (value.size,)), value)
    if not isinstance(value, importlib.import_module("pyopencl.array").Array):
        return None
    memory, queue = value.base_data, value.queue
    if not isinstance(memory, library.MemoryObjectHolder) and (memory is not None or queue is None):
        raise ArgumentValueError(
            f"{name} is a PyOpenCL array that lies in no buffer: use the default allocator"
        )
    handle, layout = 0 if memory is None else memory.int_ptr, strided(value.dtype, value.shape, value.strides)
    if queue is None:
        value.finish()
        return view_over(_owner("memory", handle), handle, value.offset, layout, value)
    device = _owner("queue", queue.int_ptr)
    stream = device.open().streams.borrow(queue.int_ptr, transient=True)
    for event in value.events:
        if event.command_queue != queue:
            device.admit("event", event.int_ptr)
            stream.context.order_after(stream.handle, event.int_ptr)
    return view_over(device, handle, value.offset, layout, value, stream=stream)


def _owner(kind: Any, handle: int) -> devices.Device:
    index = devices.device(_BACKEND)._adapter.admit(kind, handle, None)
    return devices.selected(f"{_BACKEND}:{index}")


def to_pyopencl(array: Array[Any], queue: Queue | None = None) -> Any:
    """A `pyopencl.array.Array` over the same memory, which it keeps alive.

    Its queue is the one given, or the device's default, and follows the work queued for the array so far.
    """
    library, arrays = map(importlib.import_module, ("pyopencl", "pyopencl.array"))
    if not hasattr(type(array), "_polykern_view") or array.device.info.dlpack_type != dlpack.OPENCL:
        raise ArgumentTypeError(f"expected a pk.Array on an OpenCL device, not {array!r:.100}")
    chosen, block = queue if queue and stream_of(queue) else array.device.default_queue, array._block
    handle, offset = block.opened.context.export_memory(block.memory, array._offset, False)
    block.exposed = True
    arrays_used = {"writes" if array._writable else "reads": [array]}
    theirs = chosen.native_command(library.CommandQueue.from_int_ptr, **arrays_used)
    memory = library.Buffer.from_int_ptr(handle) if handle else None
    if memory is not None:
        memory.polykern_owner = array, chosen
    return arrays.Array(theirs, array.shape, array.dtype, strides=array.strides, data=memory, offset=offset)
