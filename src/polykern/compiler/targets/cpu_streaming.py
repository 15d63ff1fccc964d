"""Outputs that are written past the cache, which then need not read each line before it is overwritten.

That pays only for an array that is larger than the cache, and is written line after whole line.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from polykern.compiler import ir
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.plan import Target
from polykern.compiler.targets.llvm.gang_memory import STREAMING_ALIGNMENT
from polykern.compiler.targets.llvm.machine import Machine
from polykern.native.builder import I64, VOID, constant
from polykern.spec import Word

_LEAST_BYTES = 24 << 20
_LEAST_ROW_BYTES = 1024  # The ends of a row go through the cache.


def streamed(
    kernel: ir.Kernel, target: Target, interleaved: Mapping[ir.Value, Sequence[ir.Value]]
) -> list[ir.Buffer]:
    """The arguments that nothing touches but one store of every work-item."""
    if not target.processor.startswith("znver") or kernel.block or kernel.is_team:
        return []
    if any(value.op == "fence" for value in ir.instructions(kernel.body)):
        return []
    accesses = (v for v in ir.instructions(kernel.body) if v.op in ACCESSES and v.data.words)
    uses = Counter(access.data for access in accesses if interleaved.get(access, [access])[0] is access)
    stores = (value.data for value in _unconditional(kernel.body) if value.op == "store")
    return [buffer for buffer in dict.fromkeys(stores) if uses[buffer] == 1]


def _unconditional(block: ir.Block) -> Iterator[ir.Value]:
    for statement in block:
        if isinstance(statement, ir.Value):
            yield statement
        elif isinstance(statement, ir.If) and statement.condition.op == "each_item":
            yield from _unconditional(statement.then)


def start(machine: Machine, buffers: Sequence[ir.Buffer]) -> None:
    """Decide for this launch. Every address has some bit set, so all bits mean never."""
    f = machine.function
    row = machine.word(Word.GLOBAL_SIZE + machine.kernel.dimensions[-1])
    for buffer in buffers:
        assert buffer.words
        nbytes = f.sub(machine.word(buffer.words.high), machine.word(buffer.words.low))
        is_large = f.and_(
            f.compare("sge", nbytes, _LEAST_BYTES),
            f.compare("sge", row, _LEAST_ROW_BYTES // buffer.type.bytes),
        )
        machine.bypasses[buffer] = f.select(is_large, constant(I64, STREAMING_ALIGNMENT - 1), -1)


def finish(machine: Machine) -> None:
    """Other threads see such stores only behind a fence."""
    f = machine.function
    if machine.bypasses:
        with f.if_(f.compare("ne", reduce(f.and_, machine.bypasses.values()), -1), likely=False):
            f.call("llvm.x86.sse.sfence", VOID)
