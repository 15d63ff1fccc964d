"""Device selectors: the grammar of `ONEAPI_DEVICE_SELECTOR`, parsed strictly, and its shorthands."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from polykern.errors import ArgumentValueError
from polykern.spec import DeviceType

BACKEND_NAMES = ("native_cpu", "cuda", "hip", "level_zero", "opencl", "python")
"""The names that a selector may use even where no adapter has them."""

_SHORTHANDS = {"cpu": "native_cpu:*", "gpu": "*:gpu"}
_TYPES = {type.name.lower(): type for type in DeviceType}
# Up to three parts with dots between them; after a wildcard come only wildcards.
_POSITION = r"(?!.*\*\.[0-9])([0-9]{1,9}|\*)(\.([0-9]{1,9}|\*)){0,2}"


class _Term(NamedTuple):
    """One backend or `*`, and one way of naming devices in it."""

    backend: str
    device: DeviceType | str

    def covers(self, backend: str) -> bool:
        return self.backend in ("*", backend)

    def matches(self, backend: str, index: int, type: DeviceType) -> bool:
        # No adapter partitions its devices, so a position with a dot matches none.
        return self.covers(backend) and self.device in ("*", type, str(index))


class Selector(NamedTuple):
    """A device is selected if some term accepts it and none discards it."""

    accepted: tuple[_Term, ...]
    discarded: tuple[_Term, ...]

    def may_select(self, backend: str) -> bool:
        """Whether it is worth loading a backend."""
        if any(term.covers(backend) and term.device == "*" for term in self.discarded):
            return False
        return any(term.covers(backend) for term in self.accepted)

    def selects(self, backend: str, index: int, type: DeviceType) -> bool:
        accepted, discarded = (any(term.matches(backend, index, type) for term in terms) for terms in self)
        return accepted and not discarded


@lru_cache(maxsize=64)
def parse(text: str, backends: tuple[str, ...], source: str = "device selector") -> Selector:
    """Read a selector that may name these backends. `source` says in an error where it came from."""

    def refuse(reason: str) -> ArgumentValueError:
        return ArgumentValueError(f"malformed {source} {text!r}: {reason}")

    lowered = text.lower()
    expanded = _SHORTHANDS.get(lowered, f"{lowered}:*" if lowered in backends else lowered)
    accepted: list[_Term] = []
    discarded: list[_Term] = []
    for part in expanded.split(";"):
        if discarded and not part.startswith("!"):
            raise refuse("filters that start with '!' must come last")
        backend, colon, devices = part.removeprefix("!").partition(":")
        if not colon:
            raise refuse(f"expected backend:devices, such as 'cuda:0' or '*:gpu', and found {part!r}")
        if backend != "*" and backend not in backends:
            raise refuse(f"{backend!r} is no backend; choose from *, {', '.join(backends)}")
        for device in devices.split(","):
            if device not in _TYPES and not re.fullmatch(_POSITION, device):
                raise refuse(f"{device!r} is no device; give a number, *, {', '.join(_TYPES)}")
            named = _TYPES.get(device) or (str(int(device)) if device.isdigit() else device)
            (discarded if part.startswith("!") else accepted).append(_Term(backend, named))
    return Selector(tuple(accepted) or (_Term("*", "*"),), tuple(discarded))
