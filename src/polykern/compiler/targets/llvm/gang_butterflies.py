"""Accesses at `id ^ distance`, as in sorting networks and Fourier transforms.

The lanes of one vector then have the elements of one aligned block, in another order.
"""

from __future__ import annotations

from collections.abc import Iterator

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.targets.llvm.gang_memory import Addresses, masked_access
from polykern.compiler.targets.llvm.vectors import Vectors, VectorUnit, Wide, permuted
from polykern.native.builder import I32, I64, VOID, Value, aligned, constant


def is_butterfly(access: ir.Value, lanes: Lanes, kernel: ir.Kernel, unit: VectorUnit) -> bool:
    """Whether a gang makes an access in this way."""
    is_plain = (
        access.op in ("load", "store") and access.data.space != "private" and access.data.type.bits >= 32
    )
    return is_plain and unit.permutes and kernel.is_modest and bool(lanes.butterfly(access.args[0]))


class Butterfly:
    """`first` is the gang's first id, a multiple of a vector's lanes. `length` is that of a buffer which is
    the thread's own, and a multiple of them too; with 0, masks keep other elements untouched."""

    def __init__(
        self, vectors: Vectors, at: Addresses, first: Value, distance: Value | int, length: int
    ) -> None:
        self._vectors, self._f, self._at, self._length = vectors, vectors.f, at, length
        self._first, self._known = first, distance if isinstance(distance, int) else None
        self._distance = constant(I32, distance) if isinstance(distance, int) else distance
        self._type = vectors.type(at.element)

    def _blocks(self) -> Iterator[Value]:
        f, width = self._f, self._vectors.gang.width
        far = f.resize(f.and_(self._distance, -width), I64, signed=True)
        for piece in range(self._vectors.gang.pieces):
            start = f.binary("xor", f.add(self._first, piece * width), far)
            if self._length:  # No lane is on for a block that lies outside.
                start = f.intrinsic("umin", start, constant(I64, self._length - width))
            yield f.offset(self._at.base, start, self._at.element)

    def _exchanged(self, values: Value) -> Value:
        f, vectors, width = self._f, self._vectors, self._vectors.gang.width
        if self._known is not None:
            return f.shuffle(values, [lane ^ self._known % width for lane in range(width)])
        near = f.splat(f.and_(self._distance, width - 1), width)
        return permuted(f, values, f.binary("xor", vectors.numbers(I32)[0], near))

    def _masks(self) -> Wide:
        f, vectors = self._f, self._vectors
        whole = vectors.type(I32 if self._at.element.bits <= 32 else I64)
        wide = (f.resize(piece, whole.element, signed=True) for piece in vectors.mask)
        return [f.compare("slt", self._exchanged(piece), 0) for piece in wide]

    def load(self) -> Wide:
        f, type = self._f, self._type
        if self._length:
            return [self._exchanged(f.load(type, block)) for block in self._blocks()]
        pairs = zip(self._blocks(), self._masks(), strict=True)
        name, zeros = masked_access("load", self._vectors, self._at), constant(type, 0)
        return [
            self._exchanged(f.call(name, type, aligned(b, type.element), mask, zeros)) for b, mask in pairs
        ]

    def store(self, values: Wide) -> None:
        f, type = self._f, self._type
        for block, mask, piece in zip(self._blocks(), self._masks(), values, strict=True):
            if self._length:
                f.store(self._vectors.blended(mask, self._exchanged(piece), f.load(type, block)), block)
            else:
                f.call(
                    masked_access("store", self._vectors, self._at),
                    VOID,
                    self._exchanged(piece),
                    aligned(block, type.element),
                    mask,
                )
