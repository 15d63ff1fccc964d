"""Whether buffers overlap. Arguments may, so the answer is a wish that the launch grants or denies."""

from __future__ import annotations

from collections.abc import Iterable

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions, Condition, all_of, any_of, at_least_zero


class Aliasing:
    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions

    def apart(self, buffer: ir.Buffer, others: Iterable[ir.Buffer]) -> bool:
        """Whether a buffer shares no byte with any of the others."""
        others = sorted(others, key=lambda other: other.words.address if other.words else 0)
        return buffer not in others and self._assumptions.wish(
            all_of(_disjoint(buffer, other) for other in others)
        )


def _disjoint(first: ir.Buffer, second: ir.Buffer) -> Condition:
    if not (first.words and second.words):
        return all_of([])
    lower, upper = sorted((first.words, second.words), key=lambda words: words.address)
    return any_of(
        at_least_zero([(1, (b.low,)), (-1, (a.high,))]) for a, b in ((lower, upper), (upper, lower))
    )
