"""NVIDIA's team, which multiplies 16-bit floats on the tensor cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from polykern.compiler import ir
from polykern.compiler.guards import between
from polykern.compiler.ir.tiles import Encoding, Product, Shape, stated_shape
from polykern.compiler.ir.types import UNSIGNED
from polykern.compiler.targets import ptx_tma, ptx_wgmma
from polykern.compiler.targets.ptx_mma import FRAGMENT, Fragments
from polykern.compiler.tiling.layouts import Layout, Spread, divided
from polykern.compiler.tiling.staging import Staged, multiply_in_steps
from polykern.compiler.tiling.storage import ONE, Place, Registers, Storage, Window
from polykern.compiler.tiling.team import Loop, Multiplication, Tiling
from polykern.compiler.tiling.threads import VectorThreads
from polykern.language.groups import SUBGROUP_SIZE
from polykern.native.builder import BF16, F32, I64, Value, vector

if TYPE_CHECKING:
    from polykern.compiler.targets.ptx_machine import NvidiaGpu

_U16 = UNSIGNED[16]
_FEW_SUMS, _STAGED_BYTES = 32, 160  # of each thread
_DEEP, _LONGEST_STEP = 512, 128


class Warps(VectorThreads):
    """With `has_wgmma`, a product whose operands the copy engine can fetch runs on whole groups of warps."""

    def __init__(self, tiling: Tiling, *, has_wgmma: bool) -> None:
        super().__init__(tiling)
        narrow = (value for value in self.products if _is_narrow(Product(*value.args)))
        self._narrow = list(dict.fromkeys(map(stated_shape, narrow)))
        self._grouped = [shape for shape in self._narrow if has_wgmma and ptx_wgmma.suits(shape)]
        if self._grouped:
            self.size = self._grouped[0][0] // FRAGMENT * SUBGROUP_SIZE
            self._grouped = [shape for shape in self._grouped if shape[0] == self._grouped[0][0]]
        self._workspace = ir.Buffer("workspace", _U16, space="local")
        self._maps = 0

    def _warps_down(self, shape: Shape) -> int:
        """Squarer parts load fewer fragments."""
        warps = self.size // SUBGROUP_SIZE
        if shape in self._grouped:
            return warps
        counts = (1 << bit for bit in range(warps.bit_length()))
        return min(counts, key=lambda down: sum(_part(shape, down, warps // down)))

    def product_layout(self, shape: Shape) -> Layout:
        """Each warp has one part of the tile. Of each 8 by 8 in it, a thread has two neighbours."""
        if shape not in self._narrow:
            return super().product_layout(shape)
        builder, down = self.builder, self._warps_down(shape)
        across = self.size // SUBGROUP_SIZE // down

        def spread(warp: ir.Value, warps: int, length: int, lane: ir.Value, run: int) -> Spread:
            first = builder.binary(
                "add", builder.binary("mul", warp, length), builder.binary("mul", lane, run)
            )
            number = builder.binary("add", builder.binary("mul", warp, 8 // run), lane)
            return Spread(first, 8, length // 8, number, warps * 8 // run, run)

        warp, lane = divided(builder, self.thread, SUBGROUP_SIZE)
        return Layout(
            *map(
                spread,
                divided(builder, warp, across),
                (down, across),
                _part(shape, down, across),
                divided(builder, lane, 4),
                (1, 2),
            )
        )

    def step_depth(self, product: Multiplication, type: ir.Type) -> int:
        """A step waits for memory, so a deep product takes longer ones if its sums leave registers free."""
        step, arrays = (
            super().step_depth(product, type),
            [m for m in (product.a, product.b) if m.buffer.words],
        )
        if math.prod(product.shape) > _FEW_SUMS * self.size or not arrays:
            return step
        most = min(_STAGED_BYTES * self.size // (sum(m.length for m in arrays) * type.bytes), _LONGEST_STEP)
        if tile := product.a.tile:
            return max(math.gcd(tile.shape[1], 1 << max(most, 1).bit_length() - 1), step)
        is_known = product.depth.op == "word" and product.a.depth_stride is ONE  # Else it may be a batch.
        if (
            most >= 2 * step
            and is_known
            and self.tiling.assumptions.wish(between(product.depth.data.number, _DEEP, 2**62))
        ):
            return 1 << most.bit_length() - 1
        return step

    def multiply(self, product: Multiplication) -> Storage:
        if product.a.encoding is not product.b.encoding or product.a.encoding is Encoding.PLAIN:
            return super().multiply(product)
        layout = self.layout(product.shape)
        if product.shape in self._grouped and (fetches := ptx_tma.fetches(product, self.tiling, self._maps)):
            sums = self.registers(product.type, product.shape, layout)
            may_repeat = ir.nodes.has_loops(self.tiling.kernel.body)
            is_fixed = may_repeat or product.a.depth_stride is ONE  # Else the depth may be a batch.
            depth = ptx_wgmma.most_depth(product, self.tiling) if is_fixed else None
            code = ptx_wgmma.GroupProduct(
                product, fetches, sums.buffer, self._workspace, self._maps, may_repeat, depth
            )
            self._maps += len(fetches)
            self.builder.emit("machine", ir.VOID, code.operands, code)
            if may_repeat:
                self.meet()
            return replace(sums, limits=(product.a.limit, product.b.limit))
        return multiply_in_steps(self, product, partial(self._step, product.a.encoding, layout), _U16)

    def _step(self, encoding: Encoding, layout: Layout, sums: Registers, a: Staged, b: Staged) -> None:
        corner = (self.builder.and_(spread.first, -8) for spread in layout)
        code = Fragments(encoding, sums.buffer, layout.rows.turns * 8, layout.columns.turns * 8, a, b)
        self.builder.emit("machine", ir.VOID, (self.thread, *corner, a.window.start, b.window.start), code)

    def fill(self, targets: Sequence[Storage], loop: Loop) -> None:
        """A thread's two 16-bit neighbours are too few for global memory, so they gather in shared memory."""
        target, *others = targets
        if others or not (
            target.shape in self._narrow and target.buffer.words and target.buffer.type is _U16
        ):
            return super().fill(targets, loop)
        assert isinstance(target, Window)
        gathered = self.shared(_U16, target.shape, self._workspace)
        self.each(target.shape, [*loop.sources, gathered], partial(self._gather, gathered, loop), gathered)
        self.meet()
        copy = self.writing([target], Loop([gathered], lambda place: [gathered.read(self.builder, place)]))
        self.each_in(self.plain_layout(target.shape), target.shape, [gathered, target], copy, target)
        return self.meet()

    def _gather(self, gathered: Window, loop: Loop, run: Sequence[Place]) -> None:
        elements = [loop.elements(place)[0] for place in run]
        if [element.op for element in elements] == ["to_bfloat16"] * 2:
            bits = (self.builder.emit("bitcast", ir.U32, element.args) for element in elements)
            operands = gathered.offset(self.builder, run[0]), *bits
            self.builder.emit("machine", ir.VOID, operands, _RoundedPair((gathered.buffer,)))
        else:
            for place, element in zip(run, elements, strict=True):
                gathered.write(self.builder, place, element)


class _RoundedPair(NamedTuple):
    """A `MachineCode` that stores two floats as neighbours in bfloat16, which one instruction makes."""

    written: tuple[ir.Buffer]

    def __repr__(self) -> str:
        return f"a pair of bfloat16 into {self.written[0].name}"

    def emit(self, machine: NvidiaGpu, args: Sequence[Value]) -> None:
        f, (offset, *bits) = machine.function, args
        low, high = (f.cast("bitcast", each, F32) for each in bits)
        pair = f.call("llvm.nvvm.ff2bf16x2.rn", vector(BF16, 2), high, low)
        f.store(
            pair, f.offset(machine.base(self.written[0]), f.resize(offset, I64, signed=True), BF16), align=4
        )


def _is_narrow(product: Product) -> bool:
    return bool(product.a_encoding.data == product.b_encoding.data != Encoding.PLAIN)


def _part(shape: Shape, down: int, across: int) -> Shape:
    rows, columns = (
        -(-length // (warps * FRAGMENT)) * FRAGMENT
        for length, warps in zip(shape, (down, across), strict=True)
    )
    return rows, columns
