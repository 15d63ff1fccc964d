"""Straight-line Python that tells whether a call's arguments are like those of one before.

It is several times as quick as walking them. Its text holds only names of its own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from polykern.language.tiles import Packed
from polykern.runtime.array import Array
from polykern.tensor import inputs, purity

Recognizer = Callable[[tuple[Any, ...]], list[Any] | None]
"""Gives the arrays, each once, or None if the arguments are of another form."""

_MEASURES = {kind: [f"{{}}.{name}" for name in names] for kind, names in inputs.ATTRIBUTES.items()}
_MEASURES[Packed] = [
    "{}.rows",
    "{}.columns",
    *(measure.format("{}.blocks") for measure in ("type({})", *_MEASURES[Array])),
]


def recognizer(args: tuple[Any, ...]) -> Recognizer | None:
    """For arguments that have a shortcut. None if an array among them must be converted."""
    writer = _Writer()
    lines = [*writer.lines("v", args), *writer.tensor_lines()]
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
        self._tensors: dict[str, Any] = {}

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
            if kind in _MEASURES and (kind is not Packed or type(value.blocks) is Array):
                yield self._require(name, value, _MEASURES[kind])
            elif kind is not Packed and (traits := inputs.traits_of(kind)) and traits(value):
                self._tensors[name] = value
                yield self._require(name, value, ["{}.is_nested"])  # The guard would abort the process.
            else:
                yield None

    def tensor_lines(self) -> Iterator[str | None]:
        """The guard that `torch.compile` uses compares classes, kinds, devices and layouts in one call."""
        if not (tensors := self._tensors.values()):
            return
        torch = sys.modules["torch"]
        try:
            guards = torch._C._dynamo.guards.TensorGuards(
                *tensors,
                dynamic_dims_sizes=[list(each.shape) for each in tensors],
                dynamic_dims_strides=[list(each.stride()) for each in tensors],
            )
        except (AttributeError, TypeError):  # It is not part of PyTorch's public interface.
            yield None
            return
        yield f"if not {self._name(guards.check)}({', '.join(self._tensors)}): return"
        yield f"if {self._name(torch.autograd.forward_ad)}._current_level >= 0: return"  # It misses tangents.
        if any(each.requires_grad for each in tensors):
            yield f"if {self._name(torch.is_grad_enabled)}(): return"
