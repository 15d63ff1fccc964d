"""What an OpenCL launch costs the host, with the arguments of the last launch and with four new ones."""

from __future__ import annotations

import ctypes
import statistics
import time
import timeit
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank
from benchmarks.peers import Library
from benchmarks.rows import Contender, Measure, Row, Target
from benchmarks.suites.launching import BATCH, ITEMS, Launches, tiny

ROUNDS = 45  # short ones, so that drift reaches all contenders alike

SOURCE = """
kernel void run(float a, global const float *x, global const float *y, global float *out, int n) {
    size_t i = get_global_id(0);
    if (i < n) out[i] = a * x[i] + y[i];
}"""


def _pairs(call: str, kernel: object, first: list, second: list, **names: object) -> Launches:
    """Times a call, in which `{}` stands for the arguments, with each list in turn."""
    setup = "kernel, n, a, x, y, out, b, u, v, other = values"
    text = f"{call.format('a, x, y, out')}; {call.format('b, u, v, other')}"
    run = timeit.Timer(text, setup, globals={"values": (kernel, ITEMS, *first, *second), **names}).timeit
    return lambda count: run(count // 2)


def with_polykern(library, first, second):
    return _pairs("kernel.launch(n, {})", tiny, first, second)


def with_foreign(library, first, second):
    kernel = pk.Program.from_source(SOURCE, library.device).kernel("run")
    return _pairs("kernel.launch(n, {}, n)", kernel, first, second)


def with_pyopencl(library, first, second, call="kernel(queue, size, size, {}, n)"):
    """Its fastest call, with declared scalars. It shares the process and the memory, which drift alike."""
    import pyopencl as cl

    warnings.simplefilter("ignore", cl.CompilerWarning)

    queue = cl.CommandQueue(cl.Context.from_int_ptr(library.device.native))
    library.queues[queue.int_ptr] = queue
    kernel = cl.Kernel(cl.Program(queue.context, SOURCE).build(), "run")
    kernel.set_scalar_arg_dtypes([np.float32, None, None, None, np.int32])
    first, second = (
        [a, *(cl.Buffer.from_int_ptr(x.native) for x in arrays)] for a, *arrays in (first, second)
    )
    kernel.set_args(*first, np.int32(ITEMS))
    return _pairs(call, kernel, first, second, enqueue=cl.enqueue_nd_range_kernel, queue=queue, size=(ITEMS,))


def with_dpctl(library, first, second):
    from dpctl import program

    kernel = program.create_program_from_source(library.queue, SOURCE).get_sycl_kernel("run")
    names = {"submit": library.queue.submit_async, "size": [ITEMS], "length": ctypes.c_int(ITEMS)}
    return _pairs("submit(kernel, [{}, length], size, size)", kernel, first, second, **names)


def _loop():
    """`loop(enqueue, queue, kernel, size, count, calls, number)` makes so many calls before each enqueue.

    A call is five words: a function and its arguments. Odd launches take the second half of the calls.
    """
    from polykern.native import toolchain
    from polykern.native.builder import I32, I64, PTR, Module, constant

    module = Module()
    f = module.function("loop", I32, [PTR, PTR, PTR, PTR, I64, PTR, I64])
    enqueue, queue, kernel, size, count, calls, number = f.parameters
    null, status = constant(PTR, 0), f.variable(I32, 0)
    with f.for_range(0, count) as launch:
        with f.for_range(0, number) as index:
            call = f.offset(calls, f.mul(f.add(index, f.mul(f.and_(launch, 1), number)), 5), I64)
            function, *arguments = (f.load(PTR, f.offset(call, n, I64)) for n in range(5))
            status.set(f.or_(status.get(), f.call(function, I32, *arguments)))
        ranges = constant(I32, 1), null, size, size
        status.set(
            f.or_(status.get(), f.call(enqueue, I32, queue, kernel, *ranges, constant(I32, 0), null, null))
        )
    f.ret(status.get())
    target = toolchain.machine(*toolchain.host())
    return toolchain.Library(target.emit_object(toolchain.optimized(module, target)), ["loop"])


def with_driver(library, first, second):
    """The floor: machine code that sets what changes and enqueues, with buffers, on a plain queue."""
    context, code = library.device.open().context, _loop()
    driver, setters = context._driver, context._device
    program = pk.Program.from_source(SOURCE, library.device)
    kernel = driver.create("clCreateKernel", program._module.handle, b"run")
    queue = driver.create("clCreateCommandQueue", context.native, context._hardware.handle, 0)
    library.queues[queue] = None
    driver.call("clSetKernelArg", kernel, 4, 4, ctypes.byref(ctypes.c_int(ITEMS)))
    values, calls = [], []
    for a, *arrays in first, second:
        values.append(ctypes.c_float(a))
        calls += setters.set_value, kernel, 0, 4, ctypes.addressof(values[-1])
        for index, array in enumerate(arrays, 1):
            values.append(ctypes.c_void_p(array.native))
            calls += setters.set_value, kernel, index, 8, ctypes.addressof(values[-1])
    loop = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 7)(code["loop"])
    fixed, table = (
        (setters.enqueue, queue, kernel, ctypes.byref(ctypes.c_size_t(ITEMS))),
        (ctypes.c_int64 * 40)(*calls),
    )
    loop(*fixed, 1, table, 4)

    def launches(count, alive=(values, code, program)):
        start = time.perf_counter()
        if status := loop(*fixed, count, table, 0 if first is second else 4):
            raise RuntimeError(f"the driver returned {status}")
        return time.perf_counter() - start

    return launches


