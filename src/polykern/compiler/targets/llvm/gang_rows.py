"""Emits the loops in which each lane of a gang walks along a row of its own.

Where trips depend on each other, as in a sum of floats, they must keep their order. The rows are then
transposed, so that each trip's elements lie side by side: in registers, or else into tiles, a block at a
time. The tiles of rows that are walked again are kept. Otherwise, and for integer totals of long rows, the
rows run one after the other, with the trips in the lanes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.interleaving import Records
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.rows import RowWalk
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.targets.llvm.gang_memory import SHUFFLED_BITS, Addresses
from polykern.compiler.targets.llvm.gang_records import RecordEmitter
from polykern.compiler.targets.llvm.machine import Machine, stored_type
from polykern.compiler.targets.llvm.row_trips import RowTrips, trips_left
from polykern.compiler.targets.llvm.transposing import COLUMNS, ColumnReader, Transposer
from polykern.compiler.targets.llvm.vectors import Gang, Vectors, Wide, each
from polykern.native.builder import FALSE, I64, TRUE, Value, constant

_MOST_KEPT_BYTES = 256 << 10
_LONGEST_WRITTEN_OUT = 16  # in cost
_MOST_STREAMS = 32  # rows that are read at once. A core's prefetcher follows no more.
_LONGEST_RUN = 1024  # trips between polls


class _Tile(NamedTuple):
    rows: Addresses
    memory: Value


class _Kept(NamedTuple):
    memory: Value
    has_room: Value
    is_there: Value


def _by_row(accesses: Iterable[ir.Value]) -> dict[tuple[ir.Buffer, ir.Value], ir.Value]:
    """The first access to each row."""
    rows: dict[tuple[ir.Buffer, ir.Value], ir.Value] = {}
    for access in accesses:
        rows.setdefault((access.data, access.args[0]), access)
    return rows


def _suits_squares(walk: RowWalk, gang: Gang) -> bool:
    """Whether its trips are short enough to be written out, and only read their rows, once."""
    trip = walk.counted.rest
    return (
        ir.cost(trip) <= _LONGEST_WRITTEN_OUT
        and len(_by_row(walk.along)) * gang.lanes <= _MOST_STREAMS
        and not (has_loops(trip) or walk.is_independent or walk.in_next_trip or walk.in_next_row)
        and all(a.op == "load" and a.type.bits >= max(32, SHUFFLED_BITS // gang.width) for a in walk.along)
    )


def for_pairs_of_rows(gang: Gang, walks: Iterable[RowWalk]) -> Gang:
    """Two vectors, if only then a walk such as a dot product can go square by square."""
    fewer = gang._replace(pieces=min(gang.pieces, 2))
    pairs = (walk for walk in walks if len(_by_row(walk.along)) > 1)
    return (
        fewer
        if any(_suits_squares(walk, fewer) and not _suits_squares(walk, gang) for walk in pairs)
        else gang
    )


class RowEmitter(RecordEmitter):
    def __init__(
        self,
        machine: Machine,
        lanes: Lanes,
        vectors: Vectors,
        records: Records,
        walks: Mapping[ir.Loop, RowWalk],
    ) -> None:
        super().__init__(machine, lanes, vectors, records)
        self._walks = walks
        self._columns: dict[ir.Value, Value] = {}  # where the accesses of the running trip go
        self._loaded: dict[ir.Value, Wide] = {}  # or what they give

    def loop(self, loop: ir.Loop) -> None:
        walk = self._walks.get(loop)
        if not walk:
            return super().loop(loop)
        self.declare(loop.parameters)
        self.give(loop.parameters, loop.initial)
        self.receive(loop.parameters)
        is_long = self.f.compare("uge", trips_left(self, walk), COLUMNS) if walk.totals else FALSE
        for is_by_row in self.f.if_else(TRUE if walk.is_independent else is_long):
            (self._row_by_row if is_by_row else self._block_by_block)(walk)
        self.receive(loop.parameters)
        return self.block(walk.counted.exit.then)

    def instruction(self, value: ir.Value) -> None:
        if value in self._loaded:
            self.define(value, self._loaded[value])
        elif value not in self._columns:
            super().instruction(value)
        elif value.op == "load":
            loaded = self.vectors.load(self._columns[value], stored_type(value.type))
            self.define(value, [self.from_memory(piece, value.type) for piece in loaded])
        else:
            self.vectors.store(each(self.to_memory, self.operand(value.args[1])), self._columns[value])

    def _block_by_block(self, walk: RowWalk) -> None:
        f, machine, loop, transposer = self.f, self.machine, walk.counted.loop, Transposer(self.vectors)
        if _suits_squares(walk, self.vectors.gang):
            self._square_by_square(walk)
        self.receive(loop.parameters)
        trips = trips_left(self, walk)
        again = (access for access in walk.along if access in walk.in_next_trip | walk.in_next_row)
        kept = {key: self._kept(access, walk, trips) for key, access in _by_row(again).items()}
        with f.loop() as blocks:
            machine.before_trips()
            self.receive(loop.parameters)
            count = f.intrinsic("umin", trips_left(self, walk), COLUMNS)
            f.jump_if(f.compare("eq", count, 0), blocks.exit)
            tiles: dict[tuple[ir.Buffer, ir.Value], _Tile] = {}
            for key, access in _by_row(walk.along).items():
                self._compute_early(access.args[0], walk)
                rows = self.addresses(access)
                if own := kept.get(key):
                    done = f.select(own.has_room, f.sub(trips, trips_left(self, walk)), 0)
                    tiles[key] = _Tile(rows, transposer.column(rows, own.memory, done))
                    with f.if_(f.not_(own.is_there)):
                        transposer.move(*tiles[key], count, to_tile=True)
                else:
                    tiles[key] = _Tile(rows, transposer.allocate(rows))
                    if access.op == "load":
                        transposer.move(*tiles[key], count, to_tile=True)
            with f.for_range(0, count) as column:
                self._columns |= {a: transposer.column(*tiles[a.data, a.args[0]], column) for a in walk.along}
                self._trip(walk)
            for key in _by_row(access for access in walk.along if access.op == "store"):
                transposer.move(*tiles[key], count, to_tile=False)
            machine.after_trip(COLUMNS)

    def _trip(self, walk: RowWalk) -> None:
        self.receive(walk.counted.loop.parameters)
        self.block(walk.counted.rest)
        self.go_round(walk.counted.loop)

    def _square_by_square(self, walk: RowWalk) -> None:
        """Runs as many trips as it can on columns that go from the rows straight into registers."""
        f, loop, loads = self.f, walk.counted.loop, _by_row(walk.along)
        side = SHUFFLED_BITS // max(load.type.bits for load in walk.along)
        with f.if_(self.vectors.is_full), f.loop() as runs:
            self.receive(loop.parameters)
            count = f.and_(f.intrinsic("umin", trips_left(self, walk), _LONGEST_RUN), -side)
            f.jump_if(f.compare("eq", count, 0), runs.exit)
            readers = {}
            for key, load in loads.items():
                self._compute_early(load.args[0], walk)
                readers[key] = ColumnReader(self.vectors, self.addresses(load))
                f.jump_if(readers[key].rows_collide(), runs.exit)
            with f.for_range(0, count, side):
                columns = {key: reader.take(side) for key, reader in readers.items()}
                for trip in range(side):
                    self._loaded = {a: columns[a.data, a.args[0]][trip] for a in walk.along}
                    self._trip(walk)
            self._loaded = {}
            self.machine.spend(count)
            self.machine.before_trips()

    def _kept(self, load: ir.Value, walk: RowWalk, trips: Value) -> _Kept:
        """Room for all the tiles of a row, with a note of which rows were last moved there."""
        f, vectors, type = self.f, self.vectors, load.data.type
        self._compute_early(load.args[0], walk)
        first, step, _ = self.lines[load.args[0]]
        bits = f.resize(vectors.bits(vectors.mask), I64, signed=False)
        has_room = f.compare("ule", trips, _MOST_KEPT_BYTES // type.bytes // vectors.gang.lanes)
        is_same = self.machine.repeats(
            [first, constant(I64, step) if isinstance(step, int) else step, trips, bits]
        )
        room = ir.Buffer("rows", type, space="local", length=_MOST_KEPT_BYTES // type.bytes)
        return _Kept(self.machine.memory(room), has_room, f.and_(has_room, is_same))

    def _compute_early(self, offset: ir.Value, walk: RowWalk) -> None:
        if offset in walk.counted.inside and offset is not walk.counted.counter:
            for arg in offset.args:
                self._compute_early(arg, walk)
            self.instruction(offset)

    def _row_by_row(self, walk: RowWalk) -> None:
        f, vectors = self.f, self.vectors
        self.receive(walk.counted.loop.parameters)
        trips = RowTrips(self, walk, vectors.unit, vectors.gang)
        memories = {total: vectors.allocate(stored_type(total.type)) for total in trips.row.totals}
        for total, memory in memories.items():
            vectors.store(self.wide(total), memory)
        with vectors.each_running_lane() as lane:
            for total, part in trips.runs({own: self.in_lane(v, lane) for v, own in trips.row.given.items()}):
                place = f.offset(memories[total], lane, element := stored_type(total.type))
                f.store(trips.combined(total, f.load(element, place), part), place)
        for total, memory in memories.items():
            self._merges[total].set(vectors.load(memory, stored_type(total.type)))
        trips.finish()
