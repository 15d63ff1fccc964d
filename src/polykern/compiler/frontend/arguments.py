"""What stands for each argument of a kernel: its words, read as `compiler.signature` lays them out."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.constants import lift
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import fields_of, part_types, storage_type
from polykern.compiler.frontend.numbers import Kind, from_bits, unchecked
from polykern.compiler.frontend.values import Complex, LargeInt, Number, Operand, Tuple, View
from polykern.compiler.ir.nodes import word
from polykern.compiler.printing import Record
from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    ArrayWords,
    ConstType,
    NumpyScalar,
    PythonScalar,
    TupleType,
    placed,
)


def argument(context: Context, type: ArgumentType, first: int, name: str) -> Operand:
    match type:
        case ArrayType(dtype, ndim):
            dtype, words = context.element_dtype(dtype, f"the array {name}"), ArrayWords.at(first, ndim)
            shape = (word(ir.I64, index, low=0) for index in words.shape)
            strides = (word(ir.I64, index) for index in words.strides)
            return View.whole(ir.Buffer(name, storage_type(dtype), words), dtype, shape, strides)
        case NumpyScalar(dtype):
            dtype = context.element_dtype(dtype, f"the argument {name}")
            if dtype.names or dtype.kind == "c":
                return _from_bytes(context, dtype, 8 * first)
            scalar = context.type_of(dtype)
            return Kind(scalar).number(word(part_types(scalar)[0], first))
        case TupleType(cls, items):
            labels = [f".{field}" for field in getattr(cls, "_fields", ())] or [
                f"[{n}]" for n in range(len(items))
            ]
            pairs = zip(placed(items, first), labels, strict=True)
            return Tuple(tuple(argument(context, *item, name + label) for item, label in pairs), cls)
        case ConstType():
            return lift(context, type.value, name)
        case PythonScalar.LARGE_INT:
            return LargeInt(word(ir.U64, first), ir.FALSE)
        case PythonScalar.FLOAT:
            return Number(_python_float(context, first), weak=True)
        case PythonScalar.COMPLEX:
            return Complex(_python_float(context, first), _python_float(context, first + 2), weak=True)
    return Number(word(ir.BOOL if type is PythonScalar.BOOL else ir.I64, first), weak=True)


def _python_float(context: Context, first: int) -> ir.Value:
    context.python_floats.add(value := word(ir.F64, first))
    return unchecked(context, Number(value, weak=True), context.float_type)


def _from_bytes(context: Context, dtype: np.dtype[Any], start: int) -> Operand:
    """What lies at a byte of the launch's words. A record is passed by value, as a tuple of its fields."""
    if dtype.shape:
        item = np.dtype((dtype.base, dtype.shape[1:]))
        rows = (_from_bytes(context, item, start + n * item.itemsize) for n in range(dtype.shape[0]))
        return Tuple(tuple(rows), _record_class(dtype))
    if dtype.names:
        items = (_from_bytes(context, field, start + offset) for _, field, offset in fields_of(dtype))
        return Tuple(tuple(items), _record_class(dtype))
    type = context.type_of(dtype)
    parts = enumerate(part_types(type))
    return Kind(type).number(*(_value_at(context.builder, part, start + n * part.bytes) for n, part in parts))


def _value_at(builder: ir.Builder, type: ir.Type, start: int) -> ir.Value:
    index, skipped = divmod(start, 8)
    bits = builder.binary("shift_right", word(ir.U64, index), 8 * skipped)
    if skipped + type.bytes > 8:
        bits = builder.or_(bits, builder.binary("shift_left", word(ir.U64, index + 1), 64 - 8 * skipped))
    return from_bits(builder, bits, type)


@cache
def _record_class(dtype: np.dtype[Any]) -> type[tuple[Any, ...]]:
    return type(
        "record" if dtype.names else "sub-array", (Record,), {"_fields": dtype.names or (), "dtype": dtype}
    )
