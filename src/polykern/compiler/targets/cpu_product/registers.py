"""The micro-kernel that keeps a few rows of a strip's sums in vector registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from polykern.compiler.targets.cpu_product.blocks import LINE_BYTES, Blocks, Form, prefetch
from polykern.compiler.targets.llvm.vectors import tied
from polykern.native.builder import BF16, FALSE, I64, PTR, Function, Value, Variable, constant, vector

_MOST_ROWS = 8
_MOST_VECTORS = 4
_UNROLLED = 4
_STREAMS = 4  # panels that one row goes through at once, since it waits for memory


class RegisterKernel:
    """`rows` by `panels` fill the registers, leaving room for a line of each panel and two more."""

    def __init__(self, form: Form, columns: int) -> None:
        self._form = form
        self._each = form.line // form.width  # vectors in a line
        most = _MOST_VECTORS if form.unit.registers > 16 else 2
        self.panels = max(min(most // self._each, -(-columns // form.line)), 1)
        vectors = self.panels * self._each
        self.rows = min((form.unit.registers - 2) // vectors - 1, _MOST_ROWS)
        fits = _STREAMS * self._each < form.unit.registers and columns >= _STREAMS * form.line
        self.most_panels = _STREAMS if fits else self.panels

    def multiply(self, f: Function, blocks: Blocks) -> None:
        is_lone = f.compare("eq", blocks.rows, 1) if self.most_panels > self.panels else FALSE
        for has_one_row in f.if_else(is_lone):
            (self._one_row if has_one_row else self._all_rows)(f, blocks)

    def _one_row(self, f: Function, blocks: Blocks) -> None:
        with f.for_range(0, blocks.panels, self.most_panels) as panel:
            self._rows(f, blocks, blocks.strip(f, panel, self.most_panels), panel, constant(I64, 0), 1)

    def _all_rows(self, f: Function, blocks: Blocks) -> None:
        """The panels that are left make a narrower strip, which has fewer heights to keep the code short."""
        whole = f.sub(blocks.panels, rest := f.binary("urem", blocks.panels, self.panels))
        with f.for_range(0, whole, self.panels) as panel:
            self._strip(f, blocks, panel, self.panels, (4, 2, 1))
        for count in range(1, self.panels):
            with f.if_(f.compare("eq", rest, count)):
                self._strip(f, blocks, whole, count, (2, 1))

    def _strip(self, f: Function, blocks: Blocks, panel: Value, count: int, lower: Sequence[int]) -> None:
        """The last rows go in these `lower` heights."""
        strip, row = blocks.strip(f, panel, count), f.variable(I64, 0)
        for height in self.rows, *(height for height in lower if height < self.rows):
            with f.loop() as loop:
                left = f.sub(blocks.rows, row.get())
                f.jump_if(f.compare("slt", left, height), loop.exit)
                if height == 6 and 4 in lower:  # Two rows alone would wait for their sums: 8 are 4 and 4.
                    f.jump_if(f.compare("eq", left, 8), loop.exit)
                self._rows(f, blocks, strip, panel, row.get(), height)
                row.set(f.add(row.get(), height))

    def _rows(
        self, f: Function, blocks: Blocks, strip: Sequence[Value], panel: Value, row: Value, height: int
    ) -> None:
        form, (a, b, *_) = self._form, blocks
        assert b.line_stride and b.ahead
        zero = constant(vector(form.sum, form.width), 0)
        sums = [[f.variable(zero.type, zero) for _ in range(len(strip) * self._each)] for _ in range(height)]
        # An address can add a stride once or twice, so each pointer serves three rows.
        left = [
            f.variable(PTR, f.offset(a.start, f.mul(f.add(row, r), a.stride))) for r in range(0, height, 3)
        ]
        down = f.variable(I64, 0)

        def steps(count: int) -> None:
            assert b.line_stride
            for n in range(count):
                places = (f.offset(left[r // 3].get(), f.mul(a.stride, r % 3)) for r in range(height))
                lines = [f.offset(start, down.get()) for start in strip]
                self._step(f, sums, [f.offset(place, n, form.word) for place in places], lines)
                down.set(*tied(f, [f.add(down.get(), b.line_stride)], "r"))
            for pointer in left:
                pointer.set(*tied(f, [f.offset(pointer.get(), count, form.word)], "r"))

        corner = f.offset(blocks.sums, f.add(f.mul(row, blocks.stride), f.mul(panel, form.line)), form.sum)
        for r, p in itertools.product(range(height), range(len(strip))):
            prefetch(f, f.offset(corner, r * blocks.stride + p * form.line, form.sum), first_cache=True)
        unrolled = constant(I64, 0)
        if height > 2 and len(strip) == self.panels:
            unrolled = f.and_(blocks.words, -_UNROLLED)
            coming, stride, between = self._coming(f, blocks, panel, row)
            with f.for_range(0, unrolled, _UNROLLED):
                for n in range(self.panels):
                    prefetch(f, f.offset(coming.get(), f.mul(between, n)))
                coming.set(f.offset(coming.get(), stride))
                steps(_UNROLLED)
        with f.for_range(unrolled, blocks.words):
            steps(1)
        for is_first in f.if_else(blocks.is_first):
            for r, variables in enumerate(sums):
                for v, variable in enumerate(variables):
                    address, total = (
                        f.offset(corner, r * blocks.stride + v * form.width, form.sum),
                        variable.get(),
                    )
                    f.store(
                        total if is_first else f.binary("fadd", total, f.load(zero.type, address)), address
                    )

    def _coming(self, f: Function, blocks: Blocks, panel: Value, row: Value) -> tuple[Variable, Value, Value]:
        """A strip's micro-kernels share the fetching: all of them if the lines are dense, else the first few.

        Where there are enough of them, each takes one panel. Gives the strides of lines and of panels too.
        """
        ahead = blocks.b.ahead
        assert ahead
        turn, turns = (f.binary("udiv", rows, self.rows) for rows in (row, blocks.rows))
        are_many = f.compare("sge", turns, _UNROLLED * self.panels)
        panel = f.add(panel, f.select(are_many, f.binary("urem", turn, self.panels), 0))
        turn, turns = (f.select(are_many, f.binary("udiv", n, self.panels), n) for n in (turn, turns))
        turns = f.intrinsic("smax", turns, _UNROLLED)
        stride = f.select(
            f.compare("eq", ahead.line_stride, LINE_BYTES),
            f.binary("udiv", f.add(turns, _UNROLLED * LINE_BYTES - 1), turns),
            f.select(f.compare("slt", turn, _UNROLLED), ahead.line_stride, 0),
        )
        skipped = f.mul(f.mul(turn, f.binary("udiv", blocks.words, _UNROLLED)), stride)
        start = f.offset(ahead.start, f.add(f.mul(panel, ahead.panel_stride), skipped))
        return f.variable(PTR, start), stride, f.select(f.not_(are_many), ahead.panel_stride, 0)

    def _step(
        self, f: Function, sums: list[list[Variable]], left: Sequence[Value], lines: Sequence[Value]
    ) -> None:
        form = self._form
        right = [
            f.load(form.vector, f.offset(line, n))
            for line in lines
            for n in range(0, LINE_BYTES, form.unit.bits // 8)
        ]
        for variables, address in zip(sums, left, strict=True):
            factor = f.splat(f.load(form.word, address), form.width)
            totals = [self._add(f, v.get(), factor, other) for v, other in zip(variables, right, strict=True)]
            # LLVM would otherwise load far ahead, and spill the sums to make room.
            for variable, total in zip(
                variables, tied(f, totals, form.unit.register_class, in_order=True), strict=True
            ):
                variable.set(total)

    def _add(self, f: Function, total: Value, a: Value, b: Value) -> Value:
        if self._form.pair == 1:
            return f.intrinsic("fmuladd", a, b, total)
        pairs = (f.cast("bitcast", each, vector(BF16, 2 * self._form.width)) for each in (b, a))
        return f.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)
