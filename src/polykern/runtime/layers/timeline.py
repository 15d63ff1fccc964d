"""A profile's spans as a picture. However many there are, it keeps a bounded number of bars."""

from __future__ import annotations

import html
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from polykern.runtime.layers.text import printable
from polykern.runtime.layers.timing import Span
from polykern.runtime.svg import tag

_MOST_BARS = 4096
_MOST_TRACKS = 16
_MOST_LANES = 60  # that are drawn
_MOST_LETTERS = 34
_LEFT, _WIDTH, _RIGHT, _ROW, _MARGIN = 270, 520, 150, 18, 8  # in pixels
_COLOURS = {"kernel": "#2a6fb0", "copy": "#d9822b", "compile": "#7d8590"}
_INK, _GRID = "#24292f", "#e1e4e8"
_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


class _Lane(NamedTuple):
    track: str  # a thread or a queue
    kind: str
    name: str


class _Bar(NamedTuple):
    """One span, or several that started close together."""

    start: float
    end: float
    calls: int
    seconds: float  # that were spent in them

    def joined(self, other: _Bar) -> _Bar:
        start, end = min(self.start, other.start), max(self.end, other.end)
        return _Bar(start, end, self.calls + other.calls, self.seconds + other.seconds)


class Timeline:
    """A lane has one bar for each `grain` of time in which a span starts. The grain grows as spans come."""

    def __init__(self) -> None:
        self._bars: dict[tuple[_Lane, int], _Bar] = {}
        self._grain = 1e-7
        self._room = _MOST_BARS
        self._tracks: dict[tuple[str, int | None], str] = {}

    def add(self, span: Span) -> None:
        step = span.details.get("step")
        lane = _Lane(self._track(span), span.kind, f"{step} {span.name}" if step else span.name)
        self._put(lane, _Bar(span.start, span.start + span.seconds, 1, span.seconds))
        if len(self._bars) > self._room:
            bars, self._bars = self._bars, {}
            first, last = (pick(bar.start for bar in bars.values()) for pick in (min, max))
            lanes = len({lane for lane, _ in bars})
            self._grain = max(self._grain, (last - first) * min(2 * lanes / _MOST_BARS, 1))
            for (lane, _), bar in bars.items():
                self._put(lane, bar)
            self._room = max(_MOST_BARS, 2 * len(self._bars))

    def _put(self, lane: _Lane, bar: _Bar) -> None:
        key = lane, int(bar.start / self._grain)
        self._bars[key] = self._bars[key].joined(bar) if key in self._bars else bar

    def _track(self, span: Span) -> str:
        key = (threading.current_thread().name, None) if span.queue is None else (span.device, span.queue)
        if key not in self._tracks:
            if len(self._tracks) >= _MOST_TRACKS:
                return "other threads and queues"
            number = sum(owner == span.device for owner, _ in self._tracks) + 1
            self._tracks[key] = f"host, {key[0]}" if span.queue is None else f"{key[0]}, queue {number}"
        return self._tracks[key]

    def svg(self) -> str:
        lanes: dict[_Lane, list[_Bar]] = defaultdict(list)
        for (lane, _), bar in sorted(self._bars.copy().items(), key=lambda item: item[1].start):
            lanes[lane].append(bar)
        origin = min((bars[0].start for bars in lanes.values()), default=0.0)
        length = max((bar.end - origin for bars in lanes.values() for bar in bars), default=0.0) or 1e-6
        drawn = set(sorted(lanes, key=lambda lane: -sum(bar.seconds for bar in lanes[lane]))[:_MOST_LANES])
        parts, top = [], _ROW + _MARGIN
        for track in dict.fromkeys(lane.track for lane in lanes if lane in drawn):
            parts.append(_text(_shortened(track), _MARGIN, top, font_weight="bold"))
            top += _ROW
            for lane in (lane for lane in lanes if lane.track == track and lane in drawn):
                parts += _lane(lane, lanes[lane], top, origin, length)
                top += _ROW
        if len(lanes) > len(drawn) or not lanes:
            note = f"and {len(lanes) - len(drawn)} shorter lanes" if lanes else "nothing was timed"
            parts.append(_text(note, _MARGIN, top))
            top += _ROW
        width, height = _LEFT + _WIDTH + _RIGHT, top + _MARGIN
        ground = tag("rect", width=width, height=height, fill="white")  # A notebook's theme may be dark.
        return tag(
            "svg",
            "\n".join([ground, *_axis(length, top), *parts]),
            xmlns="http://www.w3.org/2000/svg",
            width=width,
            height=height,
            viewBox=f"0 0 {width} {height}",
            font_family="monospace",
            font_size=12,
            fill=_INK,
        )


def _lane(lane: _Lane, bars: list[_Bar], top: int, origin: float, length: float) -> Iterator[str]:
    """A bar of several spans is as pale as they leave it idle. Pointing at one tells its times."""
    yield _text(_shortened(lane.name), 2 * _MARGIN, top)
    for bar in bars:
        took = bar.end - bar.start
        yield tag(
            "rect",
            tag("title", f"{_summary([bar])}, from {_duration(bar.start - origin)}"),
            x=f"{_LEFT + (bar.start - origin) / length * _WIDTH:.1f}",
            y=top + 2,
            width=f"{max(took / length * _WIDTH, 1):.1f}",
            height=_ROW - 4,
            fill=_COLOURS[lane.kind],
            opacity=f"{min(max(bar.seconds / took, 0.25), 1) if took else 1:.2f}",
        )
    yield _text(_summary(bars), _LEFT + _WIDTH + _RIGHT - _MARGIN, top, text_anchor="end")


def _axis(length: float, bottom: int) -> Iterator[str]:
    power = 10 ** math.floor(math.log10(length / 7))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 7 >= length)
    for tick in range(int(length / step) + 1):
        x = round(_LEFT + tick * step / length * _WIDTH)
        yield tag("line", x1=x, x2=x, y1=_ROW + 2, y2=bottom, stroke=_GRID)
        yield _text(_duration(tick * step), x, 2, text_anchor="middle")


def _summary(bars: list[_Bar]) -> str:
    return f"{sum(bar.calls for bar in bars):,} in {_duration(sum(bar.seconds for bar in bars))}"


def _duration(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    return next((f"{rounded / unit:g} {name}" for unit, name in _UNITS if rounded >= unit), "0")


def _shortened(name: str) -> str:
    shown = printable(name)
    return shown if len(shown) <= _MOST_LETTERS else shown[: _MOST_LETTERS - 1] + "…"


def _text(text: str, x: int, top: int, **style: object) -> str:
    return tag("text", html.escape(text), x=x, y=top + _ROW - 5, **style)
