"""Converts 16-bit floats by integer arithmetic where LLVM would call a library that may not be there."""

from __future__ import annotations

from functools import cache

from polykern.compiler import ir
from polykern.compiler.frontend.tracing import Routine, trace_library_function
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.inline_maths import inline
from polykern.compiler.passes.settings import Settings

_CONVERSIONS = "from_half", "to_half", "to_bfloat16"


def soften_halves(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    native = settings.converts_halves, settings.converts_halves, settings.rounds_to_bfloat16
    lacking = [op for op, is_native in zip(_CONVERSIONS, native, strict=True) if not is_native]
    return _Softening(lacking).rewrite_if(kernel, *lacking)


@cache
def _routine(op: str, source: ir.Type) -> Routine:
    from polykern.language import half

    return trace_library_function(getattr(half, op), [source])


class _Softening(Rewriter):
    def __init__(self, lacking: list[str]) -> None:
        super().__init__()
        self._lacking = lacking

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op not in self._lacking:
            return super().instruction(old, args)
        return inline(self.builder, _routine(old.op, args[0].type), args)[0]
