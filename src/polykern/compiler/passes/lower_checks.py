"""Makes the overflow checks that are left into plain `check` instructions."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.ir.operations import WRAPPING
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def lower_checks(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Lowering().rewrite_if(kernel, "checked", *WRAPPING)


class _Lowering(Rewriter):
    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder = self.builder
        if old.op == "checked":
            builder.emit("check", ir.VOID, args[1:], old.data)
            return args[0]
        if old.op not in WRAPPING:
            return super().instruction(old, args)
        op, (first, second) = WRAPPING[old.op], args
        result = builder.binary(op, first, second)
        if old.data:
            builder.emit("check", ir.VOID, (self._fits(op, first, second, result),), old.data)
        return result

    def _fits(self, op: str, first: ir.Value, second: ir.Value, result: ir.Value) -> ir.Value:
        builder = self.builder
        if op != "mul" and second.op == "constant":
            change = second.data if op == "add" else -second.data
            end = first.type.high if change > 0 else first.type.low
            return builder.compare("le" if change > 0 else "ge", first, end - change)
        if op != "mul":  # the result lies on the side of the first operand that the second one's sign says
            went_down = builder.compare("lt", result, first)
            return builder.compare("eq", went_down, builder.compare("lt" if op == "add" else "gt", second, 0))
        if second.op == "constant" and second.data > 0:
            low, high = -(-first.type.low // second.data), first.type.high // second.data
            return builder.and_(builder.compare("ge", first, low), builder.compare("le", first, high))
        return builder.not_(builder.emit("mul_overflows", ir.BOOL, (first, second)))
