"""What the layers' reports have in common."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING

import polykern
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.adapters.interface import Place
    from polykern.runtime.layers.stack import Call

_PACKAGE = os.path.dirname(polykern.__file__) + os.sep
_PLUMBING = ("contextlib", "threading")


def printable(name: str) -> str:
    """A user's name or path, with whatever a terminal would obey written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first columns are aligned to the left, and the numbers after them to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join((str.ljust if n < text_columns else str.rjust)(c, widths[n]) for n, c in enumerate(row))
        for row in cells
    )


def frames() -> list[FrameType]:
    """This thread's frames, the innermost first."""
    found = [sys._getframe(1)]
    while caller := found[-1].f_back:
        found.append(caller)
    return found[1:]


def user_site() -> tuple[str, int]:
    """The file and line that called into polykern."""
    for frame in frames():
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE) and frame.f_globals.get("__name__") not in _PLUMBING:
            return file, frame.f_lineno
    return "polykern", 0


def global_size(call: Call) -> tuple[int, ...]:
    """Of a launch."""
    return tuple(call.arguments["words"][Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + call.arguments["plan"].rank])


def direction(call: Call) -> str:
    """Of a copy, such as "host to device". Memory that the host can reach counts as the host's."""

    def side(place: Place | None) -> str:
        return "device" if place and place.memory and place.memory.host_address is None else "host"

    return f"{side(call.arguments.get('source'))} to {side(call.arguments.get('destination'))}"
