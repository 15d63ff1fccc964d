"""The entry of a CPU image: the loops over a range of units, around the kernel's body."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.counted_loops import counted
from polykern.compiler.analysis.interior import Edge, Interior
from polykern.compiler.analysis.interleaving import Records
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.restarting import may_run_twice, retries_safely
from polykern.compiler.analysis.rows import RowWalk, row_walks
from polykern.compiler.analysis.speculation import split_shared
from polykern.compiler.ir import places
from polykern.compiler.ir.nodes import operands_of
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.targets import cpu_streaming
from polykern.compiler.targets.cpu_groups import GroupEmitter
from polykern.compiler.targets.cpu_machine import Cpu, read_word
from polykern.compiler.targets.llvm.gang_butterflies import is_butterfly
from polykern.compiler.targets.llvm.gang_rows import RowEmitter
from polykern.compiler.targets.llvm.row_trips import LoneEmitter
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang, Vectors
from polykern.compiler.targets.usual import usually
from polykern.native.builder import I64, Function, Value, Variable, constant
from polykern.spec import Word

_LONGEST_COPY = 600  # instructions
_NARROW_STRIP = 16  # work-items
_COLLIDING_BYTES = 1024  # rows that lie a multiple of this apart share a few of the cache's sets


class Body(NamedTuple):
    """A kernel's code with what gangs need to know of it. `shared` runs once, ahead of all units."""

    kernel: ir.Kernel
    shared: ir.Block
    lanes: Lanes
    walks: Mapping[ir.Loop, RowWalk]
    records: Records

    @staticmethod
    def of(kernel: ir.Kernel, aliasing: Aliasing) -> Body:
        lanes = Lanes(kernel)
        shared, rest = split_shared(kernel.body, partial(lanes.is_same_everywhere, in_group=False))
        walks = row_walks(kernel, lanes, aliasing)
        walking = {access for walk in walks.values() for access in walk.along}
        return Body(
            kernel._replace(body=rest), shared, lanes, walks, Records.of(kernel, lanes, aliasing, walking)
        )


class Bodies(NamedTuple):
    """`usual` runs whole gangs for which all the `edges` and hopes hold, and `general` the rest, a vector at
    a time."""

    general: Body
    usual: Body | None = None
    edges: tuple[Edge, ...] = ()

    @staticmethod
    def of(kernel: ir.Kernel, aliasing: Aliasing) -> Bodies:
        if _hopes(kernel):
            kernel, hopeful = (usually(kernel, {places.is_hopeful(): truth}) for truth in (ir.FALSE, ir.TRUE))
            hopeful, edges = _between_edges(hopeful, Lanes(hopeful))
            if retries_safely(hopeful, aliasing):
                return Bodies(Body.of(kernel, aliasing), Body.of(hopeful, aliasing), edges)
        general = Body.of(kernel, aliasing)
        if kernel.local_size or sum(1 for _ in ir.walk(kernel.body)) > _LONGEST_COPY:
            return Bodies(general)
        usual, edges = _between_edges(kernel, general.lanes)
        if edges:
            return Bodies(general, Body.of(usual, aliasing), edges)
        return Bodies(general, general if _tests_its_mask_often(general) else None)


def _between_edges(kernel: ir.Kernel, lanes: Lanes) -> tuple[ir.Kernel, tuple[Edge, ...]]:
    interior = Interior(kernel.body, lanes)
    return usually(kernel, interior.usual) if interior.edges else kernel, tuple(interior.edges)


def _hopes(kernel: ir.Kernel) -> bool:
    return any(places.is_hopeful() in operands_of(statement) for statement in ir.walk(kernel.body))


def _tests_its_mask_often(body: Body) -> bool:
    """Each access of a gang asks whether all lanes are on, which matters little beside a loop without any."""
    loops = [statement for statement in ir.walk(body.kernel.body) if isinstance(statement, ir.Loop)]
    inner = (
        value
        for loop in loops
        if loop not in body.walks and counted(loop)
        for value in ir.instructions(loop.body)
    )
    return not loops or any(value.op in ACCESSES and body.lanes.varies(value) for value in inner)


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


