"""Where the elements of a tile lie: in an array, in a team's shared memory, or in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from polykern.compiler import ir
from polykern.compiler.ir.idioms import load, store, when
from polykern.compiler.ir.tiles import Encoding, Shape
from polykern.language.tiles import panel_shape


def number(value: int) -> ir.Value:
    return ir.constant(ir.I64, value)


ZERO, ONE = number(0), number(1)


def limits_of(limits: Sequence[ir.Value], shape: Shape) -> tuple[ir.Value | None, ir.Value | None]:
    """As a `Storage` has them."""
    rows, columns = (None if limit is number(n) else limit for limit, n in zip(limits, shape, strict=True))
    return rows, columns


class Place(NamedTuple):
    """One element of a loop over a tile. If it `is_whole`, it lies within everything that the loop uses.

    A thread's elements have *slots* along each axis. They may come in an aligned `run` of neighbouring
    columns, and `start` is then the column at which the thread's first run starts.
    """

    row: ir.Value
    column: ir.Value
    is_whole: bool
    row_slot: ir.Value = ZERO
    column_slot: ir.Value = ZERO
    run: int = 1
    start: ir.Value = ZERO
    beyond: tuple[ir.Value, ir.Value] = (ZERO, ZERO)  # from `start` to this run, and within it


@dataclass(frozen=True)
class Storage:
    """Only the first `limits` rows and columns are there, unless those are None. The rest are zeros."""

    buffer: ir.Buffer
    shape: Shape
    limits: tuple[ir.Value | None, ir.Value | None]

    def offset(self, builder: ir.Builder, place: Place) -> ir.Value:
        raise NotImplementedError

    def holds(self, builder: ir.Builder, place: Place) -> ir.Value:
        inside = ir.TRUE
        for index, limit in zip(self._indices(place), self.limits, strict=True):
            if limit and not place.is_whole:
                inside = builder.and_(inside, builder.compare("lt", index, limit))
        return inside

    def read(self, builder: ir.Builder, place: Place) -> ir.Value:
        inside, offset = self.holds(builder, place), self.offset(builder, place)
        zero = ir.constant(self.buffer.type, 0)
        if inside is ir.TRUE or isinstance(self, Registers):
            return builder.select(inside, load(builder, self.buffer, offset), zero)
        end = ir.Scope()
        with builder.nested() as body:
            with when(builder, inside):
                if inside is not ir.FALSE:
                    builder.jump(end, [load(builder, self.buffer, offset)])
            builder.jump(end, [zero])
        return builder.close(end, body, [ir.Value("merge", zero.type)])[0]

    def write(self, builder: ir.Builder, place: Place, value: ir.Value) -> None:
        store(builder, self.buffer, self.offset(builder, place), value)

    def turned(self) -> Storage:
        raise NotImplementedError

    def _indices(self, place: Place) -> tuple[ir.Value, ir.Value]:
        rows, columns = self.shape
        return place.row if rows > 1 else ZERO, place.column if columns > 1 else ZERO


@dataclass(frozen=True)
class Window(Storage):
    """Elements at even distances. If it `is_aligned`, its buffer is, and a run may move as one vector."""

    start: ir.Value
    strides: tuple[ir.Value, ir.Value]
    is_aligned: bool = False

    def takes_runs(self, run: int) -> bool:
        return run > 1 and self.is_aligned and self.strides[1] is ONE and self.shape[1] > 1

    def offset(self, builder: ir.Builder, place: Place) -> ir.Value:
        row, column = self._indices(place)
        offset = builder.binary("add", self.start, builder.binary("mul", row, self.strides[0]))
        if not self.takes_runs(place.run):
            return builder.binary("add", offset, builder.binary("mul", column, self.strides[1]))
        offset = builder.and_(builder.binary("add", offset, place.start), -place.run)  # which tells LLVM
        return builder.binary("add", builder.binary("add", offset, place.beyond[0]), place.beyond[1])

    def turned(self) -> Self:
        return replace(self, shape=self.shape[::-1], limits=self.limits[::-1], strides=self.strides[::-1])


@dataclass(frozen=True)
class Registers(Storage):
    """Each thread has its own elements, in so many column slots for each row slot."""

    row_length: int

    def offset(self, builder: ir.Builder, place: Place) -> ir.Value:
        return builder.binary(
            "add", builder.binary("mul", place.row_slot, self.row_length), place.column_slot
        )


@dataclass(frozen=True)
class Panels(Storage):
    """Part of a matrix in panels, as `language.tiles.Packed` describes them, from `origin` on."""

    start: ir.Value
    panel_stride: ir.Value
    origin: tuple[ir.Value, ir.Value]

    def offset(self, builder: ir.Builder, place: Place) -> ir.Value:
        columns, rows = panel_shape(self.buffer.type.bytes)
        k, n = (builder.binary("add", *pair) for pair in zip(self.origin, self._indices(place), strict=True))
        offset = self.start
        for op, index, length, stride in (
            ("floor_divide", n, columns, self.panel_stride),
            ("floor_divide", k, rows, number(columns * rows)),
            ("modulo", n, columns, number(rows)),
            ("modulo", k, rows, ONE),
        ):
            offset = builder.binary(
                "add", offset, builder.binary("mul", builder.binary(op, index, length), stride)
            )
        return offset


class Matrix(NamedTuple):
    """An operand of a product: see `ir.tiles.Factor`. The product takes `length` of its outer dimension, of
    which `limit` are there."""

    buffer: ir.Buffer
    encoding: Encoding
    length: int
    limit: ir.Value
    offset: ir.Value
    batch_stride: ir.Value
    outer_stride: ir.Value
    depth_stride: ir.Value
    first: ir.Value
    extent: ir.Value
    is_in_panels: bool
    tile: Window | None = None  # where it lies, if it is a tile that only this product reads

    @property
    def runs_along_depth(self) -> bool:
        """Whether neighbours in memory are likely to be neighbours in depth."""
        return not self.is_in_panels and (self.depth_stride is ONE or self.outer_stride is not ONE)


def decoded(builder: ir.Builder, element: ir.Value, encoding: Encoding, type: ir.Type) -> ir.Value:
    if encoding is Encoding.FLOAT16:
        element = builder.emit("from_half", ir.F32, (element,))
    elif encoding is Encoding.BFLOAT16:
        element = builder.emit(
            "bitcast", ir.F32, (builder.binary("shift_left", builder.cast(element, ir.U32), 16),)
        )
    return builder.cast(element, type)
