"""From a graph's commands to its steps: which launches become one, and which of their stores remain."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from polykern.compiler import permission
from polykern.compiler.signature import word_count
from polykern.compiler.trace import Trace
from polykern.errors import ArgumentValueError
from polykern.runtime.graphs.commands import Command, Keeper, Launched, Span, spans_of
from polykern.runtime.variants import Family, family_of
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.fusion.joining import Joined
    from polykern.compiler.fusion.reach import Reach
    from polykern.compiler.fusion.runs import Facts, Part, Run
    from polykern.compiler.plan import Target
    from polykern.runtime.views import View

_MOST_PASSED = 3  # steps that a launch may be moved ahead of


class Fused(NamedTuple):
    trace: Trace
    family: Family
    sources: tuple[tuple[int, int, int], ...]  # of its words: a command's index, their start and stop
    dropped: tuple[str, ...]  # the arrays that it no longer stores to
    unstored: frozenset[Keeper]  # and their memory


class Step(NamedTuple):
    """What becomes one launch, or one native command."""

    commands: tuple[int, ...]
    reason: str  # why it is no part of the step before it
    fused: Fused | None
    spans: Set[Span] | None  # as they were when it was planned


class _Shape:
    """A launch without the numbers that fusion ignores. A loop that is captured repeats a few of these."""

    def __init__(self, command: Launched, part: Part, run: Run) -> None:
        self.part, self.run, self.spans = part, run, spans_of(command)
        self.verdicts: dict[_Shape, tuple[str | None, bool]] = {}  # of `_Group.meet`, for one of it alone


class _Group:
    """A step in the making."""

    def __init__(self, index: int, spans: Set[Span] | None, shape: _Shape | None, reason: str) -> None:
        self.indices, self.spans, self.reason = [index], spans, reason
        self.run = shape and shape.run
        self._alone = shape  # whose run it shares, until another joins

    def meet(self, shape: _Shape) -> tuple[str | None, bool]:
        """Why a launch cannot join it; and if so, whether that must stay behind it."""
        verdicts = self._alone.verdicts if self._alone else {}
        if shape not in verdicts:
            obstacle = self.run.obstacle(shape.part) if self.run else ""
            verdicts[shape] = obstacle, obstacle is not None and _conflict(self.spans, shape.spans)
        return verdicts[shape]

    def add(self, index: int, shape: _Shape, target: Target) -> None:
        assert self.run
        if self._alone:
            self.run, self._alone = type(self.run)(self._alone.part, target), None
        self.run.add(shape.part)
        self.indices.append(index)
        self.spans = {*(self.spans or ()), *(shape.spans or ())}


def _conflict(first: Set[Span] | None, second: Set[Span] | None) -> bool:
    if first is None or second is None:
        return True
    return any((a[2] or b[2]) and a[0] < b[1] and b[0] < a[1] for a in first for b in second)


class Planner:
    """One graph's. It keeps what it has worked out about kernels, for the times when the graph changes."""

    def __init__(self, target: Target, fuses: bool) -> None:
        self._target = target
        self._fuses = fuses
        self._facts: dict[int, Facts] = {}
        self._joined: dict[Hashable, Joined] = {}
        self.refused: dict[int, str] = {}  # the commands whose fused kernel the device could not take

    def proves_alike(self, old: Launched, new: Launched) -> bool:
        """Whether a launch still has the words on which its fusing depends, addresses apart."""
        facts = self._facts.get(id(old.trace))
        return not facts or facts.reaches.consulted_in(old.words) == facts.reaches.consulted_in(new.words)

    def consults(self, command: Launched, words: Iterable[int]) -> bool:
        """Whether a launch's fusing depends on any of these."""
        facts = self._facts.get(id(command.trace))
        return bool(facts and not facts.reaches.consulted.isdisjoint(words))

    def steps(self, commands: Sequence[Command]) -> list[Step]:
        groups, joined, read = self._plan(commands)
        fused = {group: self._fused(group, joined[group], commands, read) for group in joined}
        return [Step(tuple(group.indices), group.reason, fused.get(group), group.spans) for group in groups]

    def _plan(self, commands: Sequence[Command]) -> tuple[list[_Group], dict[_Group, Joined], set[object]]:
        """The groups, the kernels of those that are fused, and the keepers of what is read from memory."""
        groups = self._groups(commands)
        joined = {group: self._join(group.run) for group in groups if group.run and len(group.indices) > 1}
        read: set[object] = set()
        for group in groups:
            if group in joined:
                arrays = _arrays(group, commands)
                read.update(arrays[word].owner for word in joined[group].read)
            else:
                read.update([view.owner for view in self._read_by(commands[group.indices[0]])])
        return groups, joined, read

    def check_update(
        self, before: Sequence[Command], after: Sequence[Command], changed: Iterable[int]
    ) -> None:
        """Refuse one that would show that earlier replays left out some stores."""
        moved = {
            view.owner: before[index].name
            for index in changed
            for view in before[index].views.values()
            if isinstance(view.owner, Keeper)
            and view.owner.lacks_stores
            and self._reaches(before[index], view.owner) != self._reaches(after[index], view.owner)
        }
        for keeper in moved.keys() & self._plan(after)[2] if moved else ():
            raise ArgumentValueError(
                f"after this update of {moved[keeper]}, the graph would read an array that it has never "
                "stored to, since nothing else could see it: keep a reference to that array"
            )

    def _reaches(self, command: Command, keeper: Keeper) -> list[Reach]:
        assert isinstance(command, Launched)
        part = self._part(command)
        pairs = zip(part.facts.reaches.accesses, part.reaches, strict=True)
        return [reach for access, reach in pairs if command.views[access.data.words.address].owner is keeper]

    def _exclusion(self, index: int, command: Command) -> str | None:
        """Why a command can be fused with no other."""
        if not self._fuses:
            return "fusion is off"
        if not isinstance(command, Launched) or not isinstance(command.trace, Trace):
            return f"{command.name} is not written in Python"
        if self._target.is_source:
            return "this device runs each kernel's source"
        if not self._joined and (cause := permission.forbidden_by()):  # A fused graph stays so.
            return f"{cause} forbids compiling a fused kernel"
        return self.refused.get(index)

    def _part(self, command: Launched) -> Part:
        from polykern.compiler.fusion.runs import Facts, Part

        assert isinstance(command.trace, Trace)
        if id(command.trace) not in self._facts:
            self._facts[id(command.trace)] = Facts(command.trace)
        return Part.of(self._facts[id(command.trace)], command.words)

    def _shape(self, command: Launched, known: dict[Hashable, _Shape]) -> _Shape:
        if (facts := self._facts.get(id(command.trace))) and (shape := known.get(_key(command, facts))):
            return shape
        from polykern.compiler.fusion.runs import Run

        part = self._part(command)
        shape = known[_key(command, part.facts)] = _Shape(command, part, Run(part, self._target))
        return shape

    def _groups(self, commands: Sequence[Command]) -> list[_Group]:
        groups: list[_Group] = []
        shapes: dict[Hashable, _Shape] = {}
        excluded = None
        for index, command in enumerate(commands):
            before, excluded = excluded, self._exclusion(index, command)
            if excluded or not isinstance(command, Launched):
                groups.append(_Group(index, spans_of(command), None, excluded or ""))
                continue
            shape, reason, home = self._shape(command, shapes), "", None
            for group in groups[: -2 - _MOST_PASSED : -1]:
                obstacle, is_behind = group.meet(shape)
                if obstacle is None:
                    home = group
                    break
                reason = reason or obstacle or before or "that cannot be fused"
                if is_behind:
                    break
            if home:
                home.add(index, shape, self._target)
            else:
                groups.append(_Group(index, shape.spans, shape, reason))
        return groups

    def _join(self, run: Run) -> Joined:
        from polykern.compiler.fusion.joining import Joined, pattern_of

        key, *cells = pattern_of(run)
        if key not in self._joined:
            self._joined[key] = Joined(run, *cells)  # type: ignore[arg-type]
        return self._joined[key]

    def _read_by(self, command: Command) -> Iterable[View]:
        facts = self._facts.get(id(command.trace)) if isinstance(command, Launched) else None
        return map(command.views.__getitem__, facts.read) if facts else command.views.values()

    def _fused(self, group: _Group, joined: Joined, commands: Sequence[Command], read: set[object]) -> Fused:
        assert group.run
        keepers = ((word, view.owner) for word, view in _arrays(group, commands).items())
        private = {w: k for w, k in keepers if k not in read and isinstance(k, Keeper) and k.is_private}
        unread = frozenset(private)
        trace = joined.trace(unread)
        sources = [
            (group.indices[a.part], a.source, a.source + word_count(a.type)) for a in group.run.arguments
        ]
        head = group.indices[0], 0, int(Word.ARGUMENTS)
        family = family_of(trace, self._target)
        return Fused(trace, family, (head, *sources), joined.names_of(unread), frozenset(private.values()))


def _key(command: Launched, facts: Facts) -> Hashable:
    """Of a `_Shape`."""
    return facts, facts.reaches.consulted_in(command.words), facts.placing(command.words)


def _arrays(group: _Group, commands: Sequence[Command]) -> dict[int, View]:
    """Those of a fused kernel, by their first words."""
    assert group.run
    views = ((a.word, commands[group.indices[a.part]].views.get(a.source)) for a in group.run.arguments)
    return {word: view for word, view in views if view}
