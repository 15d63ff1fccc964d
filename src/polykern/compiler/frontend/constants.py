"""Objects from outside the kernel that are compiled in: numbers, tuples and read-only arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, cast

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import (
    U16,
    NarrowType,
    is_complex,
    part_types,
    storage_type,
)
from polykern.compiler.frontend.numbers import as_integer
from polykern.compiler.frontend.values import (
    Complex,
    Known,
    Narrow,
    Number,
    Operand,
    Range,
    Slice,
    Tuple,
    View,
    has_more_parts,
)
from polykern.compiler.signature import overridden_by
from polykern.spec import MAX_ARRAY_DIMENSIONS

MAX_TABLE_BYTES = 16 << 20
_MOST_NESTED_ITEMS = 1 << 16


class _Snapshot:
    """A read-only array's owner can make it writable for a while, and an older view can write it anyway."""

    def __init__(self, array: np.ndarray[Any, Any], owner: np.ndarray[Any, Any]) -> None:
        self._array, self._owner = array, owner
        self._content = bytearray(self._bytes())  # Unlike bytes, it is compared with a buffer in place.
        self._live = self._bytes() if array.flags.c_contiguous else None

    def _bytes(self) -> memoryview:
        return self._array.ravel().view(np.uint8).data

    @property
    def holds(self) -> bool:
        return not self._owner.flags.writeable and self._content == (self._live or self._bytes())


def lift(context: Context, object: Any, name: str) -> Operand:
    """What stands for a Python object that is compiled in."""
    if isinstance(object, np.void):
        context.fail(f"{name} is a record, which could change: pass it as an argument, without pk.Const")
    if isinstance(object, np.generic) and not isinstance(object, str):
        return _numpy_scalar(object, context.type_of(object.dtype, name))
    if method := overridden_by(type(object)):
        context.fail(f"the class of {name} defines {method}, which a kernel would not call: convert {name}")
    python: Any
    for python in int, float, complex:
        if isinstance(object, python) and not isinstance(object, bool | Enum):
            return Known(python(object))
    if isinstance(object, tuple):
        limit_items(context, object, lambda each: each if isinstance(each, tuple) else ())
        cls = type(object) if hasattr(object, "_fields") else tuple
        return Tuple(tuple(lift(context, item, name) for item in object), cls)
    if isinstance(object, slice):
        return Slice(*(lift(context, end, name) for end in (object.start, object.stop, object.step)))
    if isinstance(object, range):
        return Range(*(as_integer(context, Known(n), name) for n in (object.start, object.stop, object.step)))
    if isinstance(object, np.ndarray):
        return table(context, object, name)
    if isinstance(object, list | dict | set | bytearray):
        context.fail(
            f"{name} is a {type(object).__name__}, which could change: make it a tuple, or pass an array"
        )
    return Known(object)


def limit_items(context: Context, whole: object, items_of: Callable[[Any], Sequence[Any]]) -> None:
    if has_more_parts(whole, items_of, _MOST_NESTED_ITEMS):
        context.fail(
            "this tuple is too large: with the tuples in it, it passes the limit of "
            f"{_MOST_NESTED_ITEMS} items. Use an array"
        )


def _numpy_scalar(scalar: Any, type: ir.Type) -> Operand:
    if isinstance(type, NarrowType):
        return Narrow(type, ir.constant(U16, np.array(scalar).view(np.uint16)))
    if is_complex(type):
        part = part_types(type)[0]
        return Complex(ir.constant(part, scalar.real), ir.constant(part, scalar.imag))
    return Number(ir.constant(type, scalar))


def table(context: Context, array: np.ndarray[Any, Any], name: str) -> View:
    """A read-only array, compiled in."""
    if id(array) not in context.tables:
        dtype = context.element_dtype(array.dtype, name)
        _require_constant(context, array, name)
        content = np.zeros(array.shape, dtype)  # so that the padding of records is repeatable
        content[...] = array
        buffer = ir.Buffer(name, storage_type(dtype), content=content.tobytes())
        context.tables[id(array)] = array, View.contiguous(buffer, dtype, array.shape)
    return context.tables[id(array)][1]


def _require_constant(context: Context, array: np.ndarray[Any, Any], name: str) -> None:
    if type(array) not in (np.ndarray, np.recarray):
        context.fail(f"{name} is a {type(array).__name__}: only a plain read-only ndarray can be compiled in")
    if array.nbytes > MAX_TABLE_BYTES or array.ndim > MAX_ARRAY_DIMENSIONS:
        context.fail(
            f"the array {name} is too large to compile in (the limits are {MAX_TABLE_BYTES >> 20} MiB "
            f"and {MAX_ARRAY_DIMENSIONS} dimensions): pass it as an argument"
        )
    views, owner = [], cast(object, array)
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        views.append(owner)
        owner = owner.base
    if owner is None:  # The last of them owns the memory.
        context.watch(_Snapshot(array, views[-1]), "holds", True)
    elif not isinstance(owner, bytes):
        context.fail(
            f"the array {name} could change after the kernel is compiled: pass it as an argument, or "
            f"make it a read-only copy (`{name} = {name}.copy(); {name}.flags.writeable = False`)"
        )
