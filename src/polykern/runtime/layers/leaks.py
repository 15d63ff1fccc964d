"""The leak report."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from polykern.runtime import streams
from polykern.runtime.layers import text
from polykern.runtime.layers.stack import Call, Layer
from polykern.runtime.queues import Queue

if TYPE_CHECKING:
    from polykern.runtime.devices import OpenDevice
    from polykern.runtime.pool import Pool

_MAKES = {"allocate": "memory", "make_queue": "queue", "record": "event"}
_RELEASES = {"free": "memory", "release_queue": "queue", "release_event": "event"}

_usual_limits: dict[Pool, tuple[int, set[Leaks]]] = {}  # of the pools that are off, and for whom


class Leak(NamedTuple):
    """What one line made that is still alive."""

    kind: str  # "device memory", "host memory", "shared memory", "queue" or "event"
    device: str
    file: str
    line: int
    objects: int
    nbytes: int


class Leaks(Layer):
    """Finds the memory, queues and events that are made while it is on, and are still alive at its end.

    It turns the pools off, so that each allocation and its release reach the adapter.
    """

    operations = frozenset({*_MAKES, *_RELEASES})

    def __init__(self, *, show: bool = True) -> None:
        self.leaks: list[Leak] = []  # once it is off; the largest first
        self._show = show
        self._alive: dict[tuple[OpenDevice | None, str, int], Leak] = {}

    def attach(self, opened: OpenDevice) -> None:
        for pool in opened.pools.values():
            _usual_limits.setdefault(pool, (pool.limit, set()))[1].add(self)
            pool.limit = 0
            pool.shrink(0)

    @contextmanager
    def around(self, call: Call) -> Iterator[None]:
        if what := _RELEASES.get(call.operation):
            named = call.arguments[what]
            self._alive.pop((call.opened, what, getattr(named, "handle", named)), None)
        yield
        if (what := _MAKES.get(call.operation)) and _is_users(call):
            kind = f"{call.arguments['kind'].name.lower()} memory" if what == "memory" else what
            leak = Leak(kind, str(call.device), *text.user_site(), 1, call.arguments.get("nbytes", 0))
            self._alive[call.opened, what, getattr(call.result, "handle", call.result)] = leak

    def settle(self, opened: OpenDevice) -> None:
        """Let go of all that only queued work or garbage holds, and of queues that only the runtime does."""
        for stream in opened.streams.all():
            stream.drain()
        gc.collect()
        held = {queue._stream for queue in gc.get_objects() if type(queue) is Queue}
        for stream in set(opened.streams.all()) - held:
            self._alive.pop((opened, "queue", stream.handle), None)

    def finish(self) -> None:
        for pool, (limit, layers) in list(_usual_limits.items()):
            layers.discard(self)
            if not layers:
                pool.limit = limit
                del _usual_limits[pool]
        totals: dict[tuple[object, ...], Leak] = {}
        while self._alive:
            _, leak = self._alive.popitem()
            if known := totals.get(leak[:4]):
                leak = leak._replace(objects=known.objects + 1, nbytes=known.nbytes + leak.nbytes)
            totals[leak[:4]] = leak
        self.leaks = sorted(totals.values(), key=lambda leak: (-leak.nbytes, -leak.objects, leak))
        if self._show:
            print(self, file=sys.stderr)

    def __str__(self) -> str:
        if not self.leaks:
            return "polykern: no memory, queue or event is left alive"
        rows = [
            (f"{leak.file}:{leak.line}", leak.kind, leak.device, f"{leak.objects:,}", f"{leak.nbytes:,}")
            for leak in self.leaks
        ]
        return "polykern: still alive\n" + text.table(
            [("made at", "what", "device", "count", "bytes"), *rows], 3
        )


def _is_users(call: Call) -> bool:
    """The runtime keeps events for ordering and memory for fault records, and those are not the user's."""
    if call.operation == "allocate":
        return all(frame.f_globals is not vars(streams) for frame in text.frames())
    return bool(call.arguments.get("timed", True))
