"""The instructions of a gang of work-items, one in each lane.

Uniform values stay scalars, and an affine one is its first lane and its step. Only the rest are vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple, cast

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.ir.operations import ATOMICS, COMBINING, RETRY
from polykern.compiler.targets.llvm import atomics, gang_arithmetic, gang_atomics, operations
from polykern.compiler.targets.llvm.gang_butterflies import Butterfly, is_butterfly
from polykern.compiler.targets.llvm.gang_memory import Addresses, GangMemory
from polykern.compiler.targets.llvm.machine import Machine, stored_type
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Vectors, Wide, each
from polykern.native.builder import I1, I32, I64, Value, constant

_LONGEST_LONE_CHAIN = 4  # multiply-adds


class Line(NamedTuple):
    """Lane `n` is `first + n * step`: always, or if `holds`."""

    first: Value
    step: int | Value
    holds: Value | None = None


class GangValues(Emitter):
    """Emits straight code and uniform control flow. A gang's bools are masks."""

    def __init__(self, machine: Machine, lanes: Lanes, vectors: Vectors) -> None:
        super().__init__(machine)
        self.lanes = lanes
        self.vectors = vectors
        self.wides: dict[ir.Value, Wide] = {}
        self.lines: dict[ir.Value, Line] = {}
        self._depths: dict[
            ir.Value, int
        ] = {}  # the multiply-adds behind each value since vectors were abreast
        self.memory = GangMemory(vectors)
        self.is_aligned = True  # its first id is a multiple of a vector's lanes

    def is_uniform(self, value: ir.Value) -> bool:
        return not self.lanes.varies(value)

    def line(self, value: ir.Value) -> Line | None:
        if not self.lanes.varies(value) or not value.serial:
            return Line(self.scalar(value), int(self.lanes.varies(value)))
        return self.lines.get(value)

    def wide(self, value: ir.Value) -> Wide:
        if not self.lanes.is_scalar(value):
            return self.wides[value]
        line = self.line(value)
        assert line
        if value.type is ir.BOOL:
            return self.vectors.splat(self.f.cast("sext", line.first, self.vectors.flag))
        return self._spread(line)

    def _spread(self, line: Line) -> Wide:
        f, vectors, (first, step, _) = self.f, self.vectors, line
        if step == 0:
            return vectors.splat(first)
        if isinstance(step, int):
            return each(f.add, vectors.splat(first), vectors.numbers(first.type, step))
        return each(
            f.add, vectors.splat(first), each(f.mul, vectors.numbers(first.type), vectors.splat(step))
        )

    def operand(self, value: ir.Value) -> Wide:
        """A value as LLVM's instructions take it."""
        return self.vectors.to_bools(self.wide(value)) if value.type is ir.BOOL else self.wide(value)

    def define(self, value: ir.Value, result: Wide) -> None:
        f, vectors = self.f, self.vectors
        self.wides[value] = vectors.from_bools(result) if result[0].type.element is I1 else result
        if value in self.lanes.likely:
            line = self._linear(value) if self.lanes.is_linear(value) else None
            if not line:
                line = Line(f.extract(result[0], 0), self.lanes.likely[value])
                matches = each(partial(f.compare, "eq"), result, self._spread(line))
                line = line._replace(holds=vectors.all(vectors.from_bools(matches)))
            self.lines[value] = line

    def _linear(self, value: ir.Value) -> Line | None:
        """The line of a linear operation, from its operands' lines."""
        f, lines = self.f, [line for arg in value.args if (line := self.line(arg))]
        if len(lines) < len(value.args):
            return None
        first = operations.emit(f, value, [line.first for line in lines])
        conditions = [line.holds for line in lines if line.holds]
        holds = f.and_(*conditions) if len(conditions) == 2 else next(iter(conditions), None)
        if (step := self.lanes.step(value)) is not None:
            return Line(first, step, holds)
        # The operation maps steps as it maps values, except that a uniform factor counts whole.
        steps = [
            line.first
            if value.op in ("mul", "shift_left") and not self.lanes.varies(arg)
            else (constant(line.first.type, line.step) if isinstance(line.step, int) else line.step)
            for arg, line in zip(value.args, lines, strict=True)
        ]
        return Line(first, operations.emit(f, value, steps), holds)

    def instruction(self, value: ir.Value) -> None:
        f, lanes, vectors, args = self.f, self.lanes, self.vectors, value.args
        if value.op == "check" and lanes.varies(args[0]):
            with self.unless_surely(args[0], True):
                failing = each(f.and_, vectors.mask, each(f.not_, self.wide(args[0])))
                with f.if_(vectors.any(failing), likely=False):
                    f.jump(self.machine.retry) if value.data is RETRY else self._fault_in(failing, value)
        elif value.op == "check" or not lanes.varies(value):
            super().instruction(value)
        elif value.op == "load":
            butterfly = self._butterfly(value)
            loaded = butterfly.load() if butterfly else self.memory.load(self.addresses(value))
            self.define(value, [self.from_memory(piece, value.type) for piece in loaded])
        elif value.op in ATOMICS:
            self._atomic(value)
        elif value.op == "accumulate":
            totals, op = self.machine.totals[value.data[0]], value.data[1]
            nothing = vectors.splat(atomics.neutral(op, args[0].type))
            operands = vectors.either(
                vectors.is_full,
                lambda: self.wide(args[0]),
                lambda: vectors.select(vectors.mask, self.wide(args[0]), nothing),
            )
            for total, piece in zip(totals, operands, strict=False):
                total.set(atomics.combine(f, op, args[0].type, total.get(), piece))
        elif value.op == "store" and (lanes.varies(args[0]) or value.data.space == "private"):
            butterfly, elements = self._butterfly(value), each(self.to_memory, self.operand(args[1]))
            butterfly.store(elements) if butterfly else self.memory.store(self.addresses(value), elements)
        elif value.op == "store":  # the lanes race for one element, so any of them may win
            element_of = vectors.spill(each(self.to_memory, self.operand(args[1])))
            self.store(value, element_of(vectors.lowest(vectors.bits(vectors.mask))))
        elif value in lanes.steps:
            line = self._linear(value)
            assert line
            self.lines[value] = line
        else:
            result = self._compute(value)
            depth = (value.op == "fma") + max(self._depths.get(arg, 0) for arg in args)
            if depth == _LONGEST_LONE_CHAIN:
                result, depth = vectors.abreast(result), 0
            self._depths[value] = depth
            self.define(value, result)

    def unless_surely(self, condition: ir.Value, truth: bool) -> AbstractContextManager[None]:
        """Code that is skipped if a rising value stays under a limit in all lanes, giving this truth."""
        f, op = self.f, condition.op
        moving, limit = (
            (condition.args if truth else condition.args[::-1])
            if op in ("lt", "le", "below")
            else (None, None)
        )
        if (
            not (moving and limit and (truth or op != "below"))
            or self.vectors.unit.is_simulated
            or self.lanes.varies(limit)
        ):
            return nullcontext()
        line = self.line(moving)
        if not (
            line and not line.holds and line.step == 1 and moving.type.is_signed and moving.type.bits >= 32
        ):
            return nullcontext()
        last = f.add(line.first, self.vectors.gang.lanes - 1)
        order = "u" if op == "below" else "s"
        fits = f.compare(order + ("le" if (op == "le") == truth else "lt"), last, self.scalar(limit))
        return f.if_(f.not_(f.and_(fits, f.compare(f"{order}lt", line.first, last))))

    def _atomic(self, access: ir.Value) -> None:
        vectors, machine, (offset, *operands) = self.vectors, self.machine, access.args

        def run(offset: Value, operands: Sequence[Value]) -> Value:
            return machine.atomic(access, self.element_address(access.data, offset), operands)

        if access.op in COMBINING and not self.lanes.varies(offset):
            result = gang_atomics.together(
                vectors, access, lambda all: run(self.scalar(offset), [all]), self.wide(*operands)
            )
        else:
            is_cheap = machine.owns_local_memory and access.data.space == "local"
            given = [self.wide(arg) if self.lanes.varies(arg) else self.scalar(arg) for arg in access.args]
            result = gang_atomics.one_by_one(
                vectors, access, run, given, is_cheap=is_cheap, is_used=self.lanes.is_used(access)
            )
        if self.lanes.is_used(access):
            self.define(access, result)

    def _compute(self, value: ir.Value) -> Wide:
        f, args = self.f, value.args
        if value.type is ir.BOOL and value.op in ("and", "or", "xor", "not", "rarely"):
            return each(lambda *masks: operations.emit(f, value, list(masks)), *map(self.wide, args))
        if value.op == "select" and not self.lanes.varies(args[0]):
            return each(partial(f.select, self.scalar(args[0])), self.wide(args[1]), self.wide(args[2]))
        operands = [self.operand(arg) for arg in args]
        if value.op == "quotient":
            shared = None if self.lanes.varies(args[1]) else self.scalar(args[1])
            return gang_arithmetic.divide(self.vectors, value, operands[0], operands[1], shared)
        own = [self.machine.special(value, pieces) for pieces in zip(*operands, strict=True)]
        return list(filter(None, own)) or gang_arithmetic.emit(self.vectors, value, operands)

    def fault(self, check: ir.Value) -> None:
        self._fault_in(self.vectors.mask, check)

    def _fault_in(self, failing: Wide, check: ir.Value) -> None:
        """One lane's fault ends the whole launch, so no other lane needs to go on."""
        f, lane = self.f, self.vectors.lowest(self.vectors.bits(failing))
        *outer, last = self.machine.ids
        shown = [self.widened(self.in_lane(arg, lane), arg.type) for arg in check.args[1:]]
        self.machine.fault(check.data, [*outer, f.add(last, f.cast("zext", lane, I64))], shown)

    def in_lane(self, value: ir.Value, lane: Value) -> Value:
        f, line = self.f, self.line(value)
        if not line or line.holds:
            element = self.vectors.spill(each(self.to_memory, self.operand(value)))(lane)
            return self.from_memory(element, value.type)
        if line.step == 0:
            return line.first
        return f.add(line.first, f.mul(f.resize(lane, line.first.type, signed=False), line.step))

    def _butterfly(self, access: ir.Value) -> Butterfly | None:
        buffer, unit, kernel = access.data, self.vectors.unit, self.machine.kernel
        if not (self.is_aligned and is_butterfly(access, self.lanes, kernel, unit)):
            return None
        own, distance = cast("tuple[ir.Value, ir.Value]", self.lanes.butterfly(access.args[0]))
        length = (
            buffer.length if buffer.space == "local" and not buffer.length % self.vectors.gang.width else 0
        )
        apart = self.f.resize(self.scalar(distance), I32, signed=True)  # An offset has no more bits.
        known = ir.I32.wrap(distance.data) if distance.op == "constant" else apart
        return Butterfly(self.vectors, self.addresses(access), self.scalar(own), known, length)

    def addresses(self, access: ir.Value) -> Addresses:
        offset, buffer, machine = access.args[0], access.data, self.machine
        notes = machine.access_notes(buffer, is_load=access.op == "load")
        at = Addresses(stored_type(buffer.type), machine.base(buffer), lambda: self.wide(offset), notes=notes)
        at = at._replace(is_own=machine.owns_local_memory and buffer.space in ("local", "private"))
        if buffer.space == "private":
            return self._interleaved(at, offset)
        if buffer.words and buffer in machine.kernel.small and not self.vectors.unit.is_simulated:
            at = at._replace(extent=(machine.word(buffer.words.low), machine.word(buffer.words.high)))
        line = self.line(offset)
        if not line or (offset.type.bits < 64 and not isinstance(line.step, int)):
            return at._replace(is_bunched=self.vectors.unit.permutes and self.lanes.rises_slowly(offset))
        first = self.element_address(buffer, line.first)
        if isinstance(line.step, int) and buffer.words:
            machine.read_ahead(access, first, line.step, self.vectors.gang.lanes)
        if line.holds and line.step == 1 and self.vectors.gang.pieces == 1:  # as at a clamped edge
            at = at._replace(is_bunched=self.vectors.unit.permutes)
        return at._replace(
            first=first, step=line.step, is_even=line.holds, bypass=machine.bypasses.get(buffer)
        )

    def _interleaved(self, at: Addresses, offset: ir.Value) -> Addresses:
        """Element n of every lane's private array lies side by side."""
        f, vectors, lanes = self.f, self.vectors, self.vectors.gang.lanes
        numbers = vectors.numbers(operations.type_of(offset.type))
        at = at._replace(
            offsets=lambda: each(lambda own, lane: f.add(f.mul(own, lanes), lane), self.wide(offset), numbers)
        )
        if self.lanes.varies(offset):
            return at
        start = f.mul(self.widened(self.scalar(offset), offset.type), lanes)
        return at._replace(first=f.offset(at.base, start, at.element), step=1)
