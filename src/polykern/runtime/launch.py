"""The launch in Python. It takes every case and owns every error; the native launcher copies its results."""

from __future__ import annotations

import types
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from polykern.compiler.signature import Signature
from polykern.errors import ArgumentTypeError, ArgumentValueError, Error, InternalError
from polykern.runtime import capturing, launcher, ordering, torch_capture
from polykern.runtime.arguments import Arguments, checked_global_size, checked_local_size
from polykern.runtime.parameters import Parameter
from polykern.runtime.queues import Queue, stream_of
from polykern.runtime.variants import Family
from polykern.runtime.views import advice_on_writing

if TYPE_CHECKING:
    from polykern.compiler.plan import Target
    from polykern.compiler.printing import Template
    from polykern.compiler.trace import Trace, Watch
    from polykern.runtime.launcher.recall import Form, Recall
    from polykern.runtime.stand_ins import Swaps
    from polykern.runtime.streams import Stream

_MOST_SWAPS = 256
_CHECKS_BEFORE_RECALL = 3  # Most kernels are native by then.


class Effects(Protocol):
    """What a launch needs of a `Trace`. A foreign kernel's signature tells as much."""

    @property
    def written(self) -> frozenset[int]: ...
    @property
    def watches(self) -> tuple[Watch, ...]: ...
    @property
    def prints(self) -> tuple[Template, ...]: ...


class Launch(NamedTuple):
    """A call of `kernel.launch` that has been checked."""

    given: tuple[Any, ...]  # the global size and the arguments
    keywords: dict[str, Any]
    arguments: Arguments
    local_size: tuple[int, ...] | None
    stream: Stream
    trace: Effects
    family: Family
    form: Form | None = None  # if it was recalled


