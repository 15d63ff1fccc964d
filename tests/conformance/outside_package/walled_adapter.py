"""A device written from docs/adapters.md alone. Each queue is a thread, and native_cpu runs the images.

Its memory handles are no addresses, and its pages are protected except while one of its commands runs: a
host that touches them crashes.
"""

import ctypes
import itertools
import mmap
import queue
import threading
import time

import polykern as pk
from polykern.adapters import BACKENDS
from polykern.adapters.interface import Adapter, Context, Memory, Submitter
from polykern.spec import DeviceType, Feature, MemoryKind

MEMORY_BYTES = 256 << 20
DLPACK_EXTENSION = 12

Submit = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
protect = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


class Event(threading.Event):
    def set(self):
        self.time = time.perf_counter()
        super().set()


def work(commands):
    while command := commands.get():
        command()


class WalledContext(Context):
    def __init__(self, host):
        self.host = host
        self.handles = itertools.count(1)
        self.running = threading.RLock()
        self.blocks, self.queues, self.events, self.submitters = {}, {}, {}, {}

    def allocate(self, nbytes, kind):
        if nbytes > MEMORY_BYTES:
            raise pk.OutOfMemoryError(f"the walled device has no memory for {nbytes:,} bytes")
        pages = mmap.mmap(-1, nbytes)
        address, walled = ctypes.addressof(ctypes.c_char.from_buffer(pages)), kind is MemoryKind.DEVICE
        with self.running:
            self.blocks[handle := next(self.handles)] = address, pages, walled
            if walled:
                protect(address, nbytes, 0)
        return Memory(handle, None if walled else address)

    def free(self, memory, kind):
        with self.running:
            self.blocks.pop(memory.handle)[1].close()

    def word(self, memory, offset):
        return self.blocks[memory.handle][0] + offset

    def set_access(self, access):
        for address, pages, walled in list(self.blocks.values()):
            if walled:
                protect(address, len(pages), access)

    def enqueue(self, queue, function, *arguments):
        def command():
            with self.running:
                self.set_access(mmap.PROT_READ | mmap.PROT_WRITE)
                function(*arguments)
                self.set_access(0)

        self.queues[queue].put(command)

    def copy(self, queue, destination, source, nbytes):
        ends = [self.word(*end) if end.memory else end.offset for end in (destination, source)]
        self.enqueue(queue, ctypes.memmove, *ends, nbytes)

    def load(self, image):
        self.submitters[program := self.host.load(image)] = []
        return program

    def prepare(self, program, plan):
        function, state = self.host.prepare(program, plan)

        @Submit
        def submit(_, queue, words):
            block = ctypes.create_string_buffer(ctypes.string_at(words, 8 * plan.words))
            self.enqueue(queue, Submit(function), state, None, block)
            return 0

        self.submitters[program].append(submit)
        return Submitter(ctypes.cast(submit, ctypes.c_void_p).value, 0)

    def release_program(self, program):
        del self.submitters[program]
        self.host.release_program(program)

    def error(self, status):
        return pk.DriverError(f"the walled device gave status {status}")

    def make_queue(self):
        commands = self.queues[handle := next(self.handles)] = queue.SimpleQueue()
        threading.Thread(target=work, args=(commands,), daemon=True).start()
        return handle

    def release_queue(self, queue):
        self.queues.pop(queue).put(None)

    def record(self, queue, timed):
        event = self.events[handle := next(self.handles)] = Event()
        self.queues[queue].put(event.set)
        return handle

    def release_event(self, event):
        del self.events[event]

    def is_done(self, event):
        return self.events[event].is_set()

    def seconds_between(self, start, end):
        return self.events[end].time - self.events[start].time

    def order_after(self, queue, event):
        self.queues[queue].put(self.events[event].wait)

    def wait(self, queue):
        self.queues[queue].put((event := Event()).set)
        event.wait()

    def wait_event(self, event):
        self.events[event].wait()


class WalledAdapter(Adapter):
    def __init__(self):
        self.host = BACKENDS["native_cpu"]()

    def devices(self):
        (info,) = self.host.devices()
        return [
            info._replace(
                name="walled device",
                type=DeviceType.FPGA,
                memory_bytes=MEMORY_BYTES,
                is_host=False,
                dlpack_type=DLPACK_EXTENSION,
                features=Feature.FLOAT64 | Feature.CONCURRENT_QUEUES,
            )
        ]

    def open(self, index):
        return WalledContext(self.host.open(0))
