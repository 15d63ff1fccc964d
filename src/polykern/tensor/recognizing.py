"""Straight-line Python that tells whether a call's arguments are like those of one before.

It is several times as quick as walking them. Its text holds only names of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from polykern.tensor import inputs, purity

Recognizer = Callable[[tuple[Any, ...]], list[Any] | None]
"""Gives the arrays, each once, or None if the arguments are of another form."""


def recognizer(args: tuple[Any, ...]) -> Recognizer | None:
    """For arguments that have a shortcut. None if an array among them must be converted."""
    writer = _Writer()
    lines = list(writer.lines("v", args))
    if None in lines:
        return None
    names = ", ".join(writer.arrays.values())
    identities = ", ".join(f"id({name})" for name in writer.arrays.values())
    lines.append(f"return [{names}] if len({{{identities}}}) == {len(writer.arrays)} else None")
    exec("\n ".join(["def recognize(v):", *map(str, lines)]), writer.known)
    return writer.known["recognize"]  # type: ignore[no-any-return]


class _Writer:
    def __init__(self) -> None:
        self.known: dict[str, Any] = {}
        self.arrays: dict[int, str] = {}

    def _name(self, value: object) -> str:
        self.known[name := f"k{len(self.known)}"] = value
        return name

    def _require(self, name: str, value: object, measure: Callable[[Any], object]) -> str:
        kind, measured = self._name(type(value)), self._name(measure(value))
        return f"if type({name}) is not {kind} or {self._name(measure)}({name}) != {measured}: return"

    def lines(self, name: str, value: Any) -> Iterator[str | None]:
        kind = type(value)
        if kind in (list, tuple, dict):
            yield self._require(name, value, len)
            items: Sequence[Any] = (*value, *value.values()) if kind is dict else value
            names = [f"{name}_{number}" for number in range(len(items))]
            if names:
                yield f"[{', '.join(names)}] = " + (f"*{name}, *{name}.values()" if kind is dict else name)
            for pair in zip(names, items, strict=True):
                yield from self.lines(*pair)
        elif kind in purity.CONSTANTS:
            yield self._require(name, value, repr)
        elif id(value) in self.arrays:
            yield f"if {name} is not {self.arrays[id(value)]}: return"
        else:
            self.arrays[id(value)], traits = name, inputs.traits_of(kind)
            yield self._require(name, value, traits) if traits and traits(value) else None
