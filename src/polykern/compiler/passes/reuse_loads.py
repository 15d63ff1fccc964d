"""Loads an element of an input once, though stores to other arrays lie between its uses.

A GPU's compiler sees to that itself. A gang may have gathered the element lane by lane.
"""

from __future__ import annotations

from collections import Counter

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing, unchanging
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def reuse_loads(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    if not settings.runs_gangs or kernel.is_team:
        return kernel
    loads = Counter((value.data, value.args) for value in ir.instructions(kernel.body) if value.op == "load")
    repeated = (buffer for (buffer, _), count in loads.items() if count > 1)
    inputs = unchanging(repeated, kernel, Aliasing(settings.assumptions))
    return Rewriter(ir.Builder(inputs)).rewrite(kernel) if inputs else kernel
