"""Fuses `a * b + c`. Doing it here, and not in LLVM, rounds alike on every target and in every lane."""

from __future__ import annotations

from collections import Counter

from polykern.compiler import ir
from polykern.compiler.ir.nodes import operands_of
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def fuse_products(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Fusion(kernel).rewrite(kernel)


class _Fusion(Rewriter):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__()
        self._uses = Counter(value for statement in ir.walk(kernel.body) for value in operands_of(statement))

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        products = [n for n, arg in enumerate(args) if arg.op == "mul" and arg.data is True]
        if old.op not in ("add", "sub") or old.data is not True or not products or args[0] is args[1]:
            return super().instruction(old, args)
        # The product with the fewest other uses is the likeliest to go away.
        chosen = min(reversed(products), key=lambda n: self._uses[old.args[n]])
        (first, second), addend = args[chosen].args, args[1 - chosen]
        if old.op == "sub":
            if chosen:
                first = self.builder.unary("neg", first)
            else:
                addend = self.builder.unary("neg", addend)
        return self.builder.emit("fma", old.type, (first, second, addend))
