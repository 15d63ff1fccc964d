"""`pk.Graph`."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, cast

from polykern.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    CaptureError,
    Error,
    NameNotFoundError,
    OutOfBoundsError,
)
from polykern.runtime import capturing, launcher, torch_capture
from polykern.runtime.graphs.capture import Capture
from polykern.runtime.graphs.commands import Command, Keepers, Launched
from polykern.runtime.graphs.numbers import renumbered
from polykern.runtime.graphs.replaying import Replayer
from polykern.runtime.graphs.schedule import Schedule
from polykern.runtime.graphs.steps import Planner
from polykern.runtime.graphs.updates import NewValue, Updater, array_view, overlap_alike, with_arrays
from polykern.runtime.locks import Guarded
from polykern.runtime.queues import Queue, stream_of

if TYPE_CHECKING:
    from polykern.runtime.devices import Device
    from polykern.runtime.streams import Stream

_MOST_QUEUES = 16  # for which a graph keeps its recordings


class _Swapped(NamedTuple):
    """A graph as it was before its last swap, which the same swap brings back."""

    arrays: Set[tuple[object, ...]]
    schedule: Schedule
    replayers: dict[Stream, Replayer]  # its own from the second swap on, so that no recording need change
    owed: set[int]  # the commands that have been given other numbers since


class Graph(Guarded):
    """Commands that were captured once, to replay often. `with queue.capture() as graph:` makes one."""

    def __init__(self, queue: Queue, fuse: bool) -> None:
        if not isinstance(fuse, bool):
            raise ArgumentTypeError(f"fuse must be True or False, not {fuse!r}")
        super().__init__()
        self._queue, self._stream = queue, queue._stream
        self._keepers = Keepers()
        self._planner = Planner(self.device.info.target, fuse)
        self._updater = Updater(self.device, self._keepers)
        self._replayers: dict[Stream, Replayer] = {}
        self._commands: Sequence[Command] = ()
        self._launches: list[int] = []  # which commands are the user's launches
        self._named: dict[str, list[tuple[int, int]]] = {}  # each parameter's commands and positions
        self._schedule: Schedule | None = None
        self._outdated: Schedule | None = None  # the last, while an update leaves the graph without one
        self._swapped: _Swapped | None = None
        self._absence: str | None = "has not been captured: use `with queue.capture() as graph:`"
        self._was_entered = False
        self._thread: dict[str, Any] = {}  # the variables of the one that is capturing it

    @property
    def device(self) -> Device:
        return self._stream.opened.device

    # Capture

    def __enter__(self) -> Self:
        if capturing.thread.capture or self._was_entered:
            raise CaptureError("a graph is captured once, and a thread captures one at a time")
        self.device.open()
        self._was_entered, self._absence = True, "is still being captured"
        self._thread = vars(capturing.thread)  # A generator may leave the `with` on another.
        try:
            launcher.divert(self, True)
            capturing.thread.capture = Capture(self._stream, self._keepers)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        capture: Capture | None = self._thread.pop("capture", None)
        self._thread = {}
        launcher.divert(self, False)
        if raised or not capture:
            self._absence = (
                f"is incomplete, since its capture ended with {raised.__name__ if raised else 'an error'}"
            )
            return
        self._commands, self._absence = capture.commands, None
        for index, command in enumerate(self._commands):
            if isinstance(command, Launched) and not command.is_transfer:
                self._launches.append(index)
                for position, parameter in enumerate(command.parameters):
                    self._named.setdefault(parameter.name, []).append((index, position))

    def _captured(self) -> Sequence[Command]:
        if self._absence:
            raise CaptureError(f"this graph {self._absence}")
        return self._commands

    def _scheduled(self) -> Schedule:
        with self._lock:
            if not self._schedule:
                schedule = Schedule.of(self._captured(), self._planner, self.device.open(), self._outdated)
                self._schedule, self._outdated = schedule, None
            return self._schedule

    # Replay

    def finalize(self) -> None:
        """Fuse, compile and record now, which the first replay otherwise does."""
        self._replayer(self._stream).prepare(self._scheduled())

    def _replayer(self, stream: Stream) -> Replayer:
        if stream.opened.device is not self.device:
            raise ArgumentValueError(
                f"the graph is on {self.device}, and the queue on {stream.opened.device}"
            )
        with self._lock:
            if stream not in self._replayers and len(self._replayers) >= _MOST_QUEUES:
                del self._replayers[next(other for other in self._replayers if other is not self._stream)]
            return self._replayers.setdefault(stream, Replayer(stream))

    def replay(self, n: int = 1, *, queue: Queue | None = None) -> None:
        """Queue the commands `n` times, on the queue that captured them or on another of its device."""
        if type(n) is not int or not 0 <= n < 2**63:
            n = _count(n)
        stream = self._stream if queue is None else stream_of(queue) or self._stream
        replayer = self._replayers.get(stream) or self._replayer(stream)
        if capturing.thread.capture and (capture := capturing.on(self.device)):
            capture.check_queue(stream_of(queue))
            if last := self._schedule or self._outdated:
                last.structure.note_replay()
            for command in list(self._captured()) * n:
                capture.add(command)
            return
        if queue is None:
            torch_capture.check(stream, "this replay")
        schedule = self._schedule or self._scheduled()
        if not (n and schedule.work):
            return
        if schedule.structure.hides_stores:
            schedule.structure.note_replay()
        try:
            replayer.queue(schedule, n)
        except Error as error:
            raise error if schedule.structure.calls_python else error.with_traceback(None) from None

    # Updates

    def __len__(self) -> int:
        """The number of kernel launches. Copies, fills and launches of no work-items do not count."""
        return len(self._launches)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, which: int | str) -> CapturedLaunch:
        """A launch, by its number or by the name of a kernel that is launched once."""
        commands, count = self._captured(), len(self._launches)
        if isinstance(which, str):
            numbers = [n for n, index in enumerate(self._launches) if commands[index].name == which]
            if len(numbers) != 1:
                hint = f": choose by number, from {numbers}" if numbers else ""
                raise NameNotFoundError(f"the graph has {len(numbers)} launches of {which!r}{hint:.200}")
            which = numbers[0]
        elif not hasattr(which, "__index__"):
            raise ArgumentTypeError(
                f"a launch is chosen by its number or its kernel's name, not {which!r:.80}"
            )
        if not -count <= which < count:
            raise OutOfBoundsError(f"the graph has {count} launches, and none with the number {which}")
        return CapturedLaunch(self, self._launches[which])

    def update(self, /, **arguments: Any) -> None:
        """Give these values to the parameters of these names, in every launch that has one."""
        self._captured()
        values: list[NewValue] = []
        for name, value in arguments.items():
            if name not in self._named:
                raise NameNotFoundError(
                    f"the graph has no parameter {name!r}: it has {', '.join(self._named) or 'none'}"
                )
            values += [(index, position, value) for index, position in self._named[name]]
        self._give(values)

    def _give(self, values: Collection[NewValue]) -> None:
        with self._lock:
            schedule = self._schedule
            if (
                not schedule
                or capturing.thread.capture
                or not (new := renumbered(schedule, values, self._planner))
            ):
                return self._change(self._updater.with_arguments(self._commands, values))
            self._commands, self._schedule = new.commands, new
            if self._swapped:
                self._swapped.owed.update([index for index, _, _ in values])
        return None

    def replace(self, old: Any, new: Any) -> None:
        """Use another array, of the same dtype and shape, wherever the graph uses one or a view of it."""
        with self._lock:
            self._change(self._updater.replaced(self._captured(), [(array_view(old), array_view(new))]))

    def swap(self, first: Any, second: Any) -> None:
        """Exchange the parts that two arrays play."""
        a, b = array_view(first), array_view(second)
        arrays = {(*view[:3], view.device, id(view.tensor)) for view in (a, b)}
        with self._lock:
            commands, schedule, replayers, last = (
                self._captured(),
                self._schedule,
                self._replayers,
                self._swapped,
            )
            if not (last and last.arrays == arrays and self._swap_back(last)):
                self._change(self._updater.replaced(commands, [(a, b), (b, a)]))
            self._swapped = _Swapped(arrays, schedule, replayers, set()) if schedule else None

    def _swap_back(self, last: _Swapped) -> bool:
        capturing.refuse(self.device, "an update of a graph")
        schedule = last.schedule
        if last.owed:
            commands = cast("list[Launched]", list(schedule.commands))
            for index in last.owed:
                old = commands[index]
                commands[index] = new = with_arrays(cast("Launched", self._commands[index]), old.views)
                if not self._planner.proves_alike(old, new):
                    return False
            schedule = schedule.updated(commands, last.owed, False, self._planner, self.device.open())
        self._commands, self._schedule, self._outdated = schedule.commands, schedule, None
        self._replayers = {} if last.replayers is self._replayers else last.replayers
        return True

    def _change(self, changed: Mapping[int, Launched]) -> None:
        capturing.refuse(self.device, "an update of a graph")
        before, commands, schedule = self._commands, list(self._commands), self._schedule
        keeps_proofs, moved = schedule is not None, False
        for index, new in changed.items():
            old: Any = before[index]
            commands[index], keeps_proofs = new, keeps_proofs and self._planner.proves_alike(old, new)
            if schedule and new.views is not old.views:
                given_up = (view.owner for first, view in old.views.items() if view is not new.views[first])
                keeps_proofs, moved = keeps_proofs and schedule.structure.unstored.isdisjoint(given_up), True
        if schedule and keeps_proofs and (not moved or overlap_alike(before, commands)):
            schedule = schedule.updated(commands, changed, moved, self._planner, self.device.open())
        else:
            self._planner.check_update(before, commands, changed)
            self._outdated, schedule = schedule or self._outdated, None
        self._commands, self._schedule = commands, schedule
        if self._swapped and schedule and not moved:
            self._swapped.owed.update(changed)
        else:
            self._swapped = None

    # Showing it

    def explain(self) -> str:
        """Each step, what was fused into it, and why it is apart from the step before."""
        from polykern.runtime.graphs import text

        return text.explanation(self._scheduled(), self.device)

    def to_dot(self) -> str:
        """The steps and their dependencies in Graphviz's language."""
        from polykern.runtime.graphs import drawing

        return drawing.dot(self._scheduled())

    def _repr_svg_(self) -> str | None:
        from polykern.runtime.graphs import drawing

        return None if self._absence else drawing.svg(self._scheduled())

    def __repr__(self) -> str:
        state = f"which {self._absence}" if self._absence else f"commands: {len(self._commands)}"
        return f"<pk.Graph on {self.device}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a graph holds addresses of this process, and cannot be pickled: capture it there"
        )


