"""One launch: its work-items, and the order in which they run."""

from __future__ import annotations

import contextvars
import ctypes
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from traceback import walk_stack
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from polykern.adapters.python import collectives
from polykern.adapters.python.memory import Memory
from polykern.adapters.python.races import Clock, Shadow
from polykern.compiler.plan import Plan, Site
from polykern.compiler.script import Script
from polykern.compiler.signature import ArrayWords
from polykern.errors import Error, InternalError
from polykern.language.intrinsics import RUNNING
from polykern.native.visibility import visible
from polykern.spec import Record, Word

if TYPE_CHECKING:
    from greenlet import greenlet

_PATIENCE = 1024  # atomics after which a work-item lets the others run
_IN_VAIN = 128  # what one counts for if it finds just what the last one found


def _unravel(number: int, shape: Sequence[int]) -> tuple[int, ...]:
    index: tuple[int, ...] = ()
    for length in reversed(shape):
        number, position = divmod(number, length)
        index = position, *index
    return index


class Group:
    """A work-group. In a kernel that uses no groups, each work-item is one."""

    def __init__(self, number: int) -> None:
        self.key = ~number  # apart from every work-item's
        self.items: list[WorkItem] = []
        self.arrays: dict[int, list[Memory]] = {}  # each local array, once for each that has yet to take it
        self.offers: dict[int, tuple[Any, ...]] = {}  # the operands of those that wait for the rest
        self.results: Sequence[Any] = ()


class WorkItem:
    """A `compiler.script.WorkItem`."""

    def __init__(self, launch: Launch, group: Group, group_id: tuple[int, ...], index: int) -> None:
        self.launch = launch
        self.group = group
        self.index = index
        self.words = launch.words
        self.global_size, self.local_size, self.group_count = launch.geometry
        self.group_id, self.local_id = group_id, _unravel(index, self.local_size)
        self.global_id = tuple(
            outer * size + inner
            for outer, size, inner in zip(group_id, self.local_size, self.local_id, strict=True)
        )
        self.clock = Clock(~group.key * launch.group_size + index, group.key)
        self.instance = launch.script.instance
        self.kept: object = None
        self.greenlet: greenlet | None = None
        self._local_arrays = 0
        self._patience = _PATIENCE
        self._last_seen: object = None

    def run(self) -> None:
        RUNNING.set(self)
        self.launch.function(*self.launch.arguments)

    def argument(self, name: str, words: ArrayWords) -> Memory:
        launch = self.launch
        address, low, high = launch.words[words.address], launch.words[words.low], launch.words[words.high]
        elements = np.frombuffer(memoryview((ctypes.c_uint8 * (high - low)).from_address(low)), np.uint8)
        is_written = any(start < high and low < end for start, end in launch.written)
        launch.borrowed.append(Memory(name, elements, address - low, launch.shadow if is_written else None))
        return launch.borrowed[-1]

    def table(self, name: str, content: bytes) -> Memory:
        return Memory(name, np.frombuffer(content, np.uint8), 0, None)

    def allocate(self, name: str, nbytes: int, space: str) -> Memory:
        """A group's work-items all make the same local arrays, in the same order."""
        if space == "private":
            return Memory(name, np.zeros(nbytes, np.uint8), 0, None)
        arrays, number = self.group.arrays, self._local_arrays
        self._local_arrays += 1
        if number not in arrays:
            shadow = Shadow(self.launch.describe, fences=self.launch.script.fences)
            memory = Memory(name, np.zeros(nbytes, np.uint8), 0, shadow)
            arrays[number] = [memory] * len(self.group.items)
        return arrays[number].pop() if len(arrays[number]) > 1 else arrays.pop(number)[0]

    def holding(self, tile: np.ndarray[Any, Any]) -> Memory:
        return Memory("tile", np.frombuffer(tile.tobytes(), np.uint8), 0, None)

    def fence(self) -> None:
        self.clock.fence()

    def cooperate(self, op: str, how: str | None, *operands: Any) -> Any:
        group = self.group
        group.offers[self.index] = operands
        if len(group.offers) == len(group.items):
            offers, group.offers = [group.offers[item.index] for item in group.items], {}
            group.results = collectives.results(op, how, offers)
            if op == "barrier":
                Clock.meet([item.clock for item in group.items])
            self.launch.ready += group.items
        self._pause()
        return group.results[self.index]

    def after_atomic(self, seen: object) -> None:
        """It may be waiting for another work-item, which can only run if this one pauses."""
        self._patience -= _IN_VAIN if seen == self._last_seen else 1
        self._last_seen = seen
        if self._patience <= 0 and self.greenlet:
            self._patience = _PATIENCE
            self.launch.paused.append(self)
            self._pause()

    def _pause(self) -> None:
        """A debugger that starts meanwhile traces new frames and its own stack, so it is told of this one."""
        before = sys.gettrace()
        self.launch.scheduler.switch()
        if (tracer := sys.gettrace()) is not before:
            for frame, _ in walk_stack(sys._getframe()):
                frame.f_trace = tracer  # type: ignore[assignment]

    def fault(self, site: Site, *values: int) -> Error:
        record = [0] * Record.VALUES
        record[Record.SITE] = 1
        record[Record.WORK_ITEM : Record.WORK_ITEM + len(self.global_id)] = self.global_id
        return self.launch.plan._replace(sites=(site,)).fault([*record, *values])


