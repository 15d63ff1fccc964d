"""The generated loop that submits a list of launches, again and again, with no Python between them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

from polykern.adapters.fields import Fields
from polykern.adapters.recordings import Command, Launch
from polykern.native import routines
from polykern.native.builder import I32, I64, PTR, VOID, Module, constant
from polykern.native.methods import Method
from polykern.spec import Record

_SIGNALS_EVERY = 1 << 8  # launches
_YIELD_EVERY = 1 << 15


class Loop(ctypes.Structure):
    _fields_ = (
        ("launches", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("queue", ctypes.c_void_p),
        ("record", ctypes.c_void_p),  # a fault record that ends the loop once it is filled
        ("signals_mask", ctypes.c_int64),  # one less than the launches between looks for a signal
        ("status", ctypes.c_int64),  # of the launch that ended it
    )


def _generate() -> Module:
    module = Module()
    f = module.function("replay", PTR, [PTR, PTR, I64, PTR])
    loop, made = Fields(f, Loop, f.call("PyLong_AsVoidPtr", PTR, f.parameters[0])), f.variable(I64, 0)
    repeats = f.call("PyLong_AsLongLong", I64, f.load(PTR, f.parameters[1]))
    launches, queue, record = loop["launches"], loop["queue"], loop["record"]
    with f.for_range(0, repeats), f.for_range(0, loop["count"]) as index:
        is_due = f.compare("eq", f.and_(made.get(), loop["signals_mask"]), 0)
        with f.if_(f.and_(is_due, f.compare("ne", made.get(), 0)), likely=False):
            with f.if_(f.compare("eq", f.and_(made.get(), _YIELD_EVERY - 1), 0)):
                f.call("PyEval_RestoreThread", VOID, f.call("PyEval_SaveThread", PTR))
            with f.if_(f.compare("ne", f.call("PyErr_CheckSignals", I32), 0)):
                f.ret(constant(PTR, 0))
        made.set(f.add(made.get(), 1))
        launch = Fields(f, Launch, f.offset(launches, f.mul(index, ctypes.sizeof(Launch))))
        status = f.call(launch["function"], I32, launch["state"], queue, launch["words"])
        has_faulted = f.compare("ne", f.load(I64, f.offset(record, Record.SITE, I64)), 0)
        with f.if_(f.or_(f.compare("ne", status, 0), has_faulted), likely=False):
            with f.if_(f.compare("ne", f.call("PyErr_Occurred", PTR), 0)):
                f.ret(constant(PTR, 0))
            loop["status"] = f.resize(status, I64, signed=True)
            f.ret(f.call("PyLong_FromLongLong", PTR, f.add(index, 1)))
    f.ret(f.call("PyLong_FromLongLong", PTR, constant(I64, 0)))
    return module


@cache
def _method() -> Method:
    return Method(b"replay", routines.load("replay", _generate, ["replay"])["replay"])


def _launch(command: Command) -> Launch:
    return Launch(*command.submitter, command.words.buffer_info()[0])


class Submissions:
    """Launches for one queue. `run(repeats)` gives 0, or the number, from 1, of the one that failed."""

    def __init__(self, commands: Sequence[Command], queue: int, record: int, *, may_block: bool) -> None:
        """If a submit `may_block` in a driver, Ctrl-C is looked for before each."""
        self._commands = list(commands)  # which hold the words
        self._launches = (Launch * len(commands))(*map(_launch, commands))
        mask = 0 if may_block else _SIGNALS_EVERY - 1
        self.loop = Loop(ctypes.addressof(self._launches), len(commands), queue, record, mask)
        self.run: Callable[[int], int] = _method().bound(ctypes.addressof(self.loop))

    def __setitem__(self, index: int, command: Command) -> None:
        self._commands[index] = command
        self._launches[index] = _launch(command)
