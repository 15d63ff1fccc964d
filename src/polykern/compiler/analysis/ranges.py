"""The numeric range of every integer, refined by the conditions and checks that come before it."""

from __future__ import annotations

import math
from collections.abc import Container

from polykern.compiler import ir
from polykern.compiler.analysis import intervals
from polykern.compiler.analysis.intervals import Interval, hull, meet, whole
from polykern.compiler.analysis.paths import Fact, Paths
from polykern.compiler.ir.operations import WRAPPING

_STOPS = (0, 2**30, 2**31 - 1, 2**32 - 1)  # a growing bound skips to one of these, so that it soon settles
_MOST_TRIPS = 2**60  # a decade, at a trip in each cycle
_PATIENCE = 12  # rounds, after which counting trips is given up


class Ranges:
    """`of(value)` bounds a value wherever it is visible; `operands[value]` bounds its operands right there.

    `faithful` holds the instructions whose result is the mathematical one, and `steps` says by how much a
    loop's parameter changes in one trip. Loops start from their initial values and are widened until the
    ranges hold for every trip. The values that are `narrow` are known by other means to fit in 32 bits.
    """

    def __init__(self, kernel: ir.Kernel, narrow: Container[ir.Value] = ()) -> None:
        self._narrow = narrow
        self.paths = Paths(kernel)
        self.operands: dict[ir.Value, list[Interval]] = {}
        self.faithful: set[ir.Value] = set()
        self.steps: dict[ir.Value, Interval | None] = {}
        self.initial: dict[ir.Value, ir.Value] = {}
        self.following: dict[ir.Value, ir.Value] = {}
        self._ranges: dict[ir.Value, Interval] = {}
        self._refined: dict[ir.Value, Interval | None] = {}
        self._undo: list[tuple[ir.Value, Interval | None]] = []
        self._widened: dict[ir.Value, Interval] = {}
        self._drift: dict[ir.Value, Interval | None] = {}  # how far a parameter gets from its initial value
        self._round = 0
        self._changed = True
        while self._changed:
            self._changed = False
            self._round += 1
            self.faithful.clear()
            self._block(kernel.body)

    def of(self, value: ir.Value) -> Interval:
        if value.serial or value.type.is_float:
            return self._ranges.get(value) or whole(value.type)
        return (value.data, value.data) if value.op == "constant" else (value.data.low, value.data.high)

    def _here(self, value: ir.Value) -> Interval:
        return self._refined.get(value) or self.of(value)

    def _block(
        self, block: ir.Block, given: tuple[ir.Value, bool] | None = None, loop: ir.Loop | None = None
    ) -> None:
        mark = len(self._undo)
        if given:
            self._assume(*given)
        for statement in block:
            match statement:
                case ir.Value():
                    self._instruction(statement)
                case ir.If():
                    self._block(statement.then, (statement.condition, True))
                    if statement.otherwise:
                        self._block(statement.otherwise, (statement.condition, False))
                    if ir.terminates(statement.then):
                        self._assume(statement.condition, False)
                case ir.Scope():
                    for result in statement.results:
                        self._ranges.pop(result, None)
                    self._block(statement.body)
                case ir.Loop():
                    self._loop(statement)
                case ir.Jump():
                    for result, value in zip(statement.scope.results, statement.values, strict=True):
                        reaching = self._here(value)
                        self._ranges[result] = hull((self._ranges.get(result, reaching), reaching))
        if loop:
            self._repeat(loop)
        while len(self._undo) > mark:
            value, before = self._undo.pop()
            self._refined[value] = before

    def _instruction(self, value: ir.Value) -> None:
        if value.type.is_float:
            return
        operands = self.operands[value] = [self._here(arg) for arg in value.args]
        if value.op == "check":
            self._assume(value.args[0], True)
        if value.type is ir.VOID:
            return
        result = intervals.unwrapped(value, operands) if operands else None
        if result and (value.type.holds(*result) or value.op in WRAPPING):
            self.faithful.add(value)
        if result and (value in self.faithful or value.op == "saturating_add"):
            self._ranges[value] = meet(whole(ir.I32 if value in self._narrow else value.type), result)
        else:
            self._ranges[value] = whole(value.type)

    # Conditions

    def _assume(self, condition: ir.Value, truth: bool) -> None:
        for fact in self.paths.implied(condition, truth, self._here):
            self._learn(fact)

    def _learn(self, fact: Fact) -> None:
        left, right = self._here(fact.left), self._here(fact.right)
        if fact.op == "eq":
            self._refine(fact.left, right)
            self._refine(fact.right, left)
        elif fact.op == "ne":
            for value, (low, high), other in (fact.left, left, right), (fact.right, right, left):
                self._refine(value, (low + (other == (low, low)), high - (other == (high, high))))
        else:
            gap = fact.op == "lt"
            self._refine(fact.left, (left[0], right[1] - gap))
            self._refine(fact.right, (left[0] + gap, right[1]))

    def _refine(self, value: ir.Value, bounds: Interval) -> None:
        before = self._here(value)
        if (after := meet(before, bounds)) != before:
            self._undo.append((value, self._refined.get(value)))
            self._refined[value] = after
            if value.op == "cast" and value in self.faithful:
                self._refine(value.args[0], after)
            elif value.op in ("mul", "exact_mul") and value in self.faithful and len(set(value.args)) == 1:
                root = math.isqrt(max(after[1], 0))
                self._refine(value.args[0], (-root, root))

    # Loops

    def _loop(self, loop: ir.Loop) -> None:
        for parameter, first, following in zip(loop.parameters, loop.initial, loop.following, strict=True):
            self.initial[parameter], self.following[parameter] = first, following
            self.operands[parameter] = [start := self._here(first)]
            self._widened[parameter] = _widen(self._widened.get(parameter, start), start, parameter.type)
            self._ranges[parameter] = self._bound(parameter)
        self._block(loop.body, loop=loop)

    def _bound(self, parameter: ir.Value) -> Interval:
        drift = self._drift.get(parameter) if self._round < _PATIENCE else None
        widened = self._widened[parameter]
        return meet(widened, intervals.add(self.operands[parameter][0], drift)) if drift else widened

    def _repeat(self, loop: ir.Loop) -> None:
        """At the end of a trip, make each parameter's range hold for the next one too."""
        trips = _MOST_TRIPS
        counters = [
            pair for pair in zip(loop.parameters, loop.following, strict=True) if not pair[0].type.is_float
        ]
        for parameter, following in counters:
            low, high = self._widened[parameter] = _widen(
                self._widened[parameter], self._here(following), parameter.type
            )
            step = self.steps[parameter] = self._distance(parameter, following, {})
            if step and (step[0] > 0 or step[1] < 0):
                trips = min(trips, (high - low) // min(map(abs, step)))
        for parameter, _ in counters:
            step = self.steps[parameter]
            self._drift[parameter] = step and intervals.multiply(step, (0, trips))
            self._changed |= self._bound(parameter) != self._ranges[parameter]

    def _distance(
        self, origin: ir.Value, value: ir.Value, known: dict[ir.Value, Interval | None]
    ) -> Interval | None:
        """Bounds on `value - origin`, if the value is the origin plus something."""
        if value.serial <= origin.serial:
            return (0, 0) if value is origin else None
        if value not in known:
            known[value] = self._distance_through(origin, value, known)
        return known[value]

    def _distance_through(
        self, origin: ir.Value, value: ir.Value, known: dict[ir.Value, Interval | None]
    ) -> Interval | None:
        op = WRAPPING.get(value.op, value.op)
        if value in self.initial:
            start, drift = self._distance(origin, self.initial[value], known), self._drift.get(value)
            return start and drift and intervals.add(start, drift)
        if op in ("merge", "select"):
            inputs = value.args[1:] or [case.value for case in self.paths.cases[value]]
            distances = [self._distance(origin, input, known) for input in inputs]
            return hull(filter(None, distances)) if all(distances) else None
        if op == "saturating_add" or (op in ("add", "sub") and value in self.faithful):
            first, second = self.operands[value]
            if start := self._distance(origin, value.args[0], known):
                change = intervals.negate(second) if op == "sub" else second
                return intervals.add(start, change if value in self.faithful else hull((change, (0, 0))))
            if op == "add" and (start := self._distance(origin, value.args[1], known)):
                return intervals.add(start, first)
        return None


def _widen(old: Interval, new: Interval, type: ir.Type) -> Interval:
    low, high = old
    if new[0] < low:
        low = 0 if new[0] >= 0 else max((~stop for stop in _STOPS if ~stop <= new[0]), default=type.low)
    if new[1] > high:
        high = min((stop for stop in _STOPS if stop >= new[1]), default=type.high)
    return max(low, type.low), min(high, type.high)
