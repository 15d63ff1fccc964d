"""Loops that a gang's lanes leave at different times, such as sums over lists of any length.

A result that is just what the loop carries needs no second vector, if the lanes that have left keep it.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.ir.nodes import escapes


def ways_apart(loop: ir.Loop, lanes: Lanes) -> list[ir.If]:
    """The ways out that only some lanes may take."""
    return [s for s in loop.body if isinstance(s, ir.If) and lanes.varies(s.condition) and escapes([s])]


def loads_in_lanes(loop: ir.Loop, lanes: Lanes) -> bool:
    return any(value.op == "load" and lanes.varies(value) for value in ir.instructions(loop.body))


def carried_results(scope: ir.Scope, lanes: Lanes) -> dict[ir.Value, ir.Value]:
    """Each with its parameter. Keeping one lengthens a trip's chain, which only loads can hide."""
    *start, loop = scope.body
    if not (isinstance(loop, ir.Loop) and ways_apart(loop, lanes) and loads_in_lanes(loop, lanes)):
        return {}
    before, within = (
        [jump for jump in ir.walk(block) if isinstance(jump, ir.Jump) and jump.scope is scope]
        for block in (start, loop.body)
    )
    initial = dict(zip(loop.parameters, loop.initial, strict=True))
    found = {}
    for place, result in enumerate(scope.results if within else ()):
        parameter = within[0].values[place]
        if (
            parameter in initial
            and not lanes.is_scalar(parameter)
            and all(jump.values[place] is parameter for jump in within)
            and all(jump.values[place] is initial[parameter] for jump in before)
        ):
            found[result] = parameter
    return found
