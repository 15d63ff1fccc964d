"""The generated code of the thread pool, which runs one launch's units at a time.

Each thread of a job gets an equal range in its slot, the same from one launch to the next, so that its data
stays in its cache. It takes pieces from the front of that range, and then from the back of the others'.

Threads do not join or leave a job. A job is over when every step has been reported finished, so it outlives
any piece that is taken and not yet reported; and only a thread that holds such a piece relies on the job's
fields. Nobody therefore waits for a thread that is asleep or late: its range is simply taken by the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import sizeof

from polykern.adapters.fields import Fields
from polykern.adapters.native_cpu import host
from polykern.adapters.native_cpu.layout import OUT_OF_MEMORY, Launch, Pool, Program, Slot, Worker
from polykern.native.builder import I1, I32, I64, PTR, VOID, Function, Module, Value, constant

THREAD_NS = 150  # the least work for which a thread is brought in
LEAST_PIECE_NS = 1_500
MOST_PIECE_NS = 200_000
LEAST_PATIENCE_NS = 3_000
MOST_PATIENCE_NS = 100_000
OVERHEAD_NS = 20_000  # more than sharing a job costs
MOST_CLOCK_NS = 100  # if reading the clock takes longer, the thread was interrupted
WAKE_NS = 60_000  # a lone launch that is shorter is over before a sleeping thread can help
YIELD_AFTER_NS = 50_000  # a thread that has spun this long lets others have its core
LONGEST_NAP_MICROSECONDS = 2_000
WAKE_FAN_OUT = 4  # each thread wakes this many others, so that no one makes all the system calls

_HALF = 32
_LOW_HALF = (1 << _HALF) - 1


def generate() -> Module:
    module = Module()
    for define in (
        host.define_clock,
        host.define_reserve,
        _define_share,
        _define_wake,
        _define_run_piece,
        _define_take_part,
        _define_finish,
        _define_poll,
        _define_work,
    ):
        define(module)
    return module


def _slot(f: Function, pool: Fields, index: Value) -> Fields:
    return Fields(f, Slot, f.offset(pool.base, f.add(f.mul(index, sizeof(Slot)), sizeof(Pool))))


def _pack(f: Function, low: Value, high: Value) -> Value:
    return f.or_(low, f.binary("shl", high, _HALF))


def _team(f: Function, ticket: Value) -> Value:
    return f.and_(ticket, _LOW_HALF)


def _define_share(module: Module) -> None:
    """`void share(pool, launch, last_long_launch)` makes a launch's remaining units the job, if it can."""
    f = module.function("share", VOID, [PTR, PTR, I64])
    pool, launch = Fields(f, Pool, f.parameters[0]), Fields(f, Launch, f.parameters[1])
    remaining = f.sub(launch["units"], launch["next"])
    work_ns = host.time_of(f, remaining, launch["unit_ns"])
    asleep = f.compare("sgt", f.sub(f.call("now", I64), f.parameters[2]), host.SPIN_NS)
    with f.if_(f.and_(asleep, f.compare("olt", work_ns, WAKE_NS))):
        f.ret()
    with f.if_(f.compare("ne", f.compare_exchange(pool.address("busy"), constant(I64, 0), 1), 0)):
        f.ret()
    launch["pool"] = pool.base

    # A power of two, so that noise in the estimate seldom moves data from one core to another.
    wanted = f.intrinsic("smax", host.count_within(f, work_ns, THREAD_NS), 2)
    rounded = f.binary("lshr", constant(I64, 1 << 63), f.intrinsic("ctlz", wanted, constant(I1, 0)))
    team = f.select(f.compare("sge", wanted, pool["threads"]), pool["threads"], rounded)
    team = f.intrinsic("smin", team, launch["units"])
    steps = _describe_job(f, pool, launch, remaining, team)
    pool["issued"] = f.add(pool["issued"], steps)
    serial = pool["ticket"] = f.add(pool["ticket"], 1)
    with f.for_range(1, team) as index:
        host.prefetch_to_write(f, _slot(f, pool, index).base)
    # Downwards, so that a thread that sees its ticket can rely on the tickets of those that it wakes.
    with f.for_range(0, team) as count:
        after = f.sub(team, count)
        index = f.sub(after, 1)
        begin, end = (f.binary("udiv", f.mul(steps, bound), team) for bound in (index, after))
        slot = _slot(f, pool, index)
        slot.store("range", _pack(f, begin, end), "release")
        slot.store("ticket", _pack(f, team, serial), "release")
    f.call("wake", VOID, pool.base, constant(I64, 0), team)


