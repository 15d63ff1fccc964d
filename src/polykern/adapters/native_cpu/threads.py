"""Starting the pool's threads, which live as long as the process."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import addressof, byref, c_size_t, c_void_p, sizeof

from polykern.adapters.fields import immortal
from polykern.adapters.native_cpu import cores
from polykern.adapters.native_cpu.layout import LINE, Pool, Process, Slot
from polykern.native import routines
from polykern.native.builder import Module

STACK_BYTES = 32 << 20  # address space only, until it is touched

_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_libc = ctypes.PyDLL(None)
_pools: dict[int, Pool] = {}  # one for each share that the process has had. All but one sleep
os.register_at_fork(after_in_child=_pools.clear)


def start(process: Process) -> None:
    """Start as many workers as are wanted and the system gives, and tell `process` of them."""
    wanted = cores.thread_count()
    if wanted == 1 and not process.pool:  # A launch in progress may be about to read the pool's address.
        process.threads = 1
        return
    if known := _pools.get(wanted):
        process.pool, process.threads = addressof(known), known.threads
        return
    code = routines.load("cpu_pool", _generate, ["share", "finish", "work"], level=0)
    memory = immortal(ctypes.create_string_buffer(LINE + sizeof(Pool) + wanted * sizeof(Slot)))
    pool = Pool.from_buffer(memory, -addressof(memory) % LINE)
    slots = (Slot * wanted).from_address(addressof(pool) + sizeof(Pool))
    pool.threads, slots[0].pool = 1, addressof(pool)
    with _inheritance(), _thread_attributes() as attributes:
        for index in range(1, wanted):
            slot = slots[index]
            slot.index, slot.pool = index, addressof(pool)
            _libc.pthread_mutex_init(byref(slot, Slot.mutex.offset), None)
            _libc.pthread_cond_init(byref(slot, Slot.condition.offset), None)
            if _libc.pthread_create(byref(c_void_p()), attributes, c_void_p(code["work"]), byref(slot)):
                break
            pool.threads += 1
        process.share, process.finish = code["share"], code["finish"]
        process.pool, process.threads = addressof(pool), pool.threads
        _pools[wanted] = pool


def _generate() -> Module:
    from polykern.adapters.native_cpu import pool

    return pool.generate()


@contextmanager
def _inheritance() -> Iterator[None]:
    """Have threads made meanwhile leave signals to Python's threads, and run on all the process's cores."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    own_cores = os.sched_getaffinity(0) if sys.platform == "linux" else None
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _CRASH_SIGNALS)
        if own_cores:
            with suppress(OSError):
                os.sched_setaffinity(0, cores.allowed_cores())
        yield
    finally:
        if own_cores:
            with suppress(OSError):
                os.sched_setaffinity(0, own_cores)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _thread_attributes() -> Iterator[ctypes.Array[ctypes.c_int64]]:
    attributes = (ctypes.c_int64 * (LINE // 8))()
    _libc.pthread_attr_init(attributes)
    _libc.pthread_attr_setstacksize(attributes, c_size_t(STACK_BYTES))
    try:
        yield attributes
    finally:
        _libc.pthread_attr_destroy(attributes)
