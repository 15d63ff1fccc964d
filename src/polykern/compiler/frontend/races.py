"""Refuses the race that can be proved: every work-item along a dimension updating one element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.variance import Variance
from polykern.compiler.ir.nodes import global_size, inputs_of_merges, insert_before
from polykern.compiler.plan import Site
from polykern.errors import CompileError, Location
from polykern.spec import FaultKind


def refuse_races(kernel: ir.Kernel, locations: Mapping[ir.Value, Location]) -> None:
    """An update that does not depend on the work-item is right in a launch of one, so the launch decides."""
    variance = Variance(kernel)
    inputs = inputs_of_merges(kernel.body)
    checks: dict[ir.Statement, ir.Block] = {}
    for store in ir.instructions(kernel.body):
        if store.op != "store":
            continue
        offset, value = store.args
        shared = [
            d for d in range(kernel.rank) if not (variance.of(offset) | variance.control[store]) >> d & 1
        ]
        if not shared or not _reads_back(store, inputs):
            continue
        message = (
            f"the work-items along dimension {shared[0]} all update the same element of {store.data.name}, which "
            "is a race: give each one its own element"
        )
        if any(variance.of(value) >> d & 1 for d in shared):
            raise CompileError(message, locations[store])
        builder = ir.Builder()
        for dimension in shared:
            alone = builder.compare("le", global_size(dimension), 1)
            builder.emit("check", ir.VOID, (alone,), Site(FaultKind.RACE, (message,), locations[store]))
        checks[store] = builder.block
    if checks:
        insert_before(kernel.body, checks)


def _reads_back(store: ir.Value, inputs: Mapping[ir.Value, Sequence[ir.Value]]) -> bool:
    """Whether what is stored is computed from the same element."""
    offset, value = store.args
    seen, pending = {value}, [value]
    while pending:
        value = pending.pop()
        if value.op == "load" and value.data is store.data and value.args[0] is offset:
            return True
        unseen = set(inputs.get(value, value.args)) - seen
        seen |= unseen
        pending += unseen
    return False
