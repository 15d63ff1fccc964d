"""Runs a schedule on one stream: as the adapter's recording if it makes one, and else by the native loop."""

from __future__ import annotations

import ctypes
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from polykern.adapters import recordings
from polykern.runtime import backlog, devices
from polykern.runtime.graphs import loop
from polykern.runtime.graphs.commands import Held, Native
from polykern.runtime.graphs.schedule import Ready, Schedule
from polykern.runtime.streams import FaultRecord, State, Stream
from polykern.spec import Record, Word

if TYPE_CHECKING:
    from polykern.runtime.graphs.schedule import Structure

_MOST_AT_ONCE = 1 << 12  # launches of one call on a queue's own thread, where no signal arrives


class _Stretch:
    """Steps in a row that need no Python."""

    def __init__(self, stream: Stream, schedule: Schedule, numbers: range) -> None:
        self._stream, self._numbers = stream, numbers
        self._structure: Structure = schedule.structure
        self._work = list(schedule.work[numbers.start : numbers.stop])
        self._claim, self._record = ctypes.c_int64(), FaultRecord()  # for the host, which raises at once
        self._commands = list(map(self._command, numbers, self._work))
        self._held: Held | None = None
        self._routine = loop.routine()
        self._record_anew()

    def _command(self, number: int, work: Ready | Native) -> recordings.Command:
        stream, first = self._stream, self._numbers.start
        earlier = () if stream.opened.is_host else self._structure.after[number]
        after = tuple(step - first for step in earlier if step >= first)
        if isinstance(work, Native):
            assert isinstance(work.work, Held)
            work.work.streams.add(stream)
            recording = work.work.recording
            return recordings.Command(recording.submitter, None, array("q", [0]), after, recording)
        words = array("q", work.words)
        if stream.opened.is_host:
            words[Word.FAULT_CLAIM], words[Word.FAULT_RECORD] = map(
                ctypes.addressof, (self._claim, self._record)
            )
        else:
            words[Word.FAULT_CLAIM], words[Word.FAULT_RECORD] = (
                stream.state[State.CLAIM],
                stream.state[State.RECORD],
            )
        words[Word.TAG] = work.program.number  # A launch's number is 0, which stands for any replay.
        return recordings.Command(work.program.submitter, work.program.plan, words, after)

    def _record_anew(self) -> None:
        stream, commands = self._stream, self._commands
        self._held = None
        if recording := stream.context.record_commands(stream.handle, commands):
            self._held = Held(recording, stream)
            commands = [commands[0]._replace(submitter=recording.submitter)]
        self._launches = (loop.Launch * len(commands))(*map(_launch, commands))
        self._loop = loop.Loop(
            ctypes.addressof(self._launches), len(commands), stream.handle, ctypes.addressof(self._record)
        )
        self._address = ctypes.addressof(self._loop)

    def update(self, schedule: Schedule) -> None:
        is_current = True
        for index, (number, old) in enumerate(zip(self._numbers, self._work, strict=True)):
            if (new := schedule.work[number]) is not old:
                self._work[index], self._commands[index] = new, (command := self._command(number, new))
                if not self._held:
                    self._launches[index] = _launch(command)
                elif is_current:
                    is_current = self._held.recording.update(index, command)
        if not is_current:
            self._record_anew()

    def __call__(self, repeats: int) -> None:
        status = self._routine(self._address, repeats)
        if status or self._record[Record.SITE]:
            record = ctypes.addressof(self._record)
            try:
                work = self._work[self._loop.last]
                raise (
                    work.program.failure(status, record)
                    if isinstance(work, Ready)
                    else self._stream.context.error(status)
                )
            finally:
                self._claim.value = self._record[Record.SITE] = 0


def _launch(command: recordings.Command) -> loop.Launch:
    return loop.Launch(*command.submitter, command.words.buffer_info()[0])


class Replayer:
    """One graph on one stream. It is given the schedule at each replay, since updates do not wait for it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._lock = threading.RLock()
        self._schedule: Schedule | None = None
        self._pieces: Sequence[Callable[[int], None]] = ()

    def run(self, schedule: Schedule, repeats: int) -> None:
        stream = self._stream
        if not stream.opened.is_host:
            stream.note_replay(schedule.can_fault)
        if devices.observer:
            return self._run_observed(schedule, repeats)
        with self._lock:
            if schedule is not self._schedule:
                self.prepare(schedule)
            if len(self._pieces) == 1 and not stream.threaded:
                return self._pieces[0](repeats)
            each = max(_MOST_AT_ONCE // len(schedule.work), 1) if len(self._pieces) == 1 else 1
            for done in range(0, repeats, each):
                if backlog.is_stopped():
                    break
                for piece in self._pieces:
                    piece(min(each, repeats - done))
        return None

    def prepare(self, schedule: Schedule) -> None:
        with self._lock:
            before, self._schedule = self._schedule, None
            if before and before.structure is schedule.structure:
                for piece in self._pieces:
                    if isinstance(piece, _Stretch):
                        piece.update(schedule)
            else:
                self._pieces = self._cut(schedule)
            self._schedule = schedule

    def _cut(self, schedule: Schedule) -> list[Callable[[int], None]]:
        stream, pieces = self._stream, list[Callable[[int], None]]()
        for function, group in groupby(enumerate(schedule.work), lambda pair: _function_of(pair[1]) and pair):
            numbers = [number for number, _ in group]
            if function:
                pieces.append(_Call(stream, _function_of(function[1])))
            else:
                pieces.append(_Stretch(stream, schedule, range(numbers[0], numbers[-1] + 1)))
        return pieces

    def _run_observed(self, schedule: Schedule, repeats: int) -> None:
        """One step at a time, so that the layers see each."""
        stream, steps = self._stream, list[Callable[[], None]]()
        for number, work in enumerate(schedule.work):
            if isinstance(work, Ready):
                steps.append(partial(work.program.submit, stream, work.words))
            else:
                function = _function_of(work)
                steps.append(
                    partial(
                        _Call(stream, function)
                        if function
                        else _Stretch(stream, schedule, range(number, number + 1)),
                        1,
                    )
                )
        for _ in range(repeats):
            for step in steps:
                step()


def _function_of(work: Ready | Native) -> Callable[[int], object] | None:
    return work.work if isinstance(work, Native) and callable(work.work) else None


class _Call:
    """A native command that the driver could not record."""

    def __init__(self, stream: Stream, function: Callable[[int], object] | None) -> None:
        assert function
        self._stream, self._function = stream, function

    def __call__(self, repeats: int) -> None:
        with self._stream.context.current(), backlog.native_command():
            for _ in range(repeats):
                self._function(self._stream.handle)
