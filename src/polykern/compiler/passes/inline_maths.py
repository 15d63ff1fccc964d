"""Replaces each maths function by its code in `language.maths`, so that no target needs a library."""

from __future__ import annotations

from collections import Counter
from functools import cache

from polykern.compiler import ir
from polykern.compiler.frontend.tracing import Routine, trace_library_function
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings
from polykern.errors import CompileError
from polykern.language.maths import implementation

_MOST_OPERATIONS = 200_000


def inline_maths(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    calls = {(v.data[0], v.args) for v in ir.instructions(kernel.body) if v.op == "maths"}
    routines = Counter((name, tuple(arg.type for arg in args)) for name, args in calls)
    size = sum(count * len(list(ir.walk(_routine(*key).body))) for key, count in routines.items())
    if size > _MOST_OPERATIONS:
        raise CompileError(
            f"the kernel {kernel.name} is too large: its {len(calls)} calls of maths functions pass the "
            f"limit of {_MOST_OPERATIONS} operations. Replace repeated calls by a loop, or split the kernel"
        )
    return _Inliner().rewrite(kernel) if calls else kernel


@cache
def _routine(name: str, types: tuple[ir.Type, ...]) -> Routine:
    return trace_library_function(implementation(name, types[0].bits), types)


def inline(builder: ir.Builder, routine: Routine, args: tuple[ir.Value, ...]) -> list[ir.Value]:
    """Build a routine's code on these operands, and give its results."""
    copy = Rewriter(builder)
    copy.replacements.update(zip(routine.parameters, args, strict=True))
    copy.block(routine.body)
    return [copy.value(result) for result in routine.results]


class _Inliner(Rewriter):
    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op != "maths":
            return super().instruction(old, args)
        name, result = old.data
        return inline(self.builder, _routine(name, tuple(arg.type for arg in args)), args)[int(result)]
