"""A graph that is ready to replay: each step with its program and words. An update makes a new one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.errors import ArgumentValueError, CompileError
from polykern.runtime.graphs.commands import Command, Launched, Native
from polykern.runtime.graphs.dependencies import dependencies
from polykern.runtime.graphs.steps import Planner, Step

if TYPE_CHECKING:
    from polykern.runtime.devices import OpenDevice
    from polykern.runtime.graphs.numbers import Slot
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
        self.unstored = {keeper for step in steps if step.fused for keeper in step.fused.unstored}
        self.hides_stores = bool(self.unstored)  # from their keepers, until it is replayed
        self.slots: dict[tuple[int, int], Slot | None] = {}  # by a command and a parameter's position

    def note_replay(self) -> None:
        for keeper in self.unstored:
            keeper.lacks_stores = True
        self.hides_stores = False

    def is_like(self, other: Structure) -> bool:
        if self.steps == other.steps:
            return True
        return [s[:-1] for s in self.steps] == [s[:-1] for s in other.steps] and self.after == other.after

    @cached_property
    def after(self) -> list[tuple[int, ...]]:
        """For each step, the earlier ones that it must follow."""
        return dependencies([step.spans for step in self.steps])

    def earlier(self, step: int) -> tuple[int, ...]:
        return self.after[step]


class Arrays(NamedTuple):
    """All that a replay uses, with one view for each allocation."""

    read: tuple[View, ...]
    written: tuple[View, ...]
    blocks: tuple[tuple[Block, ...], tuple[Block, ...]]  # of those read, and of those written
    foreign: tuple[View, ...]  # the tensors, and other libraries' device arrays

    @staticmethod
    def of(commands: Sequence[Command]) -> Arrays:
        used: dict[object, View] = {}
        stored: dict[object, View] = {}
        for command in commands:
            firsts = command.written
            for first, view in command.views.items():
                (stored if first in firsts else used)[view.block or view.owner] = view
        read, written = (
            tuple([view for key, view in used.items() if key not in stored]),
            tuple(stored.values()),
        )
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
    def of(
        commands: Sequence[Command], planner: Planner, opened: OpenDevice, before: Schedule | None = None
    ) -> Schedule:
        """It shares all that it can with the one `before`, whose recordings then need only be updated."""
        while True:
            steps = planner.steps(commands)
            work = [ready for step in steps if (ready := _resolved(step, commands, planner, opened))]
            if len(work) == len(steps):
                break
        structure = Structure(steps, commands)
        if before and structure.is_like(before.structure):
            structure = before.structure
            work = [old if old == new else new for old, new in zip(before.work, work, strict=True)]
        return Schedule(commands, structure, work, Arrays.of(commands), any(map(_can_fault, work)))

    def updated(
        self,
        commands: Sequence[Command],
        changed: Collection[int],
        moved: bool,
        planner: Planner,
        opened: OpenDevice,
    ) -> Schedule:
        """With other words in some commands, which leave the proofs of fusion and the dependencies true."""
        structure, work, can_fault = self.structure, list(self.work), self.can_fault
        for number in set(map(structure.step_of.__getitem__, changed)):
            ready = _resolved(structure.steps[number], commands, planner, opened)
            if ready is None:
                return Schedule.of(commands, planner, opened)
            work[number], can_fault = ready, can_fault or _can_fault(ready)
        return Schedule(commands, structure, work, Arrays.of(commands) if moved else self.arrays, can_fault)


def _can_fault(work: Ready | Native) -> bool:
    return isinstance(work, Ready) and bool(work.program.plan.sites)


def _resolved(
    step: Step, commands: Sequence[Command], planner: Planner, opened: OpenDevice
) -> Ready | Native | None:
    """None if the device cannot take a fused kernel, which the planner is then told."""
    first = commands[step.commands[0]]
    if not isinstance(first, Launched):
        return first
    trace: Any = first.trace
    family, words = first.family, first.words
    if step.fused:
        trace, family, sources = step.fused[:3]
        gathered: list[int] = []
        for index, start, stop in sources:
            gathered += commands[index].words[start:stop]  # type: ignore[union-attr]
        words = tuple(gathered)
    try:
        return Ready(family.loaded(opened, words) or family.load(trace, opened, words), words)
    except (CompileError, ArgumentValueError) as error:
        if not step.fused:
            raise
        planner.refused |= dict.fromkeys(
            step.commands, f"the fused kernel could not be built: {str(error).splitlines()[0]}"
        )
        return None
