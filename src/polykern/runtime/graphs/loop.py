"""The generated loop that submits a list of launches, again and again, with no Python between them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

from polykern.adapters.fields import Fields
from polykern.adapters.interface import PYTHON_ERROR
from polykern.native import routines
from polykern.native.builder import I32, I64, PTR, VOID, Module
from polykern.spec import Record

_SIGNALS_EVERY = 1 << 8  # launches
_YIELD_EVERY = 1 << 15


class Launch(ctypes.Structure):
    _fields_ = (("submit", ctypes.c_void_p), ("state", ctypes.c_void_p), ("words", ctypes.c_void_p))


class Loop(ctypes.Structure):
    _fields_ = (
        ("launches", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("queue", ctypes.c_void_p),
        ("record", ctypes.c_void_p),  # a fault record that ends the loop once it is filled
        ("last", ctypes.c_int64),  # the index of the launch that ended it
    )


def _generate() -> Module:
    module = Module()
    f = module.function("replay", I32, [PTR, I64])
    loop, made = Fields(f, Loop, f.parameters[0]), f.variable(I64, 0)
    launches, queue, record = loop["launches"], loop["queue"], loop["record"]
    with f.for_range(0, f.parameters[1]), f.for_range(0, loop["count"]) as index:
        launch = Fields(f, Launch, f.offset(launches, f.mul(index, ctypes.sizeof(Launch))))
        status = f.call(launch["submit"], I32, launch["state"], queue, launch["words"])
        has_faulted = f.compare("ne", f.load(I64, f.offset(record, Record.SITE, I64)), 0)
        with f.if_(f.or_(f.compare("ne", status, 0), has_faulted), likely=False):
            loop["last"] = index
            f.ret(status)
        made.set(f.add(made.get(), 1))
        with f.if_(f.compare("eq", f.and_(made.get(), _SIGNALS_EVERY - 1), 0), likely=False):
            with f.if_(f.compare("eq", f.and_(made.get(), _YIELD_EVERY - 1), 0)):
                f.call("PyEval_RestoreThread", VOID, f.call("PyEval_SaveThread", PTR))
            with f.if_(f.compare("ne", f.call("PyErr_CheckSignals", I32), 0)):
                f.ret(PYTHON_ERROR)
    f.ret(0)
    return module


@cache
def routine() -> Callable[[int, int], int]:
    """`int32 replay(loop, int64 repeats)`, which gives the first status that is not 0."""
    address = routines.load("replay", _generate, ["replay"])["replay"]
    return ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)(address)
