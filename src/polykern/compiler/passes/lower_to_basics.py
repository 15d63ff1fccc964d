"""Leaves only what OpenCL C and SPIR-V both have one plain form for, so that their emitters are tables.

Words are uint64, offsets int64, and bools neither lie in memory nor are converted. A shift's amount is in
range, a shuffle moves a uint32 and names a lane, and there is no minimum or maximum of floats.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.ir.idioms import displaced
from polykern.compiler.ir.nodes import word
from polykern.compiler.ir.operations import ACCESSES, NO_WRAP
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.ir.types import UNSIGNED
from polykern.language.groups import SUBGROUP_SIZE

_BYTE = UNSIGNED[8]


def lower_to_basics(kernel: ir.Kernel, *, divides_in_float64: bool) -> ir.Kernel:
    return _Lowering(kernel, divides_in_float64).rewrite(kernel)


class _Lowering(Rewriter):
    def __init__(self, kernel: ir.Kernel, divides_in_float64: bool) -> None:
        super().__init__()
        self._has_barriers = any(value.op == "barrier" for value in ir.instructions(kernel.body))
        self._divides_in_float64 = divides_in_float64
        self._as_bytes: dict[ir.Buffer, ir.Buffer] = {}

    def leaf(self, old: ir.Value) -> ir.Value:
        if old.op != "word":
            return old
        builder, bits = self.builder, word(ir.U64, old.data.number)
        if old.type.is_float:
            return builder.emit("bitcast", old.type, (builder.cast(bits, UNSIGNED[old.type.bits]),))
        return builder.cast(builder.and_(bits, 1) if old.type is ir.BOOL else bits, old.type)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder, op, type = self.builder, old.op, old.type
        if op in ACCESSES:
            return self._access(old, *args)
        match op:
            case "rarely":
                return args[0]
            case "cast" if args[0].type is ir.BOOL:
                return builder.select(args[0], ir.constant(type, 1), 0)
            case "cast" if args[0].type.is_float and type.is_integer:  # Drivers differ on NaN.
                return builder.cast(builder.select(builder.compare("eq", args[0], args[0]), args[0], 0), type)
            case "neg" if type.is_float and self._has_barriers:
                return self._negated(args[0])
            case "below":
                return builder.compare("lt", *(builder.cast(arg, UNSIGNED[arg.type.bits]) for arg in args))
            case "shift_left" | "shift_right":
                return builder.binary(op, args[0], builder.and_(args[1], type.bits - 1))
            case "abs" if type.is_integer:
                is_negative = builder.compare("lt", args[0], 0) if type.is_signed else ir.FALSE
                return builder.select(is_negative, builder.unary("neg", args[0]), args[0])
            case "min" | "max":
                return self._extreme(op, *args)
            case "mul_overflows":
                sign = builder.binary("shift_right", builder.binary("mul", *args), args[0].type.bits - 1)
                return builder.compare("ne", builder.binary("mulhi", *args), sign)
            case "divide" | "sqrt" if self._divides_in_float64 and type is ir.F32 and not old.data:
                return builder.cast(
                    builder.emit(op, ir.F64, tuple(builder.cast(a, ir.F64) for a in args)), type
                )
            case "shuffle":
                return self._shuffle(*args)
        return super().instruction(old, args)

    def _access(self, old: ir.Value, offset: ir.Value, *operands: ir.Value) -> ir.Value:
        builder, buffer, displacement = self.builder, old.data, 0
        if parts := displaced(offset):
            offset, displacement = parts
        offset = builder.binary("add", builder.cast(offset, ir.I64), displacement, NO_WRAP)
        if buffer.type is not ir.BOOL:
            return builder.emit(old.op, old.type, (offset, *operands), buffer)
        if buffer not in self._as_bytes:
            self._as_bytes[buffer] = ir.Buffer(
                buffer.name, _BYTE, buffer.words, buffer.content, space=buffer.space, length=buffer.length
            )
        if old.op == "load":
            return builder.cast(builder.emit("load", _BYTE, (offset,), self._as_bytes[buffer]), ir.BOOL)
        byte = builder.select(operands[0], ir.constant(_BYTE, 1), 0)
        return builder.emit("store", ir.VOID, (offset, byte), self._as_bytes[buffer])

    def _negated(self, value: ir.Value) -> ir.Value:
        """By its bits: past a barrier, Intel's runtime can give a whole group one work-item's negation."""
        builder, bits = self.builder, value.type.bits
        flipped = builder.binary("xor", builder.emit("bitcast", UNSIGNED[bits], (value,)), 1 << bits - 1)
        return builder.emit("bitcast", value.type, (flipped,))

    def _extreme(self, op: str, first: ir.Value, second: ir.Value) -> ir.Value:
        builder, type = self.builder, first.type
        wins = builder.compare("lt" if op == "min" else "gt", first, second)
        if not type.is_float:
            return builder.select(wins, first, second)
        bits = (builder.emit("bitcast", UNSIGNED[type.bits], (value,)) for value in (first, second))
        tie = builder.emit("bitcast", type, (builder.binary("or" if op == "min" else "and", *bits),))
        ordered = builder.select(builder.or_(wins, builder.compare("ne", first, first)), first, second)
        return builder.select(builder.compare("eq", first, second), tie, ordered)

    def _shuffle(self, value: ir.Value, source: ir.Value) -> ir.Value:
        builder, unsigned = self.builder, UNSIGNED[value.type.bits]
        lane = builder.and_(builder.cast(source, ir.U32), SUBGROUP_SIZE - 1)
        bits, result = builder.emit("bitcast", unsigned, (value,)), ir.constant(unsigned, 0)
        for shift in range(0, unsigned.bits, 32):
            part = builder.cast(builder.binary("shift_right", bits, shift), ir.U32)
            moved = builder.cast(builder.emit("shuffle", ir.U32, (part, lane)), unsigned)
            result = builder.or_(result, builder.binary("shift_left", moved, shift))
        return builder.emit("bitcast", value.type, (result,))
