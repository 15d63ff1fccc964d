"""Builds group and sub-group operations from shuffles, local memory and barriers.

Floats are added in one order on every device: a tree within each sub-group, then one over their totals.
Only outside strict mode does a target that runs gangs keep running totals instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import barrier, load, store, when
from polykern.compiler.ir.operations import COLLECTIVES
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings
from polykern.language.groups import SUBGROUP_SIZE

_MOST_TOTALS_FOR_EACH = 8  # up to here, every work-item adds the sub-groups' totals itself
_SCANNED_AT_ONCE = 8
_ROW = SUBGROUP_SIZE + 1  # so that the sub-groups' values start in different banks of local memory


def lower_collectives(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Lowering(kernel, settings).rewrite_if(kernel, *COLLECTIVES - {"barrier"})


def halves(count: int) -> list[int]:
    """The distances of a tree over so many values, longest first."""
    return [1 << bit for bit in reversed(range((count - 1).bit_length()))]


class _Lowering(Rewriter):
    def __init__(self, kernel: ir.Kernel, settings: Settings) -> None:
        super().__init__()
        self._shape = kernel.local_size or ()
        self._size = math.prod(self._shape)
        self._subgroups = -(-self._size // SUBGROUP_SIZE)
        self._runs_gangs, self._runs_in_order = settings.runs_gangs, settings.writes_own_loops
        self._shuffles = settings.shuffles
        self._exchanges: dict[ir.Type, list[ir.Buffer]] = {}
        self._last_exchange: tuple[ir.Block, ir.Buffer] | None = None
        self._is_strict = kernel.options.strict

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        match old.op:
            case "shuffle":
                return self._shuffle(*args)
            case "group_broadcast":
                return self._share(args[0], self.builder.compare("eq", self._own, args[1]), 1)[0]
            case "subgroup_reduce" if not (self._runs_gangs or self._shuffles):
                start = self.builder.binary("exact_mul", self._subgroup, _ROW)
                return load(self.builder, self._in_rows(old.data, args[0]), start)
            case "subgroup_reduce":
                return self._of_first_lane(self._tree(old.data, args[0], self._size))
            case "subgroup_scan":
                return self._subgroup_scan(args[0])
            case "group_reduce":
                return self._group_reduce(old.data, args[0])
            case "group_scan" if self._runs_in_order and not args[0].type.is_float:
                return self._running_total(args[0])
            case "group_scan" if self._runs_gangs and not args[0].type.is_float:
                return self._scan_in_order(args[0])
            case "group_scan":
                return self._group_scan(args[0])
        return super().instruction(old, args)

    @property
    def _own(self) -> ir.Value:
        return places.local_index(self.builder, self._shape)

    @property
    def _lane(self) -> ir.Value:
        return self.builder.binary("modulo", self._own, SUBGROUP_SIZE)

    @property
    def _subgroup(self) -> ir.Value:
        return self.builder.binary("floor_divide", self._own, SUBGROUP_SIZE)

    def _buffer(self, type: ir.Type, length: int) -> ir.Buffer:
        """Local memory for one operation. In a loop, the trip before may still be reading it."""
        if not (self._runs_gangs or self._shuffles):
            return self._reused_buffer(type, length)
        if self.loop_depth:
            barrier(self.builder)
        return ir.Buffer("exchange", type, space="local", length=length)

    def _reused_buffer(self, type: ir.Type, length: int) -> ir.Buffer:
        """Where each shuffle takes memory, two buffers take turns: one's barrier ends the other's reads."""
        builder, last = self.builder, self._last_exchange
        if (last[0] is not builder.block) if last else self.loop_depth:
            barrier(builder)
        if type not in self._exchanges:
            self._exchanges[type] = [ir.Buffer("exchange", type, space="local") for _ in range(2)]
        buffer = next(buffer for buffer in self._exchanges[type] if not (last and buffer is last[1]))
        buffer.length = max(buffer.length, length)
        self._last_exchange = builder.block, buffer
        return buffer

    def _shuffle(self, value: ir.Value, source: ir.Value) -> ir.Value:
        builder = self.builder
        if self._shuffles:
            return builder.emit("shuffle", value.type, (value, source))
        buffer = self._buffer(value.type, self._size + 2 * SUBGROUP_SIZE)
        store(builder, buffer, builder.binary("exact_add", self._own, SUBGROUP_SIZE), value)
        barrier(builder)
        return load(builder, buffer, builder.binary("add", source, SUBGROUP_SIZE))

    def _of_first_lane(self, value: ir.Value) -> ir.Value:
        return self._shuffle(value, self.builder.binary("exact_mul", self._subgroup, SUBGROUP_SIZE))

    def _publish(self, value: ir.Value, is_giver: ir.Value, count: int) -> ir.Buffer:
        """A value from the group, or one from each of its sub-groups, where all can read them."""
        builder, buffer = self.builder, self._buffer(value.type, count)
        with when(builder, is_giver):
            store(builder, buffer, self._subgroup if count > 1 else ir.constant(ir.I64, 0), value)
        barrier(builder)
        return buffer

    def _share(self, value: ir.Value, is_giver: ir.Value, count: int) -> list[ir.Value]:
        return self._read(self._publish(value, is_giver, count), range(count))

    def _read(self, buffer: ir.Buffer, offsets: range) -> list[ir.Value]:
        return [load(self.builder, buffer, ir.constant(ir.I64, n)) for n in offsets]

    def _tree(self, op: str, value: ir.Value, count: int, *, in_each: bool = False) -> ir.Value:
        """Combine each sub-group's values in its first lane. Only the first `count` work-items have one:
        those of the group, or with `in_each` those of each sub-group."""
        builder = self.builder
        for distance in halves(min(count, SUBGROUP_SIZE)):
            source = builder.binary("exact_add", self._own, distance)
            combined = builder.binary(op, value, self._shuffle(value, source))
            if count % SUBGROUP_SIZE:
                place = builder.binary("exact_add", self._lane, distance) if in_each else source
                combined = builder.select(builder.compare("lt", place, count), combined, value)
            value = combined
        return value

    def _group_reduce(self, op: str, value: ir.Value) -> ir.Value:
        builder, count = self.builder, self._subgroups
        if self._runs_gangs and not (self._is_strict and op == "add" and value.type.is_float):
            accumulator = ir.Buffer("total", value.type, space="accumulator"), op
            builder.emit("accumulate", ir.VOID, (value,), accumulator)
            return builder.emit("total", value.type, (), accumulator)
        if not (self._runs_gangs or (self._shuffles and count <= SUBGROUP_SIZE)):
            return self._through_memory(op, value)
        totals = self._publish(self._tree(op, value, self._size), builder.compare("eq", self._lane, 0), count)
        if self._runs_gangs or count <= _MOST_TOTALS_FOR_EACH or self._size % SUBGROUP_SIZE:
            return self._in_registers(op, self._read(totals, range(count)))
        total = load(builder, totals, builder.binary("min", self._lane, count - 1))
        return self._of_first_lane(self._tree(op, total, count, in_each=True))

    def _in_rows(self, op: str, value: ir.Value) -> ir.Buffer:
        """Each sub-group's total, at the start of its row. One work-item does each whole tree."""
        builder = self.builder
        buffer = self._buffer(value.type, self._subgroups * _ROW)
        store(builder, buffer, builder.binary("exact_add", self._own, self._subgroup), value)
        barrier(builder)
        whole, rest = divmod(self._size, SUBGROUP_SIZE)
        if whole:
            with when(builder, builder.compare("lt", self._own, whole)):
                self._fold(op, buffer, builder.binary("exact_mul", self._own, _ROW), range(SUBGROUP_SIZE))
        if rest:
            with when(builder, builder.compare("eq", self._own, whole)):
                self._fold(op, buffer, ir.constant(ir.I64, whole * _ROW), range(rest))
        barrier(builder)
        return buffer

    def _through_memory(self, op: str, value: ir.Value) -> ir.Value:
        builder, buffer = self.builder, self._in_rows(op, value)
        first, totals = ir.constant(ir.I64, 0), range(0, self._subgroups * _ROW, _ROW)
        if len(totals) <= _MOST_TOTALS_FOR_EACH:
            return self._in_registers(op, self._read(buffer, totals))
        with when(builder, builder.compare("eq", self._own, 0)):
            self._fold(op, buffer, first, totals)
        barrier(builder)
        return load(builder, buffer, first)

    def _fold(self, op: str, buffer: ir.Buffer, start: ir.Value, offsets: range) -> None:
        builder = self.builder
        values = [load(builder, buffer, builder.binary("exact_add", start, offset)) for offset in offsets]
        store(builder, buffer, start, self._in_registers(op, values))

    def _in_registers(self, op: str, values: Sequence[ir.Value]) -> ir.Value:
        for distance in halves(len(values)):
            combined = [
                self.builder.binary(op, *pair) for pair in zip(values, values[distance:], strict=False)
            ]
            values = [*combined, *values[len(combined) : distance]]
        return values[0]

    def _subgroup_scan(self, value: ir.Value) -> ir.Value:
        builder = self.builder
        for distance in reversed(halves(min(self._size, SUBGROUP_SIZE))):
            earlier = self._shuffle(value, builder.binary("exact_sub", self._own, distance))
            has_earlier = builder.compare("ge", self._lane, distance)
            value = builder.select(has_earlier, builder.binary("add", earlier, value), value)
        return value

    def _running_total(self, value: ir.Value) -> ir.Value:
        """Where work-items, and the lanes of a gang, take their turns at an atomic in order."""
        builder, total, first = self.builder, self._buffer(value.type, 1), ir.constant(ir.I64, 0)
        with when(builder, builder.compare("eq", self._own, 0)):
            store(builder, total, first, ir.constant(value.type, 0))
        return builder.binary("add", builder.emit("atomic_add", value.type, (first, value), total), value)

    def _scan_in_order(self, value: ir.Value) -> ir.Value:
        """One thread runs the whole group anyway, and integers have the same sum in any order."""
        builder, buffer = self.builder, self._buffer(value.type, self._size)
        store(builder, buffer, self._own, value)
        barrier(builder)
        with when(builder, builder.compare("eq", self._own, 0)):
            step, end = math.gcd(self._size, _SCANNED_AT_ONCE), ir.Scope()
            start, before = ir.Value("merge", ir.I64), ir.Value("merge", value.type)
            with builder.nested() as around:
                with builder.nested(repeats=True) as trip:
                    with when(builder, builder.compare("ge", start, self._size)):
                        builder.jump(end)
                    total = before
                    for offset in (builder.binary("add", start, n) for n in range(step)):
                        total = builder.binary("add", total, load(builder, buffer, offset))
                        store(builder, buffer, offset, total)
                    following = builder.binary("add", start, step), total
                builder.loop([start, before], [ir.constant(v.type, 0) for v in following], trip, following)
            builder.close(end, around, [])
        barrier(builder)
        return load(builder, buffer, self._own)

    def _group_scan(self, value: ir.Value) -> ir.Value:
        builder, value = self.builder, self._subgroup_scan(value)
        if self._subgroups == 1:
            return value
        totals = self._publish(value, builder.compare("eq", self._lane, SUBGROUP_SIZE - 1), self._subgroups)
        with when(builder, builder.compare("eq", self._own, 0)):
            running, *others = self._read(totals, range(self._subgroups - 1))
            for number, total in enumerate(others, 1):
                running = builder.binary("add", running, total)
                store(builder, totals, ir.constant(ir.I64, number), running)
        barrier(builder)
        previous = builder.binary("max", builder.binary("exact_sub", self._subgroup, 1), 0)
        total = builder.binary("add", load(builder, totals, previous), value)
        return builder.select(builder.compare("gt", self._subgroup, 0), total, value)
