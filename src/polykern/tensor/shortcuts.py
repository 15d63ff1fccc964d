"""Goes from a call's arguments straight to their plan, for a function that `purity` has vouched for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polykern.tensor import inputs, purity
from polykern.tensor.recognizing import Recognizer, recognizer

if TYPE_CHECKING:
    from polykern.tensor.running import Runner

_MOST_REMEMBERED = 256
_REPEATS_OF_THE_USUAL = 32  # calls in a row, which then get a recognizer
_MOST_READINGS = 16  # of a function whose globals keep changing, which is cheaper to run than to read


class Shortcut(NamedTuple):
    """`numbers` are the inputs that follow the arguments' arrays."""

    runner: Runner
    numbers: list[Any]
    gives_tuple: bool


class _Reading:
    """What is known while the `watches` hold."""

    def __init__(self, watches: list[purity.Watch]) -> None:
        self.watches = watches
        self.known: dict[tuple[Any, ...], Shortcut] = {}
        self.usual: tuple[Recognizer, Shortcut] | None = None
        self._last: Shortcut | None = None
        self._repeats = 0

    def count(self, shortcut: Shortcut, args: tuple[Any, ...]) -> None:
        self._last, self._repeats = shortcut, self._repeats + 1 if shortcut is self._last else 1
        if self._repeats == _REPEATS_OF_THE_USUAL and (recognize := recognizer(args)):
            self.usual, self._last = (recognize, shortcut), None


class Shortcuts:
    def __init__(self, function: object) -> None:
        self._function = function
        self._readings_left = _MOST_READINGS
        self._reading: _Reading | None = None

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Shortcut | None, Any, list[Any]]:
        """With where to note one, which is None if the call can have none, and the call's arrays."""
        if not ((reading := self._reading) and purity.hold(reading.watches)):
            reading = self._reading = self._read() if self._readings_left > 0 else None
        given = (*args, kwargs)
        if reading and (usual := reading.usual) and (found := usual[0](given)):
            return usual[1], None, found
        parts: list[Any] = []
        arrays: dict[int, Any] = {}
        if not (reading and _describe(given, parts, arrays)):
            return None, None, []
        if shortcut := reading.known.get(key := tuple(parts)):
            reading.count(shortcut, given)
        return shortcut, (reading.known, key), [*arrays.values()]

    def _read(self) -> _Reading | None:
        watches = purity.watches_of(self._function)
        self._readings_left = 0 if watches is None else self._readings_left - 1
        return None if watches is None else _Reading(watches)

    def note(
        self, place: Any, arrays: list[Any], given: list[Any], runner: Runner, gives_tuple: bool
    ) -> None:
        """`given` are the inputs that the function met when it ran."""
        (known, key), numbers = place, given[len(arrays) :]
        if all(type(each) in purity.CONSTANTS or isinstance(each, np.number) for each in numbers):
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            known[key] = Shortcut(runner, numbers, gives_tuple)


def _describe(values: Iterable[Any], parts: list[Any], arrays: dict[int, Any]) -> bool:
    """Whether all are arrays, constants or plain containers of those. An array that recurs counts once."""
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple or kind is dict:
            parts += kind, len(value)
            if kind is dict and not purity.CONSTANTS.issuperset(map(type, value)):
                return False
            if not _describe((*value, *value.values()) if kind is dict else value, parts, arrays):
                return False
        elif kind in purity.CONSTANTS:
            parts += kind, repr(value)
        elif id(value) in arrays:
            parts.append([*arrays].index(id(value)))
        elif found := inputs.identify(value):
            arrays[id(value)], described = found
            parts.append(described)
        else:
            return False
    return True
