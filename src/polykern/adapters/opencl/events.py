"""Events, and waits for them that Ctrl-C interrupts."""

from __future__ import annotations

import atexit
import ctypes
import time
from contextlib import suppress
from ctypes import CFUNCTYPE, PYFUNCTYPE, byref, c_int32, c_int64, c_void_p

from polykern.adapters.fields import immortal
from polykern.adapters.opencl.api import CL, Status
from polykern.adapters.opencl.driver import error_of
from polykern.adapters.opencl.hardware import Hardware
from polykern.adapters.waiting import wait_until
from polykern.errors import ArgumentValueError, DriverError, Error
from polykern.native.toolchain import Library

_POLL = c_int32, c_void_p, c_void_p, c_void_p, c_int64
_SPIN_NANOSECONDS = 1_000_000
_LONGEST_SLEEP_NANOSECONDS = 50_000_000  # A signal that another thread took is seen after this.
_Semaphore = c_int64 * 8  # room for any C library's `sem_t`

_libc = ctypes.CDLL(None)


class Events:
    """A device that runs on the host's cores needs them all, so a wait sleeps until its callback."""

    def __init__(self, hardware: Hardware, device: int, code: Library) -> None:
        self._driver = hardware.driver
        self._device = device
        self._wake = code["wake"] if hardware.runs_on_host else 0
        self._ask = PYFUNCTYPE(*_POLL)(code["poll_event"])
        # Oclgrind runs its kernels within a flush, and takes no lock: the GIL stands in.
        self._spin = self._ask if hardware.info.is_simulated else CFUNCTYPE(*_POLL)(code["poll_event"])
        self._semaphores: list[ctypes.Array[c_int64]] = []

    def record(self, queue: int) -> int:
        event = c_void_p()
        self._driver.call("clEnqueueMarkerWithWaitList", queue, 0, None, byref(event))
        self._driver.call("clFlush", queue)  # Until then it need never be done.
        return event.value or 0

    def is_done(self, event: int) -> bool:
        return _is_done(self._ask(self._device, None, byref(c_void_p(event)), 0))

    def wait(self, event: int) -> None:
        self._wait(None, c_void_p(event))

    def wait_for_queue(self, queue: int) -> None:
        event = c_void_p()
        try:
            self._wait(queue, event)
        finally:
            if event:
                self._driver.call("clReleaseEvent", event)

    def _wait(self, queue: int | None, event: c_void_p) -> None:
        if not _is_done(
            self._spin(self._device, queue, byref(event), 0 if self._wake else _SPIN_NANOSECONDS)
        ):
            handle = event.value or 0
            if self._wake:
                self._sleep_until(handle)
            else:
                wait_until(lambda: self.is_done(handle))

    def _sleep_until(self, event: int) -> None:
        """A semaphore outlives its wait, since the callback may come later. That wakes the next early."""
        try:
            semaphore = self._semaphores.pop()
        except IndexError:
            _libc.sem_init(semaphore := immortal(_Semaphore()), 0, 0)
        try:
            self._driver.call("clSetEventCallback", event, CL.COMPLETE, self._wake, semaphore)
            while True:
                deadline = divmod(time.time_ns() + _LONGEST_SLEEP_NANOSECONDS, 10**9)
                _libc.sem_timedwait(semaphore, (c_int64 * 2)(*deadline))
                if self.is_done(event):
                    return
        except KeyboardInterrupt:
            self._driver.call("clRetainEvent", event)
            atexit.register(self._leave_behind, event)
            raise
        finally:
            self._semaphores.append(semaphore)

    def _leave_behind(self, event: int) -> None:
        """A driver's handler for exit may wait for its kernels. End before it, if the user gave up on one."""
        with suppress(Error):
            self._driver.check_process()
            if not self.is_done(event) and hasattr(_libc, "on_exit"):
                _libc.on_exit(_libc._exit, None)  # It runs once Python has finished, and is given the status.

    def seconds_between(self, start: int, end: int) -> float:
        return (self._nanoseconds(end) - self._nanoseconds(start)) / 1e9

    def _nanoseconds(self, event: int) -> int:
        try:
            return self._driver.number("clGetEventProfilingInfo", event, CL.PROFILING_COMMAND_END)
        except DriverError as error:
            if Status.PROFILING_INFO_NOT_AVAILABLE.name not in str(error):
                raise
            raise ArgumentValueError(
                "an event has no time, because its queue was made without CL_QUEUE_PROFILING_ENABLE"
            ) from None


def _is_done(state: int) -> bool:
    if state < 0:
        raise error_of(state, "queued work failed")
    return state == CL.COMPLETE
