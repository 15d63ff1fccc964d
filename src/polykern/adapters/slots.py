"""What a binary tells of a kernel's parameters, and of a variable."""

from __future__ import annotations

from typing import NamedTuple

from polykern.spec import Passing


class Slot(NamedTuple):
    """What is told of one parameter of a kernel."""

    nbytes: int | None
    alignment: int | None = None
    is_float: bool | None = None
    passing: Passing | None = None  # POINTER, LOCAL_MEMORY, or BYTES for anything by value
    spelling: str = ""  # of its type, as in a demangled name


class Variable(NamedTuple):
    nbytes: int
    writable: bool
