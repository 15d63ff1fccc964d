"""What the submit function and the pool ask of the system and the processor, as pieces of generated code."""

from __future__ import annotations

import time

from polykern.native import toolchain
from polykern.native.builder import F64, I32, I64, PTR, VOID, Function, Module, Operand, Value, constant

SPIN_NS = 1_000_000
"""How long an idle thread spins before it sleeps."""

_SCRATCH_ALIGNMENT = 64
_MXCSR_DEFAULT = 0x1F80  # exceptions masked, rounding to nearest, subnormals kept
_MXCSR_CONTROLS = 0xFFC0


def _is_x86() -> bool:
    return toolchain.host()[0].startswith("x86_64")


def define_clock(module: Module) -> Function:
    """`int64 now()`, in nanoseconds. The C library answers without a system call."""
    f = module.function("now", I64, [], prefix="internal")
    timespec = f.allocate(I64, 2)
    f.call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), timespec)
    f.ret(f.add(f.mul(f.load(I64, timespec), 10**9), f.load(I64, f.offset(timespec, 8))))
    return f


def define_reserve(module: Module) -> Function:
    """`void *reserve(block, bytes)`: this scratch block, or a larger one in its place, or null."""
    f = module.function("reserve", PTR, [PTR, I64], prefix="internal")
    block, nbytes = f.parameters
    with f.if_(f.compare("ne", block, 0)):
        with f.if_(f.compare("sge", f.load(I64, _header(f, block)), nbytes)):
            f.ret(block)
        release(f, block)
    result, alignment = f.allocate(PTR), constant(I64, _SCRATCH_ALIGNMENT)
    with f.if_(
        f.compare("ne", f.call("posix_memalign", I32, result, alignment, f.add(nbytes, alignment)), 0)
    ):
        f.ret(0)
    header = f.load(PTR, result)
    f.store(nbytes, header)
    f.ret(f.offset(header, _SCRATCH_ALIGNMENT))
    return f


def release(f: Function, block: Value) -> None:
    """Free a scratch block."""
    f.call("free", VOID, _header(f, block))


def _header(f: Function, block: Value) -> Value:
    return f.offset(block, -_SCRATCH_ALIGNMENT)


def pause(f: Function) -> None:
    """Tell the processor that this thread is spinning."""
    if _is_x86():
        f.call("llvm.x86.sse2.pause", VOID)
    else:
        f.call("llvm.aarch64.isb", VOID, constant(I32, 15))


def prefetch_to_write(f: Function, address: Value) -> None:
    """Start taking a cache line from other cores, which stores would do one after another."""
    write, keep, data = (constant(I32, number) for number in (1, 3, 1))
    f.call("llvm.prefetch.p0", VOID, address, write, keep, data)


def float_mode(f: Function) -> tuple[Value, Value]:
    """The thread's floating-point control register, and whether it differs from the default."""
    if _is_x86():
        saved = f.allocate(I32)
        f.call("llvm.x86.sse.stmxcsr", VOID, saved)
        mode = f.load(I32, saved)
        return mode, f.compare("ne", f.and_(mode, _MXCSR_CONTROLS), _MXCSR_DEFAULT)
    mode = f.call("llvm.aarch64.get.fpcr", I64)
    return mode, f.compare("ne", mode, 0)


def set_float_mode(f: Function, mode: Value | None = None) -> None:
    """Restore that register, or set it to the default."""
    if _is_x86():
        f.call("llvm.x86.sse.ldmxcsr", VOID, f.variable(I32, mode or _MXCSR_DEFAULT).address)
    else:
        f.call("llvm.aarch64.set.fpcr", VOID, mode or constant(I64, 0))


def real(f: Function, count: Value) -> Value:
    return f.cast("sitofp", count, F64)


def time_of(f: Function, units: Value, unit_ns: Value) -> Value:
    return f.binary("fmul", real(f, units), unit_ns)


def time_per_unit(f: Function, elapsed: Value, units: Value) -> Value:
    """Never zero, however coarse the clock is."""
    return f.binary("fdiv", real(f, f.intrinsic("smax", elapsed, 1)), real(f, f.intrinsic("smax", units, 1)))


def count_within(f: Function, span_ns: Operand, each_ns: Operand) -> Value:
    """How many things of one duration fit in another; at least one."""
    span = span_ns if isinstance(span_ns, Value) else constant(F64, span_ns)
    count = f.call("llvm.fptosi.sat.i64.f64", I64, f.binary("fdiv", span, each_ns))
    return f.intrinsic("smax", count, 1)
