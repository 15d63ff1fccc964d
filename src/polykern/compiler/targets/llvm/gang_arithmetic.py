"""A gang's arithmetic, with the operations that a vector unit lacks and LLVM would run one lane at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from polykern.compiler import ir
from polykern.compiler.targets.llvm import operations
from polykern.compiler.targets.llvm.vectors import Vectors, Wide, each
from polykern.native.builder import F32, F64, I8, I32, I64, Function, Value, constant


def emit(vectors: Vectors, value: ir.Value, args: Sequence[Wide]) -> Wide:
    f, source, first = vectors.f, value.args[0].type, args[0]
    if value.op == "quotient" and value.args[1].op != "constant":
        if source.bits <= 32 and not vectors.unit.is_simulated:
            return each(partial(_divide_as_floats, f, value.type), *args)
        args = [
            first,
            vectors.select(vectors.mask, args[1], vectors.splat(constant(first[0].type.element, 1))),
        ]
    is_conversion = value.op in ("cast", "to_integer") and source.is_float != value.type.is_float
    integer = value.type if source.is_float else source
    if (value.op == "mul_overflows" and not vectors.unit.is_simulated) or (
        is_conversion and integer is ir.I64 and not vectors.unit.converts_64_bits
    ):
        # Python ints are 64 bits wide, but nearly always fit in the 32 that vectors can work on.
        are_small = vectors.from_bools(each(partial(_are_small, f), *args))
        return vectors.either(
            vectors.all(each(f.or_, are_small, each(f.not_, vectors.mask))),
            lambda: each(partial(_on_small, f, value), first),
            lambda: _in_a_loop(vectors, value, args),
        )
    return each(lambda *pieces: operations.emit(f, value, list(pieces)), *args)


def _divide_as_floats(f: Function, type: ir.Type, dividend: Value, divisor: Value) -> Value:
    """With this many spare bits, a quotient never rounds up to the next integer."""
    real = dividend.type.of(F64 if type.bits == 32 else F32)
    quotient = f.binary("fdiv", f.cast("uitofp", dividend, real), f.cast("uitofp", divisor, real))
    return operations.truncate(f, quotient, type)


def _are_small(f: Function, first: Value, second: Value | None = None) -> Value:
    if first.type.is_float:
        return f.compare("olt", f.intrinsic("fabs", first), 2.0**31)
    is_small = f.compare("ult", f.add(first, 2**31), 2**32)
    return f.and_(is_small, _are_small(f, second)) if second else is_small


def _on_small(f: Function, value: ir.Value, operand: Value) -> Value:
    type = operand.type.of(operations.type_of(value.type))
    if value.op == "mul_overflows":
        return constant(type, 0)
    if operand.type.is_float:
        return f.cast("sext", operations.truncate(f, operand, ir.I32), type)
    return f.cast("sitofp", f.resize(operand, I32, signed=True), type)


def _in_a_loop(vectors: Vectors, value: ir.Value, args: Sequence[Wide]) -> Wide:
    """One lane at a time, in little code."""
    f, type = vectors.f, operations.type_of(value.type)
    stored = I8 if value.type is ir.BOOL else type
    operands, results = [vectors.spill(arg) for arg in args], vectors.allocate(stored)
    with f.for_range(0, constant(I64, vectors.gang.lanes)) as lane:
        result = operations.emit(f, value, [operand(lane) for operand in operands])
        f.store(f.cast("zext", result, stored), f.offset(results, lane, stored))
    return [f.cast("trunc", piece, vectors.type(type)) for piece in vectors.load(results, stored)]
