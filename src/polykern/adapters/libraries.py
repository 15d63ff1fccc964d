"""A vendor's shared library, with a table of just the entry points that an adapter uses."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from ctypes import CDLL, CFUNCTYPE, c_void_p, cast
from typing import Any

from polykern.errors import DriverError

Prototype = tuple[Any, ...]
"""The ctypes of an entry point's result, and then of its parameters. A test holds each to the headers."""


class Library:
    """The first of some files that exists. `what` is its name in errors, such as "the CUDA driver"."""

    def __init__(
        self,
        what: str,
        files: Iterable[str],
        prototypes: Mapping[str, Prototype],
        optional: Collection[str] = (),
    ) -> None:
        self.file, self._library = _first(what, files)
        self.addresses: dict[str, int] = {}
        self.functions: dict[str, Any] = {}  # neither holds an optional entry point that is absent
        for symbol, prototype in prototypes.items():
            if entry_point := getattr(self._library, symbol, None):
                self.addresses[symbol] = cast(entry_point, c_void_p).value or 0
                self.functions[symbol] = CFUNCTYPE(*prototype)(self.addresses[symbol])
            elif symbol not in optional:
                raise DriverError(f"{what} is too old: update it ({self.file} lacks {symbol})")


def _first(what: str, files: Iterable[str]) -> tuple[str, CDLL]:
    """One that is there and broken is not passed over: the next could be of another version."""
    absences = []
    for file in files:
        try:
            return file, CDLL(file)
        except OSError as error:
            if not str(error).startswith(f"{file}: cannot open"):
                raise DriverError(f"{what} cannot be loaded ({error})") from None
            absences.append(str(error))
    raise DriverError(f"{what} is not installed ({absences[0]})")
