"""The native fast path of `kernel.launch`: one generated routine, driven by tables.

After a launch in Python, `recipe` writes down what was checked and how the words were made, as an `Entry`
of `records`. The routine (`routine`, with `unpacking` and `conditions`) replays the first entry that fits
a call. It raises nothing of its own: a call that fits none goes to Python, untouched. There
`recall` has the same routine check what it can of a call that it may not run.
"""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache
from typing import TYPE_CHECKING, Any

from polykern.native.methods import Method
from polykern.runtime.locks import SETUP

if TYPE_CHECKING:
    from polykern.compiler.trace import Trace
    from polykern.native.builder import Module
    from polykern.runtime.launch import Launch
    from polykern.runtime.launcher.recipe import Learned

_MOST_ENTRIES = 64
_DOCUMENTATION = b"""launch($self, global_size, /, *args, local_size=None, queue=None)
--

Run the kernel once for each work-item of `global_size`, an integer or a tuple of up to three.

The device is the queue's, else that of the arrays, else the CPU. A launch with a host array is finished on
return; any other is queued."""

# Every `kernel.launch` shares this definition. Until the routine is loaded its function is one that simply
# calls `self`, so a `launch` that was saved earlier becomes fast with all the others.
_CALL_SELF = ctypes.cast(ctypes.pythonapi.PyObject_Vectorcall, ctypes.c_void_p).value
_method = Method(b"launch", _CALL_SELF, _DOCUMENTATION)
_routine = _CALL_SELF
_diverted: dict[object, int] = {}  # by whom, and on which thread
_diverting = threading.RLock()

# The routine relies on the GIL, and on the object header of the builds that have it.
IS_SUPPORTED = object.__basicsize__ == 16


class Table:
    """A kernel's entries, the newest first. A subclass's `__call__` is the launch in Python."""

    __slots__ = ("entries", "passes_gate")

    def __init__(self) -> None:
        self.entries: tuple[Learned, ...] = ()  # replaced, never changed: the routine may be reading it
        self.passes_gate = False  # whether its caller has checked the stream, and holds the lock

    def builtin(self) -> Any:
        """`kernel.launch`."""
        return _method.bound(self)

    def learn(self, launch: Launch, *, repeated: bool) -> None:
        """Make launches like this one native. The routine is loaded once some program runs a second time."""
        if _diverted or (_method.function == _CALL_SELF and not repeated):
            return
        from polykern.runtime.launcher import recipe

        load_routine()
        if learned := recipe.learn(launch, self.entries):
            self.add(learned)

    def add(self, learned: Learned) -> None:
        others = (entry for entry in self.entries if entry.key != learned.key)
        self.entries = (learned, *others)[:_MOST_ENTRIES]

    def forget(self, trace: Trace | None = None) -> None:
        """Drop the entries of one trace, or all."""
        self.entries = tuple(entry for entry in self.entries if trace and entry.trace is not trace)


class Attempts(Table):
    """A table for Python's own calls of the routine, which no capture or layer diverts."""

    def __call__(self, *given: Any, **keywords: Any) -> bool:
        """What the routine gives for a call that it leaves to Python."""
        return False

    def builtin(self) -> Any:
        return _undiverted().bound(self)


@cache
def _undiverted() -> Method:
    return Method(b"attempt", load_routine())


def _generate() -> Module:
    from polykern.runtime.launcher import routine

    return routine.generate()


@cache
def load_routine() -> int:
    from polykern.native import routines

    global _routine
    with SETUP:
        _routine = routines.load("launcher", _generate, ["launch"], level=2)["launch"]
        divert(None, False)
    return _routine


def is_diverted() -> bool:
    return bool(_diverted)


def divert(by: object, to_python: bool) -> None:
    """Send every launch of every kernel to Python, where layers and captures see it, until none asks that."""
    with _diverting:
        if to_python:
            _diverted[by] = threading.get_ident()
        else:
            _diverted.pop(by, None)
        _method.function = _CALL_SELF if _diverted else _routine


def _forget_other_threads() -> None:
    """In a forked child, where their captures will never end."""
    global _diverting
    _diverting = threading.RLock()
    for by, thread in list(_diverted.items()):
        divert(by, thread == threading.get_ident())
    divert(None, False)


os.register_at_fork(after_in_child=_forget_other_threads)
