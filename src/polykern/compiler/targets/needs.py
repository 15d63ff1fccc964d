"""Refuses a kernel that needs what a device lacks, and names the line that does."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from polykern.compiler import ir
from polykern.compiler.ir.nodes import operands_of
from polykern.compiler.ir.operations import ATOMICS
from polykern.compiler.plan import Ability, Target
from polykern.compiler.trace import Trace
from polykern.errors import CompileError

Test = Callable[[ir.Value], bool]


def _uses_float64(value: ir.Value) -> bool:
    return any(each.type is ir.F64 for each in (value, *value.args))


def _is_wide_atomic(value: ir.Value) -> bool:
    return value.op in ATOMICS and value.data.type.bits == 64


def _lacks(kernel: ir.Kernel, target: Target) -> Iterator[tuple[Test, str]]:
    if not target.has(Ability.FLOAT64):
        yield (
            _uses_float64,
            "uses float64, which this device lacks: use float32 arrays, and "
            "@pk.kernel(float_type=np.float32) for Python floats",
        )
    if not target.has(Ability.WIDE_ATOMICS):
        yield _is_wide_atomic, "needs atomic operations on 64 bits, which this device lacks"
    if kernel.options.strict and not target.has(Ability.SUBNORMALS):
        yield lambda v: v.type is ir.F32, "is strict, and this device flushes subnormal float32 to zero"
    if kernel.options.strict and not (target.has(Ability.EXACT_DIVISION) or target.has(Ability.FLOAT64)):
        yield (
            lambda value: value.op in ("divide", "sqrt"),
            "is strict, and this device does not round quotients and square roots correctly",
        )


def refuse_what_is_lacking(trace: Trace, kernel: ir.Kernel, target: Target) -> None:
    """`kernel` has been through the passes, so what they removed does not count."""
    for needs, problem in _lacks(kernel, target):
        statements = ir.walk([*kernel.prologue, *kernel.body, *kernel.epilogue])
        if any(needs(v) for s in statements for v in ([s] if isinstance(s, ir.Value) else operands_of(s))):
            lines = (location for value, location in trace.locations.items() if needs(value))
            raise CompileError(f"kernel {kernel.name} {problem}", next(lines, None))
