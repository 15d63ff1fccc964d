"""Whether buffers overlap. Arguments may, so the answer is a wish that the launch grants or denies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from polykern.compiler import ir
from polykern.compiler.guards import ALWAYS, Assumptions, Condition, all_of, any_of, at_least_zero
from polykern.compiler.ir.operations import ACCESSES, ATOMICS, WRITES
from polykern.compiler.signature import ArrayWords


class Aliasing:
    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions

    def apart(self, buffer: ir.Buffer, others: Iterable[ir.Buffer]) -> bool:
        """Whether a buffer shares no byte with any of the others."""
        others = sorted(others, key=lambda other: other.words.address if other.words else 0)
        return buffer not in others and self._assumptions.wish(
            all_of(_disjoint(buffer, other) for other in others)
        )


def unchanging(buffers: Iterable[ir.Buffer], kernel: ir.Kernel, aliasing: Aliasing) -> set[ir.Buffer]:
    """The arguments among them that nothing changes while the kernel runs. Behind a fence, anything may."""
    values = list(ir.instructions(kernel.body))
    if any(value.op in ("fence", "machine") for value in values):
        return set()
    written = {value.data for value in values if value.op in WRITES}
    return {buffer for buffer in dict.fromkeys(buffers) if buffer.words and aliasing.apart(buffer, written)}


def unaliased_buffers(values: Sequence[ir.Value], assumptions: Assumptions) -> set[ir.Buffer]:
    """The arguments that share no written memory, and so may be accessed out of order with the others.

    One that is written must stay in order with barriers and fences, which LLVM would not see to.
    """
    accesses = [value for value in values if value.op in ACCESSES and value.data.words]
    buffers = dict.fromkeys(access.data for access in accesses)
    written = {access.data for access in accesses if access.op in WRITES | ATOMICS}
    is_alone = not any(value.op in ("barrier", "fence") for value in values)
    aliasing = Aliasing(assumptions)
    return {
        buffer
        for buffer in buffers
        if (is_alone or buffer not in written)
        and aliasing.apart(buffer, (buffers.keys() if buffer in written else written) - {buffer})
    }


def _disjoint(first: ir.Buffer, second: ir.Buffer) -> Condition:
    return are_apart(first.words, second.words) if first.words and second.words else ALWAYS


def are_apart(first: ArrayWords, second: ArrayWords) -> Condition:
    """That one argument ends before the other starts."""
    lower, upper = sorted((first, second), key=lambda words: words.address)
    return any_of(
        at_least_zero([(1, (b.low,)), (-1, (a.high,))]) for a, b in ((lower, upper), (upper, lower))
    )