class BaseDispatcher(launcher.Table):
    """Launches one kernel. It is the `self` of `kernel.launch`, which calls it for all that is not native."""

    x_is_first = False  # whether dimension 0 varies fastest

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self._swaps: dict[tuple[type, ...], Swaps] = {}  # by the types of a call's values
        self._recall: Recall | None = None
        self._checks = 0

    def __call__(self, *given: Any, **keywords: Any) -> None:
        try:
            if launcher.is_diverted() or not self._shortcut(given, keywords):
                self._launch(given, keywords)
        except InternalError:
            raise
        except (Error, KeyboardInterrupt) as error:
            raise error.with_traceback(self._shown(error.__traceback__)) from None

    def _shortcut(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Launch natively after all, with stand-ins or on a transient stream. Gives whether it has."""
        swapped = None
        if self._swaps and (swaps := self._swaps.get(tuple(map(type, given)))):
            given, keywords = (swapped := swaps.apply(given, keywords)) or (given, keywords)
        queue, recall = keywords.get("queue"), self._recall
        stream = queue._stream if type(queue) is Queue and queue._stream.transient else None
        if stream and recall and recall.run_on_transient(self.entries, stream, given, keywords):
            return True
        if swapped:
            self.builtin()(*given, **keywords)
        return bool(swapped)

    def checked(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> Launch | None:
        """None for a launch of no work-items."""
        if not given or keywords.keys() - {"local_size", "queue"}:
            raise ArgumentTypeError(
                f"call {self.name}.launch(global_size, *args, local_size=None, queue=None), "
                "with the size and the kernel's arguments by position"
                + "".join(f"; {name}= is unknown" for name in keywords if name not in ("local_size", "queue"))
            )
        size = checked_global_size(given[0])
        arguments = self._bind(given[1:])
        arguments.set_size(size)
        stream = self._choose_stream(arguments, stream_of(keywords.get("queue")))
        info = stream.opened.device.info
        local_size = checked_local_size(keywords.get("local_size"), size, info, self.x_is_first)
        trace, families = self._trace(Signature(len(size), arguments.types, local_size))
        for first in sorted(trace.written):
            if not arguments.views[first].writable:
                raise ArgumentValueError(
                    f"{arguments.names[first]} is read-only, and kernel {self.name} writes to it: "
                    + advice_on_writing(arguments.values)
                )
        if 0 in size:
            return None
        if info.target not in families:
            families[info.target] = self._family(trace, info.target)
        return Launch(given, keywords, arguments, local_size, stream, trace, families[info.target])

    def forget(self, trace: Trace | None = None) -> None:
        super().forget(trace)
        if self._recall:
            self._recall.forget(trace)

    def _checked_to_recall(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> Launch | None:
        launch = self.checked(given, keywords)
        self._checks += 1
        if launch and self._checks > _CHECKS_BEFORE_RECALL and _can_be_native(launch):
            from polykern.runtime.launcher.recall import Recall

            self._recall = self._recall or Recall()
            self._recall.learn(launch)
        return launch

    def _launch(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        recalled = self._recall.checked(given, keywords) if self._recall else None
        if not (launch := recalled or self._checked_to_recall(given, keywords)):
            return None
        arguments, stream, trace = launch.arguments, launch.stream, launch.trace
        if capture := capturing.on(stream.opened.device):
            return capture.add_launch(self, launch, stream_of(keywords.get("queue")))
        if keywords.get("queue") is None:
            if capturing.thread.capture:
                capturing.thread.capture.check_stray(self.name, arguments.views.values())
            torch_capture.check(stream, "this launch or fill")
        if not trace.prints or launch.family.target.is_source:  # CPython prints at once.
            return self._start(launch)

        from polykern.runtime import printing

        with printing.shown(trace.prints, arguments, stream):
            return self._start(launch)

    def _start(self, launch: Launch) -> None:
        arguments, stream, trace = launch.arguments, launch.stream, launch.trace
        on_host = {} if stream.opened.is_host else arguments.to_be_staged()
        if not on_host:
            repeated, crossed = self._run(launch)
            if not launch.form or (
                not launcher.is_diverted() and launch.form.is_news(launch, repeated, crossed)
            ):
                self._learn_from(launch, repeated, crossed)
            return

        from polykern.runtime import staging

        with staging.staged(stream, arguments, on_host, trace.written):
            self._run(launch)

    def _learn_from(self, launch: Launch, repeated: bool, crossed: bool) -> None:
        if not crossed and _can_be_native(launch):  # Launches that keep crossing queues stay here.
            self.learn(launch, repeated=repeated)
        if repeated and not all(view.is_usual for view in launch.arguments.views.values()):
            from polykern.runtime import stand_ins

            if len(self._swaps) < _MOST_SWAPS and (swaps := stand_ins.swaps_for(launch)):
                self._swaps[tuple(map(type, launch.given))] = swaps

    # What differs between kinds of kernel.

    def _run(self, launch: Launch) -> tuple[bool, bool]:
        """Queue a launch whose arrays are on its device. Gives whether its program had run before, and
        whether it had to follow another stream."""
        stream, words, views = launch.stream, launch.arguments.words, launch.arguments.views
        loaded = launch.family.loaded(stream.opened, words)
        program = loaded or launch.family.load(cast("Trace", launch.trace), stream.opened, words)
        read, written = [*views.values()], [*map(views.__getitem__, launch.trace.written)]
        return loaded is not None, ordering.enqueue(
            stream, read, written, partial(program.submit, stream, words)
        )

    def parameters(self) -> tuple[Parameter, ...]:
        raise NotImplementedError

    def _bind(self, given: tuple[Any, ...]) -> Arguments:
        raise NotImplementedError

    def _trace(self, signature: Signature) -> tuple[Effects, dict[Target, Family]]:
        """What the kernel does with such arguments, and its variants for the targets met so far."""
        raise NotImplementedError

    def _family(self, trace: Any, target: Target) -> Family:
        raise NotImplementedError

    def _choose_stream(self, arguments: Arguments, given: Stream | None) -> Stream:
        return ordering.choose_stream(arguments.named_views(), given)

    def _shown(self, traceback: types.TracebackType | None) -> types.TracebackType | None:
        """The part of an error's traceback that concerns the user."""
        return None


def _can_be_native(launch: Launch) -> bool:
    """Not if it prints, or may be debugged."""
    return launcher.IS_SUPPORTED and not (
        launch.trace.prints or launch.stream.opened.device.info.target.is_source
    )
