"""The native_cpu backend. Work is finished when a call returns, so queues and events are trivial."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
import time
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from polykern.adapters.fields import immortal
from polykern.adapters.interface import Adapter, Context, DeviceInfo, Image, Memory, Place, Submitter
from polykern.adapters.native_cpu import cores
from polykern.adapters.native_cpu.layout import STOPPED, Process, Program
from polykern.compiler.plan import Plan, Target
from polykern.errors import BinaryError, DriverError, OutOfMemoryError
from polykern.native import routines, toolchain
from polykern.native.builder import Module
from polykern.spec import DeviceType, Feature, ImageFormat, MemoryKind

_ALIGNMENT = 64
_INSTRUCTION_NS = 0.25  # turns a plan's cost into a time, until a launch has been measured
_MAX_LOCAL_SIZE = 1024  # as on GPUs, so that a kernel that runs here runs there
_LOCAL_MEMORY_BYTES = 1 << 20
_DLPACK_CPU = 1

_starting = threading.RLock()


def _start_pool() -> None:
    """Called by the first long launch. One that comes while that is at it runs alone for the time being."""
    if _starting.acquire(blocking=False):
        try:
            from polykern.adapters.native_cpu import threads

            if not _process.threads:
                threads.start(_process)
        finally:
            _starting.release()


def limit_threads(count: int | None) -> None:
    """Later launches use so many threads at most."""
    with _starting:
        cores.share = count
        if _process.threads:
            from polykern.adapters.native_cpu import threads

            threads.start(_process)


def _forget_threads() -> None:
    """A child of `fork` has one thread, which is now its main thread, and starts a pool of its own."""
    _starting.release()
    _process.threads, _process.pool, _process.main_thread = 0, None, threading.get_ident()


_process = immortal(Process(start_pool=_start_pool, main_thread=threading.main_thread().ident))
# A fork waits for the pool to have started, or the child could inherit LLVM's lock held for ever.
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_forget_threads
)


def _generate_submit() -> Module:
    from polykern.adapters.native_cpu import submit

    return submit.generate()


def _find(library: toolchain.Library, name: str) -> int:
    try:
        return library.find(name)
    except RuntimeError as error:
        raise BinaryError(f"cannot load {name}: {error}") from None


class CpuContext(Context):
    """The host. Every kind of memory is ordinary memory."""

    def __init__(self) -> None:
        self._allocations: dict[int, npt.NDArray[np.uint8]] = {}
        self._programs: dict[int, tuple[toolchain.Library, list[object]]] = {}  # and what was prepared
        self._queues = itertools.count(1)

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        try:
            block = np.empty(nbytes + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages where they pay
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"the host has no memory for {nbytes:,} bytes") from None
        start = block.ctypes.data
        address = start + -start % _ALIGNMENT
        self._allocations[address] = block
        return Memory(address, address)

    def free(self, memory: Memory, kind: MemoryKind) -> None:
        del self._allocations[memory.handle]

    def copy(self, queue: int, destination: Place, source: Place, nbytes: int) -> None:
        ctypes.memmove(destination.address, source.address, nbytes)

    def load(self, image: Image) -> int:
        if image.format != ImageFormat.CPU_OBJECT:
            raise BinaryError(f"native_cpu cannot load a {image.format.name} image")
        try:
            library = toolchain.Library(image.data, ())
        except RuntimeError as error:
            raise BinaryError(f"cannot load {image.name}: {error}") from None
        self._programs[id(library)] = library, []
        return id(library)

    def prepare(self, program: int, plan: Plan) -> Submitter:
        library, kept = self._programs[program]
        if plan.call:
            from polykern.adapters.native_cpu import foreign

            library, plan = foreign.wrapped(_find(library, plan.entry), plan, _LOCAL_MEMORY_BYTES)
        state = Program(
            process=ctypes.addressof(_process),
            count_units=_find(library, f"{plan.entry}_units"),
            entry=_find(library, plan.entry),
            scratch_bytes=plan.scratch_bytes,
            has_loops=plan.has_loops,
            unit_ns=max(plan.cost, 1) * _INSTRUCTION_NS,
        )
        kept += library, state
        submit = routines.load("cpu_submit", _generate_submit, ["submit"], level=0)["submit"]
        return Submitter(submit, ctypes.addressof(state))

    def detached(self, submitter: Submitter) -> Submitter:
        """It handles no signal, and cannot start the pool, so that is done here."""
        _start_pool()
        state = immortal(Program.from_buffer_copy(Program.from_address(submitter.state)))
        state.is_detached = True
        return submitter._replace(state=ctypes.addressof(state))

    def variable(self, program: int, name: str) -> tuple[Memory, int | None] | None:
        address = _find(self._programs[program][0], name)
        return Memory(address, address), None

    def release_program(self, program: int) -> None:
        del self._programs[program]

    def interrupt(self, thread: int) -> None:
        _process.stopped_thread = thread

    def error(self, status: int) -> Exception:
        if status == STOPPED:
            return DriverError("the kernel was stopped")
        return OutOfMemoryError("the host has no memory for the kernel's local and private arrays")

    def make_queue(self) -> int:
        return next(self._queues)

    def release_queue(self, queue: int) -> None:
        pass

    def record(self, queue: int, timed: bool) -> int:
        """An event is the time at which it was recorded."""
        return time.perf_counter_ns()

    def release_event(self, event: int) -> None:
        pass

    def is_done(self, event: int) -> bool:
        return True

    def seconds_between(self, start: int, end: int) -> float:
        return (end - start) / 1e9

    def order_after(self, queue: int, event: int) -> None:
        pass

    def wait(self, queue: int) -> None:
        pass

    def wait_event(self, event: int) -> None:
        pass


class CpuAdapter(Adapter):
    """One device: all the cores that the process may use."""

    def devices(self) -> Sequence[DeviceInfo]:
        triple, processor, features = toolchain.host()
        host = DeviceInfo(
            name=f"{triple.partition('-')[0]} CPU ({processor})",
            type=DeviceType.CPU,
            target=Target("cpu", processor, features, triple),
            compute_units=cores.thread_count(),
            memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            max_local_size=_MAX_LOCAL_SIZE,
            max_local_shape=(_MAX_LOCAL_SIZE,) * 3,
            local_memory_bytes=_LOCAL_MEMORY_BYTES,
            is_host=True,
            dlpack_type=_DLPACK_CPU,
            features=Feature.FLOAT64 | Feature.SHARED_MEMORY | Feature.CONCURRENT_QUEUES,
        )
        return [host]

    def open(self, index: int) -> Context:
        return CpuContext()
