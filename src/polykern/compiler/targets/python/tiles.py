"""Lowers the tiles of one operation to plain loops, which one work-item runs."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions
from polykern.compiler.passes.lower_tiles import Lowering
from polykern.compiler.targets.python.emitter import Emitter
from polykern.compiler.tiling.threads import Alone


class _Private(Alone):
    shared_space = "private"


def without_tiles(code: ir.Kernel, emitter: Emitter) -> ir.Kernel:
    lowering = Lowering(code, Assumptions(None), _Private)
    body = lowering.rewrite(code).body
    emitter.lines_for = {lowering.value(old): line for old, line in emitter.lines_for.items()}
    values = list(ir.instructions(body))
    made = {value.data for value in values if value.op == "allocate"}
    used = dict.fromkeys(v.data for v in values if v.op in ("load", "store") and v.data.space == "private")
    return code._replace(body=[*(ir.Value("allocate", ir.VOID, (), b) for b in used if b not in made), *body])
