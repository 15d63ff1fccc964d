"""Emits one work-item's walk along its row with the trips in the lanes of vectors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from polykern.compiler import ir
from polykern.compiler.analysis.rows import RowWalk
from polykern.compiler.targets.llvm import atomics
from polykern.compiler.targets.llvm.gang_records import RecordEmitter
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.transposing import COLUMNS
from polykern.compiler.targets.llvm.vectors import Gang, Vectors, VectorUnit
from polykern.compiler.targets.row_kernels import LONGEST_RUN, RowKernel
from polykern.native.builder import I64, Value

_LONGEST_COPIED = 24  # in cost
_FEWEST_TRIPS = 6


def trips_left(emitter: Emitter, walk: RowWalk) -> Value:
    """They may not fit in the counter's own type."""
    f, counted = emitter.f, walk.counted
    stop, counter = (
        emitter.widened(emitter.scalar(end), end.type) for end in (counted.stop, counted.counter)
    )
    return f.select(f.compare("sgt", stop, counter), f.sub(stop, counter), 0)


class RowTrips:
    """All the trips that a walk has left. Without totals, they run in the given gang's shape."""

    def __init__(self, emitter: Emitter, walk: RowWalk, unit: VectorUnit, gang: Gang | None) -> None:
        self._emitter, self._walk, self._unit = emitter, walk, unit
        counter = walk.counted.counter
        self._start, self._count = (
            emitter.widened(emitter.scalar(counter), counter.type),
            trips_left(emitter, walk),
        )
        self.row = RowKernel.of(walk, emitter.machine.kernel)
        own = gang if gang and not self.row.totals else self.row.weighed(unit).gang
        self._gang = own if own.lanes > 1 else gang or own

    def runs(self, known: Mapping[ir.Value, Value]) -> Iterator[tuple[ir.Value, Value]]:
        """Run them, with polls between. Each total is yielded with a run's part of it, to be added there."""
        f, machine = self._emitter.f, self._emitter.machine
        ids, kernel, done = machine.ids, machine.kernel, f.variable(I64, 0)
        machine.kernel = kernel._replace(order=())
        with f.loop() as runs:
            machine.before_trips()
            stop = f.add(done.get(), f.intrinsic("umin", f.sub(self._count, done.get()), LONGEST_RUN))
            f.jump_if(f.compare("eq", done.get(), stop), runs.exit)
            yield from self._run(known, f.add(self._start, done.get()), f.add(self._start, stop)).items()
            machine.after_trip(COLUMNS)
            done.set(stop)
        machine.ids, machine.kernel = ids, kernel

    def combined(self, total: ir.Value, so_far: Value, part: Value) -> Value:
        f = self._emitter.f
        part = f.resize(part, so_far.type, signed=True)
        return atomics.combine(f, self._walk.totals[total], total.type, so_far, part)

    def finish(self) -> None:
        self._count_to(self._emitter.f.add(self._start, self._count))

    def _count_to(self, trip: Value) -> None:
        counter = self._emitter.variables[self._walk.counted.counter]
        counter.set(self._emitter.f.resize(trip, counter.type, signed=True))

    def _run(self, known: Mapping[ir.Value, Value], start: Value, stop: Value) -> dict[ir.Value, Value]:
        """Gives their part of each total. A short body gets a loop without masks for its whole gangs."""
        f, machine, gang, row, ops = (
            self._emitter.f,
            self._emitter.machine,
            self._gang,
            self.row,
            self._walk.totals,
        )
        for total, buffer in row.totals.items():
            nothing = atomics.neutral(ops[total], buffer.type, gang.width)
            machine.totals[buffer] = [f.variable(nothing.type, nothing) for _ in range(gang.pieces)]

        def run(gang: Gang, start: Value, end: Value, *, are_whole: bool) -> None:
            with f.for_range(start, end, gang.lanes) as first:
                self._count_to(first)
                machine.ids, vectors = [first], Vectors(f, self._unit, gang)
                vectors.run_first(None if are_whole else f.sub(end, first))
                emitter = RecordEmitter(machine, row.lanes, vectors, row.records)
                emitter.values |= known
                emitter.is_aligned = False
                emitter.block(row.kernel.body)

        if ir.cost(row.kernel.body) <= _LONGEST_COPIED:
            middle = f.sub(stop, f.binary("urem", f.sub(stop, start), gang.lanes))
            run(gang, start, middle, are_whole=True)
            run(gang._replace(pieces=1), middle, stop, are_whole=False)
        else:
            run(gang, start, stop, are_whole=False)
        return {
            total: atomics.combine_lanes(
                f, ops[total], buffer.type, [piece.get() for piece in machine.totals.pop(buffer)]
            )
            for total, buffer in row.totals.items()
        }


class LoneEmitter(Emitter):
    """One work-item at a time, whose walks use the vectors."""

    def __init__(self, machine: Machine, unit: VectorUnit, walks: Mapping[ir.Loop, RowWalk]) -> None:
        super().__init__(machine)
        self._unit, self._walks = unit, walks

    def trips(self, loop: ir.Loop) -> None:
        """The loop as written takes those that are left: of a short row, or from a failed check on."""
        if walk := self._walks.get(loop):
            f, machine, retry = self.f, self.machine, self.machine.retry
            self.receive(loop.parameters)
            is_long = f.compare("uge", trips_left(self, walk), COLUMNS if walk.totals else _FEWEST_TRIPS)
            machine.retry = f.block()
            with f.if_(f.and_(is_long, f.compare("sge", self.scalar(walk.counted.counter), 0))):
                trips = RowTrips(self, walk, self._unit, None)
                for total, part in trips.runs({own: self.scalar(v) for v, own in trips.row.given.items()}):
                    self.variables[total].set(trips.combined(total, self.variables[total].get(), part))
                trips.finish()
                f.start(machine.retry)
            machine.retry = retry
        super().trips(loop)
