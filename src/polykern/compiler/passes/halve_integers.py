"""Computes in 16 bits where ranges allow, as they often do for pixels: a CPU's vector holds twice as many.

Mixing widths costs conversions, so it is done only where that takes in most of a gang's arithmetic.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis import intervals
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.ir.types import SIGNED, UNSIGNED
from polykern.compiler.passes.settings import Settings

_ON_LOW_BITS = frozenset({"add", "sub", "mul", "neg", "and", "or", "xor", "not", "select", "cast"})
_ON_WHOLE_VALUES = frozenset({"min", "max", "abs", "eq", "ne", "lt", "le", "shift_right", "quotient"})
_SHARE = 4  # halved values for each that stays wide


def halve_integers(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    values = list(ir.instructions(kernel.body))
    has_bytes = any(value.op == "load" and value.type.bits == 8 for value in values)
    if not (settings.writes_own_loops and has_bytes) or kernel.is_team:
        return kernel
    ranges, lanes = Ranges(kernel), Lanes(kernel)
    vectors = [value for value in values if not lanes.is_scalar(value) and lanes.step(value) is None]
    halved: dict[ir.Value, ir.Type] = {}
    for value in vectors:
        is_fed = all(arg in halved or arg.type.bits <= 16 or not lanes.varies(arg) for arg in value.args)
        if is_fed and (type := _short_type(value, ranges)):
            halved[value] = type
    wide = sum(value.type.bits > 16 and value not in halved for value in vectors)
    return _Halving(halved).rewrite(kernel) if len(halved) > _SHARE * wide else kernel


def _short_type(value: ir.Value, ranges: Ranges) -> ir.Type | None:
    """The type in which an instruction on 32-bit integers gives the same."""
    types = [value.type, *(arg.type for arg in value.args)]
    if max(type.bits for type in types) != 32 or any(type.is_float for type in types):
        return None
    last = value.args[-1] if value.args else value
    if value.op in ("shift_right", "quotient") and last.op != "constant":
        return None
    if value.op in _ON_LOW_BITS and value.type.bits == 32:
        bounds = ranges.of(value)
    elif value.op in _ON_WHOLE_VALUES and (value.op != "shift_right" or 0 <= last.data < 16):
        bounds = intervals.hull([ranges.of(value), *ranges.operands[value]])
    else:
        return None
    choices = (UNSIGNED[16],) if value.op == "quotient" else (SIGNED[16], UNSIGNED[16])
    return next((type for type in choices if type.holds(*bounds)), None)


class _Halving(Rewriter):
    """Each halved value is widened again at once. The next one narrows it, and the two casts fold away."""

    def __init__(self, halved: dict[ir.Value, ir.Type]) -> None:
        super().__init__()
        self._halved = halved

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if not (type := self._halved.get(old)):
            return super().instruction(old, args)
        builder = self.builder
        args = tuple(builder.cast(arg, type) if arg.type.bits == 32 else arg for arg in args)
        return builder.cast(builder.emit(old.op, old.type if old.type is ir.BOOL else type, args), old.type)
