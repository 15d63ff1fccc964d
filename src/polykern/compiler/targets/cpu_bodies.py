"""The copies of a kernel's body that a CPU image holds, with what gangs need to know of each."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.counted_loops import counted
from polykern.compiler.analysis.interior import Edge, Interior
from polykern.compiler.analysis.interleaving import Records
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.restarting import may_run_twice, retries_safely
from polykern.compiler.analysis.rows import RowWalk, row_walks
from polykern.compiler.analysis.speculation import split_shared
from polykern.compiler.ir import places
from polykern.compiler.ir.nodes import operands_of
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.targets.llvm.gang_butterflies import is_butterfly
from polykern.compiler.targets.llvm.vectors import VectorUnit
from polykern.compiler.targets.usual import usually

_LONGEST_COPY = 600  # instructions


class Body(NamedTuple):
    """A kernel's code with what gangs need to know of it. `shared` runs once, ahead of all units."""

    kernel: ir.Kernel
    shared: ir.Block
    lanes: Lanes
    walks: Mapping[ir.Loop, RowWalk]
    records: Records

    @staticmethod
    def of(kernel: ir.Kernel, aliasing: Aliasing) -> Body:
        lanes = Lanes(kernel)
        shared, rest = split_shared(kernel.body, partial(lanes.is_same_everywhere, in_group=False))
        walks = row_walks(kernel, lanes, aliasing)
        walking = {access for walk in walks.values() for access in walk.along}
        return Body(
            kernel._replace(body=rest), shared, lanes, walks, Records.of(kernel, lanes, aliasing, walking)
        )


class Bodies(NamedTuple):
    """`usual` runs whole gangs for which all the `edges` and hopes hold, and `general` the rest, a vector at
    a time."""

    general: Body
    usual: Body | None = None
    edges: tuple[Edge, ...] = ()

    @staticmethod
    def of(kernel: ir.Kernel, aliasing: Aliasing) -> Bodies:
        if _hopes(kernel):
            kernel, hopeful = (usually(kernel, {places.is_hopeful(): truth}) for truth in (ir.FALSE, ir.TRUE))
            hopeful, edges = _between_edges(hopeful, Lanes(hopeful))
            if retries_safely(hopeful, aliasing):
                return Bodies(Body.of(kernel, aliasing), Body.of(hopeful, aliasing), edges)
        general = Body.of(kernel, aliasing)
        if kernel.local_size or sum(1 for _ in ir.walk(kernel.body)) > _LONGEST_COPY:
            return Bodies(general)
        usual, edges = _between_edges(kernel, general.lanes)
        if edges:
            return Bodies(general, Body.of(usual, aliasing), edges)
        return Bodies(general, general if _tests_its_mask_often(general) else None)

    def may_step_back(self, unit: VectorUnit, aliasing: Aliasing) -> bool:
        """Whether a row may end in a gang that overlaps the one before, which spares it the masks."""
        if not self.usual or len(self.general.kernel.dimensions) == 1:
            return False
        must_be_aligned = any(
            is_butterfly(value, body.lanes, body.kernel, unit)
            for body in (self.general, self.usual)
            for value in ir.instructions(body.kernel.body)
        )
        return not must_be_aligned and may_run_twice(self.general.kernel, aliasing)


def _between_edges(kernel: ir.Kernel, lanes: Lanes) -> tuple[ir.Kernel, tuple[Edge, ...]]:
    interior = Interior(kernel.body, lanes)
    return usually(kernel, interior.usual) if interior.edges else kernel, tuple(interior.edges)


def _hopes(kernel: ir.Kernel) -> bool:
    return any(places.is_hopeful() in operands_of(statement) for statement in ir.walk(kernel.body))


def _tests_its_mask_often(body: Body) -> bool:
    """Each access of a gang asks whether all lanes are on, which matters little beside a loop without any."""
    loops = [statement for statement in ir.walk(body.kernel.body) if isinstance(statement, ir.Loop)]
    inner = (
        value
        for loop in loops
        if loop not in body.walks and counted(loop)
        for value in ir.instructions(loop.body)
    )
    return not loops or any(value.op in ACCESSES and body.lanes.varies(value) for value in inner)
