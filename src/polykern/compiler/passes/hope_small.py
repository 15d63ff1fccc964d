"""Gives a CPU a second copy of the kernel, in which `int(v)` and its like fit in 32 bits.

They nearly always do, and vectors then hold twice as many and can convert them. A gang in which one does not
starts again in the first copy, so a conversion is hoped small only if all that comes before it can be redone.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.restarting import restartable
from polykern.compiler.ir import places
from polykern.compiler.ir.operations import RETRY, SMALL, TILE_OPERATIONS
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_LONGEST_COPY = 1200  # statements, ahead of the proofs that remove most


def hope_small(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    values = list(ir.instructions(kernel.body))
    if not (settings.writes_own_loops and any(map(_is_conversion, values))) or kernel.local_size:
        return kernel
    if len(values) > _LONGEST_COPY or any(value.op in TILE_OPERATIONS for value in values):
        return kernel
    if not (hoped := restartable(kernel, Aliasing(settings.assumptions), _is_conversion)):
        return kernel
    copy = _Hoping(hoped)
    hopeful = copy.nested(kernel.body)
    return kernel._replace(
        body=[ir.If(places.is_hopeful(), hopeful, kernel.body)], small=kernel.small | {*copy.arrays.values()}
    )


def _is_conversion(value: ir.Value) -> bool:
    return value.op == "to_integer" and value.type is ir.I64


def _checked_float(condition: ir.Value) -> ir.Value | None:
    """The float that a condition only asks to be a number, or to lie in a Python int's range."""
    if condition.op == "eq" and condition.args[0] is condition.args[1]:
        return condition.args[0]
    if condition.op != "and" or [test.op for test in condition.args] != ["le", "lt"]:
        return None
    (low, real), (same, high) = (test.args for test in condition.args)
    is_range = real is same and low.op == high.op == "constant" and min(-low.data, high.data) >= SMALL
    return real if is_range else None


class _Hoping(Rewriter):
    def __init__(self, hoped: set[ir.Value]) -> None:
        super().__init__()
        self._hoped = hoped
        self._reals = {conversion.args[0] for conversion in hoped}
        self._last = max(conversion.serial for conversion in hoped)
        self.arrays: dict[ir.Buffer, ir.Buffer] = {}  # Each has one `allocate`, so the copy needs its own.

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder, data = self.builder, old.data
        if old in self._hoped:
            self._hope(args[0])
            return builder.cast(builder.emit(old.op, ir.I32, args, SMALL), ir.I64)
        real = _checked_float(old.args[0]) if old.op == "check" and old.serial < self._last else None
        if real in self._reals:
            return self._hope(self.value(real))
        if old.op == "allocate":
            self.arrays[data] = ir.Buffer(data.name, data.type, space=data.space, length=data.length)
        return builder.emit(
            old.op, old.type, args, self.arrays.get(data, data) if isinstance(data, ir.Buffer) else data
        )

    def _hope(self, real: ir.Value) -> ir.Value:
        is_small = self.builder.compare("lt", self.builder.unary("abs", real), SMALL)
        return self.builder.emit("check", ir.VOID, (is_small,), RETRY)
