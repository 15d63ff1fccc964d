"""Chooses the dimension along which a CPU's gangs lie: that in which most accesses are contiguous.

It is usually the last. It is the first for arrays in Fortran's order, or a kernel that indexes them so. Where
accesses disagree, as in a transposition, the launch is run in blocks that stay in the cache.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP, Lanes
from polykern.compiler.guards import at_least_zero
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.passes.settings import Settings
from polykern.spec import Word

_SHORTEST_ROW, _BLOCK = 16, (128, 128)  # work-items


def order_dimensions(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    dimensions = kernel.dimensions
    if not settings.writes_own_loops or len(dimensions) == 1 or kernel.local_size:
        return kernel
    accesses = [v for v in ir.instructions(kernel.body) if v.op in ACCESSES and v.data.words]

    def steps_along(dimension: int) -> list[int | None]:
        lanes = Lanes(kernel._replace(order=(dimension,)))
        return [lanes.step(access.args[0]) for access in accesses]

    *others, last = dimensions
    steps = {last: steps_along(last)}
    if all(map(_is_near, steps[last])):
        return kernel
    steps |= {dimension: steps_along(dimension) for dimension in others}

    def cost(dimension: int) -> int:
        pairs = zip(accesses, steps[dimension], strict=True)
        return sum(1 if access.op == "load" else 2 for access, step in pairs if not _is_near(step))

    def is_long(dimension: int) -> bool:
        size = (Word.GLOBAL_SIZE + dimension,)
        return settings.assumptions.wish(at_least_zero([(1, size), (-_SHORTEST_ROW, ())]))

    def served_by(dimension: int) -> list[ir.Buffer]:
        """Of the gangs' scattered accesses, those that go on to neighbouring elements along a dimension."""
        triples = zip(accesses, steps[inner], steps[dimension], strict=True)
        return [access.data for access, own, step in triples if not _is_near(own) and step and _is_near(step)]

    best = min(steps, key=cost)
    inner = best if best != last and 1 in steps[best] and is_long(best) else last
    outer = [dimension for dimension in dimensions if dimension != inner][:: 1 if inner else -1]
    outer.sort(key=lambda dimension: len(served_by(dimension)))
    crossed = tuple(dict.fromkeys(served_by(outer[-1])))
    return kernel._replace(order=(*outer, inner), block=_BLOCK if crossed else None, crossed=crossed)


def _is_near(step: int | None) -> bool:
    return step is not None and abs(step) <= LONGEST_SHUFFLED_STEP
