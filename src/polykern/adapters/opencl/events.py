"""Events, and waits for them that Ctrl-C interrupts."""

from __future__ import annotations

import atexit
import ctypes
import time
from contextlib import suppress
from ctypes import byref, c_int32, c_int64, c_void_p

from polykern.adapters.fields import immortal
from polykern.adapters.opencl.api import CL, Status
from polykern.adapters.opencl.driver import error_of
from polykern.adapters.opencl.hardware import Hardware
from polykern.adapters.waiting import wait_until
from polykern.errors import ArgumentValueError, DriverError, Error

_LONGEST_SLEEP_NANOSECONDS = 50_000_000  # A signal that another thread took is seen after this.
_Semaphore = c_int64 * 8  # room for any C library's `sem_t`

_libc = ctypes.CDLL(None)


class Events:
    """A device that runs on the host's cores needs them all, so a wait sleeps until its callback."""

    def __init__(self, hardware: Hardware, wake: int) -> None:
        self._driver = hardware.driver
        self._wake = wake if hardware.runs_on_host else 0
        self._semaphores: list[ctypes.Array[c_int64]] = []

    def record(self, queue: int) -> int:
        event = c_void_p()
        self._driver.call("clEnqueueMarkerWithWaitList", queue, 0, None, byref(event))
        self._driver.call("clFlush", queue)  # Until then it need never be done.
        return event.value or 0

    def is_done(self, event: int) -> bool:
        status = c_int32(
            self._driver.number("clGetEventInfo", event, CL.EVENT_COMMAND_EXECUTION_STATUS)
        ).value
        if status > CL.COMPLETE:
            return False
        # Only a wait is sure to show the host what the work wrote.
        if status := status or self._driver.result("clWaitForEvents", 1, byref(c_void_p(event))):
            raise error_of(status, "queued work failed")
        return True

    def wait(self, event: int) -> None:
        if not self._wake:
            wait_until(lambda: self.is_done(event))
        elif not self.is_done(event):
            self._sleep_until(event)

    def wait_for_queue(self, queue: int) -> None:
        event = self.record(queue)
        try:
            self.wait(event)
        finally:
            self._driver.call("clReleaseEvent", event)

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
