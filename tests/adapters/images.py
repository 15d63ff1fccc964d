"""CPU images written by hand, so that the adapter is tested apart from the compiler.

Their words are: the number of units, then the addresses of arrays or numbers, as each kernel says.
"""

import ctypes

import numpy as np

from polykern.adapters import BACKENDS
from polykern.adapters.interface import Image
from polykern.compiler.guards import ALWAYS
from polykern.compiler.plan import Plan, Variant
from polykern.native import toolchain
from polykern.native.builder import I32, I64, PTR, Module, constant
from polykern.spec import ImageFormat

SUBMIT = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
FOREVER = 1 << 62


class Unit:
    """What the body of a kernel is given."""

    def __init__(self, f, index, trips):
        self.f, self.index, self._trips = f, index, trips
        self.words, _, _, self.context = f.parameters

    def word(self, number):
        return self.f.load(I64, self.f.offset(self.words, number, I64))

    def element(self, number):
        """The address of this unit's element of an int64 array."""
        return self.f.offset(self.f.cast("inttoptr", self.word(number), PTR), self.index, I64)

    def spin(self, trips):
        """Loop as compiled kernels do: polling every 2**16 trips."""
        f = self.f
        with f.for_range(0, trips):
            f.emit(I64, 'call i64 asm sideeffect "", "=r"()')
            self._trips.set(f.add(self._trips.get(), 1))
            with f.if_(f.compare("eq", f.and_(self._trips.get(), 0xFFFF), 0), likely=False):
                with f.if_(f.compare("ne", f.call(f.load(PTR, self.context), I32, self.context), 0)):
                    f.ret(1)


def variant(body, *, cost=10, has_loops=False, scratch_bytes=0, whole_chunks=False):
    """An image whose units run `body(unit)`; with `whole_chunks`, that runs once for each call."""
    module = Module()
    units = module.function("k_units", I64, [PTR])
    units.ret(units.load(I64, units.parameters[0]))
    f = module.function("k", I32, [PTR, I64, I64, PTR])
    trips = f.variable(I64, 0)
    if whole_chunks:
        body(Unit(f, None, trips))
    else:
        with f.for_range(f.parameters[1], f.parameters[2]) as index:
            body(Unit(f, index, trips))
    f.ret(0)
    machine = toolchain.machine(*toolchain.host())
    plan = Plan(ImageFormat.CPU_OBJECT, "k", "k", 1, 9, ALWAYS, (), 1, cost, has_loops, None, scratch_bytes)
    return Variant(machine.emit_object(toolchain.optimized(module, machine)), plan)


class Kernel:
    """A loaded image. Calling it with its words gives the status of the submit function."""

    def __init__(self, body, **plan):
        self.context = BACKENDS["native_cpu"]().open(0)
        made = variant(body, **plan)
        self.program = self.context.load(Image.of(made))
        self.submitter = self.context.prepare(self.program, made.plan)
        self._submit = SUBMIT(self.submitter.function)

    def __call__(self, *words):
        block = np.array([w.ctypes.data if isinstance(w, np.ndarray) else w for w in words], np.int64)
        return self._submit(self.submitter.state, None, block.ctypes.data)


def count(unit):
    """Words: counts. Adds one to each."""
    unit.f.atomic("add", unit.element(1), constant(I64, 1), "monotonic")


def visit(unit):
    """Words: counts, trips, threads. Loops `trips[i]` times, or faults if that is negative."""
    f = unit.f
    count(unit)
    f.store(f.call("pthread_self", I64), unit.element(3))
    trips = f.load(I64, unit.element(2))
    with f.if_(f.compare("slt", trips, 0)):
        f.ret(1)
    unit.spin(trips)


class Visits:
    """The arrays of one launch of `visit`."""

    def __init__(self, trips):
        self.trips = np.array(trips, np.int64)
        self.counts, self.threads = np.zeros((2, len(self.trips)), np.int64)
        self.words = len(self.trips), self.counts, self.trips, self.threads

    def run(self, kernel):
        assert kernel(*self.words) == 0
        return self

    @property
    def each_ran_once(self):
        return bool((self.counts == 1).all())

    @property
    def thread_count(self):
        return len(set(self.threads.tolist()) - {0})
