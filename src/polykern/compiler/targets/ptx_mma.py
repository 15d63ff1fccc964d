"""One step of a product on the tensor cores of sm_80 and later: each warp multiplies its own fragments."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.ir.tiles import Encoding
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.ptx_assembly import assemble, listed, shared_address
from polykern.compiler.tiling.staging import Staged
from polykern.native.builder import F32, I16, I32, Value

FRAGMENT = 16
"""The side of the square that one `ldmatrix` loads."""

TYPE_NAMES = {Encoding.FLOAT16: "f16", Encoding.BFLOAT16: "bf16"}


class Fragments(NamedTuple):
    """A `MachineCode`. It takes the thread's number, the first row and column of its warp's part, and where
    each operand starts in its buffer."""

    encoding: Encoding
    sums: ir.Buffer
    rows: int
    columns: int
    a: Staged
    b: Staged

    @property
    def written(self) -> tuple[ir.Buffer]:
        return (self.sums,)

    def __repr__(self) -> str:
        return f"mma.sync over {self.rows} x {self.columns} in each warp"

    def emit(self, machine: Machine, args: Sequence[Value]) -> None:
        f, name = machine.function, TYPE_NAMES[self.encoding]
        thread, row, column, *starts = (f.resize(arg, I32, signed=False) for arg in args)
        instruction = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 "
            f"{listed(0, 4)}, {listed(4, 4)}, {listed(8, 2)}, {listed(10, 4)};"
        )
        for k in range(0, self.a.window.shape[self.a.runs_along_depth], FRAGMENT):
            left, right = (
                [
                    _load(machine, staged, starts[side], thread, f.add(first, n), k, side)
                    for n in range(0, length, FRAGMENT)
                ]
                for side, staged, first, length in (
                    (0, self.a, row, self.rows),
                    (1, self.b, column, self.columns),
                )
            )
            for (down, a), across in itertools.product(enumerate(left), range(self.columns // 8)):
                slots = (
                    (2 * down + half) * self.columns // 4 + 2 * across + n for half in (0, 1) for n in (0, 1)
                )
                places = [f.offset(machine.base(self.sums), slot, F32) for slot in slots]
                b = right[across // 2][across % 2 * 2 :][:2]
                totals = assemble(
                    f, instruction, [F32] * 4, [*a, *b, *(f.load(F32, place) for place in places)]
                )
                for total, place in zip(totals, places, strict=True):
                    f.store(total, place)


def _load(
    machine: Machine, staged: Staged, start: Value, thread: Value, outer: Value, depth: int, side: int
) -> list[Value]:
    """Four squares of 8, in the order that `mma` takes them. Each thread names one line of one of them."""
    f, window = machine.function, staged.window
    halves = f.and_(thread, 8), f.and_(f.binary("lshr", thread, 1), 8)
    place = f.add(outer, halves[side]), f.add(halves[1 - side], depth)
    line, along = place if staged.runs_along_depth else place[::-1]
    offset = f.add(f.mul(f.add(line, f.and_(thread, 7)), window.strides[0].data), f.add(along, start))
    address = shared_address(f, f.offset(machine.base(window.buffer), offset, I16))
    turn = "" if staged.runs_along_depth else ".trans"
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {listed(0, 4)}, [$4];"
    return assemble(f, instruction, [I32] * 4, [address], uses_memory=True)
