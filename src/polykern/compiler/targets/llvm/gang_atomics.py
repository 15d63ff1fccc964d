"""A gang's atomic operations: one lane at a time, or one for all lanes where they update the same element."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polykern.compiler import ir
from polykern.compiler.ir.operations import COMBINING
from polykern.compiler.targets.llvm import atomics, operations
from polykern.compiler.targets.llvm.vectors import Vectors, Wide
from polykern.native.builder import FALSE, I32, Operand, Value, constant

Atomic = Callable[[Value, Sequence[Value]], Value]
"""Emits the operation for one work-item, given its offset and operands."""


def one_by_one(
    vectors: Vectors,
    access: ir.Value,
    atomic: Atomic,
    readers: Sequence[Callable[[Operand], Value]],
    *,
    is_cheap: bool,
    is_used: bool,
) -> Wide:
    """`readers` give each operand's lanes. If it `is_cheap`, a loop over them would double its cost."""
    f = vectors.f
    type = operations.type_of(access.type)
    results = vectors.allocate(type)

    def run(lane: Operand) -> None:
        offset, *operands = (read(lane) for read in readers)
        old = atomic(offset, operands)
        if is_used:
            f.store(old, f.offset(results, lane, type))

    if vectors.unit.is_simulated:
        for lane, is_running in enumerate(vectors.scalars(vectors.mask)):
            with f.if_(is_running):
                run(constant(I32, lane))
    else:
        for is_full in f.if_else(vectors.is_full if is_cheap else FALSE):
            if not is_full:
                with vectors.each_running_lane() as running:
                    run(running)
            else:
                for lane in range(vectors.gang.lanes):
                    run(lane)
    # The lanes that are off hold whatever was there, which must at least be a definite value.
    return [f.emit(piece.type, f"freeze {piece}") for piece in vectors.load(results, type)] if is_used else []


def together(vectors: Vectors, access: ir.Value, atomic: Callable[[Value], Value], operands: Wide) -> Wide:
    """Each lane gets what it would have if the lanes had taken turns."""
    f, op, type = vectors.f, COMBINING[access.op], access.type
    operands = vectors.select(vectors.mask, operands, vectors.splat(atomics.neutral(op, type)))
    old = atomic(atomics.combine_lanes(f, op, type, operands))
    results = []
    for piece in operands:
        width = piece.type.lanes
        nothing = atomics.neutral(op, type, width)

        def shifted(value: Value, distance: int, nothing: Value = nothing, width: int = width) -> Value:
            return f.shuffle(nothing, range(width - distance, 2 * width - distance), value)

        for bit in range((width - 1).bit_length()):
            piece = atomics.combine(f, op, type, shifted(piece, 1 << bit), piece)
        results.append(atomics.combine(f, op, type, f.splat(old, width), shifted(piece, 1)))
        old = atomics.combine(f, op, type, old, f.extract(piece, width - 1))
    return results
