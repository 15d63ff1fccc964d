"""Records what a thread asks of a device, in place of doing it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from polykern.errors import CaptureError
from polykern.runtime import backlog
from polykern.runtime.graphs.commands import (
    Command,
    Held,
    Keepers,
    Launched,
    Native,
    check_in_place,
    check_launchable,
)

if TYPE_CHECKING:
    from polykern.runtime.launch import BaseDispatcher, Launch
    from polykern.runtime.streams import Stream
    from polykern.runtime.views import View

Result = TypeVar("Result")


class Capture:
    def __init__(self, stream: Stream, keepers: Keepers) -> None:
        self.stream = stream
        self.commands: list[Command] = []
        self._keepers = keepers
        self._transfer = ""

    def check_queue(self, stream: Stream | None) -> None:
        if stream not in (None, self.stream):
            raise CaptureError(
                f"another queue of {self.stream.opened.device} is being captured: give that one, or none"
            )

    def check_stray(self, name: str, views: Iterable[View]) -> None:
        """Refuse a launch that is the CPU's only for want of a device: it was surely meant for the graph."""
        if not any(view.device for view in views):
            raise CaptureError(
                f"kernel {name} has no array on {self.stream.opened.device}, which is being captured, and "
                "would run on the CPU now: move its arrays there, or give a queue"
            )

    @contextmanager
    def transfer(self, name: str) -> Iterator[None]:
        """The launches within are those of a copy or a fill."""
        self._transfer = name
        try:
            yield
        finally:
            self._transfer = ""

    def add_launch(self, dispatcher: BaseDispatcher, launch: Launch, given: Stream | None) -> None:
        self.check_queue(given)
        arguments = launch.arguments
        if launch.trace.prints:
            raise CaptureError(
                f"kernel {dispatcher.name} prints, which makes its launch wait: a graph cannot"
            )
        device, views = self.stream.opened.device, {}
        for first, view in arguments.views.items():
            check_in_place(view, arguments.names[first], device)
            views[first] = self._keepers.kept(view)
        command = Launched(
            tuple(arguments.words),
            views,
            self._transfer or dispatcher.name,
            launch.trace,
            launch.family,
            dispatcher.parameters(),
            arguments.types,
            bool(self._transfer),
        )
        check_launchable(command)
        self.commands.append(command)

    def add_native(
        self, stream: Stream, function: Callable[[int], Result], read: Sequence[View], written: Sequence[View]
    ) -> Result | None:
        self.check_queue(stream)
        results: list[Result] = []

        def record(queue: int) -> None:
            with stream.context.current(), backlog.native_command():
                results.append(function(queue))

        recording = stream.context.record_native(record)
        name = f"native command {getattr(function, '__name__', type(function).__name__)}"
        work = Held(recording, stream) if recording else function
        self.add(Native(name, work, dict(enumerate([*written, *read])), frozenset(range(len(written)))))
        return results[0] if results else None

    def add(self, command: Command) -> None:
        views = {first: self._keepers.kept(view) for first, view in command.views.items()}
        self.commands.append(command._replace(views=views))
