"""`pk.Graph`."""

from __future__ import annotations

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from polykern.errors import ArgumentTypeError, ArgumentValueError, CaptureError, Error, NameNotFoundError
from polykern.runtime import capturing, launcher, ordering
from polykern.runtime.graphs.capture import Capture
from polykern.runtime.graphs.commands import Command, Keepers, Launched
from polykern.runtime.graphs.replaying import Replayer
from polykern.runtime.graphs.schedule import Schedule
from polykern.runtime.graphs.steps import Planner
from polykern.runtime.graphs.updates import Updater
from polykern.runtime.queues import Queue, stream_of
from polykern.runtime.views import View, view_of

if TYPE_CHECKING:
    from polykern.runtime.devices import Device
    from polykern.runtime.streams import Stream


class Graph:
    """Commands that were captured once, to replay often. `with queue.capture() as graph:` makes one."""

    def __init__(self, stream: Stream, fuse: bool) -> None:
        if not isinstance(fuse, bool):
            raise ArgumentTypeError(f"fuse must be True or False, not {fuse!r}")
        self._stream = stream
        self._lock = threading.RLock()
        self._keepers = Keepers()
        self._planner = Planner(self.device.info.target, fuse)
        self._updater = Updater(self.device, self._keepers)
        self._replayers: dict[Stream, Replayer] = {}
        self._commands: Sequence[Command] = ()
        self._launches: list[int] = []  # which commands are the user's launches
        self._named: dict[
            str, list[tuple[int, int]]
        ] = {}  # for each parameter's name: commands and positions
        self._schedule: Schedule | None = None
        self._absence: str | None = "has not been captured: use `with queue.capture() as graph:`"
        self._was_entered = False

    @property
    def device(self) -> Device:
        return self._stream.opened.device

    # Capture

    def __enter__(self) -> Self:
        if capturing.thread.capture or self._was_entered:
            raise CaptureError("a graph is captured once, and a thread captures one at a time")
        self.device.open()
        self._was_entered, self._absence = True, "is still being captured"
        launcher.divert(self, True)
        capturing.thread.capture = Capture(self._stream, self._keepers)
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        capture, capturing.thread.capture = capturing.thread.capture, None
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
            self._schedule = self._schedule or Schedule.of(
                self._captured(), self._planner, self.device.open()
            )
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
        return self._replayers.setdefault(stream, Replayer(stream))

    def replay(self, n: int = 1, *, queue: Queue | None = None) -> None:
        """Queue the commands `n` times, on the queue that captured them or on another of its device."""
        if type(n) is not int or not 0 <= n < 2**63:
            n = _count(n)
        stream = self._stream if queue is None else stream_of(queue) or self._stream
        replayer = self._replayers.get(stream) or self._replayer(stream)
        if capturing.thread.capture and (capture := capturing.on(self.device)):
            capture.check_queue(stream_of(queue))
            for command in list(self._captured()) * n:
                capture.add(command)
            return
        schedule = self._schedule or self._scheduled()
        if not (n and schedule.work):
            return
        read, written, blocks, foreign = schedule.arrays
        now = schedule.structure.calls_python
        try:
            if foreign or not ordering.run_if_in_order(stream, *blocks, lambda: replayer.run(schedule, n)):
                if foreign:
                    read, written = tuple(map(_as_it_is_now, read)), tuple(map(_as_it_is_now, written))
                ordering.enqueue(stream, read, written, lambda: replayer.run(schedule, n), now=now)
        except Error as error:
            raise error if now else error.with_traceback(None) from None

    # Updates

    def __len__(self) -> int:
        """The number of kernel launches. Copies, fills and launches of no work-items do not count."""
        return len(self._launches)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> CapturedLaunch:
        self._captured()
        return CapturedLaunch(self, self._launches[operator.index(index)])

    def update(self, /, **arguments: Any) -> None:
        """Give these values to the parameters of these names, in every launch that has one."""
        self._captured()
        values: dict[int, dict[int, Any]] = {}
        for name, value in arguments.items():
            if name not in self._named:
                raise NameNotFoundError(
                    f"the graph has no parameter {name!r}: it has {', '.join(self._named) or 'none'}"
                )
            for index, position in self._named[name]:
                values.setdefault(index, {})[position] = value
        self._give(values)

    def _give(self, values: Mapping[int, Mapping[int, Any]]) -> None:
        with self._lock:
            changed, keeps_structure = {}, True
            for index, own in values.items():
                old = self._commands[index]
                assert isinstance(old, Launched)
                changed[index] = new = self._updater.with_arguments(old, own)
                keeps_structure &= all(new.views[first] is view for first, view in old.views.items()) and all(
                    new.words[word] == old.words[word] for word in self._planner.consulted(old)
                )
            self._change(changed, keeps_structure, moved=False)

    def replace(self, old: Any, new: Any) -> None:
        """Use another array, of the same dtype and shape, wherever the graph uses one or a view of it."""
        with self._lock:
            self._change(*self._updater.replaced(self._captured(), [(old, new)]), moved=True)

    def swap(self, first: Any, second: Any) -> None:
        """Exchange the parts that two arrays play."""
        with self._lock:
            self._change(
                *self._updater.replaced(self._captured(), [(first, second), (second, first)]), moved=True
            )

    def _change(self, changed: Mapping[int, Launched], keeps_structure: bool, *, moved: bool) -> None:
        capturing.refuse(self.device, "an update of a graph")
        commands, schedule = list(self._commands), self._schedule
        for index, command in changed.items():
            commands[index] = command
        if schedule and keeps_structure:
            schedule = schedule.updated(commands, changed, moved, self._planner, self.device.open())
        self._commands, self._schedule = commands, schedule if keeps_structure else None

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
        return f"<pk.Graph on {self.device}, " + (
            f"which {self._absence}>" if self._absence else f"{len(self._commands)} commands>"
        )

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
        if not isinstance(by_position, Mapping | None):
            raise ArgumentTypeError("give the new arguments by name, or as a dict from their positions")
        positions = {key: n for n, name in enumerate(self.parameters) for key in (n, name)}
        given: dict[Any, Any] = {**(by_position or {}), **by_name}
        for key in given.keys() - positions.keys():
            raise NameNotFoundError(f"{self.name}({', '.join(self.parameters)}) has no parameter {key!r}")
        self._graph._give({self._index: {positions[key]: value for key, value in given.items()}})

    def __repr__(self) -> str:
        return f"<launch of {self.name}({', '.join(self.parameters)}) in a pk.Graph>"


def _count(n: Any) -> int:
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise ArgumentTypeError(f"a graph is replayed a whole number of times, not {n!r:.80}")
    if not 0 <= n < 2**63:
        raise ArgumentValueError(f"a graph cannot be replayed {n} times")
    return operator.index(n)


def _as_it_is_now(view: View) -> View:
    """A tensor follows its library's current stream, and may have been given other memory."""
    if view.tensor is None:
        return view
    now = view_of(view.tensor, "a tensor of the graph")
    assert now
    if (
        not now.address + now.layout.low
        <= view.address + view.layout.low
        <= view.address + view.layout.high
        <= now.address + now.layout.high
    ):
        raise ArgumentValueError(
            "a tensor of the graph has been resized or given other memory: capture it again"
        )
    return view._replace(stream=now.stream)
