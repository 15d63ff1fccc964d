"""The frontend's result: a kernel's IR, and what the runtime must know about it before compiling."""

from __future__ import annotations

from collections.abc import Mapping
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polykern.compiler.signature import Options, Signature
from polykern.errors import Location

if TYPE_CHECKING:
    from polykern.compiler import ir
    from polykern.compiler.printing import Template

ABSENT: Any = object()
"""The value of a watched name that is not bound, such as a global that would hide a built-in."""


class Watch(NamedTuple):
    """A binding that was compiled in. The trace is stale once it holds another object or number."""

    holder: object  # a dict (`name` is a key), a closure cell, or any other object (`name` is an attribute)
    name: str
    value: object

    def holds(self) -> bool:
        if type(self.holder) is dict:
            return self.holder.get(self.name, ABSENT) is self.value
        name = "cell_contents" if isinstance(self.holder, CellType) else self.name
        try:
            return _is_same(getattr(self.holder, name), self.value)
        except (AttributeError, ValueError):
            return self.value is ABSENT


def _is_same(new: object, old: object) -> bool:
    """A property makes a new object each time. Bits are compared, since 0.0 == -0.0 and NaN != NaN."""
    if new is old or type(new) is not type(old):
        return new is old
    if type(new) is tuple and type(old) is tuple:
        return len(new) == len(old) and all(map(_is_same, new, old))
    if type(new) in (float, complex) or isinstance(new, np.number):
        return np.asarray(new).tobytes() == np.asarray(old).tobytes()
    return type(new) in (int, str) and new == old


class Trace(NamedTuple):
    """A kernel, read for one signature."""

    kernel: ir.Kernel
    signature: Signature
    options: Options
    digest: str  # of everything above: equal digests compile to equal variants
    watches: tuple[Watch, ...]
    written: frozenset[int]  # the arrays that it may write, each as the index of its first word
    uses_groups: bool
    parameters: tuple[str, ...]
    locations: Mapping[ir.Value, Location]  # of its accesses, group operations and float64 values
    function: FunctionType
    breakpoint: Location | None  # its first call of `breakpoint()`
    prints: tuple[Template, ...] = ()  # if any, it takes one more array: see `compiler.printing`
