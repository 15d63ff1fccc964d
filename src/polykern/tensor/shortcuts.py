"""Goes from a call's arguments straight to their plan, for a function that `purity` has vouched for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polykern.tensor import inputs, purity

if TYPE_CHECKING:
    from polykern.tensor.running import Runner

_MOST_REMEMBERED = 256


class Shortcut(NamedTuple):
    """`numbers` are the inputs that follow the arguments' arrays."""

    runner: Runner
    numbers: list[Any]
    gives_tuple: bool


class Shortcuts:
    def __init__(self, function: object) -> None:
        self._function = function
        self._watches: list[purity.Watch] | None = None
        self._is_pure = True  # until it is shown not to be
        self._known: dict[tuple[Any, ...], Shortcut] = {}

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Shortcut | None, Any, list[Any]]:
        """With the call's key, which is None if it can have no shortcut, and its arrays."""
        if self._is_pure and (self._watches is None or not purity.hold(self._watches)):
            self._known, self._watches = {}, purity.watches_of(self._function)
            self._is_pure = self._watches is not None
        parts: list[Any] = []
        arrays: dict[int, Any] = {}
        if not (self._is_pure and _describe((*args, kwargs) if kwargs else args, parts, arrays)):
            return None, None, []
        return self._known.get(key := (len(args), *parts)), key, [*arrays.values()]

    def note(self, key: Any, arrays: list[Any], given: list[Any], runner: Runner, gives_tuple: bool) -> None:
        """`given` are the inputs that the function met when it ran."""
        numbers = given[len(arrays) :]
        if all(type(each) in purity.CONSTANTS or isinstance(each, np.number) for each in numbers):
            if len(self._known) >= _MOST_REMEMBERED:
                self._known = {}
            self._known[key] = Shortcut(runner, numbers, gives_tuple)


def _describe(values: Iterable[Any], parts: list[Any], arrays: dict[int, Any]) -> bool:
    """Whether all are arrays, constants or plain containers of those. An array that recurs counts once."""
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple or kind is dict:
            parts += kind, len(value)
            if not _describe(value.items() if kind is dict else value, parts, arrays):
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