@contextmanager
def _held_back(library: Library) -> Iterator[None]:
    """Keep every queue behind an event, so that the driver's own threads have nothing to do."""
    loader, context = ctypes.CDLL("libOpenCL.so.1"), library.device.open().context
    loader.clCreateUserEvent.restype = ctypes.c_void_p
    gate = loader.clCreateUserEvent(ctypes.c_void_p(context.native), None)
    for queue in library.device.default_queue.native, *library.queues:
        context.order_after(queue, gate)
    try:
        yield
    finally:
        loader.clSetUserEventStatus(ctypes.c_void_p(gate), 0)
        context.release_event(gate)


def _host_time(twin, changed: bool, held: bool, library: Library) -> Measure:
    x = np.arange(ITEMS, dtype=np.float32)
    placed = {a: library.place([a, x, np.ones_like(x), blank(ITEMS)]) for a in (2.0, 3.0)[: 1 + changed]}
    library.finish()
    launches = twin(library, placed[2.0], placed[2.0 + changed])
    launches(BATCH)
    library.finish()
    for a, arguments in placed.items():
        Problem((), a * x + 1).check(library.download(arguments[-1]).view(np.float32))

    def batch(alive=placed) -> float:
        with _held_back(library) if held else nullcontext():
            seconds = launches(BATCH)
        library.finish()
        return seconds / BATCH

    return lambda: statistics.median(batch() for _ in range(3))


def _row(driver: str, changed: bool, held: bool, rounds: int) -> Row:
    own = f"polykern:{driver}"
    twins = {"polykern": with_polykern, "polykern, foreign": with_foreign, "native loop": with_driver}
    targets = [
        Target("within 0.5 µs", "native loop", slack=0.5e-6, subject=label) for label in list(twins)[:2]
    ]
    if driver != "nvidia":
        rivals = {"pyopencl": with_pyopencl} | ({} if held else {"dpctl": with_dpctl})
        targets += [Target("half the overhead", label, 2, floor="native loop") for label in rivals]
        bare = partial(with_pyopencl, call="enqueue(queue, kernel, size, size)")
        twins |= rivals | ({} if changed else {"pyopencl, no arguments": bare})
    contenders = [
        Contender(
            label, f"dpctl:{driver}" if label == "dpctl" else own, partial(_host_time, twin, changed, held)
        )
        for label, twin in twins.items()
    ]
    size = ("changed" if changed else "unchanged") + ", held back" * held
    return Row("launch", size, contenders, targets, rounds=rounds)


def rows(driver: str, scale: str) -> list[Row]:
    """A CPU's driver runs kernels on the cores that launch them, which makes its own time vary severalfold.

    Rows in which nothing runs until the batch is queued show the launches alone.
    """
    holds = (False,) if driver == "nvidia" else (False, True)
    rounds = ROUNDS if scale == "large" else 1
    return [
        _row(driver, changed, held, rounds) for held in holds for changed in (False, True) if scale != "small"
    ]
