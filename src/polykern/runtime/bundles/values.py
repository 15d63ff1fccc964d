"""Dtypes, values and argument types as plain data, which identifies them without any Python from the file.

dtype  its name | ["sub-array", dtype, shape] | ["record", itemsize, [[name, dtype, offset]]]
value  ["none"] | ["bool" | "int" | "str", itself] | ["float", its bits] | ["complex", bits, bits]
       ["numpy", dtype, its bytes in hexadecimal] | ["dtype", dtype] | ["library", module, name] | tuple
type   ["python", one of `PYTHON_SCALARS`] | ["scalar", dtype] | ["array", dtype, dimensions]
       ["const", value] | tuple
tuple  ["tuple", [item]] | ["named", [item], its class's name, [field]]
"""

from __future__ import annotations

import importlib
import struct
import sys
from typing import Any

import numpy as np

from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    ConstType,
    NumpyScalar,
    PythonScalar,
    TupleType,
    named_dtype,
)

DTYPES = frozenset(
    {"bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
PYTHON_SCALARS = {
    PythonScalar.BOOL: "bool",
    PythonScalar.INT: "int",
    PythonScalar.LARGE_INT: "large int",
    PythonScalar.FLOAT: "float",
    PythonScalar.COMPLEX: "complex",
}
LIBRARIES = ("builtins", "math", "cmath", "operator", "numpy", "ml_dtypes")
"""The modules whose functions and types mean the same everywhere, so that a name identifies one."""


class NoIdentityError(Exception):
    """Its argument cannot be told from others by data alone."""


def store_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.shape:
        return ["sub-array", store_dtype(dtype.base), list(dtype.shape)]
    if dtype.names and dtype.fields:
        fields = [[name, store_dtype(dtype[name]), dtype.fields[name][1]] for name in dtype.names]
        return ["record", dtype.itemsize, fields]
    if dtype.name not in DTYPES or not dtype.isnative:
        raise NoIdentityError(dtype)
    return dtype.name


def load_dtype(data: Any) -> np.dtype[Any]:
    match data:
        case str() if data in DTYPES:
            return named_dtype(data)
        case ["sub-array", base, shape]:
            return np.dtype((load_dtype(base), tuple(shape)))
        case ["record", itemsize, fields]:
            names, formats, offsets = zip(*((n, load_dtype(d), o) for n, d, o in fields), strict=True)
            return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    raise ValueError(f"{data!r} is no dtype")


def _store_tuple(cls: type, items: list[Any]) -> list[Any]:
    return ["named", items, cls.__name__, list(cls._fields)] if hasattr(cls, "_fields") else ["tuple", items]


def store_value(value: Any) -> list[Any]:
    if value is None:
        return ["none"]
    if type(value) in (bool, int, str):
        return [type(value).__name__, value]
    if type(value) in (float, complex):
        parts = (value,) if type(value) is float else (value.real, value.imag)
        return [type(value).__name__, *(struct.pack(">d", part).hex() for part in parts)]
    if isinstance(value, np.generic):
        return ["numpy", store_dtype(value.dtype), value.tobytes().hex()]
    if isinstance(value, np.dtype):
        return ["dtype", store_dtype(value)]
    if isinstance(value, tuple):
        return _store_tuple(type(value), [store_value(item) for item in value])
    name = str(getattr(value, "__name__", ""))
    for module in LIBRARIES:
        if module in sys.modules and vars(sys.modules[module]).get(name) is value:
            return ["library", module, name]
    raise NoIdentityError(value)


def load_value(data: Any) -> Any:
    """A library's function is looked up to stand as a constant, and is never called."""
    match data:
        case ["none"]:
            return None
        case ["bool", bool(value)] | ["int", int(value)] | ["str", str(value)]:
            return value
        case ["float", bits]:
            return struct.unpack(">d", bytes.fromhex(bits))[0]
        case ["complex", real, imag]:
            return complex(*struct.unpack(">dd", bytes.fromhex(real + imag)))
        case ["numpy", dtype, digits]:
            return np.frombuffer(bytes.fromhex(digits), load_dtype(dtype))[0]
        case ["dtype", dtype]:
            return load_dtype(dtype)
        case ["library", module, name] if module in LIBRARIES:
            return vars(importlib.import_module(module))[name]
        case ["tuple", items]:
            return tuple(map(load_value, items))
        case ["named", items, name, fields] if len(items) == len(fields):
            members = {"_fields": tuple(fields), "_make": classmethod(tuple.__new__), "__slots__": ()}
            return type(name, (tuple,), members)(map(load_value, items))
    raise ValueError(f"{data!r} is no value")


def store_type(argument: ArgumentType) -> list[Any]:
    match argument:
        case ArrayType(dtype, ndim):
            return ["array", store_dtype(dtype), ndim]
        case NumpyScalar(dtype):
            return ["scalar", store_dtype(dtype)]
        case TupleType(cls, items):
            return _store_tuple(cls, [store_type(item) for item in items])
        case ConstType():
            return ["const", store_value(argument.value)]
    return ["python", PYTHON_SCALARS[argument]]


def describe(data: Any) -> str:
    """A stored type or value, for a reader."""
    match data:
        case ["array", dtype, ndim]:
            return f"{ndim}-d array of {load_dtype(dtype)}"
        case ["scalar", dtype]:
            return f"np.{dtype}" if isinstance(dtype, str) else str(load_dtype(dtype))
        case ["python", name]:
            return str(name)
        case ["const", value]:
            return f"constant {describe(value)}"
        case ["tuple", items]:
            return f"({', '.join(map(describe, items))}{',' * (len(items) == 1)})"
        case ["named", items, name, fields]:
            return f"{name}({', '.join(f'{f}={describe(i)}' for f, i in zip(fields, items, strict=True))})"
        case ["library", module, name]:
            return f"{module}.{name}".removeprefix("builtins.")
    return repr(load_value(data))
