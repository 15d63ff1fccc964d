"""Hides calls from debuggers, so that stepping through a kernel never enters the code that runs it.

A wrapper written in Python would itself be stepped into, so these are native.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from polykern.native import routines
from polykern.native.builder import I64, PTR, VOID, Module
from polykern.native.methods import Method

_SUSPEND, _RESUME = "PyThreadState_EnterTracing", "PyThreadState_LeaveTracing"
_AROUND = {"hidden": (_SUSPEND, _RESUME), "visible": (_RESUME, _SUSPEND)}


def _generate() -> Module:
    module = Module()
    for name, (before, after) in _AROUND.items():
        f = module.function(name, PTR, [PTR, PTR, I64, PTR])
        thread = f.call("PyThreadState_Get", PTR)
        f.call(before, VOID, thread)
        result = f.call("PyObject_Vectorcall", PTR, *f.parameters)
        f.call(after, VOID, thread)
        f.ret(result)
    return module


@cache
def _method(name: str) -> Method:
    return Method(name.encode(), routines.load("visibility", _generate, _AROUND, level=0)[name])


def hidden(function: Callable[..., Any]) -> Any:
    """The function, run with tracing suspended."""
    return _method("hidden").bound(function)


def visible(function: Callable[..., Any]) -> Any:
    """The function, run with tracing resumed. Only a hidden function may call it."""
    return _method("visible").bound(function)
