"""The IR's arithmetic as LLVM instructions, alike for scalars and vectors."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.ir.operations import NO_WRAP
from polykern.native.builder import F16, F32, F64, I1, Function, Type, Value, constant, integer

# For signed integers, unsigned integers and bools, and floats.
_BINARY = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "mul": ("mul", "mul", "fmul"),
    "divide": ("", "", "fdiv"),
    "quotient": ("", "udiv", ""),
    **{op: (op, op, "") for op in ("and", "or", "xor")},
}
_PREDICATES = {
    "eq": ("eq", "eq", "oeq"),
    "ne": ("ne", "ne", "une"),
    "lt": ("slt", "ult", "olt"),
    "le": ("sle", "ule", "ole"),
    "below": ("ult", "ult", ""),
}
_INTRINSICS = {
    "min": ("smin", "umin", "minimum"),
    "max": ("smax", "umax", "maximum"),
    "saturating_add": ("sadd.sat", "uadd.sat", ""),
    "popcount": ("ctpop", "ctpop", ""),
    "rint": ("", "", "roundeven"),
    **{op: ("", "", op) for op in ("sqrt", "fma", "copysign", "floor", "ceil", "trunc")},
}


def type_of(type: ir.Type) -> Type:
    return {32: F32, 64: F64}[type.bits] if type.is_float else integer(type.bits)


def emit(f: Function, value: ir.Value, args: list[Value]) -> Value:
    """An operation that touches no memory."""
    op, first, source = value.op, args[0], value.args[-1].type
    column = 2 if source.is_float else 0 if source.is_signed else 1
    if op == "rsqrt":
        return f.binary("fdiv", constant(first.type, 1), f.intrinsic("sqrt", first))
    if op in _BINARY:
        return f.binary(_BINARY[op][column] + (" nsw" if value.data is NO_WRAP else ""), *args)
    if op in _PREDICATES:
        return f.compare(_PREDICATES[op][column], *args)
    if op in _INTRINSICS:
        return f.intrinsic(_INTRINSICS[op][column], *args)
    result = first.type.of(type_of(value.type))
    match op:
        case "select":
            return f.select(*args)
        case "rarely":
            return first
        case "not":
            return f.not_(first)
        case "neg":
            return f.emit(result, f"fneg {first}") if source.is_float else f.sub(constant(result, 0), first)
        case "abs" if source.is_float:
            return f.intrinsic("fabs", first)
        case "abs" if not source.is_signed:
            return first
        case "abs" | "clz":
            return f.intrinsic("abs" if op == "abs" else "ctlz", first, constant(I1, 0))
        case "shift_left" | "shift_right":
            opcode = "shl" if op == "shift_left" else "ashr" if source.is_signed else "lshr"
            return f.binary(opcode, first, f.and_(args[1], source.bits - 1))
        case "mulhi":
            left, right = (f.resize(arg, integer(2 * source.bits), signed=source.is_signed) for arg in args)
            return f.cast("trunc", f.binary("lshr", f.mul(left, right), source.bits), result)
        case "mul_overflows":
            return f.with_overflow("smul", *args)[1]
        case "from_half":
            return f.cast("fpext", f.cast("bitcast", first, first.type.of(F16)), result)
        case "to_half":
            return f.cast("bitcast", f.cast("fptrunc", first, first.type.of(F16)), result)
        case "bitcast":
            return f.cast("bitcast", first, result)
        case "to_integer":
            return truncate(f, first, value.type)
    assert op == "cast", op
    return _cast(f, first, source, value.type)


def truncate(f: Function, real: Value, type: ir.Type) -> Value:
    """A float as an integer; an arbitrary one, but no poison, if it does not fit."""
    whole = f.cast("fptosi" if type.is_signed else "fptoui", real, real.type.of(type_of(type)))
    return f.emit(whole.type, f"freeze {whole}")


def _cast(f: Function, operand: Value, source: ir.Type, target: ir.Type) -> Value:
    result = operand.type.of(type_of(target))
    if source.is_float and target.is_float:
        return f.cast("fpext" if target.bits > source.bits else "fptrunc", operand, result)
    if source.is_float:
        return _saturate(f, operand, source, target)
    if target.is_float:
        return f.cast("sitofp" if source.is_signed else "uitofp", operand, result)
    return f.resize(operand, result.element, signed=source.is_signed)


def _saturate(f: Function, real: Value, source: ir.Type, target: ir.Type) -> Value:
    """LLVM's own saturating casts go one lane at a time."""
    if target.bits < 32:
        clamped = f.select(f.compare("ogt", real, target.low), real, target.low)
        clamped = f.select(f.compare("olt", clamped, target.high), clamped, target.high)
        whole = f.resize(truncate(f, clamped, ir.I32), type_of(target), signed=True)
    else:
        whole = f.select(f.compare("ogt", real, target.low), truncate(f, real, target), target.low)
        whole = f.select(f.compare("oge", real, target.high + 1), constant(whole.type, target.high), whole)
    return f.select(f.compare("oeq", real, real), whole, 0) if target.is_signed else whole
