"""In `range(local_id, n, 256)`, runs the trips that every work-item makes in a uniform loop of their own.

A CPU's driver then vectorizes them without masks. The loop as written stays behind it, for the last trip.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.ir.idioms import when
from polykern.compiler.ir.nodes import blocks_of, escapes, has_loops, operands_of
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_ENDS = "word", "constant"


def peel_whole_trips(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    applies = settings.is_cpu and not settings.runs_gangs and kernel.local_size and kernel.is_modest
    return _Peeling().rewrite(kernel) if applies and has_loops(kernel.body) else kernel


class _Peeling(Rewriter):
    def _counter(self, loop: ir.Loop) -> int | None:
        """Which parameter goes up in fixed steps, from a local id to an end that the launch gives."""
        match loop.body:
            case [ir.Value(op="le") as test, ir.If(otherwise=[]) as exit, *rest] if exit.condition is test:
                stop, counter = test.args
            case _:
                return None
        is_plain = not (
            escapes(rest)
            or has_loops(rest)
            or any(test in operands_of(s) for s in ir.walk([*exit.then, *rest]))
        )
        if not (is_plain and ir.terminates(exit.then) and counter in loop.parameters and stop.op in _ENDS):
            return None
        position = loop.parameters.index(counter)
        start, following = loop.initial[position], loop.following[position]
        goes_up = following.op == "saturating_add" and following.args[0] is counter
        has_step = goes_up and following.args[1].op == "constant" and following.args[1].data > 0
        return position if has_step and test not in loop.following and start.op == "local_id" else None

    def loop(self, old: ir.Loop) -> None:
        if (position := self._counter(old)) is None:
            return super().loop(old)
        builder, end, (test, exit, *rest) = self.builder, ir.Scope(), old.body
        stop, start, step = operands_of(test)[0], old.initial[position], old.following[position].args[1]
        parameters = [ir.Value("merge", parameter.type) for parameter in old.parameters]
        initial, passed = list(map(self.value, old.initial)), parameters[position]
        initial[position] = ir.constant(start.type, 0)
        with builder.nested() as around:
            with builder.nested(repeats=True) as body:
                own = [builder.binary("exact_add", start, p) if p is passed else p for p in parameters]
                last = builder.binary("saturating_add", stop, -start.data.high)
                with when(builder, builder.compare("le", last, passed)):
                    builder.jump(end, [passed, *own])
                self.replacements.update(zip(old.parameters, own, strict=True))
                self.block(rest)
                following = list(map(self.value, old.following))
                following[position] = builder.binary("saturating_add", passed, step)
            builder.loop(parameters, initial, body, following)
        passed, *results = builder.close(end, around, [ir.Value("merge", v.type) for v in (passed, *own)])
        self.replacements.update(zip(old.parameters, results, strict=True))
        with when(builder, builder.compare("le", stop, passed)):
            self.block(blocks_of(exit)[0])
        self.replacements.update({result: result for result in results})
        return super().loop(ir.Loop(old.parameters, results, old.body, old.following))
