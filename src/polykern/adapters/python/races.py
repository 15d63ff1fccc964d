"""Finds data races: two accesses of the same bytes, one of which writes, that nothing orders.

Each access is stamped with how many fences its work-item and how many barriers its group had passed. A
work-item's knowledge maps other work-items and groups to the stamps below which their accesses are ordered
before its own. It travels through barriers, and from a fence through atomics on one element to a fence.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from polykern.errors import Location, RaceError

if TYPE_CHECKING:
    from polykern.adapters.python.memory import Memory

Knowledge: TypeAlias = Mapping[object, int]  # never changed, so that it can be shared

_WORD = 8
_LEAST_TO_SIFT = 64


class Touch(Enum):
    READ = "read"
    WRITE = "wrote"
    ATOMIC_READ = "atomically read"
    ATOMIC_WRITE = "atomically updated"

    __hash__ = object.__hash__  # Enum's own is written in Python


_CONFLICTS = {
    Touch.READ: (Touch.WRITE, Touch.ATOMIC_WRITE),
    Touch.WRITE: tuple(Touch),
    Touch.ATOMIC_READ: (Touch.WRITE,),
    Touch.ATOMIC_WRITE: (Touch.READ, Touch.WRITE),
}


def _merged(first: Knowledge, second: Knowledge) -> Knowledge:
    if len(first) < len(second):
        first, second = second, first
    news = {} if first is second else {key: n for key, n in second.items() if n > first.get(key, 0)}
    return {**first, **news} if news else first


def _all_merged(parts: Iterable[Knowledge]) -> Knowledge:
    return reduce(_merged, {id(part): part for part in parts}.values(), {})


class _Channel:
    """An element that atomics have written: how often, and what their work-items had released."""

    __slots__ = ("released", "writes")

    def __init__(self) -> None:
        self.released: Knowledge = {}
        self.writes = 0


class _Access(NamedTuple):
    item: int
    fences: int
    group: int
    barriers: int
    memory: Memory
    location: Location
    channel: _Channel | None  # an atomic write is also ordered before whoever sees its effect
    writes: int


class Clock:
    """One work-item's place in the order of accesses."""

    __slots__ = ("barriers", "fences", "group", "item", "known", "released", "seen")

    def __init__(self, item: int, group: int) -> None:
        self.item = item
        self.group = group
        self.fences = self.barriers = 0
        self.known: Knowledge = {}
        self.released: Knowledge = {}  # what its atomics hand on
        self.seen: dict[_Channel, tuple[int, Knowledge]] = {}  # what its next fence will make known

    def follows(self, access: _Access) -> bool:
        if access.item == self.item or (access.group == self.group and access.barriers < self.barriers):
            return True
        known = self.known.get
        return (
            known(access.item, 0) > access.fences
            or known(access.group, 0) > access.barriers
            or known(access.channel, 0) > access.writes
        )

    def fence(self) -> None:
        self.fences += 1
        seen: Knowledge = {channel: writes for channel, (writes, _) in self.seen.items()}
        self.known = _all_merged([self.known, seen, *(released for _, released in self.seen.values())])
        self.seen = {}
        self.released = _merged(self.known, {self.item: self.fences, self.group: self.barriers})

    @staticmethod
    def meet(clocks: Sequence[Clock]) -> None:
        """A barrier: from here on, one work-item's fence or atomic can stand for its group's."""
        known = _all_merged(clock.known for clock in clocks)
        released = _all_merged(clock.released for clock in clocks)
        sightings = (pair for clock in clocks for pair in clock.seen.items())
        seen = dict(sorted(sightings, key=lambda pair: pair[1][0]))
        for clock in clocks:
            clock.barriers += 1
            clock.known, clock.released, clock.seen = known, released, dict(seen)


class Shadow:
    """The accesses that a later one could race with, for the 8-byte words that were touched and no others."""

    def __init__(self, describe: Callable[[int], str], *, fences: bool) -> None:
        self._describe = describe
        self._fences = fences
        # By how a word was touched and in which bytes, then by the word.
        self._tables: dict[Touch, dict[int, dict[int, list[_Access]]]] = {touch: {} for touch in Touch}
        self._channels: dict[int, _Channel] = {}

    def clear(self) -> None:
        for tables in self._tables.values():
            tables.clear()
        self._channels.clear()

    def touch(
        self,
        clock: Clock,
        touch: Touch,
        address: int,
        size: int,
        memory: Memory,
        location: Location,
        *,
        repeats: bool,
    ) -> None:
        """Record an access that lies within one word, or raise `RaceError`.

        A write that `repeats` what is there does not race with other writes: any order gives the same.
        """
        word, mask = address // _WORD, (1 << size) - 1 << address % _WORD
        channel, writes = self._hand_over(clock, touch, address) if self._fences else (None, 0)
        access = _Access(
            clock.item, clock.fences, clock.group, clock.barriers, memory, location, channel, writes
        )
        for other in _CONFLICTS[touch]:
            if repeats and other is Touch.WRITE:
                continue
            for bytes, table in self._tables[other].items():
                if bytes & mask and word in table:
                    for earlier in table[word]:
                        if not clock.follows(earlier):
                            shared = word * _WORD + (bytes & mask).bit_length() - 1
                            raise self._race(shared, (other, earlier), (touch, access))
                    if touch is Touch.WRITE and not bytes & ~mask:
                        del table[word]  # What races with those races with this one.
        witnesses = self._tables[touch].setdefault(mask, {}).setdefault(word, [])
        witnesses.append(access)
        if len(witnesses) > 1:
            self._sift(witnesses, clock)

    def _sift(self, witnesses: list[_Access], clock: Clock) -> None:
        """Drop the accesses that the others can stand for."""
        if not self._fences:
            # Whatever races with any of them races with one of two that are as far apart as can be.
            latest, unordered = witnesses[-1], [each for each in witnesses if not clock.follows(each)]
            unordered.sort(key=lambda each: each.group == latest.group)
            witnesses[:] = *unordered[:1], latest
        elif len(witnesses) >= _LEAST_TO_SIFT and len(witnesses).bit_count() == 1:
            witnesses[:] = {each.item: each for each in witnesses}.values()

    def _hand_over(self, clock: Clock, touch: Touch, address: int) -> tuple[_Channel | None, int]:
        if touch is Touch.READ or touch is Touch.WRITE:
            return None, 0
        channel = self._channels.setdefault(address, _Channel())
        if touch is Touch.ATOMIC_WRITE:
            channel.released = _merged(channel.released, clock.released)
            channel.writes += 1
        clock.seen[channel] = channel.writes, channel.released
        return (channel, channel.writes - 1) if touch is Touch.ATOMIC_WRITE else (None, 0)

    def _race(self, address: int, *pair: tuple[Touch, _Access]) -> RaceError:
        (_, first), (_, second) = pair
        lines = [f"data race on {second.memory.describe(address)}"]
        if first.memory is not second.memory:
            lines[0] += f", which is also {first.memory.describe(address)}"
        for (touch, access), when in zip(pair, ("", ", with nothing to order the two"), strict=True):
            lines += f"{self._describe(access.item)} {touch.value} it{when}:", access.location.render()
        remedy = (
            "put pk.barrier() between them" if first.group == second.group else "give each its own element"
        )
        lines.append(
            f"Use atomics for both, {remedy}, or hand over by an atomic with pk.fence() on each side."
        )
        return RaceError("\n".join(lines))
