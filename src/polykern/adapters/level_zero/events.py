"""Events. They come from pools, and each is reset for reuse once nothing on the device refers to it."""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from ctypes import c_uint64, c_void_p, sizeof

from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import Ze
from polykern.adapters.level_zero.devices import Device
from polykern.adapters.level_zero.loader import Loader
from polykern.errors import ArgumentValueError

POOL_EVENTS = 64


class Events:
    """Those of one context. Finalizers call it at any point, so it takes no lock: each step is atomic."""

    def __init__(self, loader: Loader, device: Device, context: int) -> None:
        self._loader, self._device, self._context = loader, device, context
        self._stamps: dict[int, int] = {}  # for each event of ours, where the device writes its time
        self._recorded: dict[int, float] = {}  # for each timed one, when the host queued it
        self._awaited: dict[int, int] = {}  # for each witness, the event that its list waits for
        self._free: deque[int] = deque()
        self._retired: deque[int] = deque()

    def record(self, queue: int, timed: bool) -> int:
        event = self.take()
        if timed:
            self._recorded[event] = time.monotonic()
            self._signal("zeCommandListAppendWriteGlobalTimestamp", event, (queue, self._stamps[event]))
        else:
            self._signal("zeCommandListAppendBarrier", event, (queue,))
        return event

    def order_after(self, queue: int, event: int) -> None:
        """The barrier signals a witness, which tells when the list no longer needs the event."""
        if not self.is_done(event):
            self._awaited[witness := self.take()] = event
            self._signal("zeCommandListAppendBarrier", witness, (queue,), c_void_p(event))
            self._retired.appendleft(witness)

    def release(self, event: int) -> None:
        self._retired.append(event)
        if event not in self._stamps:  # Its pool is the user's, who may want to destroy that.
            self._sweep()

    def is_done(self, event: int) -> bool:
        return self._loader.is_ready("zeEventQueryStatus", event)

    def seconds_between(self, start: int, end: int) -> float:
        """The device's counter wraps, on some GPUs within the hour. The host's clock tells how often."""
        if start not in self._recorded or end not in self._recorded:
            raise ArgumentValueError("on Level Zero, only the events of queue.record() tell the time")
        properties = self._device.properties
        rate, period = int(properties.timerResolution), 1 << int(properties.timestampValidBits)
        first, last = (c_uint64.from_address(self._stamps[event]).value for event in (start, end))
        expected = round((self._recorded[end] - self._recorded[start]) * rate)
        return (expected + (last - first - expected + period // 2) % period - period // 2) / rate

    def _signal(
        self, symbol: str, event: int, arguments: tuple[int, ...], after: c_void_p | None = None
    ) -> None:
        if status := self._loader.status(symbol, *arguments, event, int(after is not None), after):
            self.recycle(event)
            raise self._loader.error(status, f"{symbol} failed")

    def recycle(self, event: int) -> None:
        """Take back an event that nothing will signal."""
        self._recorded.pop(event, None)
        self._awaited.pop(event, None)
        self._free.append(event)

    def take(self) -> int:
        """An event that is not signalled."""
        while True:
            with suppress(IndexError):
                return self._free.pop()
            self._sweep()
            # Enough to pay for the next sweep, however far the host runs ahead of the device.
            while len(self._free) <= len(self._retired) // 2:
                self._add_pool()

    def _sweep(self) -> None:
        """Reset the released events that are signalled and that no list still waits for."""
        batch = []
        with suppress(IndexError):
            for _ in range(len(self._retired)):
                batch.append(self._retired.popleft())
        try:
            done = [event for event in batch if self.is_done(event)]
        except BaseException:
            self._retired += batch
            raise
        for witness in done:
            self._awaited.pop(witness, None)
        unused = set(done) - set(self._awaited.copy().values())
        self._retired += [event for event in batch if event not in unused]
        for event in unused:
            if event in self._stamps:
                self._loader.call("zeEventHostReset", event)
                self.recycle(event)
            else:
                self._loader.call("zeEventDestroy", event)

    def _add_pool(self) -> None:
        loader, context, step = self._loader, self._context, sizeof(c_uint64)
        wanted = s.EventPoolDesc(flags=Ze.EVENT_POOL_FLAG_HOST_VISIBLE, count=POOL_EVENTS)
        pool = loader.create("zeEventPoolCreate", context, wanted, 1, c_void_p(self._device.handle))
        stamps = loader.create("zeMemAllocHost", context, s.HostMemAllocDesc(), POOL_EVENTS * step, step)
        for index in range(POOL_EVENTS):
            scopes = s.EventDesc(
                index=index, signal=Ze.EVENT_SCOPE_FLAG_HOST, wait=Ze.EVENT_SCOPE_FLAG_DEVICE
            )
            self._stamps[event := loader.create("zeEventCreate", pool, scopes)] = stamps + index * step
            self._free.append(event)
