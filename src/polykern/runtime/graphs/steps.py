"""From a graph's commands to its steps: which launches become one, and which of their stores remain."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from polykern.compiler import permission
from polykern.compiler.trace import Trace
from polykern.runtime.graphs.commands import Command, Keeper, Launched
from polykern.runtime.variants import Family, family_of
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.fusion.joining import Joined
    from polykern.compiler.fusion.runs import Facts, Part, Run
    from polykern.compiler.plan import Target
    from polykern.runtime.views import View

_MOST_PASSED = 3  # steps that a launch may be moved ahead of


class Fused(NamedTuple):
    trace: Trace
    family: Family
    sources: tuple[
        tuple[int, int, int], ...
    ]  # of its words: a command's index, and where they start and stop
    dropped: tuple[str, ...]  # the arrays that it no longer stores to


class Step(NamedTuple):
    """What becomes one launch, or one native command."""

    commands: tuple[int, ...]
    reason: str  # why it is no part of the step before it
    fused: Fused | None = None


class _Group:
    """A step in the making."""

    def __init__(self, index: int, command: Command, run: Run | None, reason: str) -> None:
        self.indices, self.run, self.reason = [index], run, reason
        self.spans: set[tuple[int, int, bool]] = set(spans_of(command))

    def conflicts(self, command: Command) -> bool:
        pairs = ((mine, theirs) for mine in self.spans for theirs in spans_of(command))
        return any((a[2] or b[2]) and a[0] < b[1] and b[0] < a[1] for a, b in pairs)


def spans_of(command: Command) -> Iterable[tuple[int, int, bool]]:
    """The bytes that each of its arrays covers, and whether it writes them."""
    written = command.written
    return (
        (v.address + v.layout.low, v.address + v.layout.high, n in written) for n, v in command.views.items()
    )


class Planner:
    """One graph's. It keeps what it has worked out about kernels, for the times when the graph changes."""

    def __init__(self, target: Target, fuses: bool) -> None:
        self._target = target
        self._fuses = fuses
        self._facts: dict[int, Facts] = {}
        self._joined: dict[Hashable, Joined] = {}
        self.refused: dict[int, str] = {}  # the commands whose fused kernel the device could not take

    def consulted(self, command: Command) -> Collection[int]:
        """The words on which the fusing of a command depends."""
        facts = self._facts.get(id(command.trace)) if isinstance(command, Launched) else None
        return facts.reaches.consulted if facts else ()

    def steps(self, commands: Sequence[Command]) -> list[Step]:
        groups = self._groups(commands)
        joined = {group: self._join(group.run) for group in groups if group.run and len(group.indices) > 1}
        read: set[object] = set()
        for group in groups:
            if group in joined:
                read.update(
                    v.owner for word, v in _arrays(group, commands).items() if word in joined[group].read
                )
            else:
                read.update(view.owner for view in self._read_by(commands[group.indices[0]]))
        return [
            Step(
                tuple(g.indices), g.reason, self._fused(g, joined[g], commands, read) if g in joined else None
            )
            for g in groups
        ]

    def _exclusion(self, index: int, command: Command) -> str | None:
        """Why a command can be fused with no other."""
        if not self._fuses:
            return "fusion is off"
        if not isinstance(command, Launched) or not isinstance(command.trace, Trace):
            return f"{command.name} is not written in Python"
        if self._target.is_source:
            return "this device runs each kernel's source"
        if cause := permission.forbidden_by():
            return f"{cause} forbids compiling a fused kernel"
        return self.refused.get(index)

    def _part(self, command: Launched) -> Part:
        from polykern.compiler.fusion.runs import Facts, Part

        assert isinstance(command.trace, Trace)
        if id(command.trace) not in self._facts:
            self._facts[id(command.trace)] = Facts(command.trace)
        return Part.of(self._facts[id(command.trace)], command.words)

    def _groups(self, commands: Sequence[Command]) -> list[_Group]:
        groups: list[_Group] = []
        excluded = None
        for index, command in enumerate(commands):
            before, excluded = excluded, self._exclusion(index, command)
            if excluded or not isinstance(command, Launched):
                groups.append(_Group(index, command, None, excluded or ""))
                continue
            from polykern.compiler.fusion.runs import Run

            part, reasons = self._part(command), []
            for group in reversed(groups[-1 - _MOST_PASSED :]):
                reasons.append(group.run.obstacle(part) if group.run else before or "that cannot be fused")
                if reasons[-1] is None or group.conflicts(command):
                    break
            if reasons and reasons[-1] is None and group.run:
                group.run.add(part)
                group.indices.append(index)
                group.spans.update(spans_of(command))
            else:
                groups.append(
                    _Group(index, command, Run(part, self._target), next(filter(None, reasons), ""))
                )
        return groups

    def _join(self, run: Run) -> Joined:
        from polykern.compiler.fusion.joining import Joined, pattern_of

        key, *cells = pattern_of(run)
        if key not in self._joined:
            self._joined[key] = Joined(run, *cells)  # type: ignore[arg-type]
        return self._joined[key]

    def _read_by(self, command: Command) -> Iterable[View]:
        facts = self._facts.get(id(command.trace)) if isinstance(command, Launched) else None
        if not facts:
            return command.views.values()
        return (command.views[a.data.words.address] for a in facts.reaches.accesses if a.op != "store")

    def _fused(self, group: _Group, joined: Joined, commands: Sequence[Command], read: set[object]) -> Fused:
        from polykern.compiler.signature import word_count

        assert group.run
        keepers = {word: view.owner for word, view in _arrays(group, commands).items()}
        unread = frozenset(
            w for w, k in keepers.items() if k not in read and isinstance(k, Keeper) and k.is_private
        )
        trace = joined.trace(unread)
        sources = [
            (group.indices[a.part], a.source, a.source + word_count(a.type)) for a in group.run.arguments
        ]
        head = group.indices[0], 0, int(Word.ARGUMENTS)
        return Fused(trace, family_of(trace, self._target), (head, *sources), joined.names_of(unread))


def _arrays(group: _Group, commands: Sequence[Command]) -> dict[int, View]:
    """Those of a fused kernel, by their first words."""
    assert group.run
    views = ((a.word, commands[group.indices[a.part]].views.get(a.source)) for a in group.run.arguments)
    return {word: view for word, view in views if view}
