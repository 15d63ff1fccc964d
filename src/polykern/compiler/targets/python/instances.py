"""Sorts the frontend's journal by where each note applies.

One line can mean something else in each inlined call and each trip of an unrolled loop. These are the
instances; they form a tree, in which a running work-item keeps its place.
"""

from __future__ import annotations

import ast
import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

from polykern.compiler import ir
from polykern.compiler.analysis.demand import demanded_bits
from polykern.compiler.frontend import context
from polykern.compiler.frontend.context import Frame, Note
from polykern.compiler.frontend.names import assigned_names
from polykern.compiler.frontend.values import (
    Closure,
    Complex,
    Known,
    LargeInt,
    Method,
    Narrow,
    Number,
    Operand,
    Tuple,
    View,
)
from polykern.compiler.trace import Trace
from polykern.spec import FaultKind

Point: TypeAlias = tuple[ast.AST, str | int]
"""Where paths meet: a loop's "entry", "continue", "repeat" or "break", or the n-th branch of other syntax."""


Deferred: TypeAlias = Mapping[ir.Value, context.Deferred]
"""The Python ints that are computed again with their top bit where needed (see `large_integers.defer`)."""


class Merge(NamedTuple):
    """What the variables and an expression's value are once paths have met."""

    note: Note
    variables: dict[str, Operand]
    result: Operand | None


def is_converted(operand: Operand | None) -> bool:
    """Whether the object for an operand may have to change where paths meet."""
    if isinstance(operand, Known):
        return isinstance(operand.object, int | float | complex)
    return isinstance(operand, Tuple | View | Number | Narrow | Complex | LargeInt)


class Instance:
    """One inlined call, or one trip of an unrolled loop."""

    def __init__(self, reading: Reading, frame: Frame, parent: Instance | None) -> None:
        self.reading = reading
        self.frame = frame
        self.parent = parent
        self.notes: dict[ast.AST, dict[str, Any]] = {}  # for each node, the first data of each event
        self.merges: dict[Point, Merge] = {}
        self.calls: dict[ast.AST, list[Any]] = {}  # the callee, arguments and keywords of each call
        self.entered: dict[ast.AST, list[Instance]] = {}
        self.after: ast.AST | None = parent.latest if parent else None  # what the parent had evaluated last
        self.latest: ast.AST | None = None
        self.trips: dict[ast.AST, list[Instance]] = {}
        self.returned: Merge | None = None
        self.races: dict[object, list[ir.Value]] = {}  # the checks before stores, by the store's location
        self.operations: dict[object, Callable[..., Any]] = {}  # made when first run

    def add_merge(
        self, point: Point, note: Note, result: Operand | None = None, unbound: Sequence[str] = ()
    ) -> None:
        names = (name for name in assigned_names([point[0]]) if name not in unbound)
        variables = {name: note.variables[name] for name in names if is_converted(note.variables.get(name))}
        self.merges[point] = Merge(note, variables, result)

    def helper(self, node: ast.AST) -> Instance | None:
        """The instance that a call expression enters, if its callee is the user's own function."""
        entered = self.entered.get(node, [self])[0]
        if entered is self or entered.after is node:
            return None
        callee = self.calls[node][0][0]
        is_direct = isinstance(callee, Closure | Method) or callee[0] is entered.frame.function
        return entered if is_direct else None


class Reading:
    """All the instances of a trace."""

    def __init__(self, trace: Trace, journal: Sequence[Note], deferred: Deferred) -> None:
        self.trace = trace
        self.deferred = deferred
        self.root = self._current = Instance(self, journal[0].frame, None)
        self.instances = [self.root]
        self.functions: dict[FunctionType, FunctionType] = {}  # each one instrumented
        self.demand = demanded_bits(trace.kernel, past_checks=True)
        self._calling: ast.AST = ast.Pass()
        self._loops: list[tuple[ast.AST, Instance]] = []
        self._branches: list[Point] = []
        self._branch_counts: Counter[tuple[Instance, ast.AST]] = Counter()
        timeline = []
        for note in journal[1:]:
            timeline.append((note.serial, self._current))
            self._add(note)
        self._place_race_checks(timeline)

    def by_node(self) -> dict[ast.AST, list[Instance]]:
        """The instances in which each node was read."""
        found = defaultdict(list)
        for instance in self.instances:
            for node in instance.notes:
                found[node].append(instance)
        return found

    def _add(self, note: Note) -> None:
        current, node = self._current, note.node
        match note.event:
            case "enter":
                self._open(note, current, current.entered.setdefault(self._calling, []))
            case "leave":
                current.returned = Merge(note, {}, note.data)
                self._current = current.parent or current
            case "trip":
                loop, outer = self._loops[-1]
                self._open(note, outer, outer.trips.setdefault(loop, []))
            case "branch":
                self._branch_counts[current, node] += 1
                if note.data.op != "constant":
                    self._branches.append((node, self._branch_counts[current, node] - 1))
            case "merge":
                current.add_merge(self._branches.pop(), note, note.data)
            case "continue" | "repeat" | "break" | "item":
                self._add_to_loop(note)
            case event:
                current.notes.setdefault(node, {}).setdefault(event, note.data)
                if event == "call":
                    current.calls.setdefault(node, []).append(note.data)
                    self._calling = node
                elif event == "value":
                    current.latest = node
                elif event == "statement" and isinstance(node, ast.For | ast.While):
                    self._loops.append((node, current))

    def _open(self, note: Note, parent: Instance, siblings: list[Instance]) -> None:
        self._current = Instance(self, note.frame, parent)
        siblings.append(self._current)
        self.instances.append(self._current)

    def _add_to_loop(self, note: Note) -> None:
        loop, outer = self._loops[-1]
        if note.event == "item":
            self._current.notes.setdefault(loop, {})["item"] = note.data
            return
        if note.event == "break":
            self._loops.pop()
            self._current = outer
        elif note.event == "repeat":
            outer.add_merge((loop, "entry"), note, unbound=note.data)
        self._current.add_merge((loop, note.event), note)

    def _place_race_checks(self, timeline: Sequence[tuple[int, Instance]]) -> None:
        """These come from an analysis of the whole kernel, so reading one store again leaves them out."""
        races: list[ir.Value] = []
        for value in ir.instructions(self.trace.kernel.body):
            if value.op == "check" and value.data.kind is FaultKind.RACE:
                races.append(value)
            elif value.op == "store" and races:
                _, instance = timeline[bisect.bisect(timeline, value.serial, key=lambda entry: entry[0])]
                instance.races[races[0].data.location], races = races, []
