"""Keeps in a register the element that each trip of a loop stores and the next one loads.

That is a fixed one, as in `out[i] += ...`, or the one before, as in `out[i, k] = out[i, k - 1] + ...`.
"""

from __future__ import annotations

from itertools import takewhile

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.counted_loops import Counted, counted
from polykern.compiler.ir.idioms import distance, load, store, when
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES, COLLECTIVES
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def promote_elements(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Promotion(Aliasing(settings.assumptions)).rewrite(kernel) if has_loops(kernel.body) else kernel


def _updates(loop: Counted, aliasing: Aliasing) -> list[tuple[ir.Value, ir.Value]]:
    """Each such load and store. Those of a fixed element must be the loop's only use of their buffer."""
    values = list(ir.instructions(loop.rest))
    if any(value.op in COLLECTIVES or value.op in ("fence", "machine") for value in values):
        return []
    accesses: dict[ir.Buffer, list[ir.Value]] = {}
    for value in values:
        if value.op in ACCESSES:
            accesses.setdefault(value.data, []).append(value)
    # What follows a check may have been proved safe by it, and cannot be moved ahead of it.
    unchecked = list(takewhile(lambda s: not any(v.op == "check" for v in ir.instructions([s])), loop.rest))
    found = []
    for buffer, own in accesses.items():
        write, *more = [access for access in own if access.op != "load"] or own
        if more or write.op != "store" or write not in loop.rest:
            continue
        if (offset := write.args[0]) in loop.inside:
            reads = [
                read for read in own if loop.counts_along(offset) and distance(read.args[0], offset) == 1
            ]
        else:
            reads = own[:1] if own[1:] == [write] and own[0].args[0] is offset else []
        if reads and reads[0] in unchecked and aliasing.apart(buffer, accesses.keys() - {buffer}):
            found.append((reads[0], write))
    return found


class _Promotion(Rewriter):
    def __init__(self, aliasing: Aliasing) -> None:
        super().__init__()
        self._aliasing = aliasing
        self._kept: dict[ir.Value, ir.Value] = {}  # what stands for each load and store that is gone

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        return self._kept.get(old) or super().instruction(old, args)

    def _in_first_trip(self, offset: ir.Value, loop: Counted) -> ir.Value:
        if offset is loop.counter or offset not in loop.inside:
            return self.value(offset)
        return super().instruction(offset, tuple(self._in_first_trip(arg, loop) for arg in offset.args))

    def loop(self, old: ir.Loop) -> None:
        loop, builder = counted(old), self.builder
        updates = _updates(loop, self._aliasing) if loop else []
        if not (loop and updates):
            return super().loop(old)
        initial = list(map(self.value, old.initial))
        self.replacements.update(zip(old.parameters, initial, strict=True))
        self.block(old.body[:2])  # a loop of no trips touches nothing
        if builder.terminated:
            return None
        initial += (load(builder, read.data, self._in_first_trip(read.args[0], loop)) for read, _ in updates)
        parameters = [ir.Value("merge", value.type) for value in initial]
        self.replacements.update(zip(old.parameters, parameters, strict=False))
        elements = parameters[len(old.parameters) :]
        self._kept |= {read: element for (read, _), element in zip(updates, elements, strict=True)}
        fixed = {write: self._kept[read] for read, write in updates if write.args[0] not in loop.inside}
        self._kept |= fixed
        with builder.nested(repeats=True) as body:
            self.block(old.body[:1])
            with when(builder, self.value(loop.exit.condition)):
                for write, element in fixed.items():
                    store(builder, write.data, self.value(write.args[0]), element)
                self.block(loop.exit.then)
            self.block(loop.rest)
            following = [
                *map(self.value, old.following),
                *(self.value(write.args[1]) for _, write in updates),
            ]
        return builder.loop(parameters, initial, body, following)
