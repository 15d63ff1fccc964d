"""What a launch costs the host, in time and in memory: a tiny kernel of three arrays and a scalar."""

from __future__ import annotations

import ctypes
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil

import polykern as pk
from benchmarks.kernels.case import Problem, blank
from benchmarks.peers import Library
from benchmarks.rows import Contender, Measure, Row, Target, faster, timer, within

ITEMS = 16
BATCH = 500  # fewer than a CUDA stream holds, so that the host never waits for the device
ROUNDS = 15  # a driver's time for a launch varies by more than the targets allow

Launches = Callable[[int], float]
"""Launches so many times, and gives the seconds that this took the host."""


@pk.kernel
def tiny(a, x, y, out):
    i = pk.global_id(0)
    out[i] = a * x[i] + y[i]


CUDA = """
extern "C" __global__ void run(float a, const float* x, const float* y, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a * x[i] + y[i];
}"""


def _statement(text: str, kernel: object, arguments: list) -> Launches:
    """Times a launch as a user spells it, with no call around it."""
    setup = "kernel, n, a, x, y, out = values"
    return timeit.Timer(text, setup, globals={"values": (kernel, ITEMS, *arguments)}).timeit


def with_polykern(library, arguments):
    return _statement("kernel.launch(n, a, x, y, out)", tiny, arguments)


def with_foreign(library, arguments):
    """The same kernel in CUDA C++, or for the CPU as an object."""
    signature = [np.float32, *[pk.pointer(np.float32, read_only=True)] * 2, pk.pointer(np.float32)]
    if library.device.info.is_host:
        program = pk.Program.from_binary(_cpu_object(), library.device)
        return _statement("kernel.launch(n, a, x, y, out)", program.kernel("run", signature), arguments)
    kernel = pk.Program.from_source(CUDA, library.device).kernel("run", [*signature, np.int32])
    return _statement("kernel.launch(n, a, x, y, out, n)", kernel, arguments)


def _cpu_object() -> bytes:
    from polykern.native import toolchain
    from polykern.native.builder import F32, I64, PTR, VOID, Module

    module = Module()
    f = module.function("run", VOID, [I64, I64, F32, PTR, PTR, PTR])
    begin, end, a, *arrays = f.parameters
    with f.for_range(begin, end) as i:
        x, y, out = (f.offset(array, i, F32) for array in arrays)
        f.store(f.binary("fadd", f.binary("fmul", a, f.load(F32, x)), f.load(F32, y)), out)
    target = toolchain.machine(*toolchain.host())
    return target.emit_object(toolchain.optimized(module, target))


def with_numba(library, arguments):
    import numba

    @numba.njit
    def kernel(a, x, y, out):
        for i in range(out.size):
            out[i] = a * x[i] + y[i]

    # Numba dispatches on a Python float sooner than on a NumPy one.
    return _statement("kernel(a, x, y, out)", kernel, [float(arguments[0]), *arguments[1:]])


def with_cupy(library, arguments):
    kernel = library.cupy.RawKernel(CUDA, "run")
    return _statement("kernel((1,), (32,), (a, x, y, out, n))", kernel, arguments)


def with_triton(library, arguments):
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(a, x, y, out, n):
        i = tl.program_id(0) * 32 + tl.arange(0, 32)
        tl.store(out + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

    return _statement("kernel[(1,)](a, x, y, out, n)", kernel, arguments)


def with_driver(library, arguments):
    """The floor: machine code that calls cuLaunchKernel in a loop, on the default stream as polykern does."""
    from polykern.native import toolchain
    from polykern.native.builder import I32, PTR, Module, constant

    module = Module()
    loop = module.function("loop", I32, [PTR, PTR, PTR, PTR, I32])
    launch, function, queue, parameters, count = loop.parameters
    grid_block_and_shared = [constant(I32, n) for n in (1, 1, 1, 32, 1, 1, 0)]
    with loop.for_range(0, count):
        status = loop.call(launch, I32, function, *grid_block_and_shared, queue, parameters, constant(PTR, 0))
        with loop.if_(loop.compare("ne", status, 0)):
            loop.ret(status)
    loop.ret(0)
    target = toolchain.machine(*toolchain.host())
    code = toolchain.Library(target.emit_object(toolchain.optimized(module, target)), ["loop"])

    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4, ctypes.c_int)
    driver = ctypes.CDLL("libcuda.so.1")
    kernel = library.cupy.RawKernel(CUDA, "run").kernel
    a, *arrays = arguments
    values = [ctypes.c_float(a), *(ctypes.c_void_p(array.data.ptr) for array in arrays), ctypes.c_int(ITEMS)]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))

    def launches(count, alive=values):
        run = prototype(code["loop"])
        start = time.perf_counter()
        if status := run(driver.cuLaunchKernel, kernel.ptr, None, addresses, count):
            raise RuntimeError(f"cuLaunchKernel returned {status}")
        return time.perf_counter() - start

    return launches


