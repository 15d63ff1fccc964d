"""Removes the checks that ranges prove, or that a condition on the launch does; the rest stay as they are."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis import intervals
from polykern.compiler.analysis.aliasing import are_apart
from polykern.compiler.analysis.prover import Prover
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.guards import all_of
from polykern.compiler.ir.operations import ACCESSES, WRAPPING
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def prove_checks(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Proofs(kernel, settings).rewrite(kernel)


class _Proofs(Rewriter):
    def __init__(self, kernel: ir.Kernel, settings: Settings) -> None:
        super().__init__()
        self._ranges = Ranges(kernel)
        self._prover = Prover(kernel, self._ranges)
        self._wish = settings.assumptions.wish
        arrays = {v.data.words for v in ir.instructions(kernel.body) if v.op in ACCESSES and v.data.words}
        self._lengths = {length for words in arrays for length in words.shape}
        self._ending_at = {words.high: words for words in arrays}

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op in ("check", "checked") and self._passes(old, int(old.op == "checked")):
            return args[0]
        if old.type is ir.BOOL and old.op != "checked" and (known := self._ranges.of(old))[0] == known[1]:
            return ir.constant(ir.BOOL, known[0])
        if old.op == "or" and self._are_apart(old):
            return ir.TRUE
        if old.op in WRAPPING and old.data and self._cannot_overflow(old):
            return self.builder.emit(old.op, old.type, args)
        if old.op == "modulo" and old.type is ir.I64 and (wrapped := self._wrap_once(old, *args)):
            return wrapped
        if old.op in ("min", "max") and old.type.is_integer:
            first, second = self._ranges.operands[old]
            if first[1] <= second[0] or second[1] <= first[0]:
                return args[(first[1] <= second[0]) == (old.op == "max")]
        return super().instruction(old, args)

    def _passes(self, check: ir.Value, position: int) -> bool:
        if check in self._ranges.operands and self._ranges.operands[check][position][0]:
            return True
        return self._wish(self._prover.holds(check.args[position], check))

    def _are_apart(self, either: ir.Value) -> bool:
        """Whether this is the test that two arguments do not overlap, and the launch says so."""
        tests = [tuple(w.data.number for w in t.args if w.op == "word") for t in either.args if t.op == "le"]
        arrays = [self._ending_at[test[0]] for test in tests if test and test[0] in self._ending_at]
        if len(arrays) < 2 or tests != [(a.high, b.low) for a, b in (arrays, arrays[::-1])]:
            return False
        return self._wish(are_apart(*arrays))

    def _cannot_overflow(self, value: ir.Value) -> bool:
        bounds = intervals.unwrapped(value, self._ranges.operands[value])
        if bounds and value.type.holds(*bounds):
            return True
        ideal = self._prover.expand(value)
        limits = (ideal + 2**62, -ideal + 2**62) if ideal else ()
        return bool(limits) and self._wish(
            all_of(self._prover.at_least_zero(claim, value) for claim in limits)
        )

    def _wrap_once(self, old: ir.Value, dividend: ir.Value, divisor: ir.Value) -> ir.Value | None:
        """A periodic neighbour, such as `(i + 1) % n`, needs no division, and nor does the middle one."""
        op = old.args[0].op
        if op not in ("exact_add", "exact_sub", "global_id") or self._ranges.operands[old][1][0] < 1:
            return None
        a, n = map(self._prover.polynomial, old.args)
        if op == "global_id":
            # Any other divisor may exceed one launch's ids and not the next one's, which would recompile.
            is_length = divisor.op == "word" and divisor.data.number in self._lengths
            is_less = is_length and self._wish(self._prover.at_least_zero(n - a - 1, old))
            return dividend if is_less else None
        if n.constant is not None or not self._wish(
            all_of(self._prover.at_least_zero(c, old) for c in (a + n, n + n - a - 1))
        ):
            return None
        builder = self.builder
        lower = builder.select(
            builder.compare("lt", dividend, 0), builder.binary("add", dividend, divisor), dividend
        )
        return builder.select(
            builder.compare("ge", dividend, divisor), builder.binary("sub", dividend, divisor), lower
        )
