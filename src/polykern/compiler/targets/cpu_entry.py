"""The entry of a CPU image: the loops over a range of units, around the kernel's body."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.interior import Edge
from polykern.compiler.targets import cpu_streaming
from polykern.compiler.targets.cpu_bodies import Bodies, Body
from polykern.compiler.targets.cpu_groups import GroupEmitter
from polykern.compiler.targets.cpu_machine import Cpu, read_word
from polykern.compiler.targets.llvm.gang_rows import RowEmitter
from polykern.compiler.targets.llvm.row_trips import LoneEmitter
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.transposing import COLLIDING_BYTES
from polykern.compiler.targets.llvm.vectors import Gang, Vectors
from polykern.native.builder import I64, TRUE, Function, Value, Variable, constant
from polykern.spec import Word

_NARROW_STRIP = 16  # work-items


def unit_shape(kernel: ir.Kernel, gang: Gang) -> tuple[int, ...]:
    ones = (1,) * len(kernel.dimensions)
    if kernel.is_team:
        return ones
    if kernel.block:
        rows, columns = kernel.block
        return (*ones[2:], rows, columns + -columns % gang.lanes)
    return kernel.local_size or (*ones[1:], gang.lanes)


def unit_counts(f: Function, kernel: ir.Kernel, gang: Gang) -> list[Value]:
    """How many units the launch has along each dimension."""
    sizes = (read_word(f, Word.GLOBAL_SIZE + dimension) for dimension in kernel.dimensions)
    return [
        f.binary("udiv", f.add(size, n - 1), n)
        for size, n in zip(sizes, unit_shape(kernel, gang), strict=True)
    ]


class _Rows(NamedTuple):
    """The units from `start` up to `stop` in `height` rows, of which the first has the ids `outer`."""

    outer: list[Value]
    height: Value
    start: Value
    stop: Value


class _Interior(NamedTuple):
    """Whole gangs may start from `low` to `last`. One that would start later, but `before`, steps back.

    Where no whole gang fits, `before` is 0.
    """

    low: Value
    last: Value
    before: Value


class Entry:
    """The units lie row after row. What rows have in common is worked out once for many of them."""

    def __init__(self, machine: Cpu, bodies: Bodies, *, may_step_back: bool) -> None:
        self._machine = machine
        self._f = machine.function
        self._bodies = bodies
        self._may_step_back = may_step_back
        self._once = Emitter(machine)

    def write(self) -> None:
        f, machine, (general, usual, _) = self._f, self._machine, self._bodies
        self._once.block([*machine.kernel.prologue, *general.shared])
        self._once.block(usual.shared if usual and usual is not general else ())
        run = self._run_blocks if machine.kernel.block else self._run_gangs
        with self._like_rows() as rows:
            (self._run_groups if machine.kernel.local_size else run)(rows)
        self._once.block(machine.kernel.epilogue)
        cpu_streaming.finish(machine)
        f.ret(0)
        machine.finish()

    @contextmanager
    def _like_rows(self) -> Iterator[_Rows]:
        """A loop over the entry's units, which takes a part of one row or the whole rows of one plane."""
        f = self._f
        _, begin, end, _ = f.parameters
        *outer, per_row = unit_counts(f, self._machine.kernel, self._machine.gang)
        if not outer:
            yield _Rows([], constant(I64, 1), begin, end)
            return
        first_row, last_row = (f.binary("udiv", unit, per_row) for unit in (begin, end))
        starts = [f.binary(op, first_row, outer[1]) for op in ("udiv", "urem")] if outer[1:] else [first_row]
        row, *place = (f.variable(I64, start) for start in (first_row, *starts))
        with f.loop() as loop:
            start, stop = (f.sub(unit, f.mul(row.get(), per_row)) for unit in (begin, end))
            f.jump_if(f.compare("sle", stop, 0), loop.exit)
            ids = [coordinate.get() for coordinate in place]
            whole = f.intrinsic("smin", f.sub(last_row, row.get()), f.sub(outer[-1], ids[-1]))
            count = f.select(f.compare("sgt", start, 0), constant(I64, 1), f.intrinsic("smax", whole, 1))
            yield _Rows(ids, count, f.intrinsic("smax", start, 0), f.intrinsic("smin", stop, per_row))
            row.set(f.add(row.get(), count))
            place[-1].set(following := f.add(ids[-1], count))
            if outer[1:]:
                with f.if_(f.compare("eq", following, outer[1])):
                    place[1].set(0)
                    place[0].set(f.add(ids[0], 1))

    @contextmanager
    def _each(self, rows: _Rows) -> Iterator[list[Value]]:
        """A loop over the rows' ids."""
        if not rows.outer:
            yield []
            return
        *plane, first = rows.outer
        with self._f.for_range(first, self._f.add(first, rows.height)) as row:
            yield [*plane, row]

    def _run_groups(self, rows: _Rows) -> None:
        machine, body = self._machine, self._bodies.general
        with self._each(rows) as outer, self._f.for_range(rows.start, rows.stop) as group:
            machine.group_ids = [*outer, group]
            emitter = GroupEmitter(machine, body.lanes, partial(self._start_gang, body))
            emitter.values |= self._once.values
            emitter.block(body.kernel.body)

    def _size(self, place: int) -> Value:
        return self._machine.word(Word.GLOBAL_SIZE + self._machine.kernel.dimensions[place])

    def _run_blocks(self, blocks: _Rows) -> None:
        """A block is run in narrow strips if the cache cannot hold a line for each of its columns."""
        f, machine, lanes = self._f, self._machine, self._machine.gang.lanes
        rows, columns = unit_shape(machine.kernel, machine.gang)[-2:]
        strip = constant(I64, gangs := columns // lanes)
        for buffer in machine.kernel.crossed:
            for stride in buffer.words.strides if buffer.words else ():
                apart = f.and_(f.mul(machine.word(stride), buffer.type.bytes), COLLIDING_BYTES - 1)
                strip = f.select(
                    f.compare("ne", apart, 0), strip, math.gcd(gangs, -(-_NARROW_STRIP // lanes))
                )
        end = f.intrinsic(
            "smin", f.mul(blocks.stop, gangs), f.binary("udiv", f.add(self._size(-1), lanes - 1), lanes)
        )
        with self._each(blocks) as outer, f.for_range(f.mul(blocks.start, gangs), end, strip) as first:
            top = f.mul(outer[-1], rows)
            count = f.intrinsic("smin", f.sub(self._size(-2), top), rows)
            self._run_gangs(_Rows([*outer[:-1], top], count, first, f.add(first, strip)))

    def _run_gangs(self, rows: _Rows) -> None:
        """Whole gangs take a row's interior, and single vectors the rest, the last no later than `latest`."""
        f, machine, (general, usual, edges) = self._f, self._machine, self._bodies
        gang, known = machine.gang._replace(pieces=1) if usual else machine.gang, self._once.values
        start = f.mul(rows.start, machine.gang.lanes)
        end = f.intrinsic("smin", f.mul(rows.stop, machine.gang.lanes), self._size(-1))
        avoids_masks = self._may_step_back and not machine.unit.mask_registers
        latest = f.intrinsic("smax", f.sub(end, gang.lanes), start)
        machine.ids = [*rows.outer, start]
        shared = None if self._edges_move() else self._interior(end)
        with self._each(rows) as outer:
            machine.ids, position = [*outer, start], f.variable(I64, start)
            interior = shared or self._interior(end)
            last, before = (f.variable(I64, limit) for limit in interior[1:])
            machine.retry = f.block()
            with f.loop() as row:
                if usual:
                    with f.if_(f.compare("sge", position.get(), interior.low) if edges else TRUE):
                        self._run_whole_gangs(usual, position, last, before)
                f.jump_if(f.compare("sge", first := position.get(), end), row.exit)
                machine.ids[-1] = first = f.intrinsic("smin", first, latest) if avoids_masks else first
                self._start_gang(general, gang, f.sub(end, first), known).block(general.kernel.body)
                position.set(f.add(first, gang.lanes))

    def _run_whole_gangs(self, usual: Body, position: Variable, last: Variable, before: Variable) -> None:
        f, machine = self._f, self._machine
        with f.loop() as runs:
            with f.loop() as whole:
                machine.ids[-1] = first = position.get()
                f.jump_if(f.compare("sgt", first, last.get()), whole.exit)
                self._start_gang(usual, machine.gang, None, self._once.values).block(usual.kernel.body)
                position.set(f.add(first, machine.gang.lanes))
                f.jump(whole.next)
                f.start(machine.retry)
                last.set(-1)  # no more whole gangs in this row, which would probably fare no better
                before.set(0)
                f.jump(runs.exit)
            is_done = f.compare("sge", position.get(), before.get()) if self._may_step_back else TRUE
            f.jump_if(is_done, runs.exit)
            position.set(last.get())

    def _edges_move(self) -> bool:
        """From one row to the next."""
        rows = self._machine.kernel.dimensions[-2:-1]

        def moves(value: ir.Value) -> bool:
            return value.data.number in rows if value.op == "global_id" else any(map(moves, value.args))

        edges = self._bodies.edges
        ends = (end for edge in edges if edge.loop for end in (edge.loop.start, edge.loop.stop))
        return any(moves(value) for value in (*ends, *(value for edge in edges for value in edge[:2])))

    def _interior(self, end: Value) -> _Interior:
        """Of the ids from the machine's own up to `end`, those where edges hold and no moving value wraps."""
        f, gang, start = self._f, self._machine.gang, self._machine.ids[-1]
        skipped, length = constant(I64, 0), f.sub(end, start)
        for edge in self._bodies.edges:
            lowest, highest = self._extremes(edge)
            length = f.select(f.compare("sle", lowest, highest), length, 0)
            moving = lowest if edge.is_lower else highest
            limit = self._once.widened(self._once.early(edge.limit), edge.limit.type)
            reach = f.intrinsic("sadd.sat", f.intrinsic("ssub.sat", limit, moving), edge.gap)
            if edge.is_lower:
                skipped = f.intrinsic("smax", skipped, reach)
                reach = f.intrinsic("ssub.sat", constant(I64, edge.moving.type.high), highest)
            length = f.intrinsic("smin", length, f.intrinsic("sadd.sat", reach, 1))
        low = f.intrinsic("sadd.sat", start, skipped)
        high = cpu_streaming.aligned(self._machine, f.add(start, f.intrinsic("smax", length, 0)))
        # A lone vector costs about two of a gang's, and one runs in any case at an edge.
        short = gang.width if self._bodies.edges or gang.pieces > 2 else 0
        last, before = f.sub(high, gang.lanes), f.intrinsic("smin", high, f.sub(end, short))
        return _Interior(low, last, f.select(f.compare("sge", last, low), before, 0))

    def _extremes(self, edge: Edge) -> list[Value]:
        """The least and the greatest moving value of the row's first work-item, over its loop's trips."""
        given: list[dict[ir.Value, Value]] = [{}, {}]
        if loop := edge.loop:
            ends = self._once.early(loop.start), self._f.sub(self._once.early(loop.stop), 1)
            given = [{loop.counter: end} for end in ends][:: loop.slope(edge.moving)]
        return [self._once.widened(self._once.early(edge.moving, each), edge.moving.type) for each in given]

    def _start_gang(
        self, body: Body, gang: Gang, count: Value | None, known: dict[ir.Value, Value]
    ) -> Emitter:
        machine = self._machine
        emitter: Emitter = LoneEmitter(machine, machine.unit, body.walks)
        if gang.lanes > 1:
            vectors = Vectors(self._f, machine.unit, gang)
            vectors.run_first(count)
            emitter = RowEmitter(machine, body.lanes, vectors, body.records, body.walks)
            emitter.is_aligned = not self._may_step_back
        emitter.values |= known
        return emitter
