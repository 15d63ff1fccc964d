"""A CPU's team: the lanes of one gang, which runs along the rows of each tile."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.ir.idioms import counting, identity, when
from polykern.compiler.ir.tiles import Encoding, Product, Shape
from polykern.compiler.plan import Target
from polykern.compiler.targets.cpu_product import BlockProduct
from polykern.compiler.targets.cpu_product.blocks import LINE_BYTES
from polykern.compiler.targets.gang_width import element_bits
from polykern.compiler.targets.llvm.vectors import VectorUnit
from polykern.compiler.tiling.layouts import power_of_two
from polykern.compiler.tiling.storage import ONE, ZERO, Place, Storage, Window, limits_of, number
from polykern.compiler.tiling.team import Body, Loop, Multiplication, Team, Tiling
from polykern.compiler.tiling.threads import Alone

_MOST_VECTORS, _MOST_LANES = 4, 32


class Lanes(Team):
    runs_in_step = True

    def __init__(self, target: Target, unit: VectorUnit, tiling: Tiling) -> None:
        super().__init__(tiling)
        self._target, self._unit = target, unit
        longest = max((columns if columns > 1 else rows for rows, columns in tiling.shapes), default=1)
        most = min(_MOST_VECTORS * unit.bits // element_bits(tiling.kernel), _MOST_LANES)
        self.size = min(power_of_two(longest), most)

    def row_stride(self, type: ir.Type, columns: int) -> int:
        """An odd number of cache lines, so that rows fall into different sets."""
        return (-(-columns * type.bytes // LINE_BYTES) | 1) * LINE_BYTES // type.bytes

    def each(self, shape: Shape, used: Sequence[Storage], body: Body, within: Storage | None = None) -> None:
        whole, ends = self.whole_part(shape, used), self.whole_part(shape, [within] if within else [])
        with counting(self.builder, ZERO, ends[0], 1) as row:
            self._along(row, whole, ends[1], body)

    def _along(self, row: ir.Value, whole: Sequence[ir.Value], end: ir.Value, body: Body) -> None:
        """Whole gangs that lie within all that they use need no tests."""
        builder = self.builder
        middle = builder.and_(whole[1], -self.size)
        if whole[0].op != "constant":
            middle = builder.select(builder.compare("lt", row, whole[0]), middle, 0)
        if middle is not ZERO:
            with counting(builder, ZERO, middle, self.size) as first:
                body([Place(row, builder.binary("add", first, self.thread), True)])
        if middle is not end:
            with counting(builder, middle, end, self.size) as first:
                column = builder.binary("add", first, self.thread)
                with when(builder, builder.compare("lt", column, end)):
                    body([Place(row, column, False)])

    def reduce(self, op: str, axis: int, shape: Shape, loop: Loop, result: Window) -> None:
        builder, type = self.builder, result.buffer.type
        if not axis:
            self.fill([result], Loop([], lambda _: [identity(op, type)]))

            def combine(run: Sequence[Place]) -> None:
                for place in run:
                    result.write(
                        builder, place, builder.binary(op, result.read(builder, place), *loop.elements(place))
                    )

            self.each(shape, loop.sources, combine)
            return self.meet()
        total, whole = (
            (ir.Buffer("total", type, space="accumulator"), op),
            self.whole_part(shape, loop.sources),
        )

        def accumulate(run: Sequence[Place]) -> None:
            for place in run:
                builder.emit("accumulate", ir.VOID, tuple(loop.elements(place)), total)

        with counting(builder, ZERO, shape[0], 1) as row:
            self._along(row, whole, number(shape[1]), accumulate)
            result.write(builder, Place(row, ZERO, True), builder.emit("total", type, (), total))
        return self.meet()

    def multiply(self, product: Multiplication) -> Storage:
        code = BlockProduct(product, self._target, self._unit)
        self.builder.emit("machine", ir.VOID, code.operands, code)
        self.meet()
        limits = limits_of((product.a.limit, product.b.limit), product.shape)
        return Window(code.sums, product.shape, limits, ZERO, (number(code.stride), ONE))


def team_for(target: Target, unit: VectorUnit, tiling: Tiling, *, converts_halves: bool) -> Team:
    """The micro-kernels leave it to the processor to widen float16."""
    products = (Product(*v.args) for v in ir.instructions(tiling.kernel.body) if v.op == "tile_product")
    has_halves = any(Encoding.FLOAT16 in (p.a_encoding.data, p.b_encoding.data) for p in products)
    return Alone(tiling) if has_halves and not converts_halves else Lanes(target, unit, tiling)
