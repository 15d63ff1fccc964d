"""Converts float16 by integer arithmetic where LLVM would call a library that may not be there."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.frontend.tracing import trace_library_function
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.inline_maths import inline
from polykern.compiler.passes.settings import Settings

_CONVERSIONS = "from_half", "to_half"


def soften_halves(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return kernel if settings.converts_halves else _Softening().rewrite_if(kernel, *_CONVERSIONS)


class _Softening(Rewriter):
    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op not in _CONVERSIONS:
            return super().instruction(old, args)
        from polykern.language import half

        return inline(self.builder, trace_library_function(getattr(half, old.op), [args[0].type]), args)[0]