class CapturedLaunch:
    """One launch of a graph, which `graph[index]` gives."""

    def __init__(self, graph: Graph, index: int) -> None:
        self._graph, self._index = graph, index
        command = graph._commands[index]
        assert isinstance(command, Launched)
        self.name = command.name
        self.parameters = tuple(parameter.name for parameter in command.parameters)

    def update(self, by_position: Mapping[int, Any] | None = None, /, **by_name: Any) -> None:
        """Give this launch other arguments. Positions count from the first after the global size."""
        if by_position is not None and not isinstance(by_position, Mapping):
            raise ArgumentTypeError("give the new arguments by name, or as a dict from their positions")
        names, values = self.parameters, {}
        given: Mapping[Any, Any] = {**by_position, **by_name} if by_position else by_name
        for key, value in given.items():
            if key not in names and key not in range(len(names)):
                raise NameNotFoundError(f"{self.name}({', '.join(names)}) has no parameter {key!r}")
            position = names.index(key) if key in names else int(key)
            values[position] = self._index, position, value
        self._graph._give(values.values())

    def __repr__(self) -> str:
        return f"<launch of {self.name}({', '.join(self.parameters)}) in a pk.Graph>"


def _count(n: Any) -> int:
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise ArgumentTypeError(f"a graph is replayed a whole number of times, not {n!r:.80}")
    if not 0 <= n < 2**63:
        raise ArgumentValueError(f"a graph cannot be replayed {n} times")
    return operator.index(n)
