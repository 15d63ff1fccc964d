"""The operations that a vector unit lacks, and that LLVM would run one lane at a time."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.targets.llvm import operations
from polykern.compiler.targets.llvm.masks import Masks
from polykern.native.builder import F32, F64, I1, I8, I32, I64, Function, Type, Value, constant


def emit(f: Function, masks: Masks, value: ir.Value, args: list[Value]) -> Value:
    source, first = value.args[0].type, args[0]
    if value.op == "quotient" and value.args[1].op != "constant":
        args = [first, f.select(masks.to_bools(masks.current), args[1], 1)]
        if source.bits <= 32:
            return _divide_as_floats(f, value.type, args)
    is_conversion = value.op in ("cast", "to_integer") and source.is_float != value.type.is_float
    integer = value.type if source.is_float else source
    if is_conversion and integer is ir.I64 and not masks.unit.converts_64_bits:
        return _convert_small(f, masks, value, first)
    if value.op == "mul_overflows":
        return _unless_small(f, masks, value, args)
    return operations.emit(f, value, args)


def _divide_as_floats(f: Function, type: ir.Type, args: list[Value]) -> Value:
    """With this many spare bits, a quotient never rounds up to the next integer."""
    real = args[0].type.of(F64 if type.bits == 32 else F32)
    return operations.truncate(f, f.binary("fdiv", *(f.cast("uitofp", arg, real) for arg in args)), type)


def _is_small(f: Function, number: Value) -> Value:
    if number.type.is_float:
        return f.compare("olt", f.intrinsic("fabs", number), 2.0**31)
    return f.compare("eq", f.resize(f.resize(number, I32, signed=True), I64, signed=True), number)


def _all_running(f: Function, masks: Masks, bools: Value) -> Value:
    return masks.all(f.or_(masks.from_bools(bools), f.not_(masks.current)))


def _convert_small(f: Function, masks: Masks, value: ir.Value, operand: Value) -> Value:
    """Python ints are 64 bits wide, but nearly always fit in the 32 that vectors can convert."""
    result = f.variable(operand.type.of(operations.type_of(value.type)))
    for is_small in f.if_else(_all_running(f, masks, _is_small(f, operand)), likely=True):
        if not is_small:
            result.set(_in_a_loop(f, value, [operand], result.type))
        elif operand.type.is_float:
            result.set(f.cast("sext", operations.truncate(f, operand, ir.I32), result.type))
        else:
            result.set(f.cast("sitofp", f.resize(operand, I32, signed=True), result.type))
    return result.get()


def _unless_small(f: Function, masks: Masks, value: ir.Value, args: list[Value]) -> Value:
    """A product of two 32-bit factors cannot overflow."""
    result = f.variable(masks.type, 0)
    with f.if_(f.not_(_all_running(f, masks, f.and_(*(_is_small(f, arg) for arg in args)))), likely=False):
        result.set(masks.from_bools(_in_a_loop(f, value, args, args[0].type.of(I1))))
    return result.get()


def _in_a_loop(f: Function, value: ir.Value, args: list[Value], type: Type) -> Value:
    """One lane at a time, in little code."""
    stored = type.of(I8) if type.bits == 1 else type
    spills, results = [f.allocate(arg.type) for arg in args], f.allocate(stored)
    for arg, spill in zip(args, spills, strict=True):
        f.store(arg, spill)
    with f.for_range(0, constant(I64, type.lanes)) as lane:
        lanes = [
            f.load(a.type.element, f.offset(spill, lane, a.type.element))
            for a, spill in zip(args, spills, strict=True)
        ]
        f.store(
            f.cast("zext", operations.emit(f, value, lanes), stored.element),
            f.offset(results, lane, stored.element),
        )
    return f.cast("trunc", f.load(stored, results), type)
