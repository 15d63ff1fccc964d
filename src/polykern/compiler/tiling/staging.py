"""The product that every team of threads can do: in steps of depth, through the memory that they share.

While one step is multiplied, the next is on its way to registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from polykern.compiler import ir
from polykern.compiler.ir.idioms import counting, load, store, when
from polykern.compiler.tiling.storage import ZERO, Matrix, Panels, Place, Registers, Storage, Window, decoded
from polykern.compiler.tiling.team import Multiplication

if TYPE_CHECKING:
    from polykern.compiler.tiling.threads import Threads


class Staged(NamedTuple):
    """One step of an operand. It has a row for each depth, unless it `runs_along_depth`."""

    window: Window
    runs_along_depth: bool


Step = Callable[[Registers, Staged, Staged], None]
"""Adds the product of two staged operands to the sums."""


class _Stage:
    def __init__(self, team: Threads, matrix: Matrix, type: ir.Type, length: int, step: int) -> None:
        self._team, self._matrix, self._step = team, matrix, step
        self._shape = (length, step) if matrix.runs_along_depth else (step, length)
        self._layout = team.plain_layout(self._shape)
        self._coming = team.registers(matrix.buffer.type, self._shape, self._layout)
        self._window = team.shared(type, self._shape)

    def staged(self, start: ir.Value) -> Staged:
        return Staged(self._window, self._matrix.runs_along_depth)

    def _source(self, batch: ir.Value, start: ir.Value, depth: ir.Value) -> Storage:
        builder, matrix = self._team.builder, self._matrix
        limits = builder.binary("min", builder.binary("sub", depth, start), self._step), matrix.limit
        offset = builder.binary("add", matrix.offset, builder.binary("mul", batch, matrix.batch_stride))
        if matrix.is_in_panels:
            return Panels(
                matrix.buffer, self._shape, limits, offset, matrix.outer_stride, (start, matrix.first)
            )
        strides = matrix.depth_stride, matrix.outer_stride
        for index, stride in zip((start, matrix.first), strides, strict=True):
            offset = builder.binary("add", offset, builder.binary("mul", index, stride))
        window = Window(
            matrix.buffer, self._shape, limits, offset, strides, self._team.is_aligned(matrix.buffer)
        )
        return replace(window.turned(), shape=self._shape) if matrix.runs_along_depth else window

    def _copy(self, source: Storage, target: Storage, convert: Callable[[ir.Value], ir.Value]) -> None:
        builder = self._team.builder

        def copy(run: Sequence[Place]) -> None:
            for place, element in [(place, source.read(builder, place)) for place in run]:
                target.write(builder, place, convert(element))

        self._team.each_in(self._layout, self._shape, [source, target], copy)

    def fetch(self, batch: ir.Value, start: ir.Value, depth: ir.Value) -> None:
        self._copy(self._source(batch, start, depth), self._coming, lambda element: element)

    def commit(self) -> None:
        builder, window = self._team.builder, self._window
        type = window.buffer.type
        convert = partial(decoded, builder, encoding=self._matrix.encoding, type=type)
        self._copy(self._coming, window, convert if type.is_float else lambda element: element)


def _is_ready(matrix: Matrix, type: ir.Type, length: int, step: int, side: int) -> bool:
    """Whether it is a tile that holds whole steps, as they would be staged."""
    tile = matrix.tile
    return bool(
        tile and tile.buffer.type is type and matrix.length == length > 1 and tile.shape[1 - side] % step == 0
    )


def _zero_the_rest(team: Threads, tile: Window, side: int, depth: ir.Value) -> None:
    """A tile may be deeper than its product."""
    builder = team.builder

    def zero(run: Sequence[Place]) -> None:
        for place in run:
            with when(builder, builder.compare("le", depth, place.row if side else place.column)):
                tile.write(builder, place, ir.constant(tile.buffer.type, 0))

    with when(builder, builder.compare("lt", depth, tile.shape[1 - side])):
        team.each_in(team.plain_layout(tile.shape), tile.shape, [tile], zero)


def _part(team: Threads, tile: Window, side: int, step: int, start: ir.Value) -> Staged:
    shape = (step, tile.shape[1]) if side else (tile.shape[0], step)
    offset = team.builder.binary("mul", start, tile.strides[1 - side])
    return Staged(replace(tile, shape=shape, start=offset), not side)


def multiply_in_steps(
    team: Threads, product: Multiplication, step: Step | None = None, staged_type: ir.Type | None = None
) -> Storage:
    """A target's own `step` may take the operands in another type than that of the sums."""
    builder, layout, type = team.builder, team.layout(product.shape), staged_type or product.type
    sums, depth = team.registers(product.type, product.shape, layout), team.step_depth(product, type)
    stages: list[_Stage] = []
    operands: list[Callable[[ir.Value], Staged]] = []
    for side, (matrix, length) in enumerate(zip((product.a, product.b), layout.shape, strict=True)):
        if matrix.tile and _is_ready(matrix, type, length, depth, side):
            _zero_the_rest(team, matrix.tile, side, product.depth)
            operands.append(partial(_part, team, matrix.tile, side, depth))
        else:
            stages.append(_Stage(team, matrix, type, length, depth))
            operands.append(stages[-1].staged)
    with team.counting(layout.rows.slots) as down, team.counting(layout.columns.slots) as across:
        sums.write(builder, Place(ZERO, ZERO, True, down, across), ir.constant(product.type, 0))
    with counting(builder, ZERO, product.batches, 1) as batch:
        for stage in stages:
            stage.fetch(batch, ZERO, product.depth)
        with counting(builder, ZERO, product.depth, depth) as start:
            for stage in stages:
                stage.commit()
            team.meet()
            with when(
                builder,
                builder.compare("lt", following := builder.binary("add", start, depth), product.depth),
            ):
                for stage in stages:
                    stage.fetch(batch, following, product.depth)
            (step or partial(_add_products, team, product))(sums, *(operand(start) for operand in operands))
            team.meet()
    return replace(sums, limits=(product.a.limit, product.b.limit))


def _add_products(team: Threads, product: Multiplication, sums: Registers, a: Staged, b: Staged) -> None:
    builder = team.builder
    left, right = (
        staged.window if staged.runs_along_depth == is_left else staged.window.turned()
        for staged, is_left in ((a, True), (b, False))
    )
    with team.counting(left.shape[1]) as k:

        def add(run: Sequence[Place]) -> None:
            for place in run:
                x, y = (
                    left.read(builder, Place(place.row, k, True)),
                    right.read(builder, place._replace(row=k)),
                )
                slot = sums.offset(builder, place)
                term = builder.binary("mul", x, y, True)
                store(
                    builder,
                    sums.buffer,
                    slot,
                    builder.binary("add", load(builder, sums.buffer, slot), term, True),
                )

        team.each_run(team.layout(product.shape), add)
