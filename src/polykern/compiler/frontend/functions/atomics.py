"""Atomic operations."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

from polykern.compiler import ir
from polykern.compiler.frontend import indexing
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.numbers import kind_of
from polykern.compiler.frontend.values import NONE, Number, Operand, Tuple, View, describe
from polykern.language import atomics

_ON_BITS = ("exchange", "cas", "load", "store")


def _element(context: Context, array: Operand, index: Operand) -> View:
    if not isinstance(array, View):
        context.fail(f"an atomic operation takes an array and then an index, not {describe(array)}")
    operands = index.items if isinstance(index, Tuple) else (index,)
    written = context.node.args[1:2] if isinstance(context.node, ast.Call) else []
    nodes = written[0].elts if written and isinstance(written[0], ast.Tuple) else written
    from_end = (
        map(indexing.is_negative_literal, nodes) if len(nodes) == len(operands) else [False] * len(operands)
    )
    element = indexing.subscript(context, array, list(map(indexing.Index, operands, from_end)))
    if element.shape:
        context.fail(f"an atomic operation needs one element, and this index leaves {describe(element)}")
    return element


def _atomic(name: str, context: Context, array: Operand, index: Operand, *operands: Operand) -> Operand:
    element, builder = _element(context, array, index), context.builder
    type = element.buffers[0].type
    if type.bits < 32 or (type.is_float and name in ("and", "or", "xor")):
        floats = "" if name in ("and", "or", "xor") else " or of floats"
        context.fail(f"pk.atomic_{name} needs an array of 32- or 64-bit integers{floats}, not of {type}")
    if type.is_integer and any(kind_of(context, operand).type.is_float for operand in operands):
        context.fail(f"pk.atomic_{name} on {type} needs an integer: convert the float with int()")
    moved = ir.types.UNSIGNED[type.bits] if name in _ON_BITS else type
    values = [builder.emit("bitcast", moved, (indexing.as_element(context, o, type),)) for o in operands]

    def access(buffer: ir.Buffer) -> Operand:
        if buffer.space not in ("argument", "local"):
            context.fail(
                f"an atomic operation needs an argument or a local array, and {buffer.name} is neither"
            )
        old = builder.emit(
            f"atomic_{name}", ir.VOID if name == "store" else moved, (element.offset, *values), buffer
        )
        return NONE if name == "store" else Number(builder.emit("bitcast", type, (old,)))

    return indexing.in_buffer(context, element, access)


def _update(name: str, context: Context, array: Operand, index: Operand, value: Operand) -> Operand:
    return _atomic(name, context, array, index, value)


HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{
        getattr(atomics, f"atomic_{name}"): partial(_update, name)
        for name in ("add", "min", "max", "and", "or", "xor", "exchange", "store")
    },
    atomics.atomic_cas: lambda context, array, index, old, new: _atomic(
        "cas", context, array, index, old, new
    ),
    atomics.atomic_load: lambda context, array, index: _atomic("load", context, array, index),
}