class Entry:
    """The units lie row after row. Each row's run of them is one tight loop."""

    def __init__(self, machine: Cpu, bodies: Bodies, aliasing: Aliasing) -> None:
        self._machine = machine
        self._f = machine.function
        self._bodies = bodies
        self._aliasing = aliasing
        self._once = Emitter(machine)

    def write(self) -> None:
        f, machine, (general, usual, _) = self._f, self._machine, self._bodies
        _, begin, end, _ = f.parameters
        *outer, per_row = unit_counts(f, machine.kernel, machine.gang)
        self._once.block([*machine.kernel.prologue, *general.shared])
        self._once.block(usual.shared if usual and usual is not general else ())
        run_row = self._run_blocks if machine.kernel.block else self._run_gangs
        run_row = self._run_groups if machine.kernel.local_size else run_row
        if not outer:
            run_row([], begin, end)
        else:
            first_row = f.binary("udiv", begin, per_row)
            starts = (
                [f.binary(op, first_row, outer[1]) for op in ("udiv", "urem")] if outer[1:] else [first_row]
            )
            place = [f.variable(I64, start) for start in starts]
            with f.for_range(f.mul(first_row, per_row), end, per_row) as before:
                start, stop = f.sub(begin, before), f.sub(end, before)
                ids = [coordinate.get() for coordinate in place]
                run_row(ids, f.intrinsic("smax", start, 0), f.intrinsic("smin", stop, per_row))
                place[-1].set(following := f.add(ids[-1], 1))
                if outer[1:]:
                    with f.if_(f.compare("eq", following, outer[1])):
                        place[1].set(0)
                        place[0].set(f.add(ids[0], 1))
        self._once.block(machine.kernel.epilogue)
        cpu_streaming.finish(machine)
        f.ret(0)
        machine.finish()

    def _run_groups(self, outer: list[Value], start: Value, stop: Value) -> None:
        machine, body = self._machine, self._bodies.general
        with self._f.for_range(start, stop) as group:
            machine.group_ids = [*outer, group]
            emitter = GroupEmitter(machine, body.lanes, partial(self._start_gang, body))
            emitter.values |= self._once.values
            emitter.block(body.kernel.body)

    def _size(self, place: int) -> Value:
        return self._machine.word(Word.GLOBAL_SIZE + self._machine.kernel.dimensions[place])

    def _run_blocks(self, outer: list[Value], start: Value, stop: Value) -> None:
        """A block is run in narrow strips if the cache cannot hold a line for each of its columns."""
        f, machine, lanes = self._f, self._machine, self._machine.gang.lanes
        rows, columns = unit_shape(machine.kernel, machine.gang)[-2:]
        strip = constant(I64, gangs := columns // lanes)
        for buffer in machine.kernel.crossed:
            for stride in buffer.words.strides if buffer.words else ():
                apart = f.and_(f.mul(machine.word(stride), buffer.type.bytes), _COLLIDING_BYTES - 1)
                strip = f.select(
                    f.compare("ne", apart, 0), strip, math.gcd(gangs, -(-_NARROW_STRIP // lanes))
                )
        top = f.mul(outer[-1], rows)
        bottom = f.intrinsic("smin", f.add(top, rows), self._size(-2))
        end = f.intrinsic(
            "smin", f.mul(stop, gangs), f.binary("udiv", f.add(self._size(-1), lanes - 1), lanes)
        )
        with f.for_range(f.mul(start, gangs), end, strip) as first, f.for_range(top, bottom) as row:
            self._run_gangs([*outer[:-1], row], first, f.add(first, strip))

    def _run_gangs(self, outer: list[Value], start: Value, stop: Value) -> None:
        f, machine, (general, usual, _) = self._f, self._machine, self._bodies
        gang, known = machine.gang, self._once.values
        end = f.intrinsic("smin", f.mul(stop, gang.lanes), self._size(-1))
        machine.ids = [*outer, beginning := f.mul(start, gang.lanes)]
        position, may_step_back = f.variable(I64, beginning), self._may_step_back()
        low, limit = self._interior(end)
        high, machine.retry = f.variable(I64, limit), f.block()
        with f.loop() as row:
            if usual:
                with f.if_(f.compare("sge", position.get(), low)):
                    self._run_whole_gangs(usual, position, high)
                    if may_step_back:
                        last = f.sub(high.get(), gang.lanes)
                        with f.if_(f.and_(f.compare("sge", last, low), self._is_long(position, high, end))):
                            position.set(last)
                            f.jump(row.next)
                gang = gang._replace(pieces=1)
            f.jump_if(f.compare("sge", first := position.get(), end), row.exit)
            if may_step_back:
                first = f.intrinsic("smin", first, f.intrinsic("smax", f.sub(end, gang.lanes), beginning))
            machine.ids[-1] = first
            self._start_gang(general, gang, f.sub(end, first), known).block(general.kernel.body)
            position.set(f.add(first, gang.lanes))

    def _run_whole_gangs(self, usual: Body, position: Variable, high: Variable) -> None:
        f, machine = self._f, self._machine
        with f.loop() as whole:
            machine.ids[-1] = first = position.get()
            f.jump_if(f.compare("sgt", following := f.add(first, machine.gang.lanes), high.get()), whole.exit)
            self._start_gang(usual, machine.gang, None, self._once.values).block(usual.kernel.body)
            position.set(following)
            f.jump(whole.next)
            f.start(machine.retry)  # Its neighbours would probably fare no better.
            high.set(0)
            f.jump(whole.exit)

    def _may_step_back(self) -> bool:
        """Whether a row may end in a gang that overlaps the one before, which spares it the masks."""
        machine, (general, usual, _) = self._machine, self._bodies
        if not usual or len(machine.kernel.dimensions) == 1 or machine.gang.lanes == 1:
            return False
        must_be_aligned = any(
            is_butterfly(value, body.lanes, body.kernel, machine.unit)
            for body in (general, usual)
            for value in ir.instructions(body.kernel.body)
        )
        return not must_be_aligned and may_run_twice(general.kernel, self._aliasing)

    def _is_long(self, position: Variable, high: Variable, end: Value) -> Value:
        """Whether the rest of a row would take longer a vector at a time, each at twice the cost."""
        f, gang = self._f, self._machine.gang
        short = gang.width if self._bodies.edges or gang.pieces > 2 else 0
        is_inside = f.compare("slt", position.get(), high.get())
        return f.and_(is_inside, f.compare("sgt", f.sub(end, position.get()), short))

    def _interior(self, end: Value) -> tuple[Value, Value]:
        """The ids, from the machine's own up to `end`, for which all edges hold and no moving value wraps."""
        f, start = self._f, self._machine.ids[-1]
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
        return f.intrinsic("sadd.sat", start, skipped), f.add(start, f.intrinsic("smax", length, 0))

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
        emitter.values |= known
        return emitter
