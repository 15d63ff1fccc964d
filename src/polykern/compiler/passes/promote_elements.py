"""Keeps an element that every trip of a loop updates, as in `out[i] += ...`, in a register meanwhile."""

from __future__ import annotations

from itertools import takewhile

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.counted_loops import Counted, counted
from polykern.compiler.ir.idioms import load, store, when
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES, COLLECTIVES
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def promote_elements(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Promotion(Aliasing(settings.assumptions)).rewrite(kernel) if has_loops(kernel.body) else kernel


def _updates(loop: Counted, aliasing: Aliasing) -> list[tuple[ir.Value, ir.Value]]:
    """Each load and store of a fixed element that are a loop's only use of their buffer."""
    values = list(ir.instructions(loop.rest))
    if any(value.op in COLLECTIVES or value.op in ("fence", "machine") for value in values):
        return []
    accesses: dict[ir.Buffer, list[ir.Value]] = {}
    for value in values:
        if value.op in ACCESSES:
            accesses.setdefault(value.data, []).append(value)
    # What follows a check may have been proved safe by it, and cannot be moved ahead of it.
    unchecked = list(takewhile(lambda s: not any(v.op == "check" for v in ir.instructions([s])), loop.rest))
    return [
        (own[0], own[1])
        for buffer, own in accesses.items()
        if [access.op for access in own] == ["load", "store"]
        and own[0] in unchecked
        and own[1] in loop.rest
        and own[0].args[0] is own[1].args[0] not in loop.inside
        and aliasing.apart(buffer, accesses.keys() - {buffer})
    ]


class _Promotion(Rewriter):
    def __init__(self, aliasing: Aliasing) -> None:
        super().__init__()
        self._aliasing = aliasing
        self._kept: dict[ir.Value, ir.Value] = {}  # what stands for each load and store that is gone

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        return self._kept.get(old) or super().instruction(old, args)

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
        initial += (load(builder, read.data, self.value(read.args[0])) for read, _ in updates)
        parameters = [ir.Value("merge", value.type) for value in initial]
        self.replacements.update(zip(old.parameters, parameters, strict=False))
        elements = parameters[len(old.parameters) :]
        self._kept |= {
            access: element for pair, element in zip(updates, elements, strict=True) for access in pair
        }
        with builder.nested(repeats=True) as body:
            self.block(old.body[:1])
            with when(builder, self.value(loop.exit.condition)):
                for (read, _), element in zip(updates, elements, strict=True):
                    store(builder, read.data, self.value(read.args[0]), element)
                self.block(loop.exit.then)
            self.block(loop.rest)
            following = [
                *map(self.value, old.following),
                *(self.value(write.args[1]) for _, write in updates),
            ]
        return builder.loop(parameters, initial, body, following)
