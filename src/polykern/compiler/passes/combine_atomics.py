"""Combines atomics whose results are unused before they reach memory, for fast sums and histograms.

Updates of one fixed element go into a running total, and those of a small array into a copy in local
memory. Each thread, or block of them, passes its share on when it has run its work-items.
"""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.guards import all_of, at_least_zero
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import barrier, counting, identity, load, store, when
from polykern.compiler.ir.nodes import operands_of, word
from polykern.compiler.ir.operations import ACCESSES, COMBINING, OPERATIONS, Effect
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.ir.types import UNSIGNED
from polykern.compiler.passes.lower_collectives import halves
from polykern.compiler.passes.settings import Settings
from polykern.language.groups import SUBGROUP_SIZE

_LONGEST_COPY = 4096  # elements
_MOST_COPIES = 2


def combine_atomics(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    values = list(ir.instructions(kernel.body))
    ops = {value.op for value in values}
    # After a fence, others may rely on an update. A GPU's group is too short a run to gain anything.
    if ops.isdisjoint(COMBINING) or "fence" in ops or (kernel.local_size and not settings.runs_gangs):
        return kernel
    used = {operand for statement in ir.walk(kernel.body) for operand in operands_of(statement)}
    accesses: dict[ir.Buffer, list[ir.Value]] = {}
    for value in values:
        if value.op in ACCESSES and value.data.words:
            accesses.setdefault(value.data, []).append(value)
    combining = _Combining(settings)
    for buffer, own in accesses.items():
        is_blind = own[0].op in COMBINING and used.isdisjoint(own) and buffer.type.bits >= 32
        alike = all(access.op == own[0].op and access.type is buffer.type for access in own)
        if is_blind and alike and Aliasing(settings.assumptions).apart(buffer, accesses.keys() - {buffer}):
            combining.plan(buffer, own)
    return combining.finish(kernel)


def _is_fixed(offset: ir.Value, depth: int = 6) -> bool:
    """Whether an offset is the same for the whole launch, and can be computed anywhere."""
    if not offset.args:
        return offset.op in ("constant", "word")
    is_pure = depth > 0 and OPERATIONS[offset.op].effect is Effect.PURE
    return is_pure and all(_is_fixed(arg, depth - 1) for arg in offset.args)


def _rebuild(builder: ir.Builder, value: ir.Value) -> ir.Value:
    args = tuple(_rebuild(builder, arg) for arg in value.args)
    return builder.emit(value.op, value.type, args, value.data) if args else value


class _Combining(Rewriter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._targets: dict[ir.Value, ir.Buffer] = {}
        self._copies: list[int] = []  # their bytes
        self._totals: dict[ir.Type, ir.Buffer] = {}
        self._before, self._gathering, self._after = ir.Builder(), ir.Builder(), ir.Builder()

    def plan(self, buffer: ir.Buffer, accesses: Sequence[ir.Value]) -> None:
        assert buffer.words
        address, low, high = buffer.words[:3]
        op = accesses[0].op
        if all(_is_fixed(access.args[0]) for access in accesses):
            for access in accesses:
                self._targets[access] = self._keep_total(buffer, op, access.args[0])
            return
        starts_first = at_least_zero([(1, (low,)), (-1, (address,))])
        room = min(_LONGEST_COPY * buffer.type.bytes, self._settings.spare_local_bytes - sum(self._copies))
        is_short = at_least_zero([(room, ()), (1, (low,)), (-1, (high,))])
        may_copy = room and len(self._copies) < _MOST_COPIES
        if may_copy and self._settings.assumptions.wish(all_of([starts_first, is_short])):
            self._copies.append(room)
            self._targets |= dict.fromkeys(accesses, self._keep_copy(buffer, op, room // buffer.type.bytes))

    def _keep_total(self, buffer: ir.Buffer, op: str, offset: ir.Value) -> ir.Buffer:
        builder, combine, zero = self._gathering, COMBINING[op], ir.constant(ir.I64, 0)
        accumulator = ir.Buffer(f"total of {buffer.name}", buffer.type, space="accumulator")
        total = builder.emit("total", buffer.type, (), (accumulator, combine))
        if self._settings.runs_gangs:
            _pass_on(builder, buffer, op, _rebuild(builder, offset), total)
            return accumulator
        if not self._settings.shuffles:
            self._gather_in_memory(buffer, op, offset, total)
            return accumulator
        thread = places.thread()
        for distance in halves(SUBGROUP_SIZE):
            source = builder.binary("add", thread, distance)
            combined = builder.binary(combine, total, builder.emit("shuffle", total.type, (total, source)))
            total = builder.select(builder.compare("lt", source, places.thread_count()), combined, total)
        shared = ir.Buffer(accumulator.name, buffer.type, space="local", length=1)
        with when(self._before, self._before.compare("eq", thread, 0)):
            store(self._before, shared, zero, identity(combine, buffer.type))
        with when(builder, builder.compare("eq", builder.and_(thread, SUBGROUP_SIZE - 1), 0)):
            builder.emit(op, total.type, (zero, total), shared)
        with when(self._after, self._after.compare("eq", thread, 0)):
            _pass_on(self._after, buffer, op, _rebuild(self._after, offset), load(self._after, shared, zero))
        return accumulator

    def _gather_in_memory(self, buffer: ir.Buffer, op: str, offset: ir.Value, total: ir.Value) -> None:
        """The first thread combines the totals of all."""
        builder, thread, first = self._gathering, places.thread(), ir.constant(ir.I64, 0)
        fresh = ir.Buffer("totals", total.type, space="local", length=places.MOST_LOOPING_THREADS)
        totals = self._totals.setdefault(total.type, fresh)
        if totals is not fresh:
            barrier(builder)
        store(builder, totals, thread, total)
        barrier(builder)
        with when(builder, builder.compare("eq", thread, 0)):
            with counting(builder, ir.constant(ir.I64, 1), places.thread_count(), 1) as other:
                pair = load(builder, totals, first), load(builder, totals, other)
                store(builder, totals, first, builder.binary(COMBINING[op], *pair))
            _pass_on(builder, buffer, op, _rebuild(builder, offset), load(builder, totals, first))

    def _keep_copy(self, buffer: ir.Buffer, op: str, room: int) -> ir.Buffer:
        assert buffer.words
        copy = ir.Buffer(f"copy of {buffer.name}", buffer.type, space="local", length=room)
        for builder in self._before, self._after:
            span = builder.binary("sub", word(ir.I64, buffer.words.high), word(ir.I64, buffer.words.low))
            length = builder.binary("floor_divide", span, buffer.type.bytes)
            first, stop, step = (
                builder.cast(value, ir.I32) for value in (places.thread(), length, places.thread_count())
            )
            with counting(builder, first, stop, step) as offset:
                if builder is self._before:
                    store(builder, copy, offset, identity(COMBINING[op], buffer.type))
                else:
                    _pass_on(builder, buffer, op, offset, load(builder, copy, offset))
        return copy

    def finish(self, kernel: ir.Kernel) -> ir.Kernel:
        if not self._targets:
            return kernel
        barrier(self._before)
        barrier(self._gathering)
        epilogue = [*self._gathering.block, *self._after.block]
        return self.rewrite(kernel)._replace(prologue=self._before.block, epilogue=epilogue)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        target = self._targets.get(old)
        if target and target.space == "accumulator":
            return self.builder.emit("accumulate", ir.VOID, args[1:], (target, COMBINING[old.op]))
        return self.builder.emit(old.op, old.type, args, target or old.data)


def _pass_on(builder: ir.Builder, buffer: ir.Buffer, op: str, offset: ir.Value, value: ir.Value) -> None:
    """An element that nothing was combined into is left alone: it may not even exist."""
    pair = value, identity(COMBINING[op], value.type)
    with when(
        builder, builder.compare("ne", *(builder.emit("bitcast", UNSIGNED[v.type.bits], (v,)) for v in pair))
    ):
        builder.emit(op, value.type, (offset, value), buffer)
