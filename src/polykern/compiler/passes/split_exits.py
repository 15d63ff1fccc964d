"""Tests the uniform part of a way out, as in `while count < limit and ...`, by a branch of its own.

A gang then spends no vector instruction on that part.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.speculation import can_speculate
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_LONGEST_COPY = 4


def split_exits(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return (
        _Splitting(Lanes(kernel)).rewrite(kernel)
        if settings.runs_gangs and has_loops(kernel.body)
        else kernel
    )


def _alternatives(condition: ir.Value, truth: bool = True) -> Iterator[tuple[ir.Value, bool]]:
    """Conditions, of which any one having its truth gives this one its own."""
    if condition.op == "not":
        yield from _alternatives(condition.args[0], not truth)
    elif condition.op == ("or" if truth else "and"):
        for arg in condition.args:
            yield from _alternatives(arg, truth)
    else:
        yield condition, truth


class _Splitting(Rewriter):
    def __init__(self, lanes: Lanes) -> None:
        super().__init__()
        self._lanes = lanes

    def if_(self, old: ir.If) -> None:
        if old.otherwise or not ir.terminates(old.then) or not can_speculate(old.then, _LONGEST_COPY):
            return super().if_(old)
        builder, alternatives = self.builder, list(_alternatives(old.condition))
        for varies in False, True:
            tests = [
                self.value(condition) if truth else builder.not_(self.value(condition))
                for condition, truth in alternatives
                if self._lanes.varies(condition) == varies
            ]
            if tests:
                builder.branch(reduce(builder.or_, tests), self.nested(old.then), [])
        return None
