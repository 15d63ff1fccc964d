"""Keeps a CPU's lanes busy in a launch whose last dimension is short, as a pixel's channels are.

Gangs lie along the dimension before it, and each lane runs the work-items of one row in turn.
"""

from __future__ import annotations

from itertools import count

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP
from polykern.compiler.guards import all_of, at_least_zero, between
from polykern.compiler.ir.operations import TILE_OPERATIONS
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings
from polykern.compiler.plan import FoldedSite, Site
from polykern.spec import Word

_MOST_STATEMENTS = 1600  # of all the copies, ahead of the proofs that remove most
_SHORTEST_COLUMN, _FEWEST_ROWS = 8, 1024  # A smaller launch is not worth a variant of its own.


def fold_short_rows(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    ops = {value.op for value in ir.instructions(kernel.body)}
    if not settings.writes_own_loops or kernel.rank == 1 or kernel.local_size or ops & TILE_OPERATIONS:
        return kernel
    *outer, last = range(kernel.rank)
    *heights, width = (Word.GLOBAL_SIZE + dimension for dimension in range(kernel.rank))
    is_long = [(1, (heights[-1],)), (-_SHORTEST_COLUMN, ())], [(1, tuple(heights)), (-_FEWEST_ROWS, ())]
    wish = settings.assumptions.wish
    if not wish(all_of([between(width, 1, LONGEST_SHUFFLED_STEP), *map(at_least_zero, is_long)])):
        return kernel
    if "allocate" in ops or sum(1 for _ in ir.walk(kernel.body)) * LONGEST_SHUFFLED_STEP > _MOST_STATEMENTS:
        return kernel._replace(order=(*outer[:-1], last, outer[-1]))
    length, builder = next(n for n in count(1) if wish(between(width, n, n))), ir.Builder()
    for last_id in range(length):
        _Item(builder, last, last_id, length).block(kernel.body)
        if builder.terminated:
            break
    return kernel._replace(body=builder.block, order=tuple(outer))


class _Item(Rewriter):
    """Copies the kernel for one place in the row."""

    def __init__(self, builder: ir.Builder, dimension: int, last_id: int, length: int) -> None:
        super().__init__(builder)
        self._last_id = last_id
        self._known = {("global_id", dimension): last_id, ("word", Word.GLOBAL_SIZE + dimension): length}

    def leaf(self, old: ir.Value) -> ir.Value:
        known = None if old.op == "constant" else self._known.get((old.op, old.data.number))
        return old if known is None else ir.constant(old.type, known)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        data = FoldedSite.of(old.data, self._last_id) if isinstance(old.data, Site) else old.data
        return self.builder.emit(old.op, old.type, args, data)
