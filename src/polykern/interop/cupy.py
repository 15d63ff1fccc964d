"""CuPy's arrays, read from their attributes, which takes a tenth of the time of DLPack."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from polykern.interop import dlpack
from polykern.runtime.devices import dlpack_device
from polykern.runtime.layout import strided
from polykern.runtime.views import View

if TYPE_CHECKING:
    from polykern.runtime.devices import Device


class Reader:
    def __init__(self) -> None:
        self._current_stream = sys.modules["cupy"].cuda.get_current_stream
        self._devices: dict[int, Device] = {}

    def view_of(self, array: Any, name: str) -> View:
        """Its owner is CuPy's pointer, which keeps the allocation."""
        pointer = array.data
        if not (device := self._devices.get(index := pointer.device_id)):
            place = dlpack.device_of(array, name)
            assert place
            device = self._devices[index] = dlpack_device(*place)
        handle = dlpack.stream_handle(device.info.dlpack_type, self._current_stream(index).ptr)
        stream = device.open().streams.borrow(handle, transient=True)
        layout = strided(array.dtype, array.shape, array.strides)
        return View(layout, pointer.ptr, True, pointer, device, None, 0, stream, None, array)
