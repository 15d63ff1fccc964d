"""Graphs as regular command lists.

A list may not be queued while the device still runs it, so a recording has two, which take turns.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Sequence
from ctypes import addressof

from polykern.adapters.interface import Submit, Submitter
from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import APPEND_LISTS
from polykern.adapters.level_zero.devices import Device
from polykern.adapters.level_zero.events import Events
from polykern.adapters.level_zero.layout import Replay, Shared
from polykern.adapters.level_zero.loader import Loader
from polykern.adapters.recordings import Command, Launch, Recording
from polykern.native import routines
from polykern.native.builder import Module

_LAUNCH_NANOSECONDS = 5000  # a guess at what one launch costs the host
_MOST_PATIENCE_NANOSECONDS = 50_000_000


def _generate() -> Module:
    from polykern.adapters.level_zero import replay

    return replay.generate()


def _levels(commands: Sequence[Command]) -> list[list[int]]:
    """The commands in groups that may each run at once, when the group before is done."""
    depths: list[int] = []
    levels = defaultdict(list)
    for index, command in enumerate(commands):
        depths.append(max((depths[earlier] + 1 for earlier in command.after), default=0))
        levels[depths[-1]].append(index)
    return list(levels.values())


class CommandLists(Recording):
    def __init__(self, loader: Loader, events: Events, shared: Shared, commands: Sequence[Command]) -> None:
        """It replays nothing until `fill` has succeeded."""
        self._loader, self._events = loader, events
        self._levels = _levels(commands)
        self._words = [array("q", command.words) for command in commands]
        self._launches = (Launch * len(commands))()
        for launch, command, words in zip(self._launches, commands, self._words, strict=True):
            launch.function, launch.state = command.submitter
            launch.words = words.buffer_info()[0]
        self._state = Replay(
            device=addressof(shared),
            append_lists=loader.addresses[APPEND_LISTS],
            synchronize=loader.addresses["zeEventHostSynchronize"],
            reset=loader.addresses["zeEventHostReset"],
            patience=min(len(commands) * _LAUNCH_NANOSECONDS, _MOST_PATIENCE_NANOSECONDS),
            count=len(commands),
            launches=addressof(self._launches),
        )
        code = routines.load("level_zero_replay", _generate, ["submit"])
        self.submitter = Submitter(code["submit"], addressof(self._state))

    def fill(self, device: Device, context: int) -> int:
        """Write the lists. Gives 0, or the status of a launch that failed."""
        loader, wanted = self._loader, s.CommandListDesc(commandQueueGroupOrdinal=device.ordinal)
        for turn in self._state.turns:
            turn.event = self._events.take()
            turn.commands = loader.create("zeCommandListCreate", context, device.handle, wanted)
            for level in self._levels:
                for launch in map(self._launches.__getitem__, level):
                    if status := Submit(launch.function)(launch.state, turn.commands, launch.words):
                        return int(status)
                loader.call("zeCommandListAppendBarrier", turn.commands, None, 0, None)
            loader.call("zeCommandListClose", turn.commands)
        return 0

    def release(self) -> None:
        for turn in self._state.turns:
            if turn.commands:
                self._loader.status("zeCommandListDestroy", turn.commands)
            if turn.event:
                (self._events.release if turn.is_queued else self._events.recycle)(turn.event)
            turn.commands = turn.event = None
