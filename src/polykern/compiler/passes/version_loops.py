"""Runs a loop without its checks when one test before it shows that they pass, as for a sparse row.

The loop as written stays behind the fast one, to find and report a fault. On a GPU, where a branch keeps
loads from overlapping, a loop that only reads also puts off its other checks: it reads a harmless element
where one fails, and is then run again as written.
"""

from __future__ import annotations

from functools import reduce

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import Counted, stepping
from polykern.compiler.ir.idioms import when
from polykern.compiler.ir.nodes import exits, has_loops, word
from polykern.compiler.ir.operations import COLLECTIVES, NO_WRAP, OPERATIONS, Effect
from polykern.compiler.ir.rewriter import InPlace, Rewriter
from polykern.compiler.passes.settings import Settings

_LONGEST_COPY = 120  # instructions


def version_loops(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Versioning(kernel, settings).rewrite_if(kernel, "check") if has_loops(kernel.body) else kernel


class _Versioning(Rewriter):
    def __init__(self, kernel: ir.Kernel, settings: Settings) -> None:
        super().__init__()
        # Work-items may choose different versions, so a way out that skips a barrier must stand only once.
        self._needs_one_exit = kernel.local_size is not None and not settings.runs_gangs
        self._may_put_off = not settings.runs_gangs

    def scope(self, old: ir.Scope) -> None:
        super().scope(old)
        scope = self.builder.block[-1] if self.builder.block else None
        loop = scope.body[-1] if isinstance(scope, ir.Scope) and scope is self.scopes[old] else None
        if isinstance(scope, ir.Scope) and isinstance(loop, ir.Loop) and (found := stepping(loop)):
            leaving = found.exit.then[-1]
            suits = not has_loops(loop.body) and not (
                self._needs_one_exit and set(exits(loop.body)) - {scope}
            )
            if isinstance(leaving, ir.Jump) and leaving.scope is scope and suits:
                scope.body[-1:-1] = self._fast_version(found, scope)

    def _fast_version(self, loop: Counted, scope: ir.Scope) -> ir.Block:
        values = list(ir.instructions(loop.loop.body))
        checks = [value for value in loop.rest if isinstance(value, ir.Value) and value.op == "check"]
        foreseen = [check for check in checks if _is_foreseeable(check.args[0], loop)]
        only_reads = all(
            v in checks or v.op == "load" or OPERATIONS[v.op].effect is Effect.PURE for v in values
        )
        buffers = dict.fromkeys(value.data for value in values if value.op == "load")
        puts_off = (
            self._may_put_off
            and only_reads
            and all(buffer.words for buffer in buffers)
            and len(checks) > len(foreseen)
        )
        if (
            not (foreseen or puts_off)
            or len(values) > _LONGEST_COPY
            or any(v.op in COLLECTIVES for v in values)
        ):
            return []
        builder = ir.Builder()
        tests = [_passes_throughout(builder, check.args[0], loop) for check in foreseen]
        if puts_off:
            tests.append(_reaches_its_end(builder, loop))
            tests += (
                builder.compare("ne", word(ir.I64, b.words.low), word(ir.I64, b.words.high)) for b in buffers
            )
        with when(
            builder, builder.not_(builder.unary("rarely", builder.not_(reduce(builder.and_, tests, ir.TRUE))))
        ):
            _Unchecked(builder, foreseen, puts_off).build(loop, scope)
        return builder.block


def _is_foreseeable(condition: ir.Value, loop: Counted) -> bool:
    return (
        condition.op == "below"
        and condition.args[1] not in loop.inside
        and loop.counts_along(condition.args[0])
    )


def _reaches_its_end(builder: ir.Builder, loop: Counted) -> ir.Value:
    """Otherwise only a check could stop it: its step leads away from the end, or wraps around past it."""
    if loop.is_by_one:
        return ir.TRUE
    type, order = loop.counter.type, 1 if loop.goes_up else -1
    last = builder.binary("sub", ir.constant(type, type.high if loop.goes_up else type.low), loop.step)
    leads_on = builder.compare("lt", *(ir.constant(type, 0), loop.step)[::order])
    return builder.and_(leads_on, builder.compare("le", *(loop.stop, last)[::order]))


def _passes_throughout(builder: ir.Builder, condition: ir.Value, loop: Counted) -> ir.Value:
    """The first index is in bounds, and there is room behind it for one more in each trip."""

    def at_start(value: ir.Value) -> ir.Value:
        if value is loop.counter or value not in loop.inside:
            return loop.start if value is loop.counter else value
        return builder.emit(value.op, value.type, tuple(map(at_start, value.args)))

    first, length = map(at_start, condition.args)
    trips, room = builder.binary("sub", loop.stop, loop.start), builder.binary("sub", length, first)
    unsigned = ir.U32 if max(trips.type.bits, room.type.bits) <= 32 else ir.U64
    trips, room = (
        builder.cast(builder.cast(v, ir.types.UNSIGNED[v.type.bits]), unsigned) for v in (trips, room)
    )
    return builder.and_(builder.compare("below", first, length), builder.compare("le", trips, room))


class _Unchecked(InPlace):
    def __init__(self, builder: ir.Builder, foreseen: list[ir.Value], puts_off: bool) -> None:
        super().__init__(builder)
        self._foreseen = foreseen
        self._puts_off = puts_off
        self._passed = ir.TRUE  # the checks of this trip so far

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old in self._foreseen:
            return old
        if self._puts_off and old.op == "check":
            self._passed = self.builder.and_(self._passed, args[0])
            return old
        if old.op == "load":
            args = (self.builder.select(self._passed, args[0], 0),)
        return super().instruction(old, args)

    def _receive(self, loop: ir.Loop, parameters: list[ir.Value]) -> None:
        for old, new in zip(loop.parameters, parameters, strict=True):
            self.replacements[old] = self.builder.cast(new, old.type)

    def build(self, counted: Counted, scope: ir.Scope) -> None:
        builder, loop, end = self.builder, counted.loop, ir.Scope()
        # A counter within a small array needs only 32 bits, whatever its ends were read as.
        limits = (
            check.args[0].args[1] for check in self._foreseen if check.args[0].args[0] is counted.counter
        )
        is_small = any(limit.op == "word" and limit.data.high <= ir.I32.high for limit in limits)
        type = ir.I32 if is_small else counted.counter.type
        parameters = [ir.Value("merge", type if p is counted.counter else p.type) for p in loop.parameters]
        all_passed, counter = ir.Value("merge", ir.BOOL), parameters[loop.parameters.index(counted.counter)]
        initial = [builder.cast(first, p.type) for first, p in zip(loop.initial, parameters, strict=True)]
        stop = builder.cast(counted.stop, type)
        *before_leaving, leaving = counted.exit.then
        assert isinstance(leaving, ir.Jump)
        with builder.nested() as around:
            with builder.nested(repeats=True) as body:
                ends = (counter if end is counted.counter else stop for end in counted.exit.condition.args)
                with when(builder, builder.compare("le", *ends)):
                    self._receive(loop, parameters)
                    self.block(before_leaving)
                    builder.jump(
                        end, [*map(self.value, leaving.values), all_passed if self._puts_off else ir.TRUE]
                    )
                self._receive(loop, parameters)
                self.block(counted.rest)
                following = [*map(self.value, loop.following), builder.and_(all_passed, self._passed)]
                if type is not counted.counter.type:
                    following[parameters.index(counter)] = builder.binary("add", counter, 1, NO_WRAP)
            builder.loop([*parameters, all_passed], [*initial, ir.TRUE], body, following)
        *results, passed = builder.close(
            end, around, [ir.Value("merge", v.type) for v in (*scope.results, all_passed)]
        )
        with when(builder, passed):
            builder.jump(scope, results)
