"""Which names code binds, and what a name or an attribute stands for."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from polykern.compiler.frontend import complex_numbers, computed, elements, indexing, patterns, tiles
from polykern.compiler.frontend.constants import lift
from polykern.compiler.frontend.context import Context, Frame
from polykern.compiler.frontend.numbers import kind_or_none
from polykern.compiler.frontend.source import is_fixed
from polykern.compiler.frontend.values import (
    UNBOUND,
    AnyArray,
    Computed,
    Known,
    Method,
    Operand,
    Range,
    Slice,
    Tile,
    Tuple,
    Unusable,
    View,
    describe,
    is_record,
    weak,
)
from polykern.compiler.trace import ABSENT

NUMBER_METHODS = "astype", "bit_count", "bit_length", "conj", "conjugate", "is_integer", "item", "view"
ARRAY_METHODS = (
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
    *("dot", "clip", "astype", "copy", "fill"),
)


def assigned_names(nodes: Iterable[ast.AST]) -> dict[str, None]:
    """The names that these nodes bind in their own scope, in a repeatable order."""
    names: dict[str, None] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                names[node.id] = None
        elif isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.Match):
            pending += patterns.as_branches(node)
        elif not isinstance(node, ast.Lambda | ast.comprehension | ast.Constant):
            pending += ast.iter_child_nodes(node)
    return names


def look_up(context: Context, name: str) -> Operand:
    frame: Frame | None = context.frame
    while frame:
        if name in frame.variables or name in frame.local_names:
            if frame not in context.frames:
                context.fail(f"{name} belongs to {frame.name}(), which has returned: pass it as an argument")
            operand = frame.variables.get(name, UNBOUND)
            if isinstance(operand, Unusable):
                context.fail(f"{name} {operand.reason}")
            return operand
        frame = frame.parent
    return lift(context, _outside(context, context.frame.function, name), name)


def _outside(context: Context, function: FunctionType, name: str) -> object:
    if name in function.__code__.co_freevars:
        assert function.__closure__
        cell = function.__closure__[function.__code__.co_freevars.index(name)]
        try:
            context.watch(cell, name, cell.cell_contents)
        except ValueError:
            context.fail(f"{name} has no value yet in the enclosing function")
        return cell.cell_contents
    value = function.__globals__.get(name, ABSENT)
    context.watch(function.__globals__, name, value)
    if value is ABSENT:
        value = getattr(builtins, name, ABSENT)
    if value is ABSENT:
        context.fail(f"the name {name} is not defined")
    return value


def attribute(context: Context, owner: Operand, name: str) -> Operand:
    kind = kind_or_none(context, owner)
    match owner, name:
        case _, _ if kind and name in NUMBER_METHODS and hasattr(kind.cls, name):
            return Method(owner, name)
        case Known(object), _:
            return _of_object(context, object, name)
        case Tuple(), _ if name in getattr(owner.cls, "_fields", ()):
            return owner.items[owner.cls._fields.index(name)]  # type: ignore[attr-defined]
        case Tuple(), _ if hasattr(owner.cls, name):
            return _of_class(context, owner, name)
        case Tile(), _:
            return tiles.attribute(context, owner, name)
        case View(), _ if name in (owner.dtype.names or ()) and not hasattr(_class_of(owner), name):
            return elements.read(context, elements.field(context, owner, name))
        case View(), _ if is_record(owner) and name in (owner.dtype.names or ()):
            context.fail(f"every record has an attribute {name} of its own: write [{name!r}] for the field")
        case View(), "real" | "imag":
            return elements.complex_part(context, owner, name)
        case Computed(), "real" | "imag":
            return computed.apply(context, getattr(np, name), [owner])
        case View() | Computed(), _ if name in ARRAY_METHODS and computed.is_array(owner):
            return Method(owner, name)
        case View() | Computed(), "shape":
            return Tuple(tuple(map(weak, owner.shape)))
        case View() | Computed(), "size":
            return weak(indexing.size(context, owner))
        case View() | Computed(), "ndim":
            return Known(len(owner.shape))
        case View() | Computed(), "T":
            return computed.with_views(owner, lambda v: v.part(v.offset, v.shape[::-1], v.strides[::-1]))
        case View() | Computed(), "dtype" | "itemsize":
            return _of_dtype(owner.dtype, name)
        case _, "dtype" | "itemsize" if kind and not kind.weak:
            return _of_dtype(kind.type.dtype, name)
        case _, "real" | "imag" if kind:
            return complex_numbers.part(context, owner, name)
        case Range(), "start" | "stop" | "step":
            return weak(getattr(owner, name))
        case Slice(), "start" | "stop" | "step":
            return owner[owner._fields.index(name)]
    hint = f": an array has shape, size, ndim, dtype, itemsize, T, {', '.join(ARRAY_METHODS)}"
    hint = hint if isinstance(owner, AnyArray) else ""
    if isinstance(owner, View) and owner.dtype.names:
        hint = f": its fields are {', '.join(owner.dtype.names)}"
    context.fail(f"{describe(owner)} has no attribute {name} in a kernel{hint}")


def _class_of(view: View) -> type:
    return np.void if is_record(view) else np.ndarray


def _of_dtype(dtype: np.dtype[Any], name: str) -> Known:
    return Known(dtype if name == "dtype" else dtype.itemsize)


def _of_class(context: Context, owner: Tuple, name: str) -> Operand:
    found = context.class_attribute(owner.cls, name)
    if isinstance(found, property) and found.fget:
        return context.call(found.fget, owner)
    if isinstance(found, FunctionType):
        return Method(owner, name)
    return _of_object(context, owner.cls, name)


def _of_object(context: Context, owner: object, name: str) -> Operand:
    try:
        value = getattr(owner, name)
    except AttributeError as error:
        context.fail(str(error))
    if isinstance(owner, ModuleType):
        if not is_fixed(owner.__name__):
            context.watch(vars(owner), name, vars(owner).get(name, ABSENT))
    elif isinstance(owner, type) and isinstance(value, MethodType):  # A class method is bound anew each time.
        context.class_attribute(owner, name)
    elif isinstance(value, MethodType) and value.__self__ is owner:  # and so is an object's
        context.class_attribute(type(owner), name)
        if hasattr(owner, "__dict__"):
            context.watch(vars(owner), name, vars(owner).get(name, ABSENT))
    elif not isinstance(owner, np.dtype | np.finfo | np.iinfo | int | float | complex | str):
        context.watch(owner, name, value)
    return lift(context, value, name)
