"""What a graph records."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from polykern.errors import CaptureError
from polykern.runtime.pool import Claim

if TYPE_CHECKING:
    from polykern.adapters.recordings import Recording
    from polykern.compiler.signature import ArgumentType
    from polykern.runtime.devices import Device
    from polykern.runtime.launch import Effects
    from polykern.runtime.parameters import Parameter
    from polykern.runtime.streams import Stream
    from polykern.runtime.variants import Family
    from polykern.runtime.views import View


class Launched(NamedTuple):
    """A launch, a copy or a fill. Its arrays are known by the index of their first word."""

    words: tuple[int, ...]
    views: Mapping[int, View]
    name: str
    trace: Effects
    family: Family
    parameters: Sequence[Parameter]
    types: tuple[ArgumentType, ...]
    is_transfer: bool

    @property
    def written(self) -> frozenset[int]:
        return self.trace.written

    def given(self, words: tuple[int, ...], views: Mapping[int, View]) -> Launched:
        """The same with other arguments, in a third of the time of `_replace`."""
        return tuple.__new__(Launched, (words, views) + self[2:])  # noqa: RUF005


class Native(NamedTuple):
    """A native command: what the driver recorded of it, or else its function, to call at each replay."""

    name: str
    work: Held | Callable[[int], object]
    views: Mapping[int, View]
    written: frozenset[int]


Command: TypeAlias = Launched | Native
Span: TypeAlias = tuple[int, int, bool]  # bytes from and up to, and whether they are written
_BEYOND_MEMORY = 1 << 64


def spans_of(command: Command) -> set[Span] | None:
    """What a command uses, or None if that may be anything."""
    written, spans = command.written, set()
    for first, view in command.views.items():
        spans.add((view.address + view.layout.low, view.address + view.layout.high, first in written))
    if isinstance(command, Native):
        return spans or None
    if not command.family.is_foreign:
        return spans
    if any(map(_may_hold_an_address, command.types)):
        return None
    # Kernels of one program may share variables that no argument shows.
    shared = _BEYOND_MEMORY + id(command.family.module)  # type: ignore[attr-defined]
    return spans | {(shared, shared + 1, True)}


def _may_hold_an_address(type: ArgumentType) -> bool:
    dtype = getattr(type, "dtype", None)
    return dtype is not None and dtype.kind in "iuV" and dtype.itemsize >= 8


class Held:
    """An adapter's recording, which is released when this has gone and the work on its streams is done."""

    def __init__(self, recording: Recording, stream: Stream) -> None:
        self.recording = recording
        self._streams = {stream}
        self._release = _Release(recording, stream)

    def add(self, stream: Stream) -> None:
        """Note another stream that replays it."""
        self._streams.add(stream)
        self._streams.difference_update([other for other in list(self._streams) if other.is_spent()])

    def __del__(self) -> None:
        for stream in self._streams:
            stream.hold_for_queued_work(self._release)


class _Release:
    def __init__(self, recording: Recording, stream: Stream) -> None:
        self._recording, self._opened = recording, stream.opened

    def __del__(self) -> None:
        if not self._opened.abandoned:
            self._recording.release()


class Keeper:
    """A graph's one reference to what owns some memory, so that it can tell when there is no other."""

    __slots__ = ("__weakref__", "lacks_stores", "owner")

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.lacks_stores = False  # whether a replay has left out stores to it

    def _references(self) -> int:
        return sys.getrefcount(self.owner) + weakref.getweakrefcount(self.owner)

    @property
    def is_private(self) -> bool:
        """Whether nothing but the graph can see the memory."""
        if isinstance(self.owner, Claim):
            is_own = not self.owner.block.exposed
        else:
            is_own = (
                isinstance(self.owner, np.ndarray) and self.owner.base is None and self.owner.flags.owndata
            )
        return is_own and self._references() == Keeper(object())._references()


class Keepers:
    """A graph's keepers, each of which lasts while one of its views does."""

    def __init__(self) -> None:
        self._by_owner: weakref.WeakValueDictionary[int, Keeper] = weakref.WeakValueDictionary()

    def kept(self, view: View) -> View:
        other = view.owner if type(view.owner) is Keeper else None
        owner = other.owner if other else view.owner
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        keeper = self._by_owner.get(id(owner))
        if keeper is None:
            keeper = self._by_owner[id(owner)] = Keeper(owner)
        if other:
            keeper.lacks_stores |= other.lacks_stores
        return view.owned_by(keeper)


def check_in_place(view: View, name: str, device: Device) -> None:
    if view.needs_staging and not device.info.is_host:
        raise CaptureError(
            f"{name} is on the host, and a graph on {device} cannot copy it there and back: move it "
            "first with pk.asarray(x, device=...)"
        )


def check_launchable(command: Launched) -> None:
    """Refuse what a foreign kernel's launch could do only by way of a copy."""
    if not command.family.admits(command.words):
        raise CaptureError(
            f"kernel {command.name} takes pointers: in a graph, its arrays must be contiguous, and must "
            "start where this device can point"
        )