def _describe_job(f: Function, pool: Fields, launch: Fields, remaining: Value, team: Value) -> Value:
    """Fill in the job's fields, and give its number of steps."""
    program = Fields(f, Program, launch["program"])
    step = f.add(f.binary("lshr", remaining, _HALF - 1), 1)
    steps = f.add(f.binary("udiv", f.sub(remaining, 1), step), 1)
    step_ns = host.time_of(f, step, launch["unit_ns"])
    # Units with loops may be very uneven, or much slower than they last were, so their pieces stay small.
    shift = f.select(program.is_set("has_loops"), constant(I64, 4), 1)
    small = f.intrinsic("smax", f.binary("lshr", f.binary("udiv", steps, team), f.sub(shift, 1)), 1)
    pool["entry"] = program["entry"]
    pool["words"] = launch["words"]
    pool["first"] = launch["next"]
    pool["step"] = step
    pool["units"] = launch["units"]
    pool["scratch_bytes"] = program["scratch_bytes"]
    pool["out_of_memory"] = 0
    pool.store(
        "least", f.intrinsic("smin", host.count_within(f, LEAST_PIECE_NS, step_ns), small), "monotonic"
    )
    pool.store("most", host.count_within(f, MOST_PIECE_NS, step_ns), "monotonic")
    pool.store("shift", shift, "monotonic")
    pool.store("stop", 0, "monotonic")
    return steps


def _define_wake(module: Module) -> None:
    """`void wake(pool, index, team)` wakes those of a thread's children in the team that sleep."""
    f = module.function("wake", VOID, [PTR, I64, I64], prefix="internal")
    pool, index, team = Fields(f, Pool, f.parameters[0]), *f.parameters[1:]
    first = f.add(f.mul(index, WAKE_FAN_OUT), 1)
    f.emit(VOID, "fence seq_cst")
    with f.for_range(first, f.intrinsic("smin", f.add(first, WAKE_FAN_OUT), team)) as child:
        slot = _slot(f, pool, child)
        with f.if_(slot.is_set("asleep", "monotonic")):
            f.call("pthread_mutex_lock", I32, slot.address("mutex"))
            slot.store("asleep", 0, "monotonic")
            f.call("pthread_mutex_unlock", I32, slot.address("mutex"))
            f.call("pthread_cond_signal", I32, slot.address("condition"))


def _define_run_piece(module: Module) -> None:
    """`bool run_piece(pool, own slot, slot, context)` runs a piece of a slot's range, if any is left."""
    f = module.function("run_piece", I1, [PTR, PTR, PTR, PTR], prefix="internal")
    pool, own, slot, context = (
        Fields(f, layout, base) for layout, base in zip((Pool, Slot, Slot, Worker), f.parameters, strict=True)
    )
    is_own = f.compare("eq", own.base, slot.base)
    with f.loop() as loop:
        seen = slot.load("range", "acquire")
        low, high = f.and_(seen, _LOW_HALF), f.binary("lshr", seen, _HALF)
        with f.if_(f.compare("eq", low, high)):
            f.ret(0)
        count = _piece_size(f, pool, f.sub(high, low))
        begin = f.select(is_own, low, f.sub(high, count))
        rest = f.select(is_own, _pack(f, f.add(low, count), high), _pack(f, low, begin))
        f.jump_if(f.compare("eq", f.compare_exchange(slot.address("range"), seen, rest), seen), loop.exit)

    # Only a worker can lack scratch memory here: a launch has its own before it starts.
    with f.if_(f.and_(pool.is_set("scratch_bytes"), own.is_set("index")), likely=False):
        context["scratch"] = f.call("reserve", PTR, context["scratch"], pool["scratch_bytes"])
        with f.if_(f.not_(context.is_set("scratch"))):
            pool.store("out_of_memory", 1, "monotonic")
            pool.store("stop", 1, "monotonic")
    with f.if_(f.not_(pool.is_set("stop", "monotonic"))):
        first = f.add(pool["first"], f.mul(begin, pool["step"]))
        end = f.intrinsic("umin", f.add(first, f.mul(count, pool["step"])), pool["units"])
        with _timed_if(f, pool, f.not_(own.is_set("index"))):
            _stop_if(f, pool, f.call(pool["entry"], I32, pool["words"], first, end, context.base))
        _stop_if(f, pool, f.call(context["poll"], I32, context.base))
    own.store("finished", f.add(own.load("finished", "monotonic"), count), "release")
    f.ret(1)


