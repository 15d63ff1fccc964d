"""Prints each row as it is measured, and then one Markdown table of ratios and targets."""

from __future__ import annotations

import os
import platform
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import Failure, Results
from benchmarks.peers import cores
from benchmarks.rows import Row, Target

HEADINGS = ("suite", "case", "size", "polykern", "rival", "its figure", "speed-up", "target", "")


def figure(value: float | Failure, unit: str) -> str:
    if isinstance(value, Failure):
        return "FAILED"
    if unit == "bytes":
        return f"{value / 1024:.0f} KiB"
    scale, name = (1e6, "µs") if value < 0.9995e-3 else (1e3, "ms") if value < 0.9995 else (1, "s")
    return f"{value * scale:#.3g}".rstrip(".") + f" {name}"


def machine(descriptions: Mapping[str, str | Failure]) -> str:
    details = Path("/proc/cpuinfo")
    model = details.exists() and re.search(r"model name\s*: (.*)", details.read_text())
    lines = [
        f"{model[1] if model else platform.machine()}, {cores()} cores, load {os.getloadavg()[0]:.1f}",
        platform.platform(),
        f"Python {platform.python_version()}, NumPy {version('numpy')}, llvmlite {version('llvmlite')}",
    ]
    for peer, text in descriptions.items():
        lines.append(f"  {peer:22} {f'absent ({text.reason:.120})' if isinstance(text, Failure) else text}")
    return "\n".join(lines)


def details(suite: str, row: Row, results: Results) -> str:
    """Every contender's figure, and its ratio to polykern's."""
    lines = [f"{suite} / {row.case} / {row.size}"]
    own = results.get("polykern")
    for label, value in results.items():
        if isinstance(value, Failure):
            remark = value.reason
        else:
            remark = f"{value / own:7.2f}x" if isinstance(own, float) and row.unit == "seconds" else ""
        lines.append(f"  {label:32} {figure(value, row.unit):>10}  {remark}".rstrip())
    return "\n".join(lines)


def _rival(target: Target, results: Results) -> tuple[float, str] | None:
    """The best figure among the target's rivals, with its label."""
    if not target.rivals:
        return 0.0, ""
    figures = [
        (value, label)
        for label, value in results.items()
        if fnmatchcase(label, target.rivals)
        and not isinstance(value, Failure)
        and not (target.rivals == "*" and label.startswith("polykern"))
    ]
    return min(figures, default=None)


def verdicts(suite: str, row: Row, results: Results) -> Iterator[tuple[str, ...]]:
    """The table's lines for a row: one for each target, or else one against the best peer."""
    for target in row.targets or [Target("", "*")]:
        if (own := results.get(target.subject)) is None:
            continue
        best, label = _rival(target, results) or (None, "")
        if isinstance(own, Failure):
            verdict = "FAILED"
        elif not target.text:
            verdict = ""
        elif best is None or not isinstance(
            floor := results.get(target.floor) if target.floor else 0.0, float
        ):
            verdict = "no rival ran"
        else:
            verdict = "met" if own - floor <= (best - floor) / target.speedup + target.slack else "MISSED"
        rival = figure(best, row.unit) if label else ""
        ratio = f"{best / own:.2f}x" if label and own and not isinstance(own, Failure) else ""
        case = row.case + target.subject.removeprefix("polykern")
        yield suite, case, row.size, figure(own, row.unit), label, rival, ratio, target.text, verdict


def mean(suite: str, scale: str, target: Target, rows: Sequence[Results]) -> Iterator[tuple[str, ...]]:
    """The table's line for the geometric mean of the speed-ups on each row's best rival, if any ran."""
    speedups = [
        rival[0] / own
        for results in rows
        if isinstance(own := results.get(target.subject), float) and (rival := _rival(target, results))
    ]
    if speedups:
        value = statistics.geometric_mean(speedups)
        judged = (
            (target.text, "met" if value >= target.speedup else "MISSED") if scale == "large" else ("", "")
        )
        yield (
            suite,
            f"geometric mean of {len(speedups)}",
            scale,
            "",
            "the fastest",
            "",
            f"{value:.2f}x",
            *judged,
        )


def table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(HEADINGS, *lines, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in (HEADINGS, rule, *lines)
    )
