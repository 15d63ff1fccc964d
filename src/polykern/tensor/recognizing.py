"""Straight-line Python that tells whether a call's arguments are like those of one before.

It is several times as quick as walking them. Its text holds only names of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from polykern.language.tiles import Packed
from polykern.runtime.array import Array
from polykern.tensor import inputs, purity

Recognizer = Callable[[tuple[Any, ...]], list[Any] | None]
"""Gives the arrays, each once, or None if the arguments are of another form."""

_OF_NUMPYS, _OF_AN_ARRAY = (
    [f"{{}}.{name}" for name in inputs.ATTRIBUTES[kind]] for kind in (np.ndarray, Array)
)
_OF_A_TENSOR = (
    *("{}.layout", "{}.is_nested", "{}.is_neg()", "{}.dtype", "{}.shape", "{}.stride()", "{}.device"),
    "({0}.requires_grad and torch.is_grad_enabled())",
)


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
        self.known: dict[str, Any] = {"torch": sys.modules.get("torch")}
        self.arrays: dict[int, str] = {}

    def _name(self, value: object) -> str:
        self.known[name := f"k{len(self.known)}"] = value
        return name

    def _require(self, name: str, value: object, measures: Sequence[str]) -> str:
        """Each measure is an expression, with `{}` for the value."""
        tests = [f"type({name}) is not {self._name(type(value))}"]
        for measure in measures:
            tests.append(
                f"{measure.format(name)} != {self._name(eval(measure.format('v'), self.known, {'v': value}))}"
            )
        return f"if {' or '.join(tests)}: return"

    def lines(self, name: str, value: Any) -> Iterator[str | None]:
        kind = type(value)
        if kind in (list, tuple, dict):
            yield self._require(name, value, ["len({})"])
            items: Sequence[Any] = (*value, *value.values()) if kind is dict else value
            names = [f"{name}_{number}" for number in range(len(items))]
            if names:
                yield f"[{', '.join(names)}] = " + (f"*{name}, *{name}.values()" if kind is dict else name)
            for pair in zip(names, items, strict=True):
                yield from self.lines(*pair)
        elif kind in purity.CONSTANTS:
            yield self._require(name, value, ["repr({})"])
        elif id(value) in self.arrays:
            yield f"if {name} is not {self.arrays[id(value)]}: return"
        else:
            self.arrays[id(value)] = name
            yield self._require(name, value, measures) if (measures := _measures(value)) else None


def _measures(array: Any) -> Sequence[str]:
    """What `inputs.traits_of` finds, without its calls; nothing if the array must be converted."""
    if not ((traits := inputs.traits_of(type(array))) and traits(array)):
        return ()
    if type(array) is Packed:
        blocks = [measure.format("{}.blocks") for measure in ("type({})", *_OF_AN_ARRAY)]
        return ("{}.rows", "{}.columns", *blocks) if type(array.blocks) is Array else ()
    return {np.ndarray: _OF_NUMPYS, Array: _OF_AN_ARRAY}.get(type(array), _OF_A_TENSOR)
