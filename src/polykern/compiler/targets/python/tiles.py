"""Lowers the tiles of one operation to plain loops, which one work-item runs."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions
from polykern.compiler.passes.lower_tiles import Lowering
from polykern.compiler.script import Array, Memory
from polykern.compiler.targets.python.emitter import Emitter
from polykern.compiler.tiling.staging import Staged, multiply_in_steps
from polykern.compiler.tiling.storage import Registers, Storage
from polykern.compiler.tiling.team import Multiplication, Tiling
from polykern.compiler.tiling.threads import Alone


class _Private(Alone):
    """NumPy multiplies each step of a product, once the race detector has seen its elements loaded."""

    shared_space = "private"

    def __init__(self, emitter: Emitter, lines: dict[ir.Value, str], tiling: Tiling) -> None:
        super().__init__(tiling)
        self._emitter, self._lines = emitter, lines

    def multiply(self, product: Multiplication) -> Storage:
        return multiply_in_steps(self, product, self._step)

    def _step(self, sums: Registers, a: Staged, b: Staged) -> None:
        windows = [each.window if each.runs_along_depth else each.window.turned() for each in (a, b)]
        layouts = [(sums.shape, (sums.row_length, 1))]
        layouts += ((window.shape, tuple(stride.data for stride in window.strides)) for window in windows)
        add = self._emitter.constant(partial(_add_product, sums.buffer.type.dtype, layouts))
        memories = ", ".join(self._emitter.memory(each.buffer) for each in (sums, *windows))
        self._lines[self.builder.emit("machine", ir.VOID, ())] = f"{add}({memories})"


def _add_product(dtype: np.dtype[Any], layouts: list[Any], *memories: Memory) -> None:
    def view(memory: Memory, shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
        return memory.view(Array(memory, dtype, 0, shape, tuple(dtype.itemsize * n for n in strides)))

    sums, a, b = (view(memory, *layout) for memory, layout in zip(memories, layouts, strict=True))
    sums += np.einsum("ik,jk->ij", a, b)


def without_tiles(code: ir.Kernel, emitter: Emitter) -> ir.Kernel:
    lines: dict[ir.Value, str] = {}
    lowering = Lowering(code, Assumptions(None), partial(_Private, emitter, lines))
    body = lowering.rewrite(code).body
    emitter.lines_for = lines | {lowering.value(old): line for old, line in emitter.lines_for.items()}
    values = list(ir.instructions(body))
    made = {value.data for value in values if value.op == "allocate"}
    used = dict.fromkeys(v.data for v in values if v.op in ("load", "store") and v.data.space == "private")
    return code._replace(body=[*(ir.Value("allocate", ir.VOID, (), b) for b in used if b not in made), *body])
