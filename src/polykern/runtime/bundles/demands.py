"""Annotations as plain data, so that a bundled kernel checks and converts its arguments as its source did.

annotation  ["any"] | ["const"] | ["class", one of `CLASSES`] | ["numpy", a scalar type's name]
            ["array", [a scalar type's name], dimensions or null] | ["union", [annotation]]
            ["tuple", [annotation], whether its one item is repeated]
"""

from __future__ import annotations

import functools
import operator
import types
import typing
from typing import Any

import numpy as np

from polykern.compiler.signature import named_dtype
from polykern.errors import BundleError
from polykern.language.intrinsics import Const
from polykern.runtime.array import Array
from polykern.runtime.parameters import array_demands, resolved
from polykern.spec import MAX_ARRAY_DIMENSIONS

CLASSES: dict[str, type] = {
    cls.__name__: cls for cls in (bool, int, float, complex, tuple, bytes, bytearray, memoryview)
}


def store(annotation: Any, scope: dict[str, Any]) -> list[Any]:
    """The annotation is one that `parameters` can enforce. A user's own class is stored as its base."""
    annotation = resolved(annotation, scope)
    cls = typing.get_origin(annotation) or annotation
    parts = [resolved(part, scope) for part in typing.get_args(annotation)]
    if cls is Any or cls is object or isinstance(cls, typing.TypeVar):
        return ["any"]
    if cls is Const:
        return ["const"]
    if cls in (typing.Union, types.UnionType):
        members = [store(part, scope) for part in parts if part is not types.NoneType]
        return ["any"] if ["any"] in members else ["union", members]
    if cls is Array or cls is np.ndarray:
        elements, ndim = array_demands(cls, parts)
        return ["array", list(map(_scalar_name, elements)), ndim]
    if cls is tuple and parts:
        return ["tuple", [store(part, scope) for part in parts if part is not ...], ... in parts]
    if issubclass(cls, np.generic):
        return ["numpy", _scalar_name(cls)]
    if hasattr(cls, "__dlpack__"):
        return ["array", [], None]
    return ["class", next(name for name, base in CLASSES.items() if issubclass(cls, base))]


def _scalar_name(cls: type) -> str:
    if cls.__name__ != "bfloat16" and vars(np).get(cls.__name__) is not cls:
        raise BundleError(f"a kernel cannot be bundled with {cls.__name__} in an annotation: NumPy lacks it")
    return cls.__name__


def scalar_type(name: str) -> Any:
    cls = named_dtype(name).type if name == "bfloat16" else vars(np)[name]
    if not issubclass(cls, np.generic):
        raise ValueError(f"{name} is no scalar type")
    return cls


def load(data: Any) -> Any:
    """An equivalent annotation. It holds no string, so nothing in it is evaluated."""
    match data:
        case ["any"]:
            return Any
        case ["const"]:
            return Const
        case ["class", name]:
            return CLASSES[name]
        case ["numpy", name]:
            return scalar_type(name)
        case ["array", names, ndim] if ndim is None or ndim <= MAX_ARRAY_DIMENSIONS:
            shape = Any if ndim is None else types.GenericAlias(tuple, (int,) * ndim)
            elements = functools.reduce(operator.or_, map(scalar_type, names)) if names else Any
            return types.GenericAlias(np.ndarray, (shape, types.GenericAlias(np.dtype, elements)))
        case ["union", members]:
            return operator.getitem(typing.Union, tuple(map(load, members)))
        case ["tuple", items, bool(repeated)]:
            return types.GenericAlias(tuple, (*map(load, items), *[...] * repeated))
    raise ValueError(f"{data!r} is no annotation")