class Launch:
    """Runs the groups in order, and each one's work-items in order from one barrier to the next."""

    def __init__(self, plan: Plan, script: Script, words: list[int]) -> None:
        self.plan = plan
        self.script = script
        self.words = words
        size = tuple(words[Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + plan.rank])
        local = plan.local_size or (1,) * plan.rank
        self.geometry = size, local, tuple(whole // part for whole, part in zip(size, local, strict=True))
        self.group_size = math.prod(local)
        self.function = visible(script.function)
        self.arguments: tuple[object, ...] = ()
        self.shadow = Shadow(self.describe, fences=script.fences)
        bounds = (ArrayWords.at(first, 0) for first in script.written)
        self.written = [(words[each.low], words[each.high]) for each in bounds]
        self.borrowed: list[Memory] = []
        self.ready: deque[WorkItem] = deque()
        self.paused: list[WorkItem] = []
        self.scheduler: greenlet

    def describe(self, number: int) -> str:
        """The work-item whose clock has this number."""
        group, index = divmod(number, self.group_size)
        ids = WorkItem(self, Group(group), _unravel(group, self.geometry[2]), index).global_id
        return f"work-item {ids if ids[1:] else ids[0]}"

    def run(self) -> None:
        try:
            contextvars.copy_context().run(self._run)
        except BaseException as error:
            # A post-mortem may read the arrays, which the frames of the launch keep alive.
            for memory in self.borrowed:
                memory.owner = sys._getframe(1)
            if isinstance(error, Error) and not isinstance(error, InternalError):
                error.__traceback__ = _users_frames(error.__traceback__)
            raise
        else:
            for memory in self.borrowed:
                memory.close()
        finally:
            self.shadow.clear()

    def _run(self) -> None:
        np.seterr(all="ignore")  # for this context alone
        groups = self._groups()
        first = next(groups)
        self.arguments = self.script.arguments(first.items[0])
        groups = itertools.chain([first], groups)
        if self.script.waits:
            self._interleave(groups)
        else:
            for group in groups:
                for item in group.items:
                    item.run()
                group.items.clear()

    def _groups(self) -> Iterator[Group]:
        for number in range(math.prod(self.geometry[2])):
            group, group_id = Group(number), _unravel(number, self.geometry[2])
            group.items += (WorkItem(self, group, group_id, index) for index in range(self.group_size))
            yield group

    def _interleave(self, groups: Iterator[Group]) -> None:
        """More groups start when none can go on, in case the paused work-items are waiting for those."""
        from greenlet import getcurrent, greenlet

        self.scheduler, ready = getcurrent(), self.ready
        started: dict[WorkItem, greenlet] = {}
        try:
            while True:
                if not ready:
                    for group in itertools.islice(groups, 1 + len(self.paused) // self.group_size):
                        ready += group.items
                    ready += self.paused
                    self.paused.clear()
                if not ready:
                    break
                item = ready.popleft()
                if item not in started:
                    started[item] = item.greenlet = greenlet(item.run)
                    started[item].gr_context = contextvars.copy_context()
                started[item].switch()
                if started[item].dead:
                    del started[item]
            if started:
                raise Error("some of a group's work-items wait at a barrier that the others never reached")
        finally:
            for waiting in started.values():
                waiting.throw()


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A traceback without polykern's frames, so that a post-mortem starts at the line that faulted."""
    if traceback is None:
        return None
    frame, rest = traceback.tb_frame, _users_frames(traceback.tb_next)
    if _is_ours(frame):
        return rest
    line = traceback.tb_lineno
    return TracebackType(
        rest, frame, traceback.tb_lasti, line if line and line > 0 else frame.f_code.co_firstlineno
    )


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "polykern"