@contextmanager
def _timed_if(f: Function, pool: Fields, is_launcher: Value) -> Iterator[None]:
    """Add the body's time to the launcher's, less that of reading the clock, which can be most of it."""
    start = f.variable(I64, 0)
    with f.if_(is_launcher):
        first, second = f.call("now", I64), f.call("now", I64)
        start.set(f.add(second, f.intrinsic("smin", f.sub(second, first), MOST_CLOCK_NS)))
    yield
    with f.if_(is_launcher):
        pool["launcher_ns"] = f.add(pool["launcher_ns"], f.sub(f.call("now", I64), start.get()))


def _piece_size(f: Function, pool: Fields, remaining: Value) -> Value:
    """It may read an earlier job's fields, and is between 1 and `remaining` whatever they hold."""
    least, most, shift = (pool.load(name, "monotonic") for name in ("least", "most", "shift"))
    count = f.intrinsic("smax", f.intrinsic("smin", f.binary("lshr", remaining, shift), most), least)
    everything = f.or_(f.compare("slt", f.sub(remaining, count), least), pool.is_set("stop", "monotonic"))
    return f.select(everything, remaining, count)


def _stop_if(f: Function, pool: Fields, result: Value) -> None:
    with f.if_(f.compare("ne", result, 0), likely=False):
        pool.store("stop", 1, "monotonic")


def _define_take_part(module: Module) -> None:
    """`void take_part(pool, own slot, ticket, context, count)` empties that many ranges, its own first."""
    f = module.function("take_part", VOID, [PTR, PTR, I64, PTR, I64], prefix="internal")
    pool, own = Fields(f, Pool, f.parameters[0]), Fields(f, Slot, f.parameters[1])
    ticket, context, count = f.parameters[2:]
    team = _team(f, ticket)
    with f.for_range(own["index"], f.add(own["index"], count)) as turn:
        slot = _slot(f, pool, f.select(f.compare("slt", turn, team), turn, f.sub(turn, team)))
        with f.loop() as loop:
            # A worker that is still looking when the next job comes starts that one at its own range.
            with f.if_(f.compare("ne", own.load("ticket", "monotonic"), ticket)):
                f.ret()
            f.jump_if(f.not_(f.call("run_piece", I1, pool.base, own.base, slot.base, context)), loop.exit)


@contextmanager
def _taking_part(f: Function, own: Fields, ticket: Value, context: Value) -> Iterator[tuple[Value, str]]:
    """Run a thread's own range, then spin, stealing once that has gone on for a while.

    The body is the rest of each turn. It gets the time since the stealing, and the block to leave by.
    """
    start = f.call("now", I64)
    f.call("take_part", VOID, own["pool"], own.base, ticket, context, constant(I64, 1))
    since, stolen = f.variable(I64, f.call("now", I64)), f.variable(I1, 0)
    patience = _patience(f, Fields(f, Pool, own["pool"]), f.sub(since.get(), start))
    with f.loop() as loop:
        spun = f.sub(f.call("now", I64), since.get())
        idle = f.select(stolen.get(), spun, 0)
        yield idle, loop.exit
        with f.if_(f.and_(f.not_(stolen.get()), f.compare("sgt", spun, patience))):
            f.call("take_part", VOID, own["pool"], own.base, ticket, context, _team(f, ticket))
            stolen.set(1)
            since.set(f.call("now", I64))
        with f.if_(f.compare("sgt", idle, YIELD_AFTER_NS)):
            f.call("sched_yield", I32)
        host.pause(f)


def _patience(f: Function, pool: Fields, own_ns: Value) -> Value:
    """How long to wait before stealing: as long again as the own range took, or less where work is uneven.

    Stolen data is in the wrong cache at the next launch, which makes its owner late and has it stolen again.
    """
    doubled = f.mul(f.intrinsic("smin", own_ns, MOST_PATIENCE_NS), 2)
    return f.add(f.binary("lshr", doubled, pool.load("shift", "monotonic")), LEAST_PATIENCE_NS)


