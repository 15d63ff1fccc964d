"""The devices of all platforms, and the context that each is opened in."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_int64, c_void_p
from functools import partial
from typing import Literal

from polykern.adapters.interface import Adapter, Context, DeviceInfo
from polykern.adapters.opencl import hardware, platforms
from polykern.adapters.opencl.api import CL, EXTENSIONS, Status
from polykern.adapters.opencl.driver import Driver, error_of
from polykern.adapters.opencl.hardware import Hardware, Scheme
from polykern.errors import ArgumentValueError, DriverError
from polykern.spec import DeviceType

_CONTEXT_OF = {
    "queue": ("clGetCommandQueueInfo", CL.QUEUE_CONTEXT),
    "event": ("clGetEventInfo", CL.EVENT_CONTEXT),
    "memory": ("clGetMemObjectInfo", CL.MEM_CONTEXT),
}


class OpenClAdapter(Adapter):
    """GPUs come first, and otherwise devices are in the loader's order."""

    def __init__(self) -> None:
        self._found: list[Hardware] = []
        self._passed_over: list[str] = []
        self._contexts: dict[int, int] = {}  # by the device's index

    def devices(self) -> Sequence[DeviceInfo]:
        wanted, driver = hardware.wanted_scheme(), platforms.load()
        self._found, self._passed_over = [], []
        for platform in platforms.find(driver):
            try:
                self._add_platform(driver, platform, wanted)
            except DriverError as error:
                self._passed_over.append(str(error))
        if not self._found:
            raise DriverError("; ".join(self.problems()) or "no OpenCL driver is registered with the loader")
        self._found.sort(key=lambda found: found.info.type is not DeviceType.GPU)
        return [found.info for found in self._found]

    def _add_platform(self, driver: Driver, platform: int, wanted: Scheme | None) -> None:
        text = partial(driver.text, "clGetPlatformInfo", platform)
        name = f"the platform {text(CL.PLATFORM_NAME)!r}"
        hardware.version_of(text(CL.PLATFORM_VERSION), name)
        ask = partial(driver.result, "clGetDeviceIDs", platform, CL.DEVICE_TYPE_ALL, slow=True)
        if not (handles := platforms.listed(ask, f"the devices of {name}")):
            raise DriverError(f"{name} finds no device")
        driver = driver.extended(platform, EXTENSIONS)
        for handle in handles:
            try:
                self._found.append(hardware.describe(driver, platform, handle, wanted))
            except DriverError as error:
                self._passed_over.append(f"on {name}, {error}")

    def problems(self) -> Sequence[str]:
        return [*self._passed_over, *platforms.problems()]

    def open(self, index: int) -> Context:
        from polykern.adapters.opencl.context import OpenClContext

        found = self._found[index]
        if index not in self._contexts:
            self._contexts.setdefault(index, _new_context(found))
        return OpenClContext(found, self._contexts[index])

    def admit(self, kind: Literal["queue", "event", "memory"], handle: int, index: int | None) -> int:
        """A device that has no context yet takes the object's, so a program can keep its own."""
        if not handle:
            raise ArgumentValueError(f"the handle of an OpenCL {kind} cannot be null")
        driver = self._found[0].driver
        symbol, what = _CONTEXT_OF[kind]
        context = driver.number(symbol, handle, what)
        handles = driver.numbers("clGetContextInfo", context, CL.CONTEXT_DEVICES)
        if kind == "queue":
            handles = [driver.number(symbol, handle, CL.QUEUE_DEVICE)]
            if driver.number(symbol, handle, CL.QUEUE_PROPERTIES) & CL.QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE:
                raise ArgumentValueError("that OpenCL queue is out of order: polykern needs one in order")
        able = [n for n, found in enumerate(self._found) if found.handle in handles and index in (n, None)]
        if not able:
            names = ", ".join(driver.text("clGetDeviceInfo", each, CL.DEVICE_NAME) for each in handles)
            known = "none of polykern's devices" if index is None else f"not opencl:{index}"
            raise ArgumentValueError(f"that OpenCL {kind} belongs to {names}, which is {known}")
        index = min(able, key=lambda n: (self._contexts.get(n) != context, n in self._contexts))
        if index not in self._contexts:
            driver.call("clRetainContext", context)
        if self._contexts.setdefault(index, context) != context:
            raise ArgumentValueError(
                f"that OpenCL {kind} is not of the context in which opencl:{index} is open: "
                "make it in device.native, or give polykern an object of that context first"
            )
        if kind == "event" and (queue := driver.number(symbol, handle, CL.EVENT_COMMAND_QUEUE)):
            driver.call("clFlush", queue)  # Until then it need never be done.
        return index


def _new_context(found: Hardware) -> int:
    """A loader may refuse to hear of a platform that it did not find itself, and then need not."""
    create = partial(found.driver.attempt, "clCreateContext", slow=True)
    device = 1, byref(c_void_p(found.handle)), None, None
    context, status = create((c_int64 * 3)(CL.CONTEXT_PLATFORM, found.platform, 0), *device)
    if status == Status.INVALID_PLATFORM:
        context, status = create(None, *device)
    if status:
        raise error_of(status, f"{found.info.name} cannot be opened")
    return context
