"""A team of threads, as on a GPU. Each has some elements of every tile, in registers where it can."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

from polykern.compiler import ir
from polykern.compiler.guards import is_multiple
from polykern.compiler.ir.idioms import counting, identity, load, store, when
from polykern.compiler.ir.tiles import Shape, stated_shape
from polykern.compiler.tiling.layouts import Layout, Spread, grid, power_of_two
from polykern.compiler.tiling.staging import multiply_in_steps
from polykern.compiler.tiling.storage import ZERO, Place, Registers, Storage, Window, number
from polykern.compiler.tiling.team import LONGEST_RUN, Body, Loop, Multiplication, Team, Tiling
from polykern.language.groups import SUBGROUP_SIZE

MOST_THREADS = 256
_ELEMENTS_EACH = 16
_STAGING_THREADS = 128  # A small product still needs these, to have enough of its operands on the way.
_STEP_BYTES = 64
_PRODUCT_WIDTH = 16  # threads. A square of them loads least for each sum


class Threads(Team):
    has_registers = True
    longest_run = 1

    def __init__(self, tiling: Tiling, size: int = 0) -> None:
        super().__init__(tiling)
        largest = max(map(math.prod, tiling.shapes), default=1)
        self.products = [value for value in ir.instructions(tiling.kernel.body) if value.op == "tile_product"]
        least = min(power_of_two(largest) // 2, _STAGING_THREADS) if self.products else 0
        self.size = size or min(
            max(power_of_two(largest) // _ELEMENTS_EACH, least, SUBGROUP_SIZE), MOST_THREADS
        )

    def layout(self, shape: Shape) -> Layout:
        """All tiles of one shape have one layout, which is that of a product if any has this shape."""
        if any(stated_shape(product) == shape for product in self.products):
            return self.product_layout(shape)
        return self.plain_layout(shape)

    def plain_layout(self, shape: Shape) -> Layout:
        return grid(self.builder, self.thread, self.size, shape, self.longest_run, SUBGROUP_SIZE)

    def product_layout(self, shape: Shape) -> Layout:
        return grid(
            self.builder,
            self.thread,
            self.size,
            shape,
            min(self.longest_run, 4),
            _PRODUCT_WIDTH,
            in_pairs=True,
        )

    def step_depth(self, product: Multiplication, type: ir.Type) -> int:
        """Of a product whose operands are staged in this type."""
        return _STEP_BYTES // type.bytes

    def registers(self, type: ir.Type, shape: Shape, layout: Layout) -> Registers:
        buffer = ir.Buffer("tile", type, space="private", length=layout.rows.slots * layout.columns.slots)
        return Registers(buffer, shape, (None, None), layout.columns.slots)

    def storage(self, type: ir.Type, shape: Shape, *, is_used_in_place: bool) -> Storage:
        return (
            self.registers(type, shape, self.layout(shape)) if is_used_in_place else self.shared(type, shape)
        )

    def multiply(self, product: Multiplication) -> Storage:
        return multiply_in_steps(self, product)

    # Loops

    @contextmanager
    def counting(self, count: int) -> Iterator[ir.Value]:
        if count == 1:
            yield ZERO
        else:
            with counting(self.builder, ZERO, count, 1) as counter:
                yield counter

    def position(self, spread: Spread, turn: ir.Value) -> ir.Value:
        return self.builder.binary("add", spread.first, self.builder.binary("mul", turn, spread.step))

    def each(self, shape: Shape, used: Sequence[Storage], body: Body, within: Storage | None = None) -> None:
        self.each_in(self.layout(shape), shape, used, body, within)

    def each_in(
        self, layout: Layout, shape: Shape, used: Sequence[Storage], body: Body, within: Storage | None = None
    ) -> None:
        """A tile that lies wholly within all that it uses has a copy of the loop without tests. If only what
        it is stored `within` can end early, that copy tests each run."""
        builder, run = self.builder, layout.columns.run
        is_whole, run_body = ir.constant(ir.BOOL, layout.shape == shape), body
        if within and [storage for storage in used if any(storage.limits)] == [within]:
            rest = builder.and_(within.limits[1] or ZERO, run - 1)
            is_whole = builder.and_(is_whole, builder.compare("eq", rest, 0))
            run_body = partial(self._if_inside, within, body)
        else:
            for part, length in zip(self.whole_part(shape, used), shape, strict=True):
                is_whole = builder.and_(is_whole, builder.compare("eq", part, length))
        for window in used:
            if isinstance(window, Window) and window.takes_runs(run):
                rest = builder.or_(window.start, window.strides[0] if window.shape[0] > 1 else ZERO)
                is_whole = builder.and_(is_whole, builder.compare("eq", builder.and_(rest, run - 1), 0))
        whole, ragged = (
            partial(self.each_run, layout, run_body),
            partial(self._each_inside, layout, shape, body, within),
        )
        if is_whole.op == "constant":
            return whole() if is_whole is ir.TRUE else ragged()
        arms = []
        for build in whole, ragged:
            with builder.nested() as arm:
                build()
            arms.append(arm)
        return builder.branch(is_whole, *arms)

    def _if_inside(self, within: Storage, body: Body, run: Sequence[Place]) -> None:
        with when(self.builder, within.holds(self.builder, run[0]._replace(is_whole=False))):
            body(run)

    def each_run(self, layout: Layout, body: Body) -> None:
        builder, (rows, columns) = self.builder, layout
        with self.counting(rows.turns) as down, self.counting(columns.turns) as across:
            row, column = self.position(rows, down), self.position(columns, across)
            slot, beyond = (builder.binary("mul", across, each) for each in (columns.run, columns.step))
            body(
                [
                    Place(
                        row,
                        builder.binary("add", column, n),
                        True,
                        down,
                        builder.binary("add", slot, n),
                        columns.run,
                        columns.first,
                        (beyond, number(n)),
                    )
                    for n in range(columns.run)
                ]
            )

    def _each_inside(self, layout: Layout, shape: Shape, body: Body, within: Storage | None) -> None:
        builder, (rows, columns) = self.builder, layout
        with (
            self.counting(rows.turns) as down,
            self.counting(columns.turns) as across,
            self.counting(columns.run) as n,
        ):
            column = builder.binary("add", self.position(columns, across), n)
            slot = builder.binary("add", builder.binary("mul", across, columns.run), n)
            place = Place(self.position(rows, down), column, False, down, slot)
            inside = within.holds(builder, place) if within else ir.TRUE
            for index, length, covered in zip((place.row, place.column), shape, layout.shape, strict=True):
                inside = builder.and_(
                    inside, builder.compare("lt", index, length) if covered > length else ir.TRUE
                )
            with when(builder, inside):
                body([place])

    # Reductions

    def reduce(self, op: str, axis: int, shape: Shape, loop: Loop, result: Window) -> None:
        """Each thread combines its own elements, then sub-groups theirs, and the rest goes through memory."""
        builder, layout, type = self.builder, self.layout(shape), result.buffer.type
        kept, along = layout[1 - axis], layout[axis]
        totals = ir.Buffer("totals", type, space="private", length=kept.slots)
        with self.counting(kept.slots) as slot:
            store(builder, totals, slot, identity(op, type))

        def combine(run: Sequence[Place]) -> None:
            for place in run:
                slot = place.row_slot if axis else place.column_slot
                (element,) = loop.elements(place)
                store(builder, totals, slot, builder.binary(op, load(builder, totals, slot), element))

        self.each_in(layout, shape, loop.sources, combine)
        together = SUBGROUP_SIZE if along.fills_subgroups else 1
        count, line = along.threads // together, result.turned() if axis else result
        parts = self.shared(type, (count, shape[1 - axis])) if count > 1 else line
        with self.counting(kept.turns) as turn, self.counting(kept.run) as n:
            total = load(builder, totals, builder.binary("add", builder.binary("mul", turn, kept.run), n))
            total = builder.emit("subgroup_reduce", type, (total,), op) if together > 1 else total
            index = builder.binary("add", self.position(kept, turn), n)
            is_first = builder.compare("eq", builder.binary("modulo", along.number, together), 0)
            with when(builder, builder.and_(is_first, builder.compare("lt", index, parts.shape[1]))):
                parts.write(
                    builder, Place(builder.binary("floor_divide", along.number, together), index, True), total
                )
        self.meet()

        def total_of(place: Place) -> list[ir.Value]:
            values = (parts.read(builder, place._replace(row=number(n))) for n in range(count))
            return [reduce(partial(builder.binary, op), values)]

        if count > 1:
            self.fill([line], Loop([parts], total_of))


class VectorThreads(Threads):
    """For a target that joins aligned accesses to neighbours."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling)
        accesses = (
            v
            for v in ir.instructions(tiling.kernel.body)
            if v.op in ("tile_load", "tile_store", "tile_factor")
        )
        self.longest_run = min(
            ir.nodes.ALIGNMENT // min((v.data.type.bytes for v in accesses), default=4), LONGEST_RUN
        )

    def run_of(self, type: ir.Type) -> int:
        return min(max(self.longest_run, ir.nodes.ALIGNMENT // type.bytes), LONGEST_RUN)

    def is_aligned(self, buffer: ir.Buffer) -> bool:
        if buffer.words and self.tiling.assumptions.wish(
            is_multiple([(1, (buffer.words.address,))], ir.nodes.ALIGNMENT)
        ):
            self.aligned.add(buffer)
        return buffer.space == "local" or buffer in self.aligned


class Alone(Threads):
    """One thread, for a CPU whose driver decides about vectors."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling, 1)

    def registers(self, type: ir.Type, shape: Shape, layout: Layout) -> Registers:
        """They are whole tiles on its stack, so they are reused."""
        buffer = self.take(type, math.prod(layout.shape), "private")
        return replace(super().registers(type, shape, layout), buffer=buffer)
