"""Turns the trips of a loop along one row into the work-items of a kernel, which a gang can run."""

from __future__ import annotations

from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.demand import demanded_bits
from polykern.compiler.analysis.interleaving import Records
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.analysis.rows import RowWalk
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.idioms import identity
from polykern.compiler.ir.nodes import Leaf, leaf, operands_of
from polykern.compiler.ir.operations import RETRY
from polykern.compiler.ir.rewriter import InPlace
from polykern.compiler.ir.types import SIGNED
from polykern.compiler.targets.gang_width import Weighed, weigh
from polykern.compiler.targets.llvm.vectors import VectorUnit

LONGEST_RUN = 3 << 12  # trips between two polls; a multiple of the lanes of any gang


class RowKernel(NamedTuple):
    """The counter is its id. `given` has a uniform stand-in for each value from outside the loop, and
    `totals` an accumulator for each other parameter, which is only as wide as a run of trips needs."""

    kernel: ir.Kernel
    given: dict[ir.Value, ir.Value]
    totals: dict[ir.Value, ir.Buffer]
    lanes: Lanes
    records: Records

    @staticmethod
    def of(walk: RowWalk, outer: ir.Kernel) -> RowKernel:
        counted, copy = walk.counted, _Trip(builder := ir.Builder(), walk.counted.counter)
        used = (value for statement in ir.walk(counted.rest) for value in operands_of(statement))
        outside = (value for value in used if value not in counted.inside and value.op != "constant")
        given = {value: ir.Value("merge", value.type) for value in outside}
        copy.replacements = given | {total: identity(op, total.type) for total, op in walk.totals.items()}
        copy.replacements[counted.counter] = builder.cast(copy.id, counted.counter.type)
        copy.block(counted.rest)
        kernel, totals = outer._replace(rank=1, order=(), body=builder.block), {}
        for total, following in zip(counted.loop.parameters, counted.loop.following, strict=True):
            if op := walk.totals.get(total):
                part = copy.value(following)
                if op == "add":
                    low, high = (end * LONGEST_RUN for end in Ranges(kernel).of(part))
                    narrower = (SIGNED[bits] for bits in (16, 32) if bits < part.type.bits)
                    part = _cast(builder, part, next((t for t in narrower if t.holds(low, high)), part.type))
                totals[total] = ir.Buffer("total", part.type, space="accumulator")
                builder.emit("accumulate", ir.VOID, (part,), (totals[total], op))
        live = demanded_bits(kernel)
        body = [s for s in kernel.body if not isinstance(s, ir.Value) or s in live]
        lanes = Lanes(kernel := kernel._replace(body=body))
        apart = Aliasing(Assumptions([None] * kernel.words))  # or the trips could not run side by side
        return RowKernel(kernel, given, totals, lanes, Records.of(kernel, lanes, apart))

    def weighed(self, unit: VectorUnit) -> Weighed:
        return weigh(
            self.kernel, self.lanes, unit, self.records.contiguous(self.lanes), self.records.sharing()
        )


class _Trip(InPlace):
    """A check that fails gives the trips back to the loop as written, which reports the fault."""

    def __init__(self, builder: ir.Builder, counter: ir.Value) -> None:
        super().__init__(builder)
        self._counter = counter
        self.id = leaf("global_id", ir.I64, Leaf(0, ir.I64.low, ir.I64.high))  # A counter may be negative.

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op == "check":
            return self.builder.emit("check", ir.VOID, args[:1], RETRY)
        is_id = old.op == "cast" and old.type is ir.I64 and old.args[0] is self._counter
        return self.id if is_id else super().instruction(old, args)


def _cast(builder: ir.Builder, value: ir.Value, type: ir.Type) -> ir.Value:
    if value.op == "select":
        return builder.select(value.args[0], *(_cast(builder, arm, type) for arm in value.args[1:]))
    return builder.cast(value, type)
