"""The short way for the usual update: of numbers on which neither fusion nor any compiled code depends."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polykern.compiler.signature import NumpyScalar, PythonScalar, placed, word_count
from polykern.errors import Error
from polykern.runtime.arguments import scalar_words
from polykern.runtime.graphs.commands import Launched
from polykern.runtime.graphs.schedule import Ready, Schedule
from polykern.runtime.variants import words_in

if TYPE_CHECKING:
    from polykern.runtime.graphs.steps import Planner
    from polykern.runtime.graphs.updates import NewValue
    from polykern.runtime.parameters import Rule
    from polykern.runtime.variants import Program

_new = tuple.__new__  # It takes half the time of a NamedTuple's own.
_PYTHON_NUMBERS = float, int, bool, complex
_UNKNOWN: Any = object()


class Slot(NamedTuple):
    """Where such a number lies, for as long as its step has this program."""

    program: Program
    step: int
    type: PythonScalar | NumpyScalar
    rule: Rule | None
    in_command: int  # its first word
    in_step: int


def renumbered(schedule: Schedule, values: Iterable[NewValue], planner: Planner) -> Schedule | None:
    """None if any value is of another kind, or is wrong."""
    slots = schedule.structure.slots
    commands: list[Any] = [*schedule.commands]
    work: list[Any] = [*schedule.work]
    last_value = last_rule = _UNKNOWN
    for index, position, value in values:
        slot = slots.get((index, position), _UNKNOWN)
        if slot is _UNKNOWN or (slot and slot.program is not work[slot.step].program):
            slot = slots[index, position] = _slot(schedule, index, position, planner)
        if not slot:
            return None
        program, step, captured, rule, first, start = slot
        if value is not last_value or rule is not last_rule:
            try:
                number = rule(value, "") if rule else value
                if type(number) not in _PYTHON_NUMBERS and not _is_numpys(number):
                    return None
                kind, words = scalar_words(number, "")
            except Error:
                return None
            last_value, last_rule, new, count = value, rule, tuple(words), len(words)
        if kind != captured:
            return None
        command, old = commands[index], work[step].words
        own = command.words[:first] + new + command.words[first + count :]
        commands[index] = _new(Launched, (own, *command[1:]))
        work[step] = _new(
            Ready, (program, own if old is command.words else old[:start] + new + old[start + count :])
        )
    return _new(Schedule, (commands, schedule.structure, work, *schedule[3:]))


def _is_numpys(number: object) -> bool:
    return isinstance(number, np.generic) and type(number) is number.dtype.type


def _slot(schedule: Schedule, index: int, position: int, planner: Planner) -> Slot | None:
    command, number = schedule.commands[index], schedule.structure.step_of[index]
    ready, fused = schedule.work[number], schedule.structure.steps[number].fused
    assert isinstance(command, Launched) and isinstance(ready, Ready)
    if not isinstance(kind := command.types[position], PythonScalar | NumpyScalar):
        return None
    first, count = list(placed(command.types))[position][1], word_count(kind)
    start = first
    if fused:
        before = fused.sources[: fused.sources.index((index, first, first + count))]
        start = sum(high - low for _, low, high in before)
    is_guarded = not set(words_in(ready.program.plan.guard)).isdisjoint(range(start, start + count))
    if is_guarded or planner.consults(command, range(first, first + count)):
        return None
    return Slot(ready.program, number, kind, command.parameters[position].rule, first, start)
