"""The mock backend: two asynchronous devices over host memory, which run native_cpu's images.

A command runs only when something waits for it, and memory that is new or freed is scribbled over, so a
missing ordering or a short lifetime gives a wrong result every time.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from polykern.adapters.interface import Adapter, Context, DeviceInfo, Image, Memory, Place, Submit, Submitter
from polykern.adapters.native_cpu.adapter import CpuAdapter
from polykern.compiler.plan import Plan
from polykern.errors import DriverError, OutOfMemoryError
from polykern.spec import DeviceType, Feature, MemoryKind

MEMORY_BYTES = 1 << 30
_DLPACK_TYPE = 1000  # no real device's, so that neither's arrays are taken for the other's
_NO_SUCH_QUEUE = 1

Commands = deque[Callable[[], object]]


class MockContext(Context):
    def __init__(self, memory_bytes: int) -> None:
        self.host = CpuAdapter().open(0)
        self.memory_bytes = memory_bytes
        self.lock = threading.RLock()
        self.numbers = itertools.count(16)
        self.queues: dict[int, Commands] = {0: deque()}
        self.events: dict[int, tuple[Commands, list[int]]] = {}  # the list holds the time, once it is done
        self.sizes: dict[int, int] = {}
        self.programs: dict[int, Any] = {}
        self.copied_bytes = 0
        self.prefetched: list[tuple[int, int, bool]] = []
        self.status = 0  # what submit returns

    def put(self, queue: int, command: Callable[[], object]) -> None:
        self.queues[queue].append(command)

    def run(self, commands: Commands, until: Sequence[int] = ()) -> None:
        with self.lock:
            while commands and not until:
                commands.popleft()()

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        if sum(self.sizes.values()) + nbytes > self.memory_bytes:
            raise OutOfMemoryError(f"the mock device has no memory for {nbytes:,} bytes")
        address = self.host.allocate(nbytes, kind).handle
        self.sizes[address] = nbytes
        ctypes.memset(address, 0xA5, nbytes)
        return Memory(address, None if kind is MemoryKind.DEVICE else address)

    def free(self, memory: Memory, kind: MemoryKind) -> None:
        ctypes.memset(memory.handle, 0x5A, self.sizes.pop(memory.handle))
        self.host.free(memory, kind)

    def copy(self, queue: int, destination: Place, source: Place, nbytes: int) -> None:
        self.copied_bytes += nbytes
        self.put(queue, lambda: ctypes.memmove(destination.address, source.address, nbytes))

    def prefetch(self, queue: int, place: Place, nbytes: int, to_host: bool) -> None:
        self.put(queue, lambda: self.prefetched.append((place.address, nbytes, to_host)))

    def load(self, image: Image) -> int:
        self.programs[program := self.host.load(image)] = []
        return program

    def prepare(self, program: int, plan: Plan) -> Submitter:
        function, state = self.host.prepare(program, plan)

        def run(block: ctypes.Array[ctypes.c_char]) -> None:
            assert program in self.programs, "a program was released before its launch ran"
            if status := Submit(function)(state, None, block):
                raise self.host.error(status)

        def submit(_: int, queue: int | None, words: int) -> int:
            block = ctypes.create_string_buffer(ctypes.string_at(words, 8 * plan.words))
            if (queue or 0) not in self.queues:  # ctypes would swallow an exception
                return _NO_SUCH_QUEUE
            if not self.status:
                self.put(queue or 0, lambda: run(block))
            return self.status

        self.programs[program].append(native := Submit(submit))
        return Submitter(ctypes.cast(native, ctypes.c_void_p).value or 0, 0)

    def variable(self, program: int, name: str) -> tuple[Memory, int | None] | None:
        found = self.host.variable(program, name)
        return found and (Memory(found[0].handle, None), found[1])

    def release_program(self, program: int) -> None:
        del self.programs[program]
        self.host.release_program(program)

    def error(self, status: int) -> Exception:
        return DriverError(f"the mock driver gave status {status}")

    def make_queue(self) -> int:
        self.queues[queue := next(self.numbers)] = deque()
        return queue

    def release_queue(self, queue: int) -> None:
        commands = self.queues.pop(queue)
        assert not commands, "a queue was released before its work was done"

    def record(self, queue: int, timed: bool) -> int:
        times: list[int] = []
        idle = not self.queues[queue]
        self.put(queue, lambda: times.append(time.perf_counter_ns()))
        self.events[event := next(self.numbers)] = self.queues[queue], times
        if idle:
            self.wait_event(event)
        return event

    def release_event(self, event: int) -> None:
        del self.events[event]

    def is_done(self, event: int) -> bool:
        return bool(self.events[event][1])

    def seconds_between(self, start: int, end: int) -> float:
        return (self.events[end][1][0] - self.events[start][1][0]) / 1e9

    def order_after(self, queue: int, event: int) -> None:
        commands, times = self.events[event]
        self.put(queue, lambda: self.run(commands, times))

    def wait(self, queue: int) -> None:
        self.run(self.queues[queue])

    def wait_event(self, event: int) -> None:
        self.run(*self.events[event])


class MockAdapter(Adapter):
    def __init__(self, memory_bytes: int = MEMORY_BYTES, dlpack_type: int = _DLPACK_TYPE) -> None:
        self.dlpack_type = dlpack_type
        self.memory_bytes = memory_bytes

    def devices(self) -> Sequence[DeviceInfo]:
        (host,) = CpuAdapter().devices()
        info = host._replace(
            name="mock device",
            type=DeviceType.GPU,
            memory_bytes=self.memory_bytes,
            max_local_shape=(64, 1024, 1024),
            is_host=False,
            dlpack_type=self.dlpack_type,
            features=~Feature(0),
        )
        return [info, info]

    def open(self, index: int) -> Context:
        return MockContext(self.memory_bytes)
