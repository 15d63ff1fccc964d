"""Generated code for the start of a wait, which is all of most, and the thread of a `Waiter`."""

from __future__ import annotations

import time

from polykern.adapters.fields import Fields
from polykern.adapters.opencl.api import CL
from polykern.adapters.opencl.layout import Device, Waiter
from polykern.native.builder import I32, I64, PTR, Function, Module, Value, constant

_NULL = constant(PTR, 0)


def define(module: Module) -> None:
    _define_poll(module)
    f = module.function("run_waiter", PTR, [PTR])
    waiter = Fields(f, Waiter, f.parameters[0])
    with f.loop() as loop:
        f.jump_if(f.compare("ne", f.call("sem_wait", I32, waiter.address("go")), 0), loop.next)
        f.call(
            Fields(f, Device, waiter["device"])["wait_event"], I32, constant(I32, 1), waiter.address("event")
        )
        f.call("sem_post", I32, waiter.address("done"))


def _define_poll(module: Module) -> None:
    """`int32 poll_event(device, queue, event *, nanoseconds)`, which given a queue first records the event.

    It gives 0 if the event is done by then, more if it is not, and less for a failure.
    """
    f = module.function("poll_event", I32, [PTR, PTR, PTR, I64])
    device, (queue, event, patience) = Fields(f, Device, f.parameters[0]), f.parameters[1:]

    def check(status: Value) -> None:
        with f.if_(f.compare("slt", status, 0), likely=False):
            f.ret(status)

    with f.if_(f.compare("ne", queue, _NULL)):
        check(f.call(device["mark"], I32, queue, constant(I32, 0), _NULL, event))
        check(f.call(device["flush"], I32, queue))
    deadline, state = f.add(_now(f), patience), f.variable(I32)
    with f.loop() as loop:
        question = constant(I32, CL.EVENT_COMMAND_EXECUTION_STATUS), constant(I64, 4), state.address, _NULL
        check(f.call(device["ask_event"], I32, f.load(PTR, event), *question))
        check(state.get())
        f.jump_if(f.compare("eq", state.get(), CL.COMPLETE), loop.exit)
        with f.if_(f.compare("sge", _now(f), deadline)):
            f.ret(state.get())
        f.call("sched_yield", I32)
    # Only a wait is sure to show the host what the work wrote.
    f.ret(f.call(device["wait_event"], I32, constant(I32, 1), event))


def _now(f: Function) -> Value:
    moment = f.allocate(I64, 2)
    f.call("clock_gettime", I32, constant(I32, time.CLOCK_MONOTONIC), moment)
    return f.add(f.mul(f.load(I64, moment), 10**9), f.load(I64, f.offset(moment, 1, I64)))
