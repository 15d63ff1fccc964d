"""The generated submit function, through which every launch goes.

A launch starts alone on its own thread, holding the GIL. It shows itself to be long by the time that its
units took last time, by the time that they take now, or by polling. It then releases the GIL and gives its
remaining units to the pool. While the pool is another launch's it carries on alone and tries again, so no
launch ever waits for another.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from polykern.adapters.fields import Fields
from polykern.adapters.interface import PYTHON_ERROR
from polykern.adapters.native_cpu import host
from polykern.adapters.native_cpu.layout import OUT_OF_MEMORY, STOPPED, Launch, Pool, Process, Program
from polykern.native.builder import F64, I1, I32, I64, PTR, VOID, Function, Module, Value, constant

TINY_NS = 1_000  # below this, reading the clock is a noticeable part of a launch
LONG_NS = 5_000  # above this, sharing a launch pays

# Starting or ceasing to share a kernel moves its data between caches, which makes the next launch slow and
# would reverse the decision. So a shared kernel stays shared down to the first of these times, and its first
# launch alone counts as long only above the second.
KEEP_SHARING_NS = 2_500
COLD_NS = 50_000

START_POOL_NS = 200_000  # the work that must have come up before threads are started
POLL_NS = 250_000  # what a kernel is taken to have spent when it polls
CHUNK_NS = 200_000  # how long a launch runs alone before it looks up
SIGNAL_INTERVAL_NS = 20_000_000

# A kernel with loops is timed until this many launches in a row were short, and then one in this many.
# It is a prime, so that the sample does not fall in step with a program's own pattern.
TRUSTED_STREAK = 13


def generate() -> Module:
    module = Module()
    for define in host.define_clock, host.define_reserve, _define_attend, _define_poll, _define_submit:
        define(module)
    return module


class _Frame:
    """A launch, its program and the process, within one generated function."""

    def __init__(self, f: Function, launch: Fields, program: Value) -> None:
        self.f = f
        self.launch = launch
        self.program = Fields(f, Program, program)
        self.process = Fields(f, Process, self.program["process"])

    def remaining(self) -> Value:
        return self.f.sub(self.launch["units"], self.launch["next"])

    def remaining_ns(self) -> Value:
        return host.time_of(self.f, self.remaining(), self.launch["unit_ns"])

    def total_ns(self) -> Value:
        return host.time_of(self.f, self.launch["units"], self.launch["unit_ns"])

    def is_long(self, span_ns: Value, if_it_was_shared: int) -> Value:
        limit = self.f.select(self.program.is_set("was_shared"), constant(F64, if_it_was_shared), LONG_NS)
        return self.f.compare("ogt", span_ns, limit)

    def in_python(self) -> Value:
        return self.f.not_(self.program.is_set("is_detached"))

    def release_gil(self) -> None:
        self.launch["thread_state"] = self.launch.base  # Anything will do for one that never held it.
        with self.f.if_(self.in_python()):
            self.launch["thread_state"] = self.f.call("PyEval_SaveThread", PTR)
        self.launch["signals_due"] = self.f.add(self.f.call("now", I64), SIGNAL_INTERVAL_NS)

    @contextmanager
    def holding_gil(self) -> Iterator[None]:
        self.f.call("PyEval_RestoreThread", VOID, self.launch["thread_state"])
        yield
        self.release_gil()


def _define_attend(module: Module) -> None:
    """`int32 attend(launch)` does what a long launch must do now and then. Nonzero means stop."""
    f = module.function("attend", I32, [PTR], prefix="internal")
    launch = Fields(f, Launch, f.parameters[0])
    frame = _Frame(f, launch, launch["program"])
    process = frame.process
    with f.if_(launch.is_set("status")):
        f.ret(1)
    with f.if_(f.not_(launch.is_set("thread_state"))):
        frame.release_gil()
    shareable = f.and_(f.compare("sgt", frame.remaining(), 0), f.compare("sgt", launch["units"], 1))
    with f.if_(f.and_(shareable, f.not_(launch.is_set("pool")))):
        _start_pool_if_due(frame)
        with f.if_(process.is_set("pool", "acquire")):
            f.call(process["share"], VOID, process["pool"], launch.base, process["last_long_launch"])
    thread = f.call("PyThread_get_thread_ident", I64)
    with f.if_(f.and_(f.compare("eq", thread, process["main_thread"]), frame.in_python())):
        _handle_signals_if_due(frame)
    with f.if_(f.compare("eq", thread, process.load("stopped_thread", "monotonic"))):
        launch["status"] = STOPPED
    with f.if_(launch.is_set("pool")), f.if_(Fields(f, Pool, launch["pool"]).is_set("stop", "monotonic")):
        f.ret(1)
    f.ret(launch["status"])


def _start_pool_if_due(frame: _Frame) -> None:
    f, process = frame.f, frame.process
    due = f.compare("ogt", f.binary("fadd", process["long_ns"], frame.total_ns()), START_POOL_NS)
    with f.if_(f.and_(f.and_(due, frame.in_python()), f.not_(process.is_set("threads", "monotonic")))):
        with frame.holding_gil():
            result = f.call("PyObject_CallNoArgs", PTR, process["start_pool"])
            f.call("Py_DecRef", VOID, result)
        with f.if_(f.compare("eq", result, 0)):
            frame.launch["status"] = PYTHON_ERROR
            f.ret(1)


def _handle_signals_if_due(frame: _Frame) -> None:
    f, launch = frame.f, frame.launch
    with f.if_(f.compare("sgt", f.call("now", I64), launch["signals_due"])), frame.holding_gil():
        raised = f.compare("ne", f.call("PyErr_CheckSignals", I32), 0)
        launch["status"] = f.select(raised, constant(I32, PYTHON_ERROR), 0)


def _define_poll(module: Module) -> None:
    """`int32 poll(launch)`: a kernel that gets here is long, whatever was thought of it."""
    f = module.function("poll_launch", I32, [PTR], prefix="internal")
    launch = Fields(f, Launch, f.parameters[0])
    least = host.time_per_unit(f, constant(I64, POLL_NS), launch["next"])
    launch["unit_ns"] = f.select(f.compare("ogt", least, launch["unit_ns"]), least, launch["unit_ns"])
    f.ret(f.call("attend", I32, launch.base))


def _define_submit(module: Module) -> None:
    f = module.function("submit", I32, [PTR, PTR, PTR])
    state, _, words = f.parameters
    launch = Fields(f, Launch)
    frame = _Frame(f, launch, state)
    launch["poll"] = module.declare("poll_launch", I32, [PTR])
    launch["program"] = state
    launch["words"] = words
    launch["units"] = f.call(frame.program["count_units"], I64, words)
    launch["unit_ns"] = frame.program["unit_ns"]
    for name in "scratch", "next", "pool", "thread_state", "status":
        launch[name] = 0
    with _scratch(frame), _default_float_mode(f):
        _run(frame)
    _remember(frame)
    f.ret(launch["status"])


@contextmanager
def _scratch(frame: _Frame) -> Iterator[None]:
    """Borrow the process's spare block. A launch that finds it taken makes one, and the surplus is freed."""
    f, launch = frame.f, frame.launch
    spare = frame.process.address("scratch")
    with f.if_(frame.program.is_set("scratch_bytes"), likely=False):
        block = f.atomic("xchg", spare, constant(PTR, 0))
        launch["scratch"] = f.call("reserve", PTR, block, frame.program["scratch_bytes"])
        with f.if_(f.not_(launch.is_set("scratch"))):
            f.ret(OUT_OF_MEMORY)
    yield
    with f.if_(launch.is_set("scratch"), likely=False):
        surplus = f.atomic("xchg", spare, launch["scratch"])
        with f.if_(f.compare("ne", surplus, 0)):
            host.release(f, surplus)


