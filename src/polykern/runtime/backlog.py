"""Commands that wait on the host, in order, and the thread that works through them.

A stream has a backlog from a callback until all that was queued behind it has reached the adapter. So no
driver's stream ever waits for Python, and no driver call that holds the GIL can wait for one that does.
On the host, whose adapter finishes each launch before it returns, a backlog makes a queue asynchronous.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Literal

from polykern.errors import Error

if TYPE_CHECKING:
    from polykern.runtime.streams import Stream

Kind = Literal["command", "callback", "ordering"]
"""Commands and callbacks are numbered like launches. Ordering is the recording of events and the waits."""

_MOST_STEPS = 1 << 14  # by which the caller may run ahead
_POLL_SECONDS = 0.05


class _Thread(threading.local):
    backlog: Backlog | None = None
    in_native_command = False


_thread = _Thread()


@contextmanager
def native_command() -> Iterator[None]:
    """Around the user's code that runs under a device's lock, which backlogs need."""
    before, _thread.in_native_command = _thread.in_native_command, True
    try:
        yield
    finally:
        _thread.in_native_command = before


def is_stopped() -> bool:
    """Whether this is a queue's thread, and Ctrl-C has ended the step that it is doing."""
    return _thread.backlog is not None and _thread.backlog.steps[0].skipped


class Step:
    """One thing for a backlog's thread to do."""

    __slots__ = ("action", "backlog", "done", "kept", "kind", "number", "skipped", "unfinished")

    def __init__(
        self, backlog: Backlog, kind: Kind, number: int, action: Callable[[], object], kept: object
    ) -> None:
        self.backlog, self.kind, self.number = backlog, kind, number
        self.action: Callable[[], object] | None = action
        self.kept = kept
        self.done = self.skipped = False
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def wait(self) -> None:
        """Block until it is done. Ctrl-C stops the host's queues, as it would a launch of the caller's."""
        try:
            self.block()
        except KeyboardInterrupt:
            stream = self.backlog.stream
            stream.interrupted = True
            if stream.opened.is_host:
                for backlog in list(stream.opened.streams.backlogs):
                    backlog.stop()
            raise

    def block(self) -> None:
        own = _thread.backlog
        if _thread.in_native_command and not self.done:
            raise Error("a native command cannot wait for a callback: name its arrays in reads= and writes=")
        try:
            while not self.done:
                if own:
                    own.awaited = self
                    if own.steps[0].kind == "callback" and self._needs(own):
                        raise Error(
                            "a callback cannot wait for its own queue, or for work that follows it: "
                            "pass the arrays that it needs to queue.call"
                        )
                if self.unfinished.acquire(timeout=_POLL_SECONDS):
                    self.unfinished.release()
        finally:
            if own:
                own.awaited = None

    def _needs(self, backlog: Backlog) -> bool:
        """Whether it cannot be done before that backlog has moved on."""
        step: Step | None = self
        seen = set()
        while step and not step.done and step.backlog not in seen:
            seen.add(step.backlog)
            step = step.backlog.awaited
        return backlog in seen


class Backlog:
    """It lasts, with its thread, until it is empty. It changes only under its device's lock."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.steps: deque[Step] = deque()  # the first is being done
        self.awaited: Step | None = None  # what its thread is waiting for
        self.thread = threading.Thread(target=self._work, name="polykern queue", daemon=True)

    def add(self, kind: Kind, action: Callable[[], object], kept: object) -> Step:
        stream = self.stream
        if stream.backlog is not self:
            self.thread.start()  # It begins by taking the lock.
            stream.opened.streams.backlogs.add(self)
            stream.backlog = self
            stream.update_gate()
        stream.promised = stream.issued + (kind != "ordering")
        self.steps.append(step := Step(self, kind, stream.promised, action, kept))
        return step

    def flush(self) -> None:
        """Wait for the steps that are there now."""
        if last := self._step(-1):
            last.wait()

    def make_room(self) -> None:
        """Hold back a caller that is far ahead, unless it is a callback."""
        if len(self.steps) > _MOST_STEPS and not _thread.backlog and (step := self._step(-_MOST_STEPS // 2)):
            step.wait()

    def stop(self) -> None:
        """Drop the work that has not begun, and end a running kernel. Events still get done."""
        stream = self.stream
        with stream.opened.streams.lock:
            work = [step for step in list(self.steps) if step.kind != "ordering"]
            for step in work:
                step.skipped = True
            if work:
                stream.interrupted = True
                stream.fail(work[0].number, Error("Ctrl-C stopped this queue's work before it was done"))
        if work and work[0].kind == "command" and work[0] is self._step(0):
            try:
                stream.context.interrupt(self.thread.ident or 0)
                work[0].block()
            finally:
                stream.context.interrupt(0)

    def abandon(self) -> None:
        """In a forked child, which lacks the thread."""
        for step in self.steps:
            if step.kind != "ordering":
                self.stream.fail(step.number, Error("work queued before a fork does not run in the child"))
            step.done, step.kept = True, None
        self.steps.clear()
        self._end()

    def _step(self, index: int) -> Step | None:
        with self.stream.opened.streams.lock:
            return self.steps[index] if -len(self.steps) <= index < len(self.steps) else None

    def _end(self) -> None:
        if self.stream.backlog is self:
            self.stream.backlog = None
            self.stream.update_gate()
        self.stream.opened.streams.backlogs.discard(self)

    def _work(self) -> None:
        _thread.backlog = self
        lock = self.stream.opened.streams.lock
        with lock:
            if not (step := self._step(0)):
                self._end()
        while step:
            self._do(step)
            with lock:
                finished = self.steps.popleft()
                if not (step := self.steps[0] if self.steps else None):
                    self._end()
                finished.done = True
            finished.unfinished.release()

    def _do(self, step: Step) -> None:
        stream = self.stream
        on_device = step.kind == "command" and not stream.opened.is_host
        try:
            # The lock keeps a launch out of the midst of resetting the stream's fault record.
            with stream.opened.streams.lock if on_device else nullcontext():
                if step.kind != "ordering":
                    stream.count_to(step.number - 1)
                if step.action and not step.skipped:
                    step.action()
        except BaseException as error:
            stream.fail(step.number, error)
        stream.count_to(step.number)
        step.action = step.kept = None
