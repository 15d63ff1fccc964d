"""Moves a block of columns between the rows of a gang's lanes and vectors, each of which holds one column."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from polykern.compiler.targets.llvm.gang_memory import SHUFFLED_BITS, Addresses
from polykern.compiler.targets.llvm.vectors import Vectors, Wide, each, joined, tied
from polykern.native.builder import I64, PTR, TRUE, Function, Value, constant, undefined, vector

COLUMNS = 128
COLLIDING_BYTES = 1024  # rows that lie a multiple of this apart share a few of the cache's sets
_SHARING = 8  # rows that are reached from one pointer
_AWKWARD = 3  # fields, which take three instructions to load where four take one


class Transposer:
    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        self._f = vectors.f

    def allocate(self, rows: Addresses) -> Value:
        return self._f.allocate(rows.element, COLUMNS * self._vectors.gang.lanes, 64)

    def column(self, rows: Addresses, tile: Value, number: Value) -> Value:
        return self._f.offset(tile, self._f.mul(number, self._vectors.gang.lanes), rows.element)

    def move(self, rows: Addresses, tile: Value, count: Value, *, to_tile: bool) -> None:
        f, vectors = self._f, self._vectors
        side = min(vectors.gang.width, SHUFFLED_BITS // rows.element.bits)
        bits, width = f.resize(vectors.bits(vectors.mask), I64, signed=False), vectors.gang.width

        def in_squares(lane: Value) -> Value:
            """How many columns move in squares, for a vector: none unless all of its lanes are on."""
            own = f.and_(f.binary("lshr", bits, f.and_(lane, -width)), (1 << width) - 1)
            return f.select(f.compare("eq", own, (1 << width) - 1), f.and_(count, -side), 0)

        with f.for_range(0, constant(I64, vectors.gang.lanes), width) as lane:
            starts = [self._row(rows, f.add(lane, n)) for n in range(width)]
            with f.for_range(0, in_squares(lane), side) as column:
                first = f.offset(self.column(rows, tile, column), lane, rows.element)
                self._move_square(
                    rows, [f.offset(start, column, rows.element) for start in starts], first, side, to_tile
                )
        is_done = f.and_(vectors.is_full, f.compare("eq", f.and_(count, side - 1), 0))
        with f.if_(f.not_(is_done), likely=False), vectors.each_running_lane() as number:
            lane = f.resize(number, I64, signed=False)
            start = self._row(rows, lane)
            with f.for_range(in_squares(lane), count) as column:
                ends = (
                    f.offset(start, column, rows.element),
                    f.offset(self.column(rows, tile, column), lane, rows.element),
                )
                f.store(f.load(rows.element, ends[not to_tile]), ends[to_tile])

    def gather(self, at: Addresses, skipped: int, count: int) -> list[Wide]:
        """Each lane's `count` neighbouring elements, of which `at` is number `skipped`.

        The lanes that are off read the array's first ones.
        """
        vectors, is_full = self._vectors, self._vectors.is_full is TRUE

        def fields(length: int) -> Wide:
            return _fields(vectors, at, self._starts(at, skipped, is_full=is_full), count, length)

        if count == _AWKWARD and at.extent and not at.first:
            has_room = self._has_room(at, skipped, count + 1)
            found = vectors.either(has_room, lambda: fields(count + 1), lambda: fields(count))
        else:
            found = fields(count)
        return [found[n::count] for n in range(count)]

    def _has_room(self, at: Addresses, skipped: int, length: int) -> Value:
        """Whether so many elements from each lane's start lie within the array."""
        assert at.extent
        f, vectors = self._f, self._vectors
        offsets = self._offsets(at, skipped, is_full=vectors.is_full is TRUE)
        room = f.binary("udiv", f.sub(at.extent[1], f.cast("ptrtoint", at.base, I64)), at.element.bits // 8)
        last = vectors.splat(f.resize(f.sub(room, length), offsets[0].type.element, signed=True))
        return f.not_(vectors.any(vectors.from_bools(each(partial(f.compare, "sgt"), offsets, last))))

    def scatter(self, at: Addresses, fields: Sequence[Wide]) -> None:
        """Stores neighbouring elements for every lane, from `at` on."""
        f, width, side = self._f, self._vectors.gang.width, SHUFFLED_BITS // at.element.bits
        starts = self._starts(at, 0, is_full=True)
        for pieces in zip(*fields, strict=True):
            turned = transposed(f, [*pieces, *[undefined(pieces[0].type)] * (side - len(pieces))])
            for lane, start in zip(range(width), starts, strict=False):
                part = lane - lane % side
                f.store(f.shuffle(turned[lane % side], range(part, part + len(fields))), start)

    def _starts(self, at: Addresses, skipped: int, *, is_full: bool) -> Iterator[Value]:
        f, vectors = self._f, self._vectors
        if is_full and at.first and not at.is_even:
            rows = (self._row(at, constant(I64, lane)) for lane in range(vectors.gang.lanes))
            return (f.offset(row, -skipped, at.element) for row in rows)
        offsets = vectors.scalars(self._offsets(at, skipped, is_full=is_full))
        return (f.offset(at.base, offset, at.element) for offset in offsets)

    def _offsets(self, at: Addresses, skipped: int, *, is_full: bool) -> Wide:
        vectors, offsets = self._vectors, [self._f.sub(piece, skipped) for piece in at.offsets()]
        zeros = vectors.splat(constant(offsets[0].type.element, 0))
        return offsets if is_full else vectors.select(vectors.mask, offsets, zeros)

    def _row(self, rows: Addresses, lane: Value) -> Value:
        assert rows.first
        return self._f.offset(rows.first, self._f.mul(lane, rows.step), rows.element)

    def _move_square(
        self, rows: Addresses, starts: Sequence[Value], first: Value, side: int, to_tile: bool
    ) -> None:
        """Each part of `side` lanes of the vectors holds one square, which is transposed in place."""
        f, width = self._f, self._vectors.gang.width
        columns = [f.offset(first, n * self._vectors.gang.lanes, rows.element) for n in range(side)]
        if to_tile:
            parts = [f.load(vector(rows.element, side), start, extra=rows.notes) for start in starts]
            for column, values in zip(columns, _columns(f, parts), strict=True):
                f.store(values, column)
            return
        turned = transposed(f, [f.load(vector(rows.element, width), column) for column in columns])
        for lane, start in enumerate(starts):
            part = lane - lane % side
            f.store(f.shuffle(turned[lane % side], range(part, part + side)), start)


class ColumnReader:
    """Goes along the rows of a whole gang, a few columns at a time."""

    def __init__(self, vectors: Vectors, rows: Addresses) -> None:
        f, step = vectors.f, constant(I64, rows.step) if isinstance(rows.step, int) else rows.step
        assert rows.first
        self._vectors, self._rows = vectors, rows
        self._apart = f.mul(step, rows.element.bits // 8)
        self._distances = [f.mul(self._apart, row) for row in range(min(vectors.gang.width, _SHARING))]
        self._pointers = [
            f.variable(PTR, f.offset(rows.first, f.mul(self._apart, row)))
            for row in range(0, vectors.gang.lanes, len(self._distances))
        ]

    def rows_collide(self) -> Value:
        """Whether the cache could not hold a line of each, since they lie in a few of its sets."""
        f, near = self._vectors.f, SHUFFLED_BITS // 8 - 1
        return f.compare("ule", f.and_(f.add(self._apart, near), COLLIDING_BYTES - 1), 2 * near)

    def take(self, count: int) -> list[Wide]:
        """LLVM is kept from giving each row a pointer of its own, for which it has too few registers."""
        f, starts = self._vectors.f, list[Value]()
        for pointer in self._pointers:
            (first,) = tied(f, [pointer.get()], "r")
            starts += (f.offset(first, distance) for distance in self._distances)
            pointer.set(f.offset(first, count, self._rows.element))
        found = _fields(self._vectors, self._rows, starts, count, count)
        return [found[column::count] for column in range(count)]


def _fields(vectors: Vectors, at: Addresses, starts: Iterable[Value], count: int, length: int) -> Wide:
    """The first `count` of each vector, from loads of `length` elements."""
    f, width, side = vectors.f, vectors.gang.width, SHUFFLED_BITS // at.element.bits
    loaded = (f.load(vector(at.element, length), start, extra=at.notes) for start in starts)
    rows = [f.shuffle(row, [min(n, length) for n in range(side)]) for row in loaded]
    pieces = (_columns(f, rows[start : start + width]) for start in range(0, len(rows), width))
    return [field for piece in pieces for field in piece[:count]]


def _columns(f: Function, rows: Sequence[Value]) -> list[Value]:
    """Of a short vector for each lane."""
    side = rows[0].type.lanes
    return transposed(f, [joined(f, rows[n::side]) for n in range(side)])


def transposed(f: Function, rows: list[Value]) -> list[Value]:
    """Interleaves the first half of the rows with the second, once for each bit of their number."""
    side, width = len(rows), rows[0].type.lanes
    half = side // 2
    picks = [
        [lane - lane % side + start + lane % side // 2 + lane % 2 * width for lane in range(width)]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        rows = [f.shuffle(rows[n], lanes, rows[n + half]) for n in range(half) for lanes in picks]
    return rows