@contextmanager
def _default_float_mode(f: Function) -> Iterator[None]:
    """Compute as the workers do, so that no result depends on the thread that happened to run it."""
    mode, unusual = host.float_mode(f)
    with f.if_(unusual, likely=False):
        host.set_float_mode(f)
    yield
    with f.if_(unusual, likely=False):
        host.set_float_mode(f, mode)


def _run(frame: _Frame) -> None:
    """Run chunks of units alone until none is left or the pool has the rest."""
    f, launch, program = frame.f, frame.launch, frame.program
    has_loops = program.is_set("has_loops")
    long = f.variable(I1, frame.is_long(frame.total_ns(), KEEP_SHARING_NS))
    doubtful = f.and_(has_loops, f.compare("sle", program["streak"], TRUSTED_STREAK))
    timed = f.or_(
        f.compare("ogt", frame.total_ns(), TINY_NS), f.and_(doubtful, f.compare("sgt", launch["units"], 1))
    )
    start, stopped = f.variable(I64, 0), f.variable(I32, 0)
    with f.loop() as loop:
        with f.if_(long.get(), likely=False):
            stopped.set(f.call("attend", I32, launch.base))
            f.jump_if(f.or_(f.compare("ne", stopped.get(), 0), launch.is_set("pool")), loop.exit)
        begin, count = launch["next"], f.variable(I64, frame.remaining())
        with f.if_(timed, likely=False):
            count.set(f.intrinsic("smin", count.get(), host.count_within(f, CHUNK_NS, launch["unit_ns"])))
            with f.if_(f.compare("eq", begin, 0)):
                start.set(f.call("now", I64))
        # What is taken cannot be shared later, so units that may loop for long are taken a few at a time.
        cautious = f.intrinsic("smin", count.get(), f.add(f.mul(begin, 3), 1))
        end = launch["next"] = f.add(begin, f.select(has_loops, cautious, count.get()))
        stopped.set(f.call(program["entry"], I32, launch["words"], begin, end, launch.base))
        f.jump_if(f.or_(f.compare("ne", stopped.get(), 0), launch.is_set("pool")), loop.exit, likely=False)
        with f.if_(timed, likely=False):
            elapsed = f.sub(f.call("now", I64), start.get())
            telling = f.compare("sgt", elapsed, TINY_NS)
            with f.if_(f.or_(telling, f.compare("eq", end, launch["units"]))):
                launch["unit_ns"] = host.time_per_unit(f, elapsed, end)
            long.set(f.and_(telling, frame.is_long(frame.remaining_ns(), COLD_NS)))
        f.jump_if(f.compare("sge", end, launch["units"]), loop.exit, likely=True)
    with f.if_(launch.is_set("pool"), likely=False):
        f.call(frame.process["finish"], VOID, launch["pool"], launch.base, stopped.get())


def _remember(frame: _Frame) -> None:
    """Take the GIL back, and keep what this launch has shown for the next."""
    f, launch, program, process = frame.f, frame.launch, frame.program, frame.process
    total_ns = frame.total_ns()
    with f.if_(launch.is_set("thread_state"), likely=False):
        with f.if_(frame.in_python()):
            f.call("PyEval_RestoreThread", VOID, launch["thread_state"])
        process["long_ns"] = f.binary("fadd", process["long_ns"], total_ns)
        process["last_long_launch"] = f.call("now", I64)
    cold = f.and_(program.is_set("was_shared"), f.not_(launch.is_set("pool")))
    with f.if_(f.or_(f.not_(cold), f.compare("ogt", total_ns, COLD_NS)), likely=True):
        program["unit_ns"] = launch["unit_ns"]
    program["was_shared"] = f.resize(launch.is_set("pool"), I64, signed=False)
    streak = f.add(program["streak"], 1)
    streak = f.select(f.compare("slt", streak, 2 * TRUSTED_STREAK), streak, TRUSTED_STREAK)
    program["streak"] = f.select(f.compare("ole", total_ns, LONG_NS), streak, 0)