def _define_finish(module: Module) -> None:
    """`void finish(pool, launch, int32 stopped)` takes part in the job, waits for it and frees the pool."""
    f = module.function("finish", VOID, [PTR, PTR, I32])
    pool, launch = Fields(f, Pool, f.parameters[0]), Fields(f, Launch, f.parameters[1])
    _stop_if(f, pool, f.parameters[2])
    own = _slot(f, pool, constant(I64, 0))
    start, finished_before = f.call("now", I64), own["finished"]
    pool["launcher_ns"] = 0
    with _taking_part(f, own, own["ticket"], launch.base) as (idle, done):
        f.jump_if(f.compare("eq", _count_finished(f, pool), pool["issued"]), done)
        with f.if_(f.compare("sgt", idle, 2 * host.SPIN_NS)):
            _stop_if(f, pool, f.call(launch["poll"], I32, launch.base))
            nap = f.intrinsic("smin", f.binary("lshr", idle, 16), LONGEST_NAP_MICROSECONDS)  # 1.5% of it
            f.call("usleep", I32, f.resize(nap, I32, signed=False))

    # The cost of sharing must stay out of the estimate, or a launch that became tiny would be shared for
    # ever. So it is this thread's own pace, unless the wait for the others shows that they had more to do.
    steps = f.sub(own["finished"], finished_before)
    pace = host.time_per_unit(f, pool["launcher_ns"], f.mul(steps, pool["step"]))
    elapsed = f.sub(f.sub(f.call("now", I64), start), OVERHEAD_NS)
    bound = host.time_per_unit(f, elapsed, f.sub(pool["units"], pool["first"]))
    with f.if_(f.and_(f.compare("ne", steps, 0), f.not_(pool.is_set("stop", "monotonic")))):
        launch["unit_ns"] = f.select(f.compare("ogt", pace, bound), pace, bound)
    with f.if_(f.and_(pool.is_set("out_of_memory"), f.not_(launch.is_set("status")))):
        launch["status"] = OUT_OF_MEMORY
    pool.store("busy", 0, "release")


def _count_finished(f: Function, pool: Fields) -> Value:
    """Over all slots: a thread that was late for an earlier job may have taken a piece of this one."""
    total = f.variable(I64, 0)
    with f.for_range(0, pool["threads"]) as index:
        total.set(f.add(total.get(), _slot(f, pool, index).load("finished", "acquire")))
    return total.get()


def _define_poll(module: Module) -> None:
    f = module.function("poll_worker", I32, [PTR], prefix="internal")
    pool = Fields(f, Pool, Fields(f, Worker, f.parameters[0])["pool"])
    f.ret(f.resize(pool.load("stop", "monotonic"), I32, signed=False))


def _define_work(module: Module) -> None:
    """`void *work(slot)` is a worker's whole life."""
    f = module.function("work", PTR, [PTR])
    own, context = Fields(f, Slot, f.parameters[0]), Fields(f, Worker)
    host.set_float_mode(f)
    context["poll"] = module.declare("poll_worker", I32, [PTR])
    context["scratch"] = 0
    context["pool"] = own["pool"]
    with f.loop():
        ticket = own.load("ticket", "acquire")
        f.call("wake", VOID, own["pool"], own["index"], _team(f, ticket))
        with _taking_part(f, own, ticket, context.base) as (idle, done):
            f.jump_if(f.compare("ne", own.load("ticket", "monotonic"), ticket), done)
            with f.if_(f.compare("sgt", idle, host.SPIN_NS)):
                _sleep(f, own, ticket)


def _sleep(f: Function, own: Fields, ticket: Value) -> None:
    """Sleep until woken, unless the slot has a new ticket already."""
    f.call("pthread_mutex_lock", I32, own.address("mutex"))
    own.store("asleep", 1, "seq_cst")
    with f.if_(f.compare("eq", own.load("ticket", "seq_cst"), ticket)):
        f.call("pthread_cond_wait", I32, own.address("condition"), own.address("mutex"))
    own.store("asleep", 0, "monotonic")
    f.call("pthread_mutex_unlock", I32, own.address("mutex"))
