"""Whether code is cheap and harmless enough to run even where it was not meant to."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polykern.compiler import ir
from polykern.compiler.ir.nodes import defined_in, expectation
from polykern.compiler.ir.operations import OPERATIONS, Effect


def can_speculate(block: Sequence[ir.Statement], budget: int, target: ir.Scope | None = None) -> bool:
    """With a `target`, the block may branch, check and jump there. Without, it may only end in a jump."""
    return _left(block, budget, target) >= 0


def _left(block: Sequence[ir.Statement], budget: int, target: ir.Scope | None, is_direct: bool = True) -> int:
    for statement in block:
        if isinstance(statement, ir.Value) and OPERATIONS[statement.op].effect is Effect.PURE:
            budget -= OPERATIONS[statement.op].cost
        elif isinstance(statement, ir.Value) and statement.op == "check" and target and is_direct:
            budget -= 2
        elif isinstance(statement, ir.If) and target and expectation(statement.condition) is None:
            budget = _left([*statement.then, *statement.otherwise], budget, target, is_direct)
        elif isinstance(statement, ir.Scope) and target:
            budget = _left(statement.body, budget - len(statement.results), statement, False)
        elif not (isinstance(statement, ir.Jump) and target in (None, statement.scope)):
            return -1
        if budget < 0:
            break
    return budget


def split_shared(block: ir.Block, is_shared: Callable[[ir.Value], bool]) -> tuple[ir.Block, ir.Block]:
    """The instructions at the top of a block that can run once for many work-items, and the rest of it."""
    shared: ir.Block = []
    rest: ir.Block = []
    inside, is_reached = defined_in(block), True
    for statement in block:
        if isinstance(statement, ir.Value) and is_shared(statement) and inside.isdisjoint(statement.args):
            is_division = statement.op == "quotient"
            if OPERATIONS[statement.op].effect is Effect.PURE or (is_division and is_reached):
                shared.append(statement)
                inside.remove(statement)
                continue
        rest.append(statement)
        is_reached &= isinstance(statement, ir.Value) and statement.op != "check"
    return shared, rest


def first_few_bounds(region: ir.Block, dimension: int) -> list[tuple[ir.Value, int]]:
    """If a region is all `if local_id < n:` and the like, each branch's limit as a value and an addend."""
    branches = [statement for statement in region if not can_speculate([statement], 1 << 10)]
    tests = [
        first_few(s.condition, dimension) if isinstance(s, ir.If) and not s.otherwise else None
        for s in branches
    ]
    return [(test.args[1], int(test.op != "lt")) for test in tests if test] if all(tests) else []


def first_few(condition: ir.Value, dimension: int) -> ir.Value | None:
    """A comparison that the condition implies, and that holds only for the lowest local ids."""
    if condition.op == "and":
        return next(filter(None, (first_few(arg, dimension) for arg in condition.args)), None)
    if condition.op not in ("lt", "le", "eq") or not condition.args[0].type.is_signed:
        return None
    index, bound = condition.args
    index = index.args[0] if index.op == "cast" and index.type.bits >= 32 else index
    is_low = condition.op != "eq" or (bound.op == "constant" and bound.data == 0)
    return condition if index.op == "local_id" and index.data.number == dimension and is_low else None
