"""An asynchronous device over host memory, and an array library for it.

It runs a command only when something waits for it, and scribbles over memory that is new or freed, so a
missing ordering or a short lifetime gives a wrong result every time.
"""

import ctypes
import itertools
import threading
from collections import deque

import numpy as np

from polykern.adapters.interface import Adapter, Context, Memory, Submitter
from polykern.adapters.native_cpu.adapter import CpuAdapter
from polykern.errors import DriverError, OutOfMemoryError
from polykern.interop import dlpack
from polykern.runtime.layout import strided
from polykern.spec import DeviceType, Feature, MemoryKind

MEMORY_BYTES = 64 << 20

Submit = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class FakeContext(Context):
    def __init__(self):
        self.host = CpuAdapter().open(0)
        self.lock = threading.RLock()
        self.numbers = itertools.count(16)
        self.queues = {0: deque()}
        self.events = {}
        self.sizes = {}
        self.programs = {}
        self.copied_bytes = 0
        self.prefetched = []
        self.status = 0  # what submit returns

    def put(self, queue, command):
        self.queues[queue].append(command)

    def run(self, commands, until=()):
        with self.lock:
            while commands and not until:
                commands.popleft()()

    def allocate(self, nbytes, kind):
        if sum(self.sizes.values()) + nbytes > MEMORY_BYTES:
            raise OutOfMemoryError(f"the fake device has no memory for {nbytes:,} bytes")
        address = self.host.allocate(nbytes, kind).handle
        self.sizes[address] = nbytes
        ctypes.memset(address, 0xA5, nbytes)
        return Memory(address, None if kind is MemoryKind.DEVICE else address)

    def free(self, memory, kind):
        ctypes.memset(memory.handle, 0x5A, self.sizes.pop(memory.handle))
        self.host.free(memory, kind)

    def copy(self, queue, destination, source, nbytes):
        self.copied_bytes += nbytes
        self.put(queue, lambda: ctypes.memmove(destination.address, source.address, nbytes))

    def prefetch(self, queue, place, nbytes, to_host):
        self.put(queue, lambda: self.prefetched.append((place.address, nbytes, to_host)))

    def load(self, variant):
        program = self.host.load(variant)
        function, state = self.host.prepare(program)

        def submit(_, queue, words):
            block = ctypes.create_string_buffer(ctypes.string_at(words, 8 * variant.plan.words))
            if not self.status:
                self.put(queue or 0, lambda: self.programs[program] and Submit(function)(state, None, block))
            return self.status

        self.programs[program] = Submit(submit)
        return program

    def prepare(self, program):
        return Submitter(ctypes.cast(self.programs[program], ctypes.c_void_p).value, 0)

    def release_program(self, program):
        del self.programs[program]
        self.host.release_program(program)

    def error(self, status):
        return DriverError(f"the fake driver gave status {status}")

    def make_queue(self):
        self.queues[queue := next(self.numbers)] = deque()
        return queue

    def release_queue(self, queue):
        assert not self.queues.pop(queue)

    def record(self, queue, timed):
        times = []
        idle = not self.queues[queue]
        self.put(queue, lambda: times.append(next(self.numbers)))
        self.events[event := next(self.numbers)] = self.queues[queue], times
        if idle:
            self.wait_event(event)
        return event

    def release_event(self, event):
        del self.events[event]

    def is_done(self, event):
        return bool(self.events[event][1])

    def seconds_between(self, start, end):
        return (self.events[end][1][0] - self.events[start][1][0]) * 1e-6

    def order_after(self, queue, event):
        commands, times = self.events[event]
        self.put(queue, lambda: self.run(commands, times))

    def wait(self, queue):
        self.run(self.queues[queue])

    def wait_event(self, event):
        self.run(*self.events[event])


class FakeAdapter(Adapter):
    def devices(self):
        info = (
            CpuAdapter()
            .devices()[0]
            ._replace(
                name="fake device",
                type=DeviceType.GPU,
                memory_bytes=MEMORY_BYTES,
                max_local_shape=(64, 1024, 1024),
                is_host=False,
                dlpack_type=dlpack.ROCM,
                features=~Feature(0),
            )
        )
        return [info, info]

    def open(self, index):
        return FakeContext()


class Foreign:
    """Another library's array on the fake device. With no stream it does not say where it works."""

    def __init__(self, device, values, stream=None):
        self.context, self.stream = device.open().context, stream
        self.memory = Poisoned(np.array(values))
        if stream is not None:
            self.__cuda_array_interface__ = {"stream": stream}

    def __dlpack_device__(self):
        return dlpack.ROCM, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        values = self.memory.values
        layout = strided(values.dtype, values.shape, values.strides)
        return dlpack.export(
            layout, values.ctypes.data, True, self.memory, (dlpack.ROCM, 0), max_version, False
        )

    def fill(self, value):
        self.context.put(self.stream, lambda: self.memory.values.fill(value))

    def get(self):
        self.context.wait(self.stream) if self.stream is not None else None
        return self.memory.values.copy()


class Poisoned:
    def __init__(self, values):
        self.values = values

    def __del__(self):
        self.values.fill(-77)
