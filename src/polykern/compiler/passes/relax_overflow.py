"""Lets Python ints wrap where only their low bits are used, as in `(h * k) & 0xFFFFFFFF`.

It runs before anything is assumed of the launch, so that every variant raises in the same places.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.demand import EXACT, demanded_bits
from polykern.compiler.ir.operations import WRAPPING
from polykern.compiler.passes.remove_dead import Pruner
from polykern.compiler.passes.settings import Settings


def relax_overflow(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return kernel if kernel.is_relaxed else Relaxer(kernel).rewrite(kernel)


class Relaxer(Pruner):
    def __init__(self, kernel: ir.Kernel) -> None:
        self._demand = demanded_bits(kernel, past_checks=True)
        super().__init__(self._demand)

    def value(self, old: ir.Value) -> ir.Value:
        """Only the condition and the message of a check that is dropped can be missing."""
        return super().value(old) if old in self._demand or not old.serial else ir.FALSE

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if self._demand[old] < EXACT:
            if old.op == "checked":
                return args[0]
            if old.op in WRAPPING:
                return self.builder.binary(WRAPPING[old.op], *args)
        return self.copy(old, args)

    def copy(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        """Of an instruction that stays as it is."""
        return super().instruction(old, args)
