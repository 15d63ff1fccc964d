"""What a micro-kernel is given."""

from __future__ import annotations

from typing import NamedTuple

from polykern.compiler.targets.llvm.vectors import VectorUnit
from polykern.language.tiles import PANEL_BYTES
from polykern.native.builder import I32, VOID, Function, Type, Value, constant, vector

LINE_BYTES = PANEL_BYTES


class Form(NamedTuple):
    """Micro-kernels read *words*: each a float of the sums' type, or a `pair` of bfloat16 in depth."""

    word: Type
    sum: Type
    pair: int
    unit: VectorUnit

    @property
    def line(self) -> int:
        """The words in a line of a panel."""
        return LINE_BYTES * 8 // self.word.bits

    @property
    def width(self) -> int:
        return self.unit.bits // self.word.bits

    @property
    def vector(self) -> Type:
        return vector(self.word, self.width)


class Ahead(NamedTuple):
    """The lines of the right operand that will be needed next, which a strip's micro-kernels fetch.

    Those for panel `p` are at `start + p * panel_stride + n * line_stride`.
    """

    start: Value
    panel_stride: Value
    line_stride: Value


class Block(NamedTuple):
    """The left operand's rows, or the right one's panels, are `stride` bytes apart."""

    start: Value
    stride: Value
    line_stride: Value | None = None
    ahead: Ahead | None = None


class Blocks(NamedTuple):
    """The product of `rows` by `words` and `words` by `panels` is added to the sums, or is their first."""

    a: Block
    b: Block
    rows: Value
    panels: Value
    words: Value
    sums: Value
    stride: int  # of the sums, in elements
    is_first: Value

    def strip(self, f: Function, first: Value, count: int) -> list[Value]:
        """Where some panels start. The last stands in for those that are missing."""
        numbers = (f.intrinsic("smin", f.add(first, n), f.sub(self.panels, 1)) for n in range(count))
        return [f.offset(self.b.start, f.mul(number, self.b.stride)) for number in numbers]


def prefetch(f: Function, address: Value, *, first_cache: bool = False) -> None:
    """To read; by default into the second cache."""
    f.call("llvm.prefetch.p0", VOID, address, *(constant(I32, number) for number in (0, 2 + first_cache, 1)))
