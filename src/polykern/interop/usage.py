"""What kind of value each of a kernel's parameters takes, before there is any argument."""

from __future__ import annotations

import ast
from typing import Any

import numpy as np

from polykern.compiler.signature import named_dtype
from polykern.errors import CompileError, Error
from polykern.interop.functional import Functional, Shaped
from polykern.runtime.kernel import Kernel
from polykern.spec import MAX_ARRAY_DIMENSIONS

_SHAPE_ATTRIBUTES = "shape", "size", "ndim"
_ARRAY_ATTRIBUTES = *_SHAPE_ATTRIBUTES, "T", "sum", "mean", "var", "std", "min", "max", "dot"
_STORED_KINDS = {"array": np.ndarray, "scalar": float, "python": float, "tuple": tuple}
_DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 bfloat16"


def kinds_of(functional: Functional) -> dict[str, Any]:
    """By their annotations, defaults or uses, as far as those tell: `np.ndarray`, `tuple`, `float` for any
    number, or `object`."""
    kinds = _from_source(functional) | _from_bundle(functional)
    for name, default in functional.defaults.items():
        kinds[name] = tuple if isinstance(default, tuple) else float if _is_number(default) else object
    constants = constants_of(functional)
    for name, rule in functional.kernel._dispatcher.parameters():
        if name in constants:
            kinds[name] = tuple if kinds.get(name) is np.ndarray else kinds.get(name, float)
        elif rule:
            kinds[name] = next((kind for kind, sample in _samples() if _accepts(rule, sample)), tuple)
    return kinds


def constants_of(functional: Functional) -> frozenset[str]:
    """The `pk.Const` parameters, which alone take anything."""
    parameters = functional.kernel._dispatcher.parameters()
    return frozenset(name for name, rule in parameters if rule and _accepts(rule, ...))


def _samples() -> list[tuple[type, Any]]:
    dtypes = list(map(named_dtype, _DTYPES.split()))
    arrays = (Shaped((1,) * n, dtype).view() for dtype in dtypes for n in range(MAX_ARRAY_DIMENSIONS + 1))
    return [(float, 0.5), (float, 1), (float, True), *((np.ndarray, array) for array in arrays)]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.number | np.bool_)


def _accepts(rule: Any, sample: Any) -> bool:
    try:
        rule(sample, "")
    except Error:
        return False
    return True


def _from_bundle(functional: Functional) -> dict[str, Any]:
    """A bundled kernel has no source, and its signatures tell."""
    signatures = getattr(functional.kernel._dispatcher, "signatures", ())
    pairs = (pair for each in signatures for pair in zip(functional.parameters, each.arguments, strict=True))
    return {name: _STORED_KINDS[kind] for name, (kind, *_) in pairs if kind in _STORED_KINDS}


def _nodes(kernel: Kernel) -> list[ast.AST]:
    """Of its own body, if its source is at hand."""
    from polykern.compiler.frontend.source import source_of

    try:
        return list(ast.walk(source_of(kernel._dispatcher.function, None).node))
    except CompileError:
        return []


def does_more_than_add(kernel: Kernel, name: str) -> bool:
    """Whether its body has a use of an array that is no `+=`, `-=` or `atomic_add`, and not of its shape."""
    nodes, harmless = _nodes(kernel), set[ast.AST]()
    for node in nodes:
        match node:
            case (
                ast.AugAssign(target=ast.Subscript(value=array), op=ast.Add() | ast.Sub())
                | ast.Expr(value=ast.Call(func=ast.Attribute(attr="atomic_add"), args=[array, *_]))
                | ast.Call(func=ast.Name(id="len"), args=[array])
            ):
                harmless.add(array)
            case ast.Attribute(value=array, attr=attribute) if attribute in (*_SHAPE_ATTRIBUTES, "dtype"):
                harmless.add(array)
    return any(isinstance(node, ast.Name) and node.id == name and node not in harmless for node in nodes)


def never_assigns(kernel: Kernel, name: str) -> bool:
    """Whether its body is seen to store nothing in an array."""
    for node in (nodes := _nodes(kernel)):
        match node:
            case ast.Subscript(value=ast.Name(id=array), ctx=ast.Store()) if array == name:
                return False
            case ast.Call(func=ast.Attribute(attr=function), args=[ast.Name(id=array), *_]) if array == name:
                if function.startswith(("atomic_", "tile_store")):
                    return False
    return bool(nodes)


def _from_source(functional: Functional) -> dict[str, Any]:
    """A name that is indexed is an array. One that is computed with, and never indexed, is a number."""
    arrays: list[ast.AST] = []
    numbers: list[ast.AST] = []
    for node in _nodes(functional.kernel):
        match node:
            case ast.Subscript(value=value, slice=index):
                arrays.append(value)
                numbers += [index, *getattr(index, "elts", ())]
            case ast.Attribute(value=value, attr=attribute) if attribute in _ARRAY_ATTRIBUTES:
                arrays.append(value)
            case ast.BinOp(op=ast.MatMult()):
                arrays += ast.iter_child_nodes(node)
            case ast.Call(func=ast.Name(id="len"), args=[value]) | ast.For(iter=value):
                arrays.append(value)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.BoolOp() | ast.AugAssign():
                numbers += ast.iter_child_nodes(node)
            case ast.If(test=test) | ast.IfExp(test=test):
                numbers.append(test)
            case ast.Call(func=ast.Name(id="range") | ast.Attribute(value=ast.Name(id="math")), args=args):
                numbers += args
            case ast.Call(func=ast.Name(id="min" | "max"), args=[_, _, *_] as args):
                numbers += args
    uses = (float, numbers), (np.ndarray, arrays)
    return {node.id: kind for kind, nodes in uses for node in nodes if isinstance(node, ast.Name)}
