"""Which names code binds, and what a name or an attribute stands for."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections.abc import Iterable
from types import FunctionType, ModuleType

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import indexing
from polykern.compiler.frontend.context import Context, Frame
from polykern.compiler.frontend.source import is_fixed
from polykern.compiler.frontend.values import (
    UNBOUND,
    Known,
    Method,
    Number,
    Operand,
    Range,
    Tuple,
    Unusable,
    View,
    describe,
    weak,
)
from polykern.compiler.trace import ABSENT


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
    return context.lift(_outside(context, context.frame.function, name), name)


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
    match owner, name:
        case Known(object), _:
            return _of_object(context, object, name)
        case Tuple(), _ if name in getattr(owner.cls, "_fields", ()):
            return owner.items[owner.cls._fields.index(name)]  # type: ignore[attr-defined]
        case Tuple(), _ if hasattr(owner.cls, name):
            return _of_class(context, owner, name)
        case View(), "shape":
            return Tuple(tuple(map(weak, owner.shape)))
        case View(), "size":
            return weak(indexing.size(context, owner))
        case View(), "ndim":
            return Known(len(owner.shape))
        case View(), "T":
            return owner._replace(shape=owner.shape[::-1], strides=owner.strides[::-1], is_whole=False)
        case View(buffers), "dtype" | "itemsize":
            return _of_dtype(buffers[0].type, name)
        case Number(value, weak=False), "dtype" | "itemsize":
            return _of_dtype(value.type, name)
        case Range(), "start" | "stop" | "step":
            return weak(getattr(owner, name))
    hint = ": an array has shape, size, ndim, dtype, itemsize and T" if isinstance(owner, View) else ""
    context.fail(f"{describe(owner)} has no attribute {name} in a kernel{hint}")


def _of_dtype(type: ir.Type, name: str) -> Known:
    return Known(type.dtype if name == "dtype" else type.bytes)


def _of_class(context: Context, owner: Tuple, name: str) -> Operand:
    found = inspect.getattr_static(owner.cls, name)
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
    elif not isinstance(owner, np.dtype | np.finfo | np.iinfo | int | float):
        context.watch(owner, name, value)
    return context.lift(value, name)
