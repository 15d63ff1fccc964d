"""Whether a function's operations follow from its arguments and a few names alone.

Such a function need not run again for like arguments. The test is of its bytecode, and errs towards running.
"""

from __future__ import annotations

import builtins
import dis
import math
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from polykern.tensor import functions
from polykern.tensor.elementwise import is_supported

Watch = tuple[Any, str, object]
"""A namespace, or else an object; a name in it; and the value that it had."""

_ABSENT = object()
_KNOWN = (
    *(np, math, abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, max, min),
    *(pow, range, reversed, round, slice, sum, tuple, zip),
)
_ATTRIBUTES = {
    *(name for name, value in vars(np).items() if isinstance(value, np.ufunc | float)),
    *(function.__name__ for function in functions.HANDLERS),
    *(name for name in vars(math) if not name.startswith("_")),
    *np.sctypeDict,
    *["T", "mT", "shape", "ndim", "size", "dtype", "type", "itemsize", "newaxis", "flatten", "split"],
    *["linalg", "items", "keys", "values", "append"],
}
_CHANGING = "STORE_GLOBAL", "STORE_ATTR", "DELETE_", "IMPORT_", "LOAD_NAME", "LOAD_SUPER", "LOAD_BUILD_CLASS"
CONSTANTS = {type(None), bool, int, float, str, type(...)}


class _ImpureError(Exception):
    pass


def watches_of(function: object) -> list[Watch] | None:
    """What must stay as it is for the function to do the same; None if that cannot be told."""
    try:
        return list(_watches(function, set()))
    except (_ImpureError, ValueError):  # An empty cell is a ValueError.
        return None


def hold(watches: list[Watch]) -> bool:
    for holder, name, value in watches:
        if (
            holder.get(name, _ABSENT) if type(holder) is dict else getattr(holder, name, _ABSENT)
        ) is not value:
            return False
    return True


def _watches(value: Any, seen: set[int]) -> Iterator[Watch]:
    is_type = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    is_known = any(value is each for each in _KNOWN)
    is_number = type(value) in CONSTANTS or isinstance(value, np.number)
    if (
        is_type
        or is_known
        or is_number
        or (isinstance(value, np.ufunc) and is_supported(value))
        or id(value) in seen
    ):
        return
    seen.add(id(value))
    if not _ATTRIBUTES.isdisjoint(getattr(value, "__dict__", ())):  # A function may have its own `gamma`.
        raise _ImpureError
    if type(value).__module__ == "polykern.tensor.function":
        yield from _watches(value.__wrapped__, seen)
    elif type(value) is tuple:
        for item in value:
            yield from _watches(item, seen)
    elif type(value) is FunctionType:
        for watch in _read_by(value):
            yield watch
            if watch[2] is not _ABSENT and not (
                watch[0] is value and watch[1] in ("__code__", "__kwdefaults__")
            ):
                yield from _watches(watch[2], seen)
    else:
        raise _ImpureError


def _read_by(function: FunctionType) -> Iterator[Watch]:
    yield function, "__code__", function.__code__
    yield function, "__defaults__", function.__defaults__
    if function.__code__.co_kwonlyargcount:
        yield function, "__kwdefaults__", function.__kwdefaults__
    yield from ((function.__kwdefaults__, *item) for item in (function.__kwdefaults__ or {}).items())
    yield from ((cell, "cell_contents", cell.cell_contents) for cell in function.__closure__ or ())
    for name in set(_globals_of(function.__code__, function.__code__.co_freevars)):
        yield function.__globals__, name, function.__globals__.get(name, _ABSENT)
        if name not in function.__globals__:
            yield vars(builtins), name, vars(builtins).get(name, _ABSENT)


def _globals_of(code: CodeType, enclosing: tuple[str, ...]) -> Iterator[str]:
    for step in dis.get_instructions(code):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if step.opname.startswith(_CHANGING) or (is_attribute and step.argval not in _ATTRIBUTES):
            raise _ImpureError
        if step.opname == "STORE_DEREF" and step.argval in enclosing:
            raise _ImpureError
        if step.opname == "LOAD_GLOBAL":
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _globals_of(step.argval, enclosing)
