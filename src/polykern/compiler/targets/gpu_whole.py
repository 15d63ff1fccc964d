"""Runs a GPU thread that has all its work-items, between the edges of a row, with no mask or clamp.

LLVM can then share and join the accesses of neighbours. That pays for narrow elements, such as pixels, on
which a GPU would otherwise spend its time making addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.interior import Edge, Interior
from polykern.compiler.analysis.interleaving import interleaved_stores
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.ir.idioms import displaced
from polykern.compiler.targets.gpu_machine import Gpu
from polykern.compiler.targets.llvm.gang import GangEmitter
from polykern.compiler.targets.llvm.machine import stored_type
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Vectors, Wide
from polykern.compiler.targets.usual import usually
from polykern.native.builder import I64, TRUE, Value, undefined


class Whole(NamedTuple):
    """The kernel as it is wherever the edges hold."""

    kernel: ir.Kernel
    lanes: Lanes
    edges: list[Edge]

    @staticmethod
    def of(kernel: ir.Kernel, lanes: Lanes) -> Whole:
        interior = Interior(kernel.body, lanes)
        if not interior.edges or any(edge.moving.type is not ir.I32 for edge in interior.edges):
            return Whole(kernel, lanes, [])
        kernel = usually(kernel, interior.usual)
        return Whole(kernel, Lanes(kernel), interior.edges)

    def write(self, machine: Gpu, vectors: Vectors, left: Value) -> None:
        """`left` counts the work-items up to the row's end. Any other thread takes its own one by one."""
        f, scalar, first, items = machine.function, Emitter(machine), machine.ids[-1], machine.gang.lanes
        suits = f.compare("sge", left, items)
        for edge in self.edges:
            moving, limit = (scalar.widened(scalar.early(end), ir.I32) for end in (edge.moving, edge.limit))
            last, bound = f.add(moving, items - 1), f.add(limit, edge.gap)
            holds = f.compare("sge", moving, bound) if edge.is_lower else f.compare("sle", last, bound)
            suits = f.and_(suits, f.and_(holds, f.compare("sle", last, ir.I32.high)))
        for is_whole in f.if_else(suits, likely=True):
            if is_whole:
                vectors.run_first(None)
                _WholeEmitter(machine, self, vectors).block(self.kernel.body)
                continue
            with f.for_range(0, f.intrinsic("smin", left, items)) as item:
                machine.ids[-1] = f.add(first, f.resize(item, I64, signed=False))
                scalar.block(machine.kernel.body)


class _WholeEmitter(GangEmitter):
    """Each lane makes its own access, and says how that is aligned."""

    def __init__(self, machine: Gpu, whole: Whole, vectors: Vectors) -> None:
        super().__init__(machine, whole.lanes, vectors)
        self._gpu = machine
        self._together = interleaved_stores(whole.kernel, whole.lanes, Aliasing(machine.assumptions))

    def instruction(self, value: ir.Value) -> None:
        is_even = value.op in ("load", "store") and value.args[0] in self.lanes.steps
        if not (is_even and self.vectors.is_full is TRUE):
            super().instruction(value)
        elif value.op == "load":
            self.define(value, self._load(value))
        elif value.serial == max(store.serial for store in self._together.get(value, [value])):
            self._store(self._together.get(value, [value]))

    def _places(self, access: ir.Value) -> list[tuple[Value, int]]:
        start, shift = displaced(access.args[0]) or (access.args[0], 0)
        first, step, _ = self.lines[start]
        assert isinstance(step, int)
        address, element = self.element_address(access.data, first), stored_type(access.data.type)
        distances = (lane * step for lane in range(self.vectors.gang.lanes))
        return [
            (self.f.offset(address, shift + n, element), self._gpu.alignment_after_first(access, n))
            for n in distances
        ]

    def _load(self, load: ir.Value) -> Wide:
        f, element = self.f, stored_type(load.type)
        result, notes = (
            undefined(self.vectors.type(element)),
            self.machine.access_notes(load.data, is_load=True),
        )
        for lane, (address, alignment) in enumerate(self._places(load)):
            result = f.insert(result, f.load(element, address, align=alignment, extra=notes), lane)
        return [self.from_memory(result, load.type)]

    def _store(self, stores: Sequence[ir.Value]) -> None:
        for store in stores:
            elements = self.vectors.scalars([self.to_memory(*self.operand(store.args[1]))])
            for element, (address, alignment) in zip(elements, self._places(store), strict=True):
                self.f.store(element, address, align=alignment)
