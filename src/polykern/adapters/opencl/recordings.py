"""Graphs as command buffers.

Only from version 0.9.8 of the extension on may one be queued again while it runs, without asking. Earlier
ones are PoCL's, which replay no faster than a loop of launches, and in PoCL 3 run each command twice.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from ctypes import addressof, byref, c_void_p

from polykern.adapters.interface import Submit, Submitter
from polykern.adapters.opencl.api import CL, COMMAND_BUFFERS
from polykern.adapters.opencl.buffers import is_opaque
from polykern.adapters.opencl.driver import Driver
from polykern.adapters.opencl.hardware import Hardware
from polykern.adapters.opencl.layout import Commands
from polykern.adapters.recordings import Command, Recording
from polykern.native import routines
from polykern.native.builder import Module
from polykern.spec import OPAQUE_OFFSET_BITS, Passing

_EXTENSION = b"cl_khr_command_buffer"
_OLDEST = 9 << 12 | 8
_NAME_VERSION = struct.Struct("<I64s")


def _generate() -> Module:
    from polykern.adapters.opencl import submit

    return submit.generate_recording()


class CommandBuffer(Recording):
    def __init__(self, driver: Driver, state: Commands, replay: int) -> None:
        self._driver = driver
        self._state = state
        self.submitter = Submitter(replay, addressof(state))

    def release(self) -> None:
        self._driver.call("clReleaseCommandBufferKHR", self._state.handle)


def record(hardware: Hardware, device: int, queue: int, commands: Sequence[Command]) -> Recording | None:
    """None also if the driver refuses anything: each launch in turn then gives the proper error."""
    driver = hardware.driver
    if len(commands) < 2 or not _is_offered(hardware) or not all(map(_can_record, commands)):
        return None
    handle, status = driver.attempt("clCreateCommandBufferKHR", 1, byref(c_void_p(queue)), None)
    if status:
        return None
    state = Commands(
        device=device,
        handle=handle,
        add=driver.addresses["clCommandNDRangeKernelKHR"],
        enqueue=driver.addresses["clEnqueueCommandBufferKHR"],
    )
    code = routines.load("opencl_recording", _generate, ["record", "replay"])
    recording, add = CommandBuffer(driver, state, code["replay"]), Submit(code["record"])
    for command in commands:
        words = array("q", command.words)
        status = status or add(command.submitter.state, byref(state), words.buffer_info()[0])
    if status or driver.result("clFinalizeCommandBufferKHR", handle, slow=True):
        recording.release()
        return None
    return recording


def _is_offered(hardware: Hardware) -> bool:
    driver, question = (
        hardware.driver,
        ("clGetDeviceInfo", hardware.handle, CL.DEVICE_EXTENSIONS_WITH_VERSION),
    )
    if not COMMAND_BUFFERS.keys() <= driver.addresses.keys() or driver.result(*question, 0, None, None):
        return False
    listed = _NAME_VERSION.iter_unpack(driver.data(*question))
    return any(name.partition(b"\0")[0] == _EXTENSION and version >= _OLDEST for version, name in listed)


def _can_record(command: Command) -> bool:
    """A foreign kernel's sub-buffers last for one launch."""
    if command.plan is None:
        return False
    passed = command.plan.call.arguments if command.plan.call else ()
    pointers = (command.words[one.word] for one in passed if one.passing is Passing.POINTER)
    return not any(is_opaque(word) and word % (1 << OPAQUE_OFFSET_BITS) for word in pointers)
