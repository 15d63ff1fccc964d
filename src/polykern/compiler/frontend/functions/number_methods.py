"""The methods of Python's and NumPy's numbers."""

from __future__ import annotations

from collections.abc import Callable

from polykern.compiler import ir
from polykern.compiler.frontend import complex_numbers, large_integers, prelude
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.functions.numpy_scalars import as_dtype
from polykern.compiler.frontend.numbers import any_kind_of, as_large
from polykern.compiler.frontend.values import Operand, weak
from polykern.language.intrinsics import bitcast


def _count_bits(context: Context, op: str, number: Operand) -> ir.Value:
    """Of the number's magnitude, as Python counts them."""
    builder = context.builder
    size = large_integers.magnitude(builder, as_large(context, context.call(int, number)))
    return builder.cast(builder.unary(op, size), ir.I64)


def _bit_length(context: Context, number: Operand) -> Operand:
    return weak(context.builder.binary("sub", 64, _count_bits(context, "clz", number)))


def _item(context: Context, number: Operand) -> Operand:
    return context.call(any_kind_of(context, number)._replace(weak=True).cls, number)


def _astype(context: Context, number: Operand, dtype: Operand) -> Operand:
    return context.call(as_dtype(context, dtype).type, number)


HANDLERS: dict[str, Callable[..., Operand]] = {
    "astype": _astype,
    "bit_count": lambda context, number: weak(_count_bits(context, "popcount", number)),
    "bit_length": _bit_length,
    "conj": complex_numbers.conjugate,
    "conjugate": complex_numbers.conjugate,
    "is_integer": lambda context, number: context.call(prelude.is_integer, number),
    "item": _item,
    "view": lambda context, number, dtype: context.call(bitcast, number, dtype),
}
