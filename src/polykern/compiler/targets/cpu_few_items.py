"""Narrows the gangs of a launch with few, long work-items, which would leave cores and lanes idle."""

from __future__ import annotations

from typing import TYPE_CHECKING

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import stepping
from polykern.compiler.guards import Assumptions, Condition, Term, all_of, any_of, at_least_zero
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.targets.gang_width import is_scattered
from polykern.compiler.targets.llvm.vectors import Gang
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.targets.cpu_entry import Body

_HANDFUL, _FEW = 16, 512  # work-items
_LONG = 256  # trips, or elements of an array for each work-item


def for_few_items(gang: Gang, body: Body, assumptions: Assumptions) -> Gang:
    """A gang's cost for lanes that go their own ways in memory is the same however few of them run."""
    kernel = body.kernel
    loops = [statement for statement in ir.walk(kernel.body) if isinstance(statement, ir.Loop)]
    accesses = [v for loop in loops for v in ir.instructions(loop.body) if v.op in ACCESSES]
    if gang.lanes == 1 or kernel.local_size or not any(is_scattered(v, body.lanes) for v in accesses):
        return gang
    items = tuple(Word.GLOBAL_SIZE + dimension for dimension in range(kernel.rank))
    sizes: list[Term] = [(1, tuple(v.data.words.shape)) for v in accesses if v.data.words]
    is_long = any_of([*(at_least_zero([size, (-_LONG, items)]) for size in sizes), *map(_is_long, loops)])

    def has_at_most(count: int) -> bool:
        return assumptions.finds(all_of([at_least_zero([(count, ()), (-1, items)]), is_long]))

    inner = (body.walks.get(loop) for loop in loops if not has_loops(loop.body))
    needs_no_gang = all(walk and (walk.is_independent or walk.totals) for walk in inner)
    if has_at_most(_FEW if needs_no_gang else _HANDFUL):
        return Gang(1)
    return gang._replace(pieces=1) if gang.pieces > 1 and has_at_most(_FEW) else gang


def _is_long(loop: ir.Loop) -> Condition:
    """As far as a plain end shows."""
    stop = found.stop if (found := stepping(loop)) else ir.constant(ir.I64, 0)
    stop = stop.args[0] if stop.op == "cast" else stop
    if stop.op == "word" and stop.type is ir.I64:
        return at_least_zero([(1, (stop.data.number,)), (-_LONG, ())])
    return at_least_zero([(stop.data - _LONG if stop.op == "constant" else -1, ())])
