"""Removes the instructions, and the results of scopes and loops, that nothing needs."""

from __future__ import annotations

from collections.abc import Container

from polykern.compiler import ir
from polykern.compiler.analysis.demand import demanded_bits
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def remove_dead(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return Pruner(demanded_bits(kernel)).rewrite(kernel)


class Pruner(Rewriter):
    """Copies only these values."""

    def __init__(self, live: Container[ir.Value]) -> None:
        super().__init__()
        self._live = live

    def keeps(self, old: ir.Value) -> bool:
        return old in self._live
