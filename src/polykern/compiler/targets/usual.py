"""Makes the copy of a kernel that runs where things come out the usual way, as between a row's edges."""

from __future__ import annotations

from collections.abc import Mapping

from polykern.compiler import ir
from polykern.compiler.analysis.demand import demanded_bits
from polykern.compiler.ir.idioms import without_constants
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.remove_dead import Pruner


def usually(kernel: ir.Kernel, usual: Mapping[ir.Value, ir.Value]) -> ir.Kernel:
    """With each of these values replaced by what it is mapped to."""
    kernel = _Usually(usual).rewrite(kernel)
    return Pruner(demanded_bits(kernel)).rewrite(kernel)


class _Usually(Rewriter):
    def __init__(self, usual: Mapping[ir.Value, ir.Value]) -> None:
        super().__init__()
        self._usual = usual

    def leaf(self, old: ir.Value) -> ir.Value:
        return self._usual.get(old, old)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old in self._usual:
            return self.value(self._usual[old])
        if old.op in ACCESSES and args[0].type is ir.I32:  # A clamp may have hidden a constant.
            args = (self.builder.binary("add", *without_constants(self.builder, args[0])), *args[1:])
        return super().instruction(old, args)
