"""A gang's atomic operations: one lane at a time, or one for all lanes where they update the same element."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, repeat

from polykern.compiler import ir
from polykern.compiler.ir.operations import COMBINING
from polykern.compiler.targets.llvm import atomics, operations
from polykern.compiler.targets.llvm.vectors import Vectors, Wide
from polykern.native.builder import FALSE, Operand, Value

Atomic = Callable[[Value, Sequence[Value]], Value]
"""Emits the operation for one work-item, given its offset and operands."""


def one_by_one(
    vectors: Vectors,
    access: ir.Value,
    atomic: Atomic,
    arguments: Sequence[Wide | Value],
    *,
    is_cheap: bool,
    is_used: bool,
) -> Wide:
    """If it `is_cheap`, a loop over them would double its cost."""
    f = vectors.f
    type = operations.type_of(access.type)
    results = vectors.allocate(type)

    def run(lane: Operand, offset: Value, *operands: Value) -> None:
        old = atomic(offset, operands)
        if is_used:
            f.store(old, f.offset(results, lane, type))

    def apart(*more: Wide) -> Iterator[tuple[Value, ...]]:
        columns = [repeat(a) if isinstance(a, Value) else vectors.scalars(a) for a in (*more, *arguments)]
        return islice(zip(*columns, strict=False), vectors.gang.lanes)

    if vectors.unit.is_simulated:
        for lane, (is_running, *own) in enumerate(apart(vectors.mask)):
            with f.if_(is_running):
                run(lane, *own)
    else:
        for is_full in f.if_else(vectors.is_full if is_cheap else FALSE):
            if not is_full:
                readers = [a if isinstance(a, Value) else vectors.spill(a) for a in arguments]
                with vectors.each_running_lane() as running:
                    run(running, *(r if isinstance(r, Value) else r(running) for r in readers))
            else:
                for lane, scalars in enumerate(apart()):
                    run(lane, *scalars)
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
