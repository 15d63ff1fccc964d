"""Recognizes a loop's integer totals, such as a count or a maximum, which any order of trips would give."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import Counted
from polykern.compiler.ir.nodes import operands_of

_COMBINING = {"add": "add", "sub": "add", "min": "min", "max": "max", "and": "and", "or": "or", "xor": "xor"}


def totals_of(loop: Counted) -> dict[ir.Value, str]:
    """How each parameter but the counter is combined with what a trip brings; nothing unless all are."""
    others = [parameter for parameter in loop.loop.parameters if parameter is not loop.counter]
    found = {parameter: op for parameter in others if (op := _combining(parameter, loop))}
    return found if len(found) == len(others) else {}


def _combining(parameter: ir.Value, loop: Counted) -> str | None:
    running, ops = {parameter}, set()
    for statement in ir.walk(loop.rest):
        if running.isdisjoint(operands_of(statement)):
            continue
        if not isinstance(statement, ir.Value) or statement.data:
            return None
        match statement.op, [arg in running for arg in statement.args]:
            case "select", [False, True, True]:
                pass
            case op, [first, second] if op in _COMBINING and first != second and (first or op != "sub"):
                ops.add(_COMBINING[op])
            case _:
                return None
        running.add(statement)
    fed = [
        each
        for each, following in zip(loop.loop.parameters, loop.loop.following, strict=True)
        if following in running
    ]
    return ops.pop() if fed == [parameter] and len(ops) == 1 and parameter.type.is_integer else None
