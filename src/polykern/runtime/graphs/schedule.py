"""A graph that is ready to replay: each step with its program and words. An update makes a new one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

from polykern.errors import ArgumentValueError, CompileError
from polykern.runtime.graphs.commands import Command, Launched, Native
from polykern.runtime.graphs.dependencies import dependencies
from polykern.runtime.graphs.steps import Planner, Step, spans_of

if TYPE_CHECKING:
    from polykern.compiler.trace import Trace
    from polykern.runtime.devices import OpenDevice
    from polykern.runtime.pool import Block
    from polykern.runtime.variants import Program
    from polykern.runtime.views import View


class Ready(NamedTuple):
    program: Program
    words: tuple[int, ...]


class Structure:
    """What stays as it is when only numbers and addresses change."""

    def __init__(self, steps: Sequence[Step], commands: Sequence[Command]) -> None:
        self.steps = steps
        self.step_of = {index: number for number, step in enumerate(steps) for index in step.commands}
        self.calls_python = any(isinstance(c, Native) and callable(c.work) for c in commands)
        # A native command that names no array may use any.
        self._spans = [
            None
            if not commands[step.commands[0]].views and isinstance(commands[step.commands[0]], Native)
            else {span for index in step.commands for span in spans_of(commands[index])}
            for step in steps
        ]

    @cached_property
    def after(self) -> list[tuple[int, ...]]:
        """For each step, the earlier ones that it must follow."""
        return dependencies(self._spans)


class Arrays(NamedTuple):
    """All that a replay uses, with one view for each allocation."""

    read: tuple[View, ...]
    written: tuple[View, ...]
    blocks: tuple[tuple[Block, ...], tuple[Block, ...]]  # of those read, and of those written
    foreign: tuple[View, ...]  # the tensors, and other libraries' device arrays

    @staticmethod
    def of(commands: Sequence[Command]) -> Arrays:
        views: dict[bool, dict[object, View]] = {False: {}, True: {}}
        for command in commands:
            for first, view in command.views.items():
                views[first in command.written][view.block or view.owner] = view
        read = tuple(view for key, view in views[False].items() if key not in views[True])
        written = tuple(views[True].values())
        read_blocks, written_blocks = (tuple(v.block for v in each if v.block) for each in (read, written))
        foreign = (v for v in (*read, *written) if v.tensor is not None or (v.device and not v.block))
        return Arrays(read, written, (read_blocks, written_blocks), tuple(foreign))


class Schedule(NamedTuple):
    commands: Sequence[Command]
    structure: Structure
    work: Sequence[Ready | Native]  # for each step
    arrays: Arrays
    can_fault: bool

    @staticmethod
    def of(commands: Sequence[Command], planner: Planner, opened: OpenDevice) -> Schedule:
        while True:
            steps = planner.steps(commands)
            work = [_resolved(step, commands, planner, opened) for step in steps]
            if None not in work:
                return _assembled(commands, Structure(steps, commands), work, Arrays.of(commands))

    def updated(
        self,
        commands: Sequence[Command],
        changed: Collection[int],
        moved: bool,
        planner: Planner,
        opened: OpenDevice,
    ) -> Schedule:
        """With other words in some commands, which leave the proofs of fusion and the dependencies true."""
        work: list[Ready | Native | None] = list(self.work)
        for number in {self.structure.step_of[index] for index in changed}:
            work[number] = _resolved(self.structure.steps[number], commands, planner, opened)
            if work[number] is None:
                return Schedule.of(commands, planner, opened)
        return _assembled(commands, self.structure, work, Arrays.of(commands) if moved else self.arrays)


def _assembled(
    commands: Sequence[Command], structure: Structure, work: Sequence[Ready | Native | None], arrays: Arrays
) -> Schedule:
    can_fault = any(isinstance(each, Ready) and each.program.plan.sites for each in work)
    return Schedule(commands, structure, cast("Sequence[Ready | Native]", work), arrays, can_fault)


def _resolved(
    step: Step, commands: Sequence[Command], planner: Planner, opened: OpenDevice
) -> Ready | Native | None:
    """None if the device cannot take a fused kernel, which the planner is then told."""
    first = commands[step.commands[0]]
    if not isinstance(first, Launched):
        return first
    trace, family, words = cast("Trace", first.trace), first.family, first.words
    if step.fused:
        trace, family, sources, _ = step.fused
        words = tuple(
            w for index, start, stop in sources for w in cast(Launched, commands[index]).words[start:stop]
        )
    try:
        return Ready(family.loaded(opened, words) or family.load(trace, opened, words), words)
    except (CompileError, ArgumentValueError) as error:
        if not step.fused:
            raise
        planner.refused |= dict.fromkeys(
            step.commands, f"the device refused the fused kernel: {str(error).splitlines()[0]}"
        )
        return None
