"""The text of `graph.explain`."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING

from polykern.runtime.graphs.schedule import Ready, Schedule
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.runtime.devices import Device


def names_in(schedule: Schedule, number: int) -> list[str]:
    """Those of a step's commands, with a count for any that is repeated."""
    names = (schedule.commands[index].name for index in schedule.structure.steps[number].commands)
    counted = ((name, len(list(same))) for name, same in groupby(names))
    return [name if count == 1 else f"{name} ({count} times)" for name, count in counted]


def size_of(schedule: Schedule, number: int) -> str:
    work = schedule.work[number]
    if not isinstance(work, Ready):
        return ""
    return " x ".join(map(str, work.words[Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + work.program.plan.rank]))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def explanation(schedule: Schedule, device: Device) -> str:
    structure = schedule.structure
    counts = _counted(len(schedule.commands), "command"), _counted(len(structure.steps), "step")
    lines = [f"{' in '.join(counts)} on {device}"]
    for number, step in enumerate(structure.steps):
        names, size = ", ".join(names_in(schedule, number)), size_of(schedule, number)
        lines.append(f"step {number}: {'fused ' * bool(step.fused)}{names}{size and f' over {size}'}")
        if number and step.reason:
            lines.append(f"  not fused with step {number - 1}: {step.reason}")
        if step.fused and step.fused.dropped:
            lines.append(f"  never stored, since only the graph sees them: {', '.join(step.fused.dropped)}")
        if after := structure.after[number]:
            lines.append(f"  follows step{'s' * (len(after) > 1)} {', '.join(map(str, after))}")
    return "\n".join(lines) + "\n"
