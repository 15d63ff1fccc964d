"""Atomic operations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import complex_numbers, elements, indexing, prelude
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import NarrowType, is_complex, part_types
from polykern.compiler.frontend.numbers import Kind, as_kind, kind_of
from polykern.compiler.frontend.values import NONE, Known, Operand, Tuple, View, describe
from polykern.language import atomics

_ON_BITS = ("exchange", "cas", "load", "store")
_BY_SWAPPING = {"add": np.add, "min": prelude.least, "max": prelude.greatest}


def _literal_places(call: ast.AST, count: int) -> set[int]:
    """Which of an index's items the call spells as negative numbers. Only those count from the end."""

    def placed(nodes: Iterable[ast.expr]) -> list[ast.expr]:
        return list(takewhile(lambda node: not isinstance(node, ast.Starred), nodes))

    if not isinstance(call, ast.Call):
        return set()
    given = *placed(call.args)[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "index")
    items = [item for each in given for item in (each.elts if isinstance(each, ast.Tuple) else [each])]
    last = placed(items[::-1])[::-1]
    known = *enumerate(placed(items)), *enumerate(last, count - len(last))
    return {place for place, item in known if indexing.is_negative_literal(item)}


def _element(context: Context, array: Operand, index: Operand) -> View:
    if not isinstance(array, View):
        context.fail(f"an atomic operation takes an array and then an index, not {describe(array)}")
    operands = index.items if isinstance(index, Tuple) else (index,)
    literals = _literal_places(context.node, len(operands))
    indices = [indexing.Index(operand, place in literals) for place, operand in enumerate(operands)]
    element = indexing.subscript(context, array, indices)
    if element.shape or element.dtype.names:
        context.fail(f"an atomic operation needs one number, and this index leaves {describe(element)}")
    return element


def _atomic(name: str, context: Context, array: Operand, index: Operand, *operands: Operand) -> Operand:
    element = _element(context, array, index)
    type, is_bitwise = context.type_of(element.dtype), name in ("and", "or", "xor")
    if is_complex(type) and name == "add":
        return _add_parts(context, element, as_kind(context, operands[0], Kind(type)))
    if not ((type.is_integer and type.bits >= 32) or (type.is_float and not is_bitwise)):
        floats = "" if is_bitwise else " or of floats"
        context.fail(f"pk.atomic_{name} needs an array of 32- or 64-bit integers{floats}, not of {type}")
    if type.is_integer and any(kind_of(context, operand).type.is_float for operand in operands):
        context.fail(f"pk.atomic_{name} on {type} needs an integer: convert the float with int()")
    if isinstance(type, NarrowType) and name in _BY_SWAPPING:
        value = as_kind(context, operands[0], Kind(type))
        return context.call(prelude.update_by_swapping, element, Known(_BY_SWAPPING[name]), value)
    return _instruction(name, context, element, *operands)


def _add_parts(context: Context, element: View, value: Operand) -> Operand:
    real, imag = (
        _instruction(
            "add",
            context,
            elements.complex_part(context, element, n),
            complex_numbers.part(context, value, n),
        )
        for n in ("real", "imag")
    )
    return complex_numbers.construct(context, Kind(context.type_of(element.dtype)), real, imag)


def _instruction(name: str, context: Context, element: View, *operands: Operand) -> Operand:
    builder, type = context.builder, context.type_of(element.dtype)
    moved = ir.types.UNSIGNED[type.bits] if name in _ON_BITS else type
    values = [builder.emit("bitcast", moved, tuple(elements.as_element(context, o, type))) for o in operands]

    def access(buffer: ir.Buffer, offset: ir.Value) -> Operand:
        if buffer.space not in ("argument", "local"):
            context.fail(
                f"an atomic operation needs an argument or a local array, and {buffer.name} is neither"
            )
        if buffer.type.bits != type.bits:
            advice = "make the dtype with align=True" if buffer.words else "give it a local array of its own"
            context.fail(f"this field of {buffer.name} is held in pieces, and cannot be atomic: {advice}")
        old = context.located(
            f"atomic_{name}", ir.VOID if name == "store" else moved, (offset, *values), buffer
        )
        return (
            NONE
            if name == "store"
            else Kind(type).number(builder.emit("bitcast", part_types(type)[0], (old,)))
        )

    return elements.at_element(context, element, access)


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
