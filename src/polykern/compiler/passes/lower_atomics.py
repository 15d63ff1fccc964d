"""Builds the atomics that a portable target may lack from compare-and-swap on 32 or 64 bits."""

from __future__ import annotations

from collections.abc import Collection

from polykern.compiler import ir
from polykern.compiler.ir.idioms import add_by_swapping, swapping
from polykern.compiler.ir.nodes import word
from polykern.compiler.ir.operations import ATOMICS
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.ir.types import UNSIGNED


def lower_atomics(kernel: ir.Kernel, adds_float32_in: Collection[str]) -> ir.Kernel:
    return _Lowering(adds_float32_in).rewrite_if(kernel, *ATOMICS)


class _Lowering(Rewriter):
    def __init__(self, adds_float32_in: Collection[str]) -> None:
        super().__init__()
        self._spaces = adds_float32_in

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op in ATOMICS and old.data.type.bits == 16:
            return self._on_half_a_word(old, *args)
        if (
            old.op == "atomic_add"
            and old.type.is_float
            and not (old.data.space in self._spaces and old.type is ir.F32)
        ):
            return add_by_swapping(self.builder, old.data, *args)
        return super().instruction(old, args)

    def _on_half_a_word(self, old: ir.Value, offset: ir.Value, *operands: ir.Value) -> ir.Value:
        """A load, a store, an exchange or a compare-and-swap, done on the aligned 32 bits around it."""
        builder, buffer = self.builder, old.data
        place = builder.cast(offset, ir.U32)
        if buffer.words:
            address = builder.cast(word(ir.U64, buffer.words.address), ir.U32)
            place = builder.binary("add", place, builder.binary("shift_right", address, 1))
        is_upper = builder.and_(place, 1)
        aligned = builder.binary("sub", offset, builder.cast(is_upper, offset.type))
        shift = builder.binary("shift_left", is_upper, 4)

        def own_half(bits: ir.Value) -> ir.Value:
            return builder.cast(builder.binary("shift_right", bits, shift), UNSIGNED[16])

        def replace(bits: ir.Value) -> ir.Value:
            before, after = own_half(bits), operands[-1]
            if old.op == "atomic_cas":
                after = builder.select(builder.compare("eq", before, operands[0]), after, before)
            change = builder.cast(builder.binary("xor", before, after), ir.U32)
            return builder.binary("xor", bits, builder.binary("shift_left", change, shift))

        if operands:
            return own_half(swapping(builder, buffer, aligned, ir.U32, replace))
        return own_half(builder.emit("atomic_load", ir.U32, (aligned,), buffer))