def _checked(twin, library: Library, length: int = ITEMS) -> Launches:
    x, y, out = np.zeros(length, np.float32), np.zeros(length, np.float32), blank(length)
    x[:ITEMS], y[:ITEMS], out[ITEMS:] = np.arange(ITEMS), 1, 0
    arguments = library.place([2.0, x, y, out])
    library.finish()
    launches = twin(library, arguments)
    launches(BATCH)  # a library may build its fast path only once a kernel is used often
    library.finish()
    Problem((), 2 * np.arange(ITEMS) + 1, where=slice(ITEMS)).check(library.download(arguments[-1]))
    return lambda count, alive=arguments: launches(count)


def _host_time(twin, library: Library) -> Measure:
    launches = _checked(twin, library)

    def seconds(count: int) -> float:
        library.finish()
        return launches(count)

    return timer(seconds, BATCH)


def _time_until_done(length: int, library: Library) -> Measure:
    launches = _checked(with_polykern, library, length)
    return timer(lambda count: launches(count) + timeit.timeit(library.finish, number=1), 100)


def _growth(count: int, library: Library) -> Measure:
    launches = _checked(with_polykern, library)

    def resident_after(count: int) -> int:
        launches(count)
        library.finish()
        return psutil.Process().memory_info().rss

    def measure() -> float:
        before = resident_after(count // 50)
        return float(resident_after(count) - before)

    return measure


# The peer that passes each kind of array.
ARRAYS = {
    "cpu": {
        "polykern": "polykern",
        "polykern, pk.Array": "polykern:arrays",
        "polykern, tensors": "polykern:tensors",
    },
    "cuda": {"polykern": "polykern:cuda", "polykern, tensors": "polykern:cuda-tensors"},
}
RIVALS = {
    "cpu": [("numba serial", "numba", with_numba)],
    "cuda": [
        ("native loop", "cupy", with_driver),
        ("cupy", "cupy", with_cupy),
        ("triton", "triton", with_triton),
    ],
}
FOREIGN = within(10, "polykern")._replace(subject="polykern, foreign")
TARGETS = {
    "cpu": [
        faster(2, "numba serial"),
        Target("", "numba serial", subject="polykern, pk.Array"),
        Target("", "numba serial", subject="polykern, tensors"),
        FOREIGN,
    ],
    "cuda": [
        Target("within 0.5 µs", "native loop", slack=0.5e-6),
        Target("within 0.5 µs", "native loop", slack=0.5e-6, subject="polykern, tensors"),
        faster(2.5, "triton"),
        faster(2.5, "triton")._replace(subject="polykern, tensors"),
        FOREIGN,
    ],
}


def rows(device: str, scale: str) -> list[Row]:
    twins = [(label, peer, with_polykern) for label, peer in ARRAYS[device].items()]
    twins += [("polykern, foreign", ARRAYS[device]["polykern"], with_foreign), *RIVALS[device]]
    contenders = [Contender(label, peer, partial(_host_time, twin)) for label, peer, twin in twins]
    row = Row("launch", str(ITEMS), contenders, TARGETS[device], rounds=ROUNDS if scale == "large" else 1)
    return [] if scale == "small" else [row]


def memory(device: str, scale: str) -> list[Row]:
    """The process must not grow, and a launch must cost the same however large its arguments are.

    Copying one of the large ones would take over 30 µs even within a GPU's memory.
    """
    if scale == "small":
        return []
    count, length = (1_000_000, 1 << 24) if scale == "large" else (1000, 1 << 18)
    growth = [Contender("polykern", ARRAYS[device]["polykern"], partial(_growth, count))]
    contenders, targets = [], []
    for label, peer in ARRAYS[device].items():
        contenders.append(Contender(label, peer, partial(_time_until_done, length)))
        contenders.append(Contender(f"{label}, 64 bytes", peer, partial(_time_until_done, ITEMS)))
        targets.append(Target("within 10 µs", f"{label}, 64 bytes", slack=10e-6, subject=label))
    return [
        Row(
            "growth", f"{count:,} launches", growth, [Target("under 256 KiB", "", slack=1 << 18)], "bytes", 1
        ),
        Row("no_copy", f"3 x {length * 4 >> 20} MiB", contenders, targets),
    ]
