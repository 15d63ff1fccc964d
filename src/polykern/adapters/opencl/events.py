"""Events, and waits for them that Ctrl-C interrupts."""

from __future__ import annotations

import atexit
import ctypes
import os
import time
from contextlib import suppress
from ctypes import CFUNCTYPE, PYFUNCTYPE, byref, c_int32, c_int64, c_void_p

from polykern.adapters.fields import immortal
from polykern.adapters.opencl.api import CL, Status
from polykern.adapters.opencl.driver import error_of
from polykern.adapters.opencl.hardware import Hardware
from polykern.adapters.opencl.layout import Waiter
from polykern.adapters.waiting import wait_until
from polykern.errors import ArgumentValueError, DriverError, Error
from polykern.native.toolchain import Library

_POLL = c_int32, c_void_p, c_void_p, c_void_p, c_int64
_SPIN_NANOSECONDS = 1_000_000
_HOST_SPIN_NANOSECONDS = 20_000
_LONGEST_SLEEP_NANOSECONDS = 50_000_000  # A signal that another thread took is seen after this.

_libc = ctypes.CDLL(None)


class Events:
    """A GPU is polled. A device on the host's cores needs them all, and Intel's counts on the thread that
    blocks in it to do a share of the work: there, a `Waiter` blocks while the caller sleeps."""

    def __init__(self, hardware: Hardware, device: int, code: Library) -> None:
        self._driver = hardware.driver
        self._device = device
        self._run_waiter = code["run_waiter"] if hardware.runs_on_host else 0
        self._ask = PYFUNCTYPE(*_POLL)(code["poll_event"])
        # Oclgrind runs its kernels within a flush, and takes no lock: the GIL stands in.
        self._spin = self._ask if hardware.info.is_simulated else CFUNCTYPE(*_POLL)(code["poll_event"])
        self._waiters: list[Waiter] = []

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
        patience = _HOST_SPIN_NANOSECONDS if self._run_waiter else _SPIN_NANOSECONDS
        try:
            if _is_done(self._spin(self._device, queue, byref(event), patience)):
                return
            if self._run_waiter:
                self._sleep_until(event)
            wait_until(lambda: self.is_done(event.value or 0))
        except KeyboardInterrupt:
            if event:
                self._driver.call("clRetainEvent", event)
                atexit.register(self._leave_behind, event.value or 0)
            raise

    def _sleep_until(self, event: c_void_p) -> None:
        """A waiter that Ctrl-C has left in the driver is not used again."""
        try:
            waiter = self._waiters.pop()
        except IndexError:
            waiter = self._new_waiter()
        waiter.event = event
        _libc.sem_post(waiter.go)
        while True:
            deadline = divmod(time.time_ns() + _LONGEST_SLEEP_NANOSECONDS, 10**9)
            if not _libc.sem_timedwait(waiter.done, (c_int64 * 2)(*deadline)):
                break
        self._waiters.append(waiter)

    def _new_waiter(self) -> Waiter:
        waiter = immortal(Waiter(device=self._device))
        for semaphore in waiter.go, waiter.done:
            _libc.sem_init(semaphore, 0, 0)
        if failure := _libc.pthread_create(
            byref(c_void_p()), None, c_void_p(self._run_waiter), byref(waiter)
        ):
            raise DriverError(f"a thread to wait for the device did not start: {os.strerror(failure)}")
        return waiter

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
