"""A gang's arithmetic, with the operations that a vector unit lacks and LLVM would run one lane at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from polykern.compiler import ir
from polykern.compiler.targets.llvm import operations
from polykern.compiler.targets.llvm.vectors import Vectors, Wide, each
from polykern.native.builder import F64, I8, I32, I64, Function, Type, Value, constant

_LONGEST_DIVIDED = 48  # bits
_ROUNDER = 1.5 * 2**52  # Added to a smaller float64, it leaves the nearest integer in the low bits.


def is_usually_small(quotient: ir.Value) -> bool:
    """A Python int or an int64 seldom uses all of its bits. A uint64 is usually a hash, which does."""
    return quotient.type.bits < 64 or quotient.args[0].op == "cast"


def divide(vectors: Vectors, value: ir.Value, dividend: Wide, divisor: Wide, shared: Value | None) -> Wide:
    """`shared` is the divisor, if all lanes have the same."""
    f, is_constant = vectors.f, value.args[1].op == "constant"

    def as_integers(type: Type = dividend[0].type.element) -> Wide:
        ones = vectors.splat(constant(divisor[0].type.element, 1))
        safe = divisor if shared else vectors.select(vectors.mask, divisor, ones)
        resized = partial(f.resize, signed=False)
        quotients = (
            f.binary("udiv", resized(a, type), resized(b, type)) for a, b in zip(dividend, safe, strict=True)
        )
        return [resized(quotient, ones[0].type.element) for quotient in quotients]

    def as_floats() -> Wide:
        if not shared:
            return each(partial(_divide_as_floats, f), dividend, each(partial(_as_float, f), divisor))
        real = f.cast("uitofp", shared, F64)
        inverse = vectors.splat(f.binary("fdiv", constant(F64, 1), real))
        return each(partial(_divide_as_floats, f), dividend, vectors.splat(real), inverse)

    bits, quickly = (
        (32, partial(as_integers, I32)) if vectors.unit.is_simulated else (_LONGEST_DIVIDED, as_floats)
    )
    if value.type.bits < 64:
        return as_integers() if is_constant or vectors.unit.is_simulated else as_floats()
    if not is_usually_small(value):
        return as_integers()
    excess = (f.binary("lshr", piece, bits) for piece in each(f.or_, dividend, divisor))
    return _if_small(vectors, [f.compare("eq", piece, 0) for piece in excess], quickly, as_integers)


def emit(vectors: Vectors, value: ir.Value, args: Sequence[Wide]) -> Wide:
    f, source, first = vectors.f, value.args[0].type, args[0]
    is_conversion = value.op in ("cast", "to_integer") and source.is_float != value.type.is_float
    integer = value.type if source.is_float else source
    if (value.op == "mul_overflows" and not vectors.unit.is_simulated) or (
        is_conversion and integer is ir.I64 and not vectors.unit.converts_64_bits
    ):
        # Python ints are 64 bits wide, but nearly always fit in the 32 that vectors can work on.
        return _if_small(
            vectors,
            each(partial(_are_small, f), *args),
            lambda: each(partial(_on_small, f, value), first),
            lambda: _in_a_loop(vectors, value, args),
        )
    return each(lambda *pieces: operations.emit(f, value, list(pieces)), *args)


def _if_small(
    vectors: Vectors, are_small: Wide, usual: Callable[[], Wide], otherwise: Callable[[], Wide]
) -> Wide:
    f = vectors.f
    fine = each(f.or_, vectors.from_bools(are_small), each(f.not_, vectors.mask))
    return vectors.either(vectors.all(fine), usual, otherwise)


def _as_float(f: Function, whole: Value) -> Value:
    """Of at most 52 bits, which become the significand."""
    bits = f.or_(f.resize(whole, I64, signed=False), ir.F64.bits_of(2.0**52))
    return f.binary("fsub", f.cast("bitcast", bits, bits.type.of(F64)), 2.0**52)


def _divide_as_floats(f: Function, dividend: Value, divisor: Value, inverse: Value | None = None) -> Value:
    """`(a + 1/2) / b - 1/2` is nearest to `a // b` by a margin of `1 / 2b`, more than any rounding error."""
    shift = f.binary("fadd", f.binary("fmul", divisor, -0.5), 0.5)
    centred = f.binary("fadd", _as_float(f, dividend), shift)
    real = f.binary("fmul", centred, inverse) if inverse else f.binary("fdiv", centred, divisor)
    bits = f.cast("bitcast", f.binary("fadd", real, _ROUNDER), real.type.of(I64))
    return f.resize(f.and_(bits, (1 << _LONGEST_DIVIDED) - 1), dividend.type.element, signed=False)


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
