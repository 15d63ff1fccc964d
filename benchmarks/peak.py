"""The most float32 multiply-adds that this processor's cores can do."""

from __future__ import annotations

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import cores
from benchmarks.rows import Measure
from polykern.compiler.build import named_target
from polykern.compiler.targets.cpu import vector_unit
from polykern.native import routines
from polykern.native.builder import F32, I64, PTR, VOID, Module, vector

_CHAINS, _TRIPS = 12, 1 << 23
_LANES = vector_unit(named_target("cpu")).bits // 32


def _generate() -> Module:
    module, type = Module(), vector(F32, _LANES)
    f = module.function("spin", VOID, [PTR, I64])
    places = [f.offset(f.parameters[0], n, type) for n in range(_CHAINS + 2)]
    a, b, *starts = (f.load(type, place) for place in places)
    chains = [f.variable(type, start) for start in starts]
    with f.for_range(0, f.parameters[1]):
        for chain in chains:
            chain.set(f.intrinsic("fmuladd", a, b, chain.get()))
    for chain, place in zip(chains, places[2:], strict=True):
        f.store(chain.get(), place)
    return module


def time_at_peak(multiplications: float, library: object) -> Measure:
    """As if each core went on at the pace of independent chains in registers, with all of them at it."""
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(
        routines.load("peak", _generate, ["spin"])["spin"]
    )
    pool, length = ThreadPoolExecutor(cores()), _LANES * (_CHAINS + 2)

    together = threading.Barrier(cores())

    def pace(_: int) -> float:
        numbers = (ctypes.c_float * length)(*(1e-3 * n for n in range(length)))
        together.wait()  # A thread that ran alone would find a higher clock, and its core unshared.
        start = time.perf_counter()
        spin(numbers, _TRIPS)
        return _TRIPS * _CHAINS * _LANES / (time.perf_counter() - start)

    return lambda: multiplications / sum(pool.map(pace, range(cores())))
