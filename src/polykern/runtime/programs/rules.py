"""What each item of a foreign kernel's signature demands of an argument, and how it converts one."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime.parameters import Rule, numpy_scalar
from polykern.runtime.programs.signatures import ByValue, Item, Pointer
from polykern.runtime.views import View, converted, view_of

_NULL = np.uint64(0)


def rule_of(item: Item, most_local_bytes: int) -> Rule:
    if isinstance(item, Pointer):
        return partial(_array, item.dtype)
    if isinstance(item, ByValue):
        return partial(_structure if item.dtype.type is np.void else _number, item.dtype)
    return partial(_local_bytes, most_local_bytes)


def _mismatch(name: str, expected: object, found: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} must be {expected}, and is {found}")


def _array(dtype: np.dtype[Any] | None, value: Any, name: str) -> View | np.uint64:
    if value is None:
        return _NULL
    if (view := view_of(value, name)) is None:
        raise _mismatch(name, "an array or None", type(value).__name__)
    if view.layout.dtype.hasobject or (dtype is not None and view.layout.dtype != dtype):
        raise _mismatch(name, f"an array of {dtype or 'plain data'}", f"one of {view.layout.dtype}")
    if view.layout.size and not view.layout.is_contiguous:
        raise ArgumentValueError(
            f"{name} is not C-contiguous, and the kernel takes a raw pointer: pass a contiguous copy"
        )
    return view


def _number(dtype: np.dtype[Any], value: Any, name: str) -> Any:
    try:
        return numpy_scalar(dtype.type, value, name)
    except ArgumentTypeError:
        raise _mismatch(name, f"{dtype}, or a Python number of that kind", type(value).__name__) from None


def _structure(dtype: np.dtype[Any], value: Any, name: str) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        if len(value := bytes(value)) != dtype.itemsize:
            raise ArgumentValueError(f"{name} has {len(value)} bytes, and its structure has {dtype.itemsize}")
        return np.frombuffer(value, dtype)[0]
    if isinstance(value, tuple):
        value = converted(_fields(dtype, value, name), dtype)
    if not isinstance(value, np.void | np.ndarray):
        raise _mismatch(name, f"a record of {dtype}, a tuple or bytes", type(value).__name__)
    if value.dtype != dtype or value.shape:
        raise _mismatch(name, f"one record of {dtype}", f"{value.dtype} with shape {value.shape}")
    return value if isinstance(value, np.void) else value[()]


def _fields(dtype: np.dtype[Any], values: tuple[Any, ...], name: str) -> tuple[Any, ...]:
    """A tuple's items, each converted as an argument of its field's type would be."""
    fields = dtype.names or ()
    if len(values) != len(fields) or not fields:
        raise _mismatch(name, f"a record of {dtype}", f"a tuple of {len(values)}")
    return tuple(_field(dtype[f], value, f"{name}.{f}") for f, value in zip(fields, values, strict=True))


def _field(dtype: np.dtype[Any], value: Any, name: str) -> Any:
    if not dtype.shape:
        return (_structure if dtype.type is np.void else _number)(dtype, value, name)
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != dtype.shape[0]:
        raise _mismatch(name, f"a sequence of {dtype.shape[0]}", f"{value!r:.40}")
    inner = np.dtype((dtype.base, dtype.shape[1:]))
    return [_field(inner, item, f"{name}[{n}]") for n, item in enumerate(value)]


def _local_bytes(most: int, value: Any, name: str) -> int:
    if not isinstance(value, int | np.integer):
        raise _mismatch(name, "the number of bytes of local memory", type(value).__name__)
    if not 0 <= value <= most:
        raise ArgumentValueError(f"{name} asks for {int(value)} bytes of local memory; the limit is {most}")
    return int(value)
