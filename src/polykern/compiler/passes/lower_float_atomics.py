"""Makes atomics on floats exact and fast.

A minimum or maximum becomes one of integers, which needs no compare-and-swap loop: floats without a sign
order as their bits do, and those with one the other way round. A GPU's own float32 sum flushes subnormal
numbers to zero, so an addend small enough for that to matter takes the loop.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.ir.idioms import add_by_swapping, when
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.ir.types import SIGNED, UNSIGNED
from polykern.compiler.passes.settings import Settings

_LEAST_SAFE_ADDEND = 2.0**-100


def lower_float_atomics(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    lowered = _Lowering(settings).rewrite_if(kernel, "atomic_min", "atomic_max", "atomic_add")
    epilogue = _Lowering(settings)
    epilogue.block(list(kernel.epilogue))
    return lowered._replace(epilogue=epilogue.builder.block)


class _Lowering(Rewriter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._is_cpu = settings.runs_gangs
        self._may_flush = settings.adds_float32 and not settings.runs_gangs

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op == "atomic_add" and old.type is ir.F32 and old.data.words and self._may_flush:
            return self._add(old.data, *args)
        if old.op not in ("atomic_min", "atomic_max") or not old.type.is_float:
            return super().instruction(old, args)
        if self._is_cpu and old.data.space == "local":
            return super().instruction(old, args)
        builder, (offset, value) = self.builder, args
        signed, unsigned = SIGNED[old.type.bits], UNSIGNED[old.type.bits]
        winning_nan = signed.high if old.op == "atomic_max" else -1
        bits = builder.select(
            builder.compare("ne", value, value), winning_nan, builder.emit("bitcast", signed, (value,))
        )
        opposite = "atomic_min" if old.op == "atomic_max" else "atomic_max"
        end, arms = ir.Scope(), []
        for op, type in (opposite, unsigned), (old.op, signed):
            with builder.nested() as arm:
                before = builder.emit(op, type, (offset, builder.cast(bits, type)), old.data)
                builder.jump(end, [builder.emit("bitcast", old.type, (before,))])
            arms.append(arm)
        with builder.nested() as body:
            builder.branch(builder.compare("lt", bits, 0), *arms)
        (before,) = builder.close(end, body, [ir.Value("merge", old.type)])
        with when(builder, builder.compare("ne", before, before)):  # a NaN of the other sign has just lost
            builder.emit("atomic_store", ir.VOID, (offset, ir.constant(signed, winning_nan)), old.data)
        return before

    def _add(self, buffer: ir.Buffer, offset: ir.Value, value: ir.Value) -> ir.Value:
        builder, end = self.builder, ir.Scope()
        is_tiny = builder.compare("lt", builder.unary("abs", value), _LEAST_SAFE_ADDEND)
        with builder.nested() as body:
            with when(builder, builder.unary("rarely", is_tiny)):
                builder.jump(end, [add_by_swapping(builder, buffer, offset, value)])
            builder.jump(end, [builder.emit("atomic_add", ir.F32, (offset, value), buffer)])
        return builder.close(end, body, [ir.Value("merge", ir.F32)])[0]
