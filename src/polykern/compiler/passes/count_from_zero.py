"""Gives a loop over each work-item's own piece of an array, `range(i * n, (i + 1) * n)`, a shared counter.

A gang then walks the pieces as it does rows. Where `min` cuts the last piece short, the loop as written stays
for that.
"""

from __future__ import annotations

from operator import sub
from typing import NamedTuple, TypeAlias

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import Counted, counted
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP, Lanes
from polykern.compiler.analysis.prover import Prover
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.ir.idioms import when
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_LONGEST_COPY = 150  # statements

Terms: TypeAlias = list[tuple[int, list[ir.Value]]]


class _Even(NamedTuple):
    """Up to this `stop`, the loop has as many trips in every work-item."""

    loop: Counted
    stop: ir.Value
    trips: Terms


def count_from_zero(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    loops = _loops(kernel) if settings.writes_own_loops and not kernel.is_team else {}
    if not loops:
        return kernel
    lanes, ranges = Lanes(kernel), Ranges(kernel)
    prover = Prover(kernel, ranges)

    found: dict[ir.Scope, _Even] = {}
    for scope, loop in loops.items():
        step = lanes.steps.get(loop.start, 0)
        is_far = step is None or abs(step) > LONGEST_SHUFFLED_STEP
        for stop in (loop.stop.args if loop.stop.op == "min" else [loop.stop]) if is_far else ():
            trips = prover.in_values(prover.polynomial(stop) - prover.polynomial(loop.start))
            fits = stop.type.holds(*map(sub, ranges.of(stop), ranges.of(loop.start)[::-1]))
            if fits and not any(lanes.varies(factor) for _, factors in trips for factor in factors):
                found[scope] = _Even(loop, stop, trips)
    return _Counting(found).rewrite(kernel) if found else kernel


def _loops(kernel: ir.Kernel) -> dict[ir.Scope, Counted]:
    """The short innermost ones that start at a computed place, by the scope that holds nothing else."""
    scopes = (s for s in ir.walk(kernel.body) if isinstance(s, ir.Scope))
    pairs = ((scope, counted(loop)) for scope in scopes if isinstance(loop := scope.body[0], ir.Loop))
    return {
        scope: loop
        for scope, loop in pairs
        if loop
        and loop.start.args
        and not has_loops([*loop.loop.body, *scope.body[1:]])
        and len(list(ir.walk([scope]))) <= _LONGEST_COPY
    }


class _Counting(Rewriter):
    def __init__(self, found: dict[ir.Scope, _Even]) -> None:
        super().__init__()
        self._found = found
        self._running: _Even | None = None

    def scope(self, old: ir.Scope) -> None:
        if old not in self._found:
            return super().scope(old)
        builder, (loop, stop, _), end = self.builder, self._found[old], ir.Scope()
        is_cut = (
            builder.compare("ne", self.value(loop.stop), self.value(stop)) if stop is not loop.stop else None
        )
        with builder.nested() as body:
            if is_cut:
                with when(builder, builder.unary("rarely", is_cut)):
                    self._copy(old, None, end)
            self._copy(old, self._found[old], end)
        results = builder.close(end, body, [ir.Value("merge", result.type) for result in old.results])
        return self.replacements.update(zip(old.results, results, strict=True))

    def _copy(self, old: ir.Scope, running: _Even | None, end: ir.Scope) -> None:
        self._running = running
        super().scope(old)
        self._running = None
        if not self.builder.terminated:
            self.builder.jump(end, list(map(self.value, old.results)))

    def loop(self, old: ir.Loop) -> None:
        if not self._running:
            return super().loop(old)
        builder, loop = self.builder, self._running.loop
        trips = self._sum(self._running.trips, loop.counter.type)
        parameters = [ir.Value("merge", parameter.type) for parameter in old.parameters]
        self.replacements.update(zip(old.parameters, parameters, strict=True))
        initial, place = list(map(self.value, old.initial)), old.parameters.index(loop.counter)
        start, trip = initial[place], parameters[place]
        with builder.nested(repeats=True) as body:
            with when(builder, builder.compare("ge", trip, trips)):
                self.replacements[loop.counter] = builder.binary("add", start, trip)
                self.block(loop.exit.then)
            self.replacements[loop.counter] = builder.binary("add", start, trip)
            self.block(loop.rest)
            following = initial if builder.terminated else list(map(self.value, old.following))
            following[place] = builder.binary("add", trip, 1)
        initial[place] = ir.constant(trip.type, 0)
        return builder.loop(parameters, initial, body, following)

    def _sum(self, terms: Terms, type: ir.Type) -> ir.Value:
        builder, total = self.builder, ir.constant(type, 0)
        for coefficient, factors in terms:
            product = ir.constant(type, coefficient)
            for factor in factors:
                product = builder.binary("mul", product, builder.cast(self.value(factor), type))
            total = builder.binary("add", total, product)
        return total
