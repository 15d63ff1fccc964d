"""The routine's share in launches that Python must queue, or capture, again and again.

Python describes a call's arrays, of whatever library, as views. The routine then checks the call against
those that Python has checked before, and gives back its words.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.compiler.signature import ArrayType, placed
from polykern.errors import Error
from polykern.runtime import launcher, torch_capture
from polykern.runtime.arguments import Arguments
from polykern.runtime.launch import Launch
from polykern.runtime.launcher import recipe
from polykern.runtime.views import view_of

if TYPE_CHECKING:
    from polykern.compiler.signature import ArgumentType
    from polykern.compiler.trace import Trace
    from polykern.runtime.devices import Device
    from polykern.runtime.launcher.recipe import Learned
    from polykern.runtime.streams import Stream
    from polykern.runtime.variants import Family

_MOST_REMEMBERED = 256
_PAUSE = 64  # launches for which nothing is learned, after one that could not be


class Form(NamedTuple):
    """What all the launches that fit one entry share."""

    types: tuple[ArgumentType, ...]
    names: dict[int, str]  # of the arrays, by their first words
    defaults: Any
    omitted: tuple[Any, ...]  # the defaults that they take
    local_size: tuple[int, ...] | None
    family: Family
    device: Device
    met: set[tuple[Any, ...]]

    def is_news(self, launch: Launch, *outcome: bool) -> bool:
        """Whether a launch that has run differs from the earlier ones in what the native launcher learns."""
        state = launch.stream.handle, len(self.family.programs), torch_capture.has_started()
        if (circumstances := (*state, *outcome, *map(type, launch.given))) in self.met:
            return False
        if len(self.met) >= _MOST_REMEMBERED:
            self.met.clear()
        self.met.add(circumstances)
        return True


class Recall:
    """One kernel's."""

    def __init__(self) -> None:
        self.table, self._locked = launcher.Attempts(), launcher.Attempts()
        self._locked.passes_gate = True
        self._check, self._submit = self.table.builtin(), self._locked.builtin()
        self._arrays: dict[tuple[type, ...], list[int]] = {}  # their positions, by the types of a call
        self._pause = 0

    def run_on_transient(
        self, entries: tuple[Learned, ...], stream: Stream, given: Sequence[Any], keywords: dict[str, Any]
    ) -> bool:
        """Launch natively on a stream whose gate is closed only because each launch there needs an event."""
        with stream.opened.streams.lock:
            self._locked.entries = entries
            if stream.backlog or stream.has_fault or self._submit(*given, **keywords) is False:
                return False
            stream.tail = stream.record()
        if stream.held:
            stream.release_finished()
        return True

    def forget(self, trace: Trace | None) -> None:
        self.table.forget(trace)
        self._locked.forget(trace)

    def checked(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> Launch | None:
        """None if the call is like none before it, or is wrong."""
        if (positions := self._arrays.get(tuple(map(type, given)))) is None:
            return None
        described, views, stream = list(given), [], None
        try:
            for position in positions:
                described[position] = view = view_of(given[position], "")
                if view is None:
                    return None
                views.append(view)
                stream = stream or view.stream
        except Error:
            return None
        if not (found := self._check(*described, **keywords)):
            return None
        learned, words = found[0], array("q", found[1]).tolist()
        types, names, defaults, omitted, local_size, family, device, _ = form = learned.form
        if not family.admits(words):
            return None
        arguments = Arguments.__new__(Arguments)
        arguments.defaults, arguments.values, arguments.types = defaults, given[1:] + omitted, types
        arguments.words, arguments.names, arguments.views = words, names, dict(zip(names, views, strict=True))
        default, queue = device.open().streams.default, keywords.get("queue")
        stream = queue._stream if queue else stream or default
        return Launch(given, keywords, arguments, local_size, stream, learned.trace, family, form)

    def learn(self, launch: Launch) -> None:
        """Recall launches like this one, unless they have an array in a tuple or as a default."""
        if self._pause:
            self._pause -= 1
            return
        given, arguments = launch.given, launch.arguments
        places = zip(range(1, len(given)), placed(arguments.types), strict=False)
        arrays = {position: first for position, (kind, first) in places if isinstance(kind, ArrayType)}
        described = tuple(arguments.views[arrays[n]] if n in arrays else v for n, v in enumerate(given))
        omitted, device = arguments.values[len(given) - 1 :], launch.stream.opened.device
        shared = arguments.types, dict(arguments.names), arguments.defaults, omitted, launch.local_size
        form, key = Form(*shared, launch.family, device, set()), tuple(map(type, given))
        if len(arrays) < len(arguments.views):
            self._pause = _PAUSE
            return
        if len(self._arrays) >= _MOST_REMEMBERED:
            self._arrays.clear()
        if learned := recipe.learn_to_check(launch._replace(given=described), self.table.entries, form):
            self.table.add(learned)
        elif key in self._arrays:
            self._pause = _PAUSE
        self._arrays[key] = list(arrays)
