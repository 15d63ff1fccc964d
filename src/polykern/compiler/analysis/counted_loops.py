"""Recognizes loops that step to a fixed end, most of them up by one, and values that count with them."""

from __future__ import annotations

from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.ir.nodes import defined_in, escapes, has_loops, operands_of

LONGEST_UNROLLED = 64  # instructions


class Counted(NamedTuple):
    """The loop opens with `exit`, which leaves once the counter reaches `stop`. `rest` has no way out."""

    loop: ir.Loop
    counter: ir.Value
    stop: ir.Value
    exit: ir.If
    rest: ir.Block
    inside: set[ir.Value]  # the values that the loop defines
    step: ir.Value
    goes_up: bool  # as the test expects: the step may have the other sign

    @property
    def is_by_one(self) -> bool:
        return self.goes_up and self.step is ir.constant(self.counter.type, 1)

    @property
    def start(self) -> ir.Value:
        return self.loop.initial[self.loop.parameters.index(self.counter)]

    def slope(self, value: ir.Value) -> int | None:
        """How a value changes in each trip, as far as its type goes: -1, 0 or 1, and otherwise None."""
        if value is self.counter or value not in self.inside:
            return int(value is self.counter)
        if value.op == "cast" and value.type.is_integer:
            source = value.args[0]
            return (
                self.slope(source) if source is self.counter or value.type.bits <= source.type.bits else None
            )
        if value.op not in ("add", "sub"):
            return None
        first, second = map(self.slope, value.args)
        if first is None or second is None or (first and second):
            return None
        return first - second if value.op == "sub" else first + second

    def counts_along(self, value: ir.Value) -> bool:
        return self.is_by_one and self.slope(value) == 1


def is_worth_unrolling(loop: ir.Loop) -> bool:
    """On a GPU, which can then have the loads of several trips in flight, and share address registers.

    A loop with other ways out gains neither, and would keep a warp's threads apart for longer.
    """
    ops = [value.op for value in ir.instructions(loop.body)]
    return (
        len(ops) <= LONGEST_UNROLLED
        and "barrier" not in ops
        and not has_loops(loop.body)
        and bool(stepping(loop))
    )


def counted(loop: ir.Loop) -> Counted | None:
    found = stepping(loop)
    return found if found and found.is_by_one else None


def stepping(loop: ir.Loop) -> Counted | None:
    """Up or down, by any fixed step."""
    match loop.body:
        case [ir.Value(op="le") as test, ir.If(otherwise=[]) as exit, *rest] if exit.condition is test:
            stop, counter = test.args if test.args[1] in loop.parameters else test.args[::-1]
        case _:
            return None
    inside = defined_in([loop])
    if counter not in loop.parameters or stop in inside or not ir.terminates(exit.then) or escapes(rest):
        return None
    following = loop.following[loop.parameters.index(counter)]
    if following.op not in ("add", "exact_add") or following.args[0] is not counter:
        return None
    is_plain = counter.type.is_signed and not any(
        test in operands_of(s) for s in ir.walk([*exit.then, *rest])
    )
    if following.args[1] in inside or not is_plain or test in loop.following:
        return None
    return Counted(loop, counter, stop, exit, rest, inside, following.args[1], test.args[1] is counter)
