"""Conversions between the bits of float16 or bfloat16 and wider numbers, each rounded only once."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.frontend.dtypes import FLOAT16, U16
from polykern.compiler.frontend.values import Narrow


def widen(builder: ir.Builder, number: Narrow) -> ir.Value:
    """The same number as a float32."""
    if number.type is FLOAT16:
        return builder.emit("from_half", ir.F32, (number.bits,))
    bits = builder.binary("shift_left", builder.cast(number.bits, ir.U32), 16)
    return builder.emit("bitcast", ir.F32, (bits,))


def narrow(builder: ir.Builder, value: ir.Value, type: ir.Type) -> ir.Value:
    """The bits of the nearest number of a 16-bit type.

    A wider value goes by way of a float32 whose last bit is set if any was lost. That can make no false tie.
    """
    if value.type is ir.F64:
        value = _float_to_odd(builder, value)
    elif value.type.is_integer and value.type.bits >= 32 and type is not FLOAT16:  # float16 overflows first
        value = _integer_to_odd(builder, value)
    value = builder.cast(value, ir.F32)
    if type is FLOAT16:
        return value.args[0] if value.op == "from_half" else builder.emit("to_half", U16, (value,))
    return builder.emit("to_bfloat16", U16, (value,))


def _float_to_odd(builder: ir.Builder, value: ir.Value) -> ir.Value:
    single = builder.cast(value, ir.F32)
    back = builder.cast(single, ir.F64)
    grew = builder.compare("gt", builder.unary("abs", back), builder.unary("abs", value))
    truncated = builder.binary("sub", builder.emit("bitcast", ir.U32, (single,)), builder.cast(grew, ir.U32))
    odd = builder.or_(truncated, builder.cast(builder.compare("ne", back, value), ir.U32))
    return builder.emit("bitcast", ir.F32, (odd,))


def _integer_to_odd(builder: ir.Builder, value: ir.Value) -> ir.Value:
    """Keep the leading 16 bits. This holds for a negative number's two's complement too."""
    size = builder.unary("abs", value) if value.type.is_signed else value
    leading = builder.binary("min", builder.unary("clz", size), value.type.bits - 16)
    last_kept = builder.binary("shift_left", 1, builder.binary("sub", value.type.bits - 16, leading))
    lost = builder.binary("sub", last_kept, 1)
    sticky = builder.binary("add", builder.and_(value, lost), lost)
    return builder.and_(builder.or_(value, sticky), builder.not_(lost))
