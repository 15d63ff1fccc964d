"""Allocations and copies, in USM, SVM or plain buffers. A `Memory`'s handle is the word of its first byte."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_int64, c_void_p

from polykern.adapters.interface import Memory, Place
from polykern.adapters.opencl.api import CL, Status
from polykern.adapters.opencl.buffers import Allocation, Buffers, is_opaque
from polykern.adapters.opencl.driver import name_of
from polykern.adapters.opencl.hardware import Hardware, Scheme
from polykern.errors import OutOfMemoryError
from polykern.spec import OPAQUE_OFFSET_BITS, MemoryKind

NO_EVENTS = 0, None, None

_BUFFERED_BYTES = 64 << 10  # A driver sends this much pageable memory without waiting for the queue.
_COPIES = {Scheme.USM: "clEnqueueMemcpyINTEL", Scheme.SVM: "clEnqueueSVMMemcpy"}
_USM = {
    MemoryKind.DEVICE: "clDeviceMemAllocINTEL",
    MemoryKind.HOST: "clHostMemAllocINTEL",
    MemoryKind.SHARED: "clSharedMemAllocINTEL",
}


class Allocator:
    """Where kernels cannot reach the host's memory, that is a buffer which stays mapped, and so pinned."""

    def __init__(
        self, hardware: Hardware, context: int, buffers: Buffers, wait: Callable[[int], None]
    ) -> None:
        self._hardware = hardware
        self._driver = driver = hardware.driver
        self._context = context
        self._buffers = buffers
        self._wait = wait
        self._queue = driver.create("clCreateCommandQueue", context, hardware.handle, 0)  # for no user's work
        self._allocations: dict[int, Allocation] = {}
        self._held_bytes = 0  # by those
        self._pinned: dict[int, int] = {}  # buffers, by the address at which they are mapped

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        hardware, nbytes = self._hardware, max(nbytes, 1)
        if nbytes >> OPAQUE_OFFSET_BITS:
            word, status = 0, int(Status.INVALID_BUFFER_SIZE)
        elif hardware.runs_on_host and self._held_bytes + nbytes > hardware.info.memory_bytes:
            word, status = (
                0,
                Status.MEM_OBJECT_ALLOCATION_FAILURE,
            )  # The driver would promise it all the same.
        elif kind is MemoryKind.HOST and not hardware.info.reaches_host_memory:
            word, status = self._pin(nbytes)
        elif hardware.scheme is Scheme.BUFFERS:
            word, status = self._buffer(nbytes)
        else:
            word, status = self._address(nbytes, kind)
            if word and kind is MemoryKind.DEVICE and hardware.prefers_buffers:
                self._buffers.add_twin(word)
        if not word:
            limit = hardware.most_allocation_bytes
            reason = f"the limit of one allocation is {limit:,}" if nbytes > limit else name_of(status)
            raise OutOfMemoryError(
                f"cannot allocate {nbytes:,} bytes of {kind.name.lower()} memory: {reason}"
            )
        return Memory(word, None if kind is MemoryKind.DEVICE else word)

    def constant(self, data: bytes) -> Memory:
        """Device memory that holds these bytes."""
        flags = CL.MEM_READ_ONLY | CL.MEM_COPY_HOST_PTR
        buffer = self._driver.create("clCreateBuffer", self._context, flags, len(data), data, slow=True)
        return Memory(self._keep(self._buffers.add(buffer, len(data))), None)

    def _keep(self, allocation: Allocation) -> int:
        self._allocations[allocation.word] = self._buffers.by_word[allocation.word] = allocation
        self._held_bytes += allocation.nbytes
        return allocation.word

    def _buffer(self, nbytes: int) -> tuple[int, int]:
        driver = self._driver
        buffer, status = driver.attempt(
            "clCreateBuffer", self._context, CL.MEM_READ_WRITE, nbytes, None, slow=True
        )
        if buffer and not self._hardware.runs_on_host:
            # A GPU's driver may put off finding room until the first use, when the pool can no longer help.
            move = (
                self._queue,
                1,
                byref(c_void_p(buffer)),
                CL.MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED,
                *NO_EVENTS,
            )
            status = driver.result("clEnqueueMigrateMemObjects", *move, slow=True)
            if status := status or driver.result("clFinish", self._queue, slow=True):
                driver.call("clReleaseMemObject", buffer, slow=True)
        return 0 if status else self._keep(self._buffers.add(buffer, nbytes)), status

    def _address(self, nbytes: int, kind: MemoryKind) -> tuple[int, int]:
        driver, context, hardware = self._driver, self._context, self._hardware
        if hardware.scheme is Scheme.USM:
            place = (context,) if kind is MemoryKind.HOST else (context, hardware.handle)
            address, status = driver.attempt(_USM[kind], *place, None, nbytes, 0, slow=True)
        else:
            flags = CL.MEM_READ_WRITE | CL.MEM_SVM_FINE_GRAIN_BUFFER * (kind is not MemoryKind.DEVICE)
            address = driver.result("clSVMAlloc", context, flags, nbytes, 0, slow=True)
            status = Status.MEM_OBJECT_ALLOCATION_FAILURE
        return address and self._keep(Allocation(c_int64(address).value, nbytes)), status

    def _pin(self, nbytes: int) -> tuple[int, int]:
        driver, flags = self._driver, CL.MEM_READ_WRITE | CL.MEM_ALLOC_HOST_PTR
        buffer, status = driver.attempt("clCreateBuffer", self._context, flags, nbytes, None, slow=True)
        if status:
            return 0, status
        whole = self._queue, buffer, True, CL.MAP_READ | CL.MAP_WRITE, 0, nbytes, *NO_EVENTS
        address, status = driver.attempt("clEnqueueMapBuffer", *whole, slow=not self._hardware.runs_on_host)
        if status:
            driver.call("clReleaseMemObject", buffer, slow=True)
            return 0, status
        self._pinned[address] = buffer
        return address, status

    def free(self, word: int) -> None:
        """What was not allocated here is the `cl_mem` that another library has given away."""
        driver = self._driver
        if allocation := self._allocations.pop(word, None):
            self._held_bytes -= allocation.nbytes
            self._buffers.release(word, allocation.buffer, allocation.parts)
            if not is_opaque(word):
                symbol = "clMemFreeINTEL" if self._hardware.scheme is Scheme.USM else "clSVMFree"
                driver.call(symbol, self._context, word, slow=True)
            return
        if buffer := self._pinned.pop(word, 0):
            driver.call("clEnqueueUnmapMemObject", self._queue, buffer, word, *NO_EVENTS)
            driver.call("clFinish", self._queue, slow=not self._hardware.runs_on_host)
        driver.call("clReleaseMemObject", buffer or word, slow=True)

    def copy(self, queue: int, destination: Place, source: Place, nbytes: int) -> None:
        driver, to, start = self._driver, destination.address, source.address
        is_large = nbytes > _BUFFERED_BYTES
        may_block = destination.memory is None or (source.memory is None and is_large)
        if may_block and not self._hardware.runs_on_host:
            self._wait(queue)  # or the driver would, deaf to Ctrl-C
        if not is_opaque(to) and not is_opaque(start):
            if symbol := _COPIES.get(self._hardware.scheme):
                driver.call(symbol, queue, False, to, start, nbytes, *NO_EVENTS, slow=is_large)
            else:  # OpenCL 1.2 queues no copy within the host.
                self._wait(queue)
                ctypes.memmove(to, start, nbytes)
        elif _is_on_host(destination):
            buffer, offset = self._locate(source)
            driver.call(
                "clEnqueueReadBuffer", queue, buffer, False, offset, nbytes, to, *NO_EVENTS, slow=is_large
            )
        elif _is_on_host(source):
            buffer, offset = self._locate(destination)
            driver.call(
                "clEnqueueWriteBuffer", queue, buffer, False, offset, nbytes, start, *NO_EVENTS, slow=is_large
            )
        else:
            (read, read_at), (written, written_at) = self._locate(source), self._locate(destination)
            driver.call("clEnqueueCopyBuffer", queue, read, written, read_at, written_at, nbytes, *NO_EVENTS)

    def _locate(self, place: Place) -> tuple[int, int]:
        return self._buffers.locate(place.address - place.offset, place.offset)


def _is_on_host(place: Place) -> bool:
    return place.memory is None or place.memory.host_address is not None
