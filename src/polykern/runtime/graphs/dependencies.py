"""Which earlier steps each must follow, found from the bytes that they read and write."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from operator import itemgetter

_MOST_AWAITED = 64  # a step that would follow more follows all, which keeps the work linear
_MOST_PIECES = 64  # and so does counting a read of more as a write, which makes them one
_WRITES = itemgetter(2)
_WINDOW = 256  # steps, within which an edge that others imply is noticed


class _Usage:
    """Memory in pieces: piece `n` starts at `starts[n]`, and has a last writer and the readers since."""

    def __init__(self, writer: int | None) -> None:
        self.starts = [-1]
        self.users: list[tuple[int | None, tuple[int, ...]]] = [(writer, ())]

    def pieces(self, low: int, high: int) -> range:
        return range(self._cut(low), self._cut(high))

    def _cut(self, boundary: int) -> int:
        position = bisect_left(self.starts, boundary)
        if position == len(self.starts) or self.starts[position] != boundary:
            self.starts.insert(position, boundary)
            self.users.insert(position, self.users[position - 1])
        return position

    def use(self, step: int, low: int, high: int, writes: bool) -> set[int | None]:
        """Note a use, and give the steps that it must follow."""
        pieces = self.pieces(low, high)
        earlier = {self.users[piece][0] for piece in pieces}
        if writes or len(pieces) > _MOST_PIECES:
            earlier.update(reader for piece in pieces for reader in self.users[piece][1])
            del self.starts[pieces.start + 1 : pieces.stop]
            self.users[pieces.start : pieces.stop] = [(step, ())]
            return earlier
        for piece in pieces:
            writer, readers = self.users[piece]
            if step in readers[-1:]:
                continue
            # Readers past the limit follow an earlier one, which later writers then need not name.
            earlier.update(readers[: -_MOST_AWAITED + 1])
            self.users[piece] = writer, (*readers[-_MOST_AWAITED + 1 :], step)
        return earlier


def dependencies(steps: Iterable[Iterable[tuple[int, int, bool]] | None]) -> list[tuple[int, ...]]:
    """Each step is its spans of bytes, with whether it writes them; or None if it may use any."""
    usage, tails = _Usage(None), set[int]()
    found: list[tuple[int, ...]] = []
    ancestors: list[int] = []  # bit `n` stands for the step `n + 1` before
    for step, spans in enumerate(steps):
        met: set[int | None] = set()
        for low, high, writes in sorted(spans or (), key=_WRITES):
            if low < high:
                met |= usage.use(step, low, high, writes)
        awaited = {earlier for earlier in met if earlier is not None and earlier != step}
        if spans is None or len(awaited) > _MOST_AWAITED:
            usage, awaited = _Usage(step), set(tails)
        after, known = [], 0
        for earlier in sorted(awaited, reverse=True):
            distance = step - earlier
            if distance > _WINDOW or not known >> distance - 1 & 1:
                after.append(earlier)
            if distance <= _WINDOW:
                known |= (ancestors[earlier] << 1 | 1) << distance - 1
        ancestors.append(known & (1 << _WINDOW) - 1)
        found.append(tuple(reversed(after)))
        tails -= awaited
        tails.add(step)
    return found
