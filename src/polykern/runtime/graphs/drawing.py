"""A graph's steps as a picture: DOT for Graphviz, and SVG for notebooks, which needs no other program."""

from __future__ import annotations

import html
from collections import Counter

from polykern.runtime.graphs.schedule import Schedule
from polykern.runtime.graphs.text import names_in, size_of
from polykern.runtime.svg import tag

_MOST_NAMES = 6
_MOST_DRAWN = 200  # steps
_LINE, _LETTER, _MARGIN, _GAP = 16, 8, 8, 26  # in pixels
_GREY = "#888"
_FILLS = {False: "#eef1f5", True: "#d6ecd9"}  # by whether a step is fused


def _lines(schedule: Schedule, number: int) -> list[str]:
    names = names_in(schedule, number)
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES - 1 :] = [f"and {len(names) - _MOST_NAMES + 1} more"]
    lines = [*names, *filter(None, [size_of(schedule, number)])]
    return ["".join(c if c.isprintable() else " " for c in line) for line in lines]


def dot(schedule: Schedule) -> str:
    """Labels are in DOT's HTML form, in which a quote means nothing, and a backslash still does."""
    structure, lines = schedule.structure, ["node [shape=box, style=filled];"]
    for number, step in enumerate(structure.steps):
        label = "<br/>".join(html.escape(line).replace("\\", "\\\\") for line in _lines(schedule, number))
        lines.append(f'step{number} [label=<{label}>, fillcolor="{_FILLS[bool(step.fused)]}"];')
        lines += (f"step{earlier} -> step{number};" for earlier in structure.after[number])
    return "\n  ".join(["digraph {", *lines]) + "\n}\n"


def svg(schedule: Schedule) -> str:
    """Each step lies in the row below the last that it follows."""
    structure = schedule.structure
    labels = [_lines(schedule, number) for number in range(min(len(structure.steps), _MOST_DRAWN))]
    rows: list[int] = []
    for after in structure.after[: len(labels)]:
        rows.append(max((rows[earlier] + 1 for earlier in after), default=0))
    width = max((len(line) for label in labels for line in label), default=0) * _LETTER + 2 * _MARGIN
    heights = [len(label) * _LINE + _MARGIN for label in labels]
    tops = [1]
    for row in range(max(rows, default=-1) + 1):
        tops.append(tops[-1] + _GAP + max(h for h, own in zip(heights, rows, strict=True) if own == row))
    placed: Counter[int] = Counter()
    centres, edges, boxes = [], [], []
    for number, (label, row) in enumerate(zip(labels, rows, strict=True)):
        left, top = 1 + placed[row] * (width + _GAP), tops[row]
        placed[row] += 1
        centres.append(left + width // 2)
        for earlier in structure.after[number]:
            start = f"{centres[earlier]},{tops[rows[earlier]] + heights[earlier]}"
            bend = start  # One that passes a row bends around it.
            if rows[earlier] + 1 < row:
                side = max(centres[earlier], centres[-1]) + width + _GAP
                bend = f"{side},{(tops[rows[earlier] + 1] + top) // 2}"
            path = f"M{start} Q{bend} {centres[-1]},{top}"
            edges.append(tag("path", d=path, stroke=_GREY, fill="none", marker_end="url(#pk-tip)"))
        fill = _FILLS[bool(structure.steps[number].fused)]
        boxes.append(
            tag("rect", x=left, y=top, width=width, height=heights[number], rx=4, fill=fill, stroke=_GREY)
        )
        boxes += (
            tag("text", html.escape(text), x=centres[-1], y=top + n * _LINE)
            for n, text in enumerate(label, 1)
        )
    if left_out := len(structure.steps) - len(labels):
        boxes.append(tag("text", f"and {left_out} more steps", x=100, y=tops[-1] - _MARGIN, fill=_GREY))
    tip = tag("path", d="M0,0 8,4 0,8", fill=_GREY)
    arrow = tag("marker", tip, id="pk-tip", refX=8, refY=4, markerWidth=8, markerHeight=8, orient="auto")
    return tag(
        "svg",
        "\n".join([arrow, *edges, *boxes]),
        xmlns="http://www.w3.org/2000/svg",
        width=max(max(placed.values(), default=0) * (width + _GAP), 200),
        height=tops[-1],
        font_family="monospace",
        font_size=12,
        text_anchor="middle",
    )
