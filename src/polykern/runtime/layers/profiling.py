"""`pk.profile`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from polykern.runtime.layers import text
from polykern.runtime.layers.timeline import Timeline
from polykern.runtime.layers.timing import Span, Timing

_ORDER = ("kernel", "copy", "compile")


class Row(NamedTuple):
    """The times of one kernel, one direction of copying, or one step of compiling a kernel."""

    kind: str  # "kernel", "copy" or "compile"
    name: str
    step: str  # of compiling: "read_source", "compile" or "load"
    device: str
    calls: int
    seconds: float  # in all
    shortest: float
    longest: float
    nbytes: int  # copied


class Profile(Timing):
    """Adds up kernel, copy and compile times. They are complete once it is off."""

    operations = frozenset({"launch", "copy", "host_copy", "read_source", "compile", "load"})

    def __init__(self, *, show: bool = True) -> None:
        super().__init__()
        self._show = show
        self._rows: dict[tuple[str, str, str, str], Row] = {}
        self._timeline = Timeline()

    def add(self, span: Span) -> None:
        if span.kind in _ORDER:
            self._timeline.add(span)
            key = span.kind, span.name, span.details.get("step", ""), span.device
            row = self._rows.get(key) or Row(*key, 0, 0.0, span.seconds, span.seconds, 0)
            self._rows[key] = Row(
                *key,
                row.calls + 1,
                row.seconds + span.seconds,
                min(row.shortest, span.seconds),
                max(row.longest, span.seconds),
                row.nbytes + span.details.get("nbytes", 0),
            )

    @property
    def rows(self) -> list[Row]:
        """Kernels, then copies, then compiles; the longest first."""
        return sorted(self._rows.values(), key=lambda row: (_ORDER.index(row.kind), -row.seconds))

    @property
    def kernels(self) -> list[Row]:
        return [row for row in self.rows if row.kind == "kernel"]

    @property
    def copies(self) -> list[Row]:
        return [row for row in self.rows if row.kind == "copy"]

    @property
    def compiles(self) -> list[Row]:
        return [row for row in self.rows if row.kind == "compile"]

    def finish(self) -> None:
        super().finish()
        if self._show:
            print(self)

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        """The timeline, with a lane for each name on each thread and queue. It is written to any `path`."""
        picture = self._timeline.svg()
        if path is not None:
            Path(path).write_text(picture, "utf-8")
        return picture

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def __repr__(self) -> str:
        lines = [("what", "name", "device", "calls", "total ms", "mean us", "min us", "max us", "GB/s")]
        for row in self.rows:
            each = row.seconds / row.calls, row.shortest, row.longest
            lines.append(
                (
                    row.step or row.kind,
                    row.name,
                    row.device,
                    f"{row.calls:,}",
                    f"{row.seconds * 1e3:,.3f}",
                    *(f"{seconds * 1e6:,.1f}" for seconds in each),  # type: ignore[arg-type]
                    f"{row.nbytes / row.seconds / 1e9:.1f}" if row.nbytes and row.seconds else "",
                )
            )
        return text.table(lines, 3) if self._rows else "polykern: nothing was launched, copied or compiled"


def profile(*, show: bool = True) -> Profile:
    """`with pk.profile() as p:` times the block's kernels, copies and compiles, and prints them as a table.

    Leaving the block waits for the work that it queued. `p.rows` is the table as data, and `p.to_svg()` a
    timeline, which a notebook shows for `p`.
    """
    return Profile(show=show)
