"""Runs a schedule on one stream, in order with the other work on its arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from polykern.interop import pytorch
from polykern.runtime import backlog, devices, ordering
from polykern.runtime.graphs.borrowed import Tensors, as_it_is_now
from polykern.runtime.graphs.commands import Native
from polykern.runtime.graphs.schedule import Ready, Schedule
from polykern.runtime.graphs.stretch import Stretch
from polykern.runtime.locks import Guarded
from polykern.runtime.streams import Stream

_MOST_AT_ONCE = 1 << 12  # launches of one call on a queue's own thread, where no signal arrives


class Replayer(Guarded):
    """One graph on one stream. It is given the schedule at each replay, since updates do not wait for it."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream
        self._schedule: Schedule | None = None
        self._pieces: Sequence[Stretch | _Call] = ()
        self._tensors: Tensors | None = None

    def queue(self, schedule: Schedule, repeats: int) -> None:
        stream, arrays = self._stream, schedule.arrays
        read, written = arrays.blocks
        if not arrays.foreign:
            if ordering.run_if_in_order(stream, read, written, self.run, schedule, repeats):
                return
        elif (tensors := self._tensors) and tensors.arrays is arrays and tensors.are_unchanged():
            pytorch.mark_written(tensors.written)
            if ordering.run_if_in_order(stream, read, written, self.run, schedule, repeats):
                return
        self._queue_in_turn(schedule, repeats)

    def _queue_in_turn(self, schedule: Schedule, repeats: int) -> None:
        stream, arrays, interrupts = self._stream, schedule.arrays, list[BaseException]()

        def run() -> None:
            try:
                self.run(schedule, repeats)
            except KeyboardInterrupt as interrupt:  # The replays so far must be followed all the same.
                if stream.opened.is_host:
                    raise
                interrupts.append(interrupt)

        read, written = (tuple(map(as_it_is_now, views)) for views in (arrays.read, arrays.written))
        ordering.enqueue(stream, read, written, run, now=schedule.structure.calls_python)
        if interrupts:
            raise interrupts.pop()
        self._tensors = Tensors.of(arrays, stream) if arrays.foreign else None

    def run(self, schedule: Schedule, repeats: int) -> None:
        stream = self._stream
        if not stream.opened.is_host:
            stream.note_replay(schedule.can_fault)
        if devices.observer:
            return self._run_observed(schedule, repeats)
        with self._lock:
            if schedule is not self._schedule:
                self._follow(schedule)
            if len(self._pieces) == 1 and not stream.threaded:
                return self._pieces[0].run(repeats)
            each = max(_MOST_AT_ONCE // len(schedule.work), 1) if len(self._pieces) == 1 else 1
            for done in range(0, repeats, each):
                if backlog.is_stopped():
                    break
                for piece in self._pieces:
                    piece.run(min(each, repeats - done))
        return None

    def prepare(self, schedule: Schedule) -> None:
        with self._lock:
            self._follow(schedule)

    def _follow(self, schedule: Schedule) -> None:
        before, self._schedule = self._schedule, None
        if before and before.structure is schedule.structure:
            for piece in self._pieces:
                piece.update(schedule.work)
        else:
            runs = groupby(range(len(schedule.work)), lambda n: n if _function_of(schedule.work[n]) else -1)
            self._pieces = [self._piece(schedule, list(numbers)) for _, numbers in runs]
        self._schedule = schedule

    def _piece(self, schedule: Schedule, numbers: Sequence[int]) -> Stretch | _Call:
        if function := _function_of(schedule.work[numbers[0]]):
            return _Call(self._stream, function)
        return Stretch(
            self._stream, schedule.work, schedule.structure.earlier, range(numbers[0], numbers[-1] + 1)
        )

    def _run_observed(self, schedule: Schedule, repeats: int) -> None:
        """One step at a time, so that the layers see each."""
        stream, steps = self._stream, list[Callable[[], None]]()
        for number, work in enumerate(schedule.work):
            if isinstance(work, Ready):
                steps.append(partial(work.program.submit, stream, work.words))
            else:
                steps.append(partial(self._piece(schedule, [number]).run, 1))
        for _ in range(repeats):
            for step in steps:
                step()


def _function_of(work: Ready | Native) -> Callable[[int], object] | None:
    return work.work if isinstance(work, Native) and callable(work.work) else None


class _Call:
    """A native command that the driver could not record."""

    def __init__(self, stream: Stream, function: Callable[[int], object]) -> None:
        self._stream, self._function = stream, function

    def update(self, work: object) -> None:
        """It has no arguments to change."""

    def run(self, repeats: int) -> None:
        with self._stream.context.current(), backlog.native_command():
            for _ in range(repeats):
                self._function(self._stream.handle)
