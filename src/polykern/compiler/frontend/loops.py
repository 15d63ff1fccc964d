"""Loops: unrolled where they are short, and otherwise read until their variables' types settle."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.forms import Fixed, Form, flatten, merges_for, rebuild, types_of, unify
from polykern.compiler.frontend.iteration import Iteration, State
from polykern.compiler.frontend.merging import Join
from polykern.compiler.frontend.numbers import kind_or_none
from polykern.compiler.frontend.values import UNBOUND, Operand, Tuple, Unusable, View

_ONE_TRIP = Unusable("is a local or private array of an earlier trip, which lasts only for that trip")
_MOST_UNROLLED_TRIPS = 32
_MOST_UNROLLED_INSTRUCTIONS = 400


class LoopParts(NamedTuple):
    """A `for` or `while` statement, as pieces of code to read."""

    iteration: Iteration
    assigned: Collection[str]
    test: Callable[[State], ir.Value]
    body: Callable[[State], None]
    otherwise: Callable[[], None]


class _Attempt:
    """Code built in an attempt is dropped, with its jumps and assignments, unless `keep` is called."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._variables = dict(context.frame.variables)
        self._jump_counts = [(join.scope.jumps, len(join.scope.jumps)) for join in context.joins]
        self._nested = context.builder.nested()
        self._kept = False
        self._notes = len(context.journal or ())

    def keep(self) -> None:
        self._kept = True

    def __enter__(self) -> _Attempt:
        self._block = self._nested.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._nested.__exit__(None, None, None)
        if self._kept:
            self._context.builder.block += self._block
            return
        self._context.frame.variables = self._variables
        if self._context.journal:
            del self._context.journal[self._notes :]
        for jumps, count in self._jump_counts:
            del jumps[count:]


def loop(context: Context, parts: LoopParts) -> None:
    context.loops_begun += 1
    context.after_loops[context.loops_begun] = []
    _unrolled_or_repeated(context, parts)
    for test in context.after_loops.popitem()[1]:
        test()


def _unrolled_or_repeated(context: Context, parts: LoopParts) -> None:
    trips = parts.iteration.most_trips
    if trips is not None and (parts.iteration.must_unroll or trips <= _MOST_UNROLLED_TRIPS):
        with _Attempt(context) as attempt:
            if _unrolled(context, parts, trips):
                return attempt.keep()
    return _repeated(context, parts)


def _leave_unless(context: Context, condition: ir.Value, parts: LoopParts, end: Join) -> None:
    """Unless the condition holds, run the loop's `else` and leave."""
    if condition is ir.TRUE:
        return
    builder, variables = context.builder, context.frame.variables
    context.frame.variables = dict(variables)
    with builder.nested() as leaving:
        parts.otherwise()
        end.arrive()
    context.frame.variables = variables
    if condition is ir.FALSE:
        builder.block += leaving
    else:
        builder.branch(builder.not_(condition), leaving, [])


def _trip(context: Context, parts: LoopParts, state: State, end: Join) -> None:
    frame = context.frame
    outer = frame.exits, frame.weak_at_loop_entry
    frame.weak_at_loop_entry = frozenset(
        name
        for name in parts.assigned
        if (kind := kind_or_none(context, frame.variables.get(name, UNBOUND))) and kind.weak
    )
    with Join(context) as next_trip:
        frame.exits = frame.exits | {"break": end, "continue": next_trip}
        parts.body(state)
        next_trip.arrive()
    context.note("continue")
    frame.exits, frame.weak_at_loop_entry = outer


def _unrolled(context: Context, parts: LoopParts, trips: int) -> bool:
    """Whether the loop turned out small enough."""
    builder, iteration = context.builder, parts.iteration
    start = builder.count
    state: State = iteration.initial
    with Join(context) as end:
        for trip in range(trips):
            context.note("trip")
            _leave_unless(context, parts.test(state), parts, end)
            if not builder.terminated:
                _trip(context, parts, state, end)
            if builder.terminated:
                return True
            expected = (builder.count - start) * trips // (trip + 1)
            if trips > 1 and expected > _MOST_UNROLLED_INSTRUCTIONS and not iteration.must_unroll:
                end.arrive()
                return False
            state = iteration.advance(state)
        context.note("trip")
        _leave_unless(context, ir.FALSE, parts, end)
    return True


def _repeated(context: Context, parts: LoopParts) -> None:
    """A variable takes the promotion of its value before the loop and of its values after a trip."""
    before = context.frame.variables
    reaching = {
        name: [before[name]] for name in parts.assigned if not isinstance(before.get(name, UNBOUND), Unusable)
    }
    forms = {name: unify(context, operands, may_change=True) for name, operands in reaching.items()}
    while True:
        with _Attempt(context) as attempt, Join(context) as end:
            if _try_forms(context, parts, end, forms, reaching):
                attempt.keep()
                return


def _try_forms(
    context: Context, parts: LoopParts, end: Join, forms: dict[str, Form], reaching: dict[str, list[Operand]]
) -> bool:
    """Build the loop with these forms. If a trip gives others, widen them and say that it failed."""
    builder, frame, node = context.builder, context.frame, context.node
    before = frame.variables
    # A loop that surely runs also carries the variables that only its body binds, for the code behind it.
    late = [name for name in forms if isinstance(before.get(name, UNBOUND), Unusable)]
    initial = list(parts.iteration.initial)
    state = [ir.Value("merge", ir.I64) for _ in initial]
    for name, form in forms.items():
        initial += (
            [ir.constant(t, 0) for t in types_of(form)]
            if name in late
            else flatten(context, form, before[name])
        )
    parameters = merges_for(list(forms.values()))
    with builder.nested(repeats=True) as body:
        values = iter(parameters)
        frame.variables = before | {name: rebuild(form, values) for name, form in forms.items()}
        context.note("repeat", late)
        _leave_unless(context, parts.test(state), parts, end)
        frame.variables |= {name: before.get(name, UNBOUND) for name in late}
        if not builder.terminated:
            _trip(context, parts, state, end)
        context.node = node
        settled = builder.terminated or not _widen(context, parts, forms, reaching, end.scope.serial)
        following = initial
        if settled and not builder.terminated:
            after = frame.variables
            carried = [
                v for name, form in forms.items() for v in flatten(context, form, after.get(name, UNBOUND))
            ]
            following = [*parts.iteration.advance(state), *carried]
    builder.loop([*state, *parameters], initial, body, following)
    return settled


def _widen(
    context: Context, parts: LoopParts, forms: dict[str, Form], reaching: dict[str, list[Operand]], start: int
) -> bool:
    changed = False
    for name in parts.assigned:
        after = context.frame.variables.get(name, UNBOUND)
        if name in reaching or (parts.iteration.trips and not isinstance(after, Unusable)):
            reaching.setdefault(name, []).append(_ONE_TRIP if _is_made_after(after, start) else after)
            form, old = unify(context, reaching[name], may_change=True), forms.get(name)
            spoilt = isinstance(old, Fixed) and isinstance(old.operand, Unusable)
            if form != old and not spoilt:
                forms[name], changed = form, True
    return changed


def _is_made_after(operand: Operand, serial: int) -> bool:
    if isinstance(operand, Tuple):
        return any(_is_made_after(item, serial) for item in operand.items)
    buffers = operand.buffers if isinstance(operand, View) else ()
    return any(buffer.space in ("local", "private") and buffer.serial > serial for buffer in buffers)
