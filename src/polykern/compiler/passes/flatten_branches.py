"""Turns cheap branches into selects. They then need no masks, and no test of whether any lane takes them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from polykern.compiler import ir
from polykern.compiler.analysis.speculation import can_speculate
from polykern.compiler.ir.nodes import escapes, expectation
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_MOST_WASTED = 14  # instructions that may run needlessly behind one condition


def flatten_branches(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    has_scopes = any(isinstance(statement, ir.Scope) for statement in ir.walk(kernel.body))
    return _Flattening().rewrite(kernel) if has_scopes else kernel


class _Flattening(Rewriter):
    def scope(self, old: ir.Scope) -> None:
        # What comes before the first way out runs in any case.
        start = next(
            n
            for n, statement in enumerate(old.body)
            if escapes([statement]) or isinstance(statement, ir.Loop)
        )
        first = old.body[start]
        parts = (
            [first.then, [*first.otherwise, *old.body[start + 1 :]]]
            if isinstance(first, ir.If)
            else [old.body[start:]]
        )
        is_rare = isinstance(first, ir.If) and expectation(first.condition) is not None
        if is_rare or not all(can_speculate(part, _MOST_WASTED, old) for part in parts):
            return super().scope(old)
        self.block(old.body[:start])
        exits: list[tuple[ir.Value, Sequence[ir.Value]]] = []
        self._run_all(old.body[start:], ir.TRUE, exits)
        values = exits[-1][1]
        for taken, given in reversed(exits[:-1]):
            values = [self._either(taken, *pair) for pair in zip(given, values, strict=True)]
        return self.replacements.update(zip(old.results, values, strict=True))

    def _either(self, condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
        if (
            condition.op in ("lt", "le")
            and chosen.type.is_integer
            and {*condition.args} == {chosen, otherwise}
        ):
            return self.builder.binary("min" if chosen is condition.args[0] else "max", chosen, otherwise)
        return self.builder.select(condition, chosen, otherwise)

    def _run_all(
        self, block: ir.Block, reached: ir.Value, exits: list[tuple[ir.Value, Sequence[ir.Value]]]
    ) -> None:
        """Copy every arm, and list the jumps: the first whose condition holds is the one taken."""
        builder = self.builder
        for statement in block:
            if isinstance(statement, ir.If):
                condition = self.value(statement.condition)
                self._run_all(statement.then, builder.and_(reached, condition), exits)
                self._run_all(statement.otherwise, builder.and_(reached, builder.not_(condition)), exits)
            elif isinstance(statement, ir.Jump):
                exits.append((reached, [self.value(value) for value in statement.values]))
            elif isinstance(statement, ir.Value) and statement.op == "check":
                passes, *shown = map(self.value, statement.args)
                is_skipped = reduce(builder.or_, (taken for taken, _ in exits), builder.not_(reached))
                builder.emit("check", ir.VOID, (builder.or_(is_skipped, passes), *shown), statement.data)
            else:
                self.block([statement])
