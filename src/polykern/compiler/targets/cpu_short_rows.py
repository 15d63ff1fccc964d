"""Narrows a CPU's gang for a launch of many rows that are too short for it."""

from __future__ import annotations

from polykern.compiler.guards import Assumptions, all_of, at_least_zero, between
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.targets.cpu_bodies import Bodies
from polykern.compiler.targets.llvm.gang_memory import SHUFFLED_BITS
from polykern.compiler.targets.llvm.vectors import Gang, VectorUnit
from polykern.spec import Word

_FEWEST_ROWS = 512  # A smaller launch is not worth a variant of its own.


def for_short_rows(
    gang: Gang, bodies: Bodies, unit: VectorUnit, assumptions: Assumptions, *, steps_back: bool
) -> Gang:
    """One that fits between a row's edges, if it `steps_back`; otherwise the least that covers the row."""
    kernel = bodies.general.kernel
    *heights, width = (Word.GLOBAL_SIZE + dimension for dimension in kernel.dimensions)
    goes_by_vectors = bodies.usual and not steps_back  # where no whole gang fits
    if kernel.local_size or not heights or goes_by_vectors:
        return gang
    are_many = at_least_zero([(1, tuple(heights)), (-_FEWEST_ROWS, ())])
    # Two narrow vectors take longer than one that is masked, in a loop or with registers for masks.
    may_split_vectors = steps_back and not (has_loops(kernel.body) or unit.mask_registers)
    while gang.pieces > 1 or (may_split_vectors and gang.width * gang.element_bits > SHUFFLED_BITS):
        edges = gang.width + 1 if bodies.edges else 0  # a vector at the start, and an element at the end
        longest = gang.lanes + edges - 1 if steps_back else gang.lanes // 2
        if not assumptions.finds(all_of([between(width, 1, longest), are_many])):
            break
        pieces = -(-gang.pieces // 2)
        gang = gang._replace(pieces=pieces, width=gang.width if gang.pieces > 1 else gang.width // 2)
    return gang
