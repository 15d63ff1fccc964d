"""Unrolls a loop around a barrier whose trips are known, as those of a tree sum are.

Each step then has constant indices, and runs for just the work-items that it needs.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.ir.operations import OPERATIONS, Effect
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_MOST_STATEMENTS = 400  # once unrolled


def unroll_barriers(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Unrolling().rewrite_if(kernel, "barrier")


def _ends_within(loop: ir.Loop, initial: list[ir.Value], trips: int) -> bool:
    """Whether constants alone lead out of a loop."""
    builder, current = ir.Builder(), initial
    for _ in range(trips):
        known = dict(zip(loop.parameters, current, strict=True))
        for statement in loop.body:
            if isinstance(statement, ir.Value) and OPERATIONS[statement.op].effect is not Effect.REQUIRED:
                args = tuple(known.get(arg, arg) for arg in statement.args)
                if all(arg.op == "constant" for arg in args):
                    known[statement] = builder.emit(statement.op, statement.type, args, statement.data)
            elif (
                isinstance(statement, ir.If)
                and known.get(statement.condition) is ir.TRUE
                and ir.terminates(statement.then)
            ):
                return True
        current = [known.get(value, value) if value.op != "merge" else value for value in loop.following]
    return False


class _Unrolling(Rewriter):
    def loop(self, old: ir.Loop) -> None:
        statements = list(ir.walk(old.body))
        values, trips = list(map(self.value, old.initial)), _MOST_STATEMENTS // max(len(statements), 1)
        has_barrier = any(
            isinstance(statement, ir.Value) and statement.op == "barrier" for statement in statements
        )
        # An array that the body makes must stay one `allocate`.
        makes_array = any(
            isinstance(statement, ir.Value) and statement.op == "allocate" for statement in statements
        )
        if not has_barrier or makes_array or not _ends_within(old, values, trips):
            return super().loop(old)
        while True:
            self.replacements.update(zip(old.parameters, values, strict=True))
            self.block(old.body)
            if self.builder.terminated:
                return None
            values = list(map(self.value, old.following))
