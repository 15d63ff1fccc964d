"""Copies a block of a product's operand into the words and the order that micro-kernels read."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polykern.compiler.ir.tiles import Encoding
from polykern.compiler.targets.cpu_product.blocks import LINE_BYTES, Ahead, Form
from polykern.compiler.targets.llvm.gang_memory import SHUFFLED_BITS
from polykern.compiler.targets.llvm.machine import stored_type
from polykern.compiler.targets.llvm.transposing import transposed
from polykern.compiler.targets.llvm.vectors import joined
from polykern.compiler.tiling.storage import ONE, Matrix
from polykern.language.tiles import panel_shape
from polykern.native.builder import F16, F32, I32, I64, Function, Value, constant, vector

Address = Callable[[Value, Value], Value]
"""Of the word at an outer position and a depth, which counts words."""


class Source:
    """An operand at run time. `start` and `count` are those of the block at hand."""

    def __init__(
        self, f: Function, form: Form, matrix: Matrix, base: Value, operands: Sequence[Value]
    ) -> None:
        self.f, self._form, self.matrix = f, form, matrix
        self._element, self.size = stored_type(matrix.buffer.type), matrix.buffer.type.bytes
        self.limit, offset, self._batch_stride, *strides, self.first = operands
        self.outer_stride, self.depth_stride = (
            constant(I64, own.data) if own.op == "constant" else given
            for own, given in zip((matrix.outer_stride, matrix.depth_stride), strides, strict=True)
        )
        self._base = f.offset(base, offset, self._element)
        self.is_in_form = form.pair > 1 or self._element == form.word

    def move_to(self, batch: Value, depth: Value, count: Value) -> None:
        self._matrix = self.f.offset(self._base, self.f.mul(batch, self._batch_stride), self._element)
        self._depth, self.count = depth, count
        self.start = self._address(constant(I64, 0), constant(I64, 0))

    def _address(self, outer: Value, depth: Value) -> Value:
        f = self.f
        outer, depth = f.add(self.first, outer), f.add(self._depth, depth)
        if not self.matrix.is_in_panels:
            offset = f.add(f.mul(outer, self.outer_stride), f.mul(depth, self.depth_stride))
            return f.offset(self._matrix, offset, self._element)
        columns, rows = panel_shape(self.size)
        panel = f.mul(f.binary("udiv", outer, columns), self.outer_stride)
        line = f.add(f.mul(f.binary("udiv", depth, rows), columns), f.and_(outer, columns - 1))
        return f.offset(
            self._matrix, f.add(panel, f.add(f.mul(line, rows), f.and_(depth, rows - 1))), self._element
        )

    def panel_strides(self) -> tuple[Value, Value]:
        """From one panel to the next and from one line to the next, in bytes, where it lies."""
        f = self.f
        if self.matrix.is_in_panels:
            return f.mul(self.outer_stride, self.size), constant(I64, LINE_BYTES)
        return f.mul(self.outer_stride, self.size * self._form.line), f.mul(
            self.depth_stride, self.size * self._form.pair
        )

    def ahead(self, is_last: Value, strip: int) -> Ahead:
        """Of panels that stay, the next strip of so many. Otherwise the next block; or after the last, what
        lies behind a small matrix, which is likely to be the next work-item's."""
        f, zero, line = self.f, constant(I64, 0), constant(I64, LINE_BYTES)
        start, (panel_stride, line_stride) = self._address(zero, self.count), self.panel_strides()
        if self.matrix.is_in_panels and self.is_in_form:
            return Ahead(f.offset(self.start, f.mul(panel_stride, strip)), panel_stride, line_stride)
        if not self.matrix.runs_along_depth:
            is_idle = f.and_(is_last, f.compare("ne", self._depth, 0))
            return Ahead(start, panel_stride, f.select(is_idle, zero, line_stride))
        is_only = f.and_(is_last, f.compare("eq", self._depth, 0))
        rows = f.select(is_last, zero, f.mul(self.outer_stride, self.size))
        behind = self._address(self.limit, zero), panel_stride, line
        return Ahead(*(f.select(is_only, *pair) for pair in zip(behind, (start, line, rows), strict=True)))

    # Reading words

    def _words(self, elements: Value) -> Value:
        f, word = self.f, elements.type.of(self._form.word)
        if self.matrix.encoding is Encoding.FLOAT16:
            elements = f.cast("bitcast", elements, word.of(F16))
        elif self.matrix.encoding is Encoding.BFLOAT16:
            elements = f.cast(
                "bitcast", f.binary("shl", f.resize(elements, I32, signed=False), 16), word.of(F32)
            )
        return f.cast("fpext", elements, word)

    def _paired(self, low: Value, high: Value) -> Value:
        low, high = (self.f.resize(half, I32, signed=False) for half in (low, high))
        return self.f.or_(low, self.f.binary("shl", high, 16))

    def _along_depth(self, outer: Value, word: Value, lanes: int) -> Value:
        f, pair = self.f, self._form.pair
        elements = f.load(vector(self._element, lanes * pair), self._address(outer, f.mul(word, pair)))
        return f.cast("bitcast", elements, vector(I32, lanes)) if pair > 1 else self._words(elements)

    def _along_outer(self, outer: Value, word: Value, lanes: int) -> Value:
        f, pair, rows = self.f, self._form.pair, panel_shape(self.size)[1] if self.matrix.is_in_panels else 1

        def elements(depth: Value) -> Value:
            if rows == 1:
                return f.load(vector(self._element, lanes), self._address(outer, depth))
            both = f.load(vector(I32, lanes), self._address(outer, f.and_(depth, -2)), align=2)
            shift = f.splat(f.resize(f.mul(f.and_(depth, 1), 16), I32, signed=False), lanes)
            return f.resize(f.binary("lshr", both, shift), self._element, signed=False)

        parts = [elements(f.add(f.mul(word, pair), n)) for n in range(pair)]
        return self._paired(*parts) if pair > 1 else self._words(parts[0])

    def _one(self, outer: Value, word: Value) -> Value:
        """Zero outside the block."""
        f, pair, parts = self.f, self._form.pair, []
        for n in range(pair):
            depth, element = f.add(f.mul(word, pair), n), f.variable(self._element, 0)
            with f.if_(f.and_(f.compare("slt", outer, self.limit), f.compare("slt", depth, self.count))):
                element.set(f.load(self._element, self._address(outer, depth)))
            parts.append(element.get())
        return self._paired(*parts) if pair > 1 else self._words(parts[0])

    # Packing

    def pack_rows(self, room: Value, stride: int, rows: Value, words: Value) -> None:
        f = self.f

        def address(outer: Value, word: Value) -> Value:
            return f.offset(f.offset(room, f.mul(outer, stride)), word, self._form.word)

        self._pack(address, rows, words, is_along_depth=True)

    def pack_panels(self, room: Value, stride: Value, words: Value) -> None:
        f, line = self.f, self._form.line

        def address(outer: Value, word: Value) -> Value:
            panel = f.offset(room, f.mul(f.binary("udiv", outer, line), stride))
            return f.offset(panel, f.add(f.mul(word, line), f.and_(outer, line - 1)), self._form.word)

        self._pack(address, f.and_(f.add(self.limit, line - 1), -line), words, is_along_depth=False)

    def _pack(self, address: Address, outers: Value, words: Value, *, is_along_depth: bool) -> None:
        """Vectors move all that they can, and the rest goes word by word, with zeros for what is missing."""
        f, zero = self.f, constant(I64, 0)
        done = self._move_vectors(address, is_along_depth) or (zero, zero)
        with f.for_range(f.select(f.compare("eq", done[1], words), done[0], 0), outers) as outer:
            first = f.select(f.compare("slt", outer, done[0]), done[1], 0)
            with f.for_range(first, words) as word:
                f.store(self._one(outer, word), address(outer, word))

    def _move_vectors(self, address: Address, is_along_depth: bool) -> tuple[Value, Value] | None:
        """Gives the outer positions and the words that it has moved."""
        f, form, matrix = self.f, self._form, self.matrix
        reads_along_depth = matrix.depth_stride is ONE
        if not (reads_along_depth or matrix.outer_stride is ONE or matrix.is_in_panels):
            return None
        outers, words = self.limit, f.binary("udiv", self.count, form.pair)
        if matrix.is_in_panels:
            outers = f.select(f.compare("eq", f.and_(self.first, form.line - 1), 0), outers, 0)

        # Here a position is a line of the source, and a place along it.
        def read(line: Value, place: Value, lanes: int) -> Value:
            return (
                self._along_depth(line, place, lanes)
                if reads_along_depth
                else self._along_outer(place, line, lanes)
            )

        def target(line: Value, place: Value) -> Value:
            return address(line, place) if reads_along_depth else address(place, line)

        lines, length = (outers, words) if reads_along_depth else (words, outers)
        if reads_along_depth == is_along_depth:
            length = f.and_(length, -form.line)
            with f.for_range(0, lines) as line, f.for_range(0, length, form.line) as place:
                start = target(line, place)
                for n in range(0, form.line, form.width):
                    f.store(read(line, f.add(place, n), form.width), f.offset(start, n, form.word))
        else:
            side = SHUFFLED_BITS // form.word.bits
            lines, length = f.and_(lines, -form.width), f.and_(length, -side)
            with f.for_range(0, lines, form.width) as line, f.for_range(0, length, side) as place:
                parts = [read(f.add(line, n), place, side) for n in range(form.width)]
                for n, turned in enumerate(transposed(f, [joined(f, parts[n::side]) for n in range(side)])):
                    f.store(turned, target(line, f.add(place, n)))
        return (lines, length) if reads_along_depth else (length, lines)
