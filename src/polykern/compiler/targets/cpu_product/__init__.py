"""A CPU's matrix product, as one function for each product of a kernel.

It goes through the depth in blocks. An operand's block is used where it lies if its layout suits, and is
otherwise packed: the left one into rows, and the right one into panels that are one cache line wide. A strip
of panels then stays in the first cache while a micro-kernel takes it through all the rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.ir.tiles import Encoding
from polykern.compiler.plan import Target
from polykern.compiler.targets.cpu_machine import Cpu
from polykern.compiler.targets.cpu_product import amx
from polykern.compiler.targets.cpu_product.blocks import LINE_BYTES, Block, Blocks, Form
from polykern.compiler.targets.cpu_product.packing import Source
from polykern.compiler.targets.cpu_product.registers import RegisterKernel
from polykern.compiler.targets.llvm.operations import type_of
from polykern.compiler.targets.llvm.vectors import VectorUnit
from polykern.compiler.tiling.storage import ONE, Matrix
from polykern.compiler.tiling.team import Multiplication
from polykern.native.builder import FALSE, I32, I64, PTR, VOID, Function, Value, constant

_BLOCK_WORDS = 256  # of depth
_PACKED_WORDS = 512  # the same, where the right operand comes packed
_SHALLOW_WORDS = 8  # the same, where few rows go through a matrix that is not packed
_FEW_ROWS = 12
_WIDE_WORDS, _WIDE_ROWS, _WIDE_COLUMNS = 32, 32, 256  # the same, to pack more columns for no more rows
_CONFLICTING_STRIDE = 1024  # bytes. Rows at multiples of this fall into few sets of a cache
_SUMS_FOR_A_TRIP = 256  # products that take about as long as a trip of a loop


class BlockProduct:
    """A `MachineCode`. It leaves the product in `sums`, whose rows are `stride` elements apart."""

    def __init__(self, product: Multiplication, target: Target, unit: VectorUnit) -> None:
        self._product = product
        a, b = product.a, product.b
        in_pairs = (
            a.encoding is b.encoding is Encoding.BFLOAT16 and target.has("avx512bf16") and unit.bits == 512
        )
        self._has_amx = in_pairs and amx.is_offered(target)
        sum_type = type_of(product.type)
        self._form = Form(I32 if in_pairs else sum_type, sum_type, 1 + in_pairs, unit)
        self._kernel = RegisterKernel(self._form, b.length)
        rows = a.length + -a.length % (amx.ROWS if self._has_amx else 1)
        strip = math.lcm(self._kernel.panels, self._kernel.most_panels, amx.PANELS if self._has_amx else 1)
        strip *= self._form.line
        columns = b.length + -b.length % strip
        self.stride = (columns // self._form.line | 1) * self._form.line
        is_packed = b.is_in_panels and (in_pairs or b.buffer.type is product.type)
        self._words = _PACKED_WORDS if is_packed else _BLOCK_WORDS
        if product.depth.op == "constant":
            words = -(-product.depth.data // self._form.pair)
            self._words = min(self._words, max(words + -words % self._form.line, self._form.line))
        self.sums = ir.Buffer("sums", product.type, space="local", length=rows * self.stride)
        self._rooms = [
            ir.Buffer("packed", product.type, space="local", length=length)
            for length in (rows * (self._words + self._form.line), columns * (self._words + 1))
        ]
        self.written = (self.sums,)
        self.operands = (product.batches, product.depth, *_operands(a), *_operands(b))

    def __repr__(self) -> str:
        how = (
            "AMX"
            if self._has_amx
            else f"{self._kernel.rows} x {self._kernel.panels * self._form.line} registers"
        )
        return f"product of {self._product.a.buffer.name} and {self._product.b.buffer.name} in {how}"

    def emit(self, machine: Cpu, args: Sequence[Value]) -> None:
        caller, product = machine.function, self._product
        buffers = self.sums, *self._rooms, product.a.buffer, product.b.buffer
        if self not in machine.routines:
            name, types = f"product{len(machine.routines)}", [*[PTR] * len(buffers), *[I64] * len(args)]
            machine.routines[self] = caller.module.function(name, VOID, types, prefix="internal")
            self._define(machine.routines[self])
        caller.call(machine.routines[self], VOID, *map(machine.base, buffers), *args)
        work = caller.mul(caller.mul(args[0], args[1]), caller.mul(args[2], args[2 + len(args[2:]) // 2]))
        machine.spend(caller.binary("udiv", work, _SUMS_FOR_A_TRIP))

    def _define(self, f: Function) -> None:
        sums, a_room, b_room, a_base, b_base, batches, depth, *rest = f.parameters
        form, product, half = self._form, self._product, len(rest) // 2
        a, b = (
            Source(f, form, product.a, a_base, rest[:half]),
            Source(f, form, product.b, b_base, rest[half:]),
        )
        with f.if_(f.or_(f.compare("eq", a.limit, 0), f.compare("eq", b.limit, 0))):
            f.ret()
        uses_amx = amx.start(f, a.limit) if self._has_amx else FALSE
        # With nothing to add, one block of no depth makes the zeros.
        depth = f.select(f.compare("sgt", batches, 0), depth, 0)
        stays = self._can_stay(b, a.limit)
        step = f.mul(most := self._block_words(a, b, stays), form.pair)
        batches, end = f.intrinsic("smax", batches, 1), f.intrinsic("smax", depth, 1)
        with f.for_range(0, batches) as batch, f.for_range(0, end, step) as start:
            count = f.intrinsic("smin", f.sub(depth, start), step)
            multiple = f.select(uses_amx, constant(I64, amx.DEPTH), form.pair)
            words = f.binary("udiv", f.and_(f.add(count, f.sub(multiple, 1)), f.mul(multiple, -1)), form.pair)
            a.move_to(batch, start, count)
            b.move_to(batch, start, count)
            blocks = Blocks(
                self._left(a, a_room, words, b.limit, uses_amx),
                self._right(b, b_room, words, most, stays, f.compare("sge", f.add(start, step), depth)),
                a.limit,
                f.binary("udiv", f.add(b.limit, form.line - 1), form.line),
                words,
                sums,
                self.stride,
                f.compare("eq", f.or_(batch, start), 0),
            )
            for is_amx in f.if_else(uses_amx):
                (amx.multiply if is_amx else self._kernel.multiply)(f, blocks)
        if self._has_amx:
            amx.finish(f, uses_amx)

    def _block_words(self, a: Source, b: Source, stays: Value) -> Value:
        """Few rows wait for the right operand, which memory gives fastest as a few long runs at a time."""
        f, words = a.f, constant(I64, self._words)
        if b.matrix.is_in_panels or b.matrix.runs_along_depth:
            return words
        is_wide = f.and_(f.compare("sle", a.limit, _WIDE_ROWS), f.compare("sgt", b.limit, _WIDE_COLUMNS))
        words = f.select(is_wide, f.intrinsic("smin", words, _WIDE_WORDS), words)
        is_far = f.and_(stays, f.compare("sgt", f.intrinsic("abs", b.depth_stride, FALSE), self._words * 2))
        return f.select(is_far, f.intrinsic("smin", words, _SHALLOW_WORDS), words)

    def _left(self, a: Source, room: Value, words: Value, columns: Value, uses_amx: Value) -> Block:
        f, form = a.f, self._form
        stays, stride = FALSE, f.mul(a.outer_stride, a.size)
        if a.is_in_form and a.matrix.depth_stride is ONE:
            is_spread = f.compare("ne", f.and_(stride, _CONFLICTING_STRIDE - 1), 0)
            is_used_once = f.compare("sle", columns, 4 * self._kernel.panels * form.line)
            stays = f.and_(f.or_(is_spread, is_used_once), f.compare("eq", f.mul(words, form.pair), a.count))
            rests = f.or_(
                f.and_(a.limit, amx.TILE_ROWS - 1),
                f.and_(f.or_(stride, f.cast("ptrtoint", a.start, I64)), LINE_BYTES - 1),
            )
            stays = f.and_(stays, f.or_(f.not_(uses_amx), f.compare("eq", rests, 0)))
        packed_stride = (self._words // form.line | 1) * LINE_BYTES
        with f.if_(f.not_(stays)):
            rows = f.select(uses_amx, f.and_(f.add(a.limit, amx.TILE_ROWS - 1), -amx.TILE_ROWS), a.limit)
            a.pack_rows(room, packed_stride, rows, words)
        return Block(f.select(stays, a.start, room), f.select(stays, stride, packed_stride))

    def _can_stay(self, b: Source, rows: Value) -> Value:
        f, form = b.f, self._form
        if b.is_in_form and b.matrix.is_in_panels:
            return f.compare("eq", f.and_(b.first, form.line - 1), 0)
        if not (b.is_in_form and b.matrix.outer_stride is ONE and form.pair == 1):
            return FALSE
        is_near = f.compare("ule", f.mul(f.mul(b.depth_stride, b.size), 2), _CONFLICTING_STRIDE)
        is_brief = f.or_(
            f.compare("sle", rows, _FEW_ROWS), constant(FALSE.type, self._words <= _SHALLOW_WORDS)
        )
        return f.and_(f.or_(is_near, is_brief), f.compare("eq", f.and_(b.limit, form.line - 1), 0))

    def _right(
        self, b: Source, room: Value, words: Value, most: Value, stays: Value, is_last: Value
    ) -> Block:
        f = b.f
        packed_stride = f.mul(f.add(most, 1), LINE_BYTES)
        with f.if_(f.not_(stays)):
            b.pack_panels(room, packed_stride, words)
        panel_stride, line_stride = b.panel_strides()
        return Block(
            f.select(stays, b.start, room),
            f.select(stays, panel_stride, packed_stride),
            f.select(stays, line_stride, LINE_BYTES),
            b.ahead(is_last, amx.PANELS if self._has_amx else self._kernel.panels),
        )


def _operands(matrix: Matrix) -> tuple[ir.Value, ...]:
    return (
        matrix.limit,
        matrix.offset,
        matrix.batch_stride,
        matrix.outer_stride,
        matrix.depth_stride,
        matrix.first,
    )
