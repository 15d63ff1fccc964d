"""Sends each operator, named as in the `operator` module, to the code for its kind of operands."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import arithmetic, comparisons, computed, tiles
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.numbers import truth
from polykern.compiler.frontend.values import Operand, Tuple, describe, is_string


def _on_arrays(context: Context, op: str, *operands: Operand) -> Operand | None:
    """An array on the left takes a NamedTuple as its items, unless the class opts out as NumPy lets it."""
    if not any(map(computed.is_array, operands)) or is_string(operands[0]):
        return None
    if any(map(computed.opts_out, operands)):
        return None
    own = context.own_method(operands[0], f"__{op}__", *operands[1:])
    return own or computed.apply(context, getattr(operator, f"__{op}__"), operands)


def unary(context: Context, op: str, operand: Operand) -> Operand:
    on_number = partial(arithmetic.unary, context, op)
    return _on_arrays(context, op, operand) or tiles.each(context, on_number, operand)


def binary(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    if op == "matmul":
        return _product(context, left, right)
    on_numbers = partial(arithmetic.binary, context, op)
    result = _on_arrays(context, op, left, right) or tiles.each(context, on_numbers, left, right)
    if op in ("add", "sub", "mul"):
        context.terms.setdefault(id(result), (result, left, right))
    return result


def _product(context: Context, left: Operand, right: Operand) -> Operand:
    if own := context.own_method(left, "__matmul__", right):
        return own
    if tiles.has_tiles((left, right)) or computed.is_array(left):
        return context.call(np.matmul, left, right)
    if own := context.own_method(right, "__rmatmul__", left):
        return own
    if isinstance(left, Tuple) and computed.is_array(right):
        return context.call(np.matmul, left, right)
    context.fail(f"@ does not apply to {describe(left)} and {describe(right)}: it takes arrays or tiles")


def compare(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    on_numbers = partial(comparisons.compare, context, op)
    return _on_arrays(context, op, left, right) or tiles.each(context, on_numbers, left, right)


def contains(context: Context, container: Operand, item: Operand) -> ir.Value:
    if computed.is_array(container):
        return truth(context, context.call(np.any, compare(context, "eq", container, item)))
    return comparisons.contains(context, container, item)
