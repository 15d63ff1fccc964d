"""Steps in a row that need no Python: the adapter's recording if it makes one, else a loop of launches."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import is_not

from polykern.adapters import recordings
from polykern.runtime.graphs.commands import Held, Native
from polykern.runtime.graphs.loop import Submissions
from polykern.runtime.graphs.schedule import Ready
from polykern.runtime.streams import FaultRecord, Stream
from polykern.spec import Record, Word

_HEAD = int(Word.GLOBAL_SIZE)  # the words of the fault claim, the fault record and the tag
_STEADY_REPLAYS = 16  # with no update, after which a recording that could not be updated is made again
_UNROLLED_COMMANDS = 64  # A short stretch that `replay(n)` repeats is also recorded as this many commands,
_WORTH_UNROLLING = 4  # once it has been asked for that many, so many times, with no update.


class Stretch:
    def __init__(
        self,
        stream: Stream,
        work: Sequence[Ready | Native],
        after: Callable[[int], tuple[int, ...]],
        numbers: range,
    ) -> None:
        """It is those `numbers` of some steps. `after` gives the earlier ones that a step must follow."""
        self._stream, self._numbers = stream, numbers
        self._work = list(work[numbers.start : numbers.stop])
        self._claim, self._record = ctypes.c_int64(), FaultRecord()  # for the host, which raises at once
        self._fault_words = (
            (ctypes.addressof(self._claim), ctypes.addressof(self._record))
            if stream.opened.is_host
            else stream.fault_words
        )
        first = numbers.start
        earlier = [()] * len(numbers) if stream.opened.is_host else list(map(after, numbers))
        if first:
            earlier = [tuple([step - first for step in each if step >= first]) for each in earlier]
        self._commands = list(map(self._command, earlier, self._work))
        self._plain = self._submissions(self._commands)
        self._copies = 0 if stream.opened.is_host else _UNROLLED_COMMANDS // len(numbers)
        self._unrolled: tuple[Held | None, Submissions] | None = None
        self._repeated = 0  # replays that could have been unrolled
        self._unrecorded = 0  # replays until it is recorded again
        self._held, self._once = self._recorded(self._commands)

    def _command(self, after: tuple[int, ...], work: Ready | Native) -> recordings.Command:
        if isinstance(work, Native):
            assert isinstance(work.work, Held)
            work.work.add(self._stream)
            recording = work.work.recording
            return recordings.Command(recording.submitter, None, array("q", [0]), after, recording)
        program = work.program
        # The tag has no launch's number, which stands for any replay.
        words = array("q", (*self._fault_words, program.number, *work.words[_HEAD:]))
        return tuple.__new__(recordings.Command, (program.submitter, program.plan, words, after, None))

    def _submissions(self, commands: Sequence[recordings.Command]) -> Submissions:
        stream = self._stream
        record = ctypes.addressof(self._record)
        return Submissions(commands, stream.handle, record, may_block=not stream.opened.is_host)

    def _recorded(self, commands: Sequence[recordings.Command]) -> tuple[Held | None, Submissions]:
        stream = self._stream
        if not (recording := stream.context.record_commands(stream.handle, commands)):
            return None, self._plain
        return Held(recording, stream), self._submissions(
            [commands[0]._replace(submitter=recording.submitter)]
        )

    def update(self, steps: Sequence[Ready | Native]) -> None:
        work = steps[self._numbers.start : self._numbers.stop]
        for index in list(compress(count(), map(is_not, work, self._work))):
            command = self._command(self._commands[index].after, work[index])
            self._commands[index] = self._plain[index] = command
            self._unrolled, self._repeated = None, 0
            if self._unrecorded or (self._held and not self._held.recording.update(index, command)):
                # Recording takes far longer than launching, and the next replay may well have an update too.
                self._once, self._held, self._unrecorded = self._plain, None, _STEADY_REPLAYS
            self._work[index] = work[index]

    def run(self, repeats: int) -> None:
        if self._unrecorded:
            self._unrecorded = max(self._unrecorded - repeats, 0)
            if not self._unrecorded:
                self._held, self._once = self._recorded(self._commands)
        if 1 < self._copies <= repeats:
            repeats = self._run_unrolled(repeats)
        if failed := self._once.run(repeats):
            self._raise(self._once, failed)

    def _run_unrolled(self, repeats: int) -> int:
        """A device starts a recording's next command sooner than the next replay. Gives the repeats left."""
        self._repeated += repeats
        if not self._unrolled and self._repeated >= _WORTH_UNROLLING * self._copies:
            self._unrolled = self._recorded(_unrolled(self._commands, self._copies))
        held, submissions = self._unrolled or (None, self._plain)
        if held and (failed := submissions.run(repeats // self._copies)):
            self._raise(submissions, failed)
        return repeats % self._copies if held else repeats

    def _raise(self, submissions: Submissions, failed: int) -> None:
        status, work = submissions.loop.status, self._work[failed - 1]
        try:
            if isinstance(work, Ready):
                raise work.program.failure(status, ctypes.addressof(self._record))
            raise self._stream.context.error(status)
        finally:
            self._claim.value = self._record[Record.SITE] = 0


def _unrolled(commands: Sequence[recordings.Command], copies: int) -> list[recordings.Command]:
    """Each copy follows all of the one before."""
    awaited = {earlier for command in commands for earlier in command.after}
    ends = [index - len(commands) for index in range(len(commands)) if index not in awaited]
    later = (
        command._replace(after=tuple(start + earlier for earlier in command.after or ends))
        for start in range(len(commands), copies * len(commands), len(commands))
        for command in commands
    )
    return [*commands, *later]
