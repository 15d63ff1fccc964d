"""Puts a run's kernels end to end, and makes a trace of the result."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from polykern.compiler import ir, permission
from polykern.compiler.analysis.demand import demanded_bits
from polykern.compiler.frontend.tracing import nesting_limit
from polykern.compiler.fusion.forwarding import Cells, forward_stores, unseen_stores
from polykern.compiler.fusion.reach import Reach, may_overlap
from polykern.compiler.fusion.runs import Facts, Run
from polykern.compiler.ir.nodes import leaf, written_arrays
from polykern.compiler.ir.operations import ACCESSES, ATOMICS
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.ir.text import digest
from polykern.compiler.passes.relax_overflow import Relaxer
from polykern.compiler.passes.remove_dead import Pruner
from polykern.compiler.plan import Site
from polykern.compiler.signature import ArrayWords, Options, Signature, word_count
from polykern.compiler.trace import Trace

_MOST_NAMES = 4


def pattern_of(run: Run) -> tuple[Hashable, list[list[int]], Cells]:
    """All that the fused kernel's code depends on; each part's cells; and what is known of those."""
    numbers: dict[Reach, int] = {}
    cells = [[numbers.setdefault(reach, len(numbers)) for reach in part.reaches] for part in run.parts]
    overlapping = tuple(
        frozenset(n for other, n in numbers.items() if may_overlap(r, other)) for r in numbers
    )
    exact = frozenset(n for reach, n in numbers.items() if any(reach.steps) and not reach.spread)
    parts = zip(run.parts, run.places, cells, strict=True)
    key = tuple((part.facts, places, tuple(own)) for part, places, own in parts), overlapping, exact
    return key, cells, Cells({}, overlapping, exact)


class Joined:
    """`read` has the first word of each array that it still reads from memory."""

    def __init__(self, run: Run, cells_of_parts: list[list[int]], cells: Cells) -> None:
        traces = [part.facts.trace for part in run.parts]
        names = list(dict.fromkeys(trace.kernel.name for trace in traces))
        name = "+".join([*names[:_MOST_NAMES], *["..."] * (len(names) > _MOST_NAMES)])
        options = Options(strict=any(trace.options.strict for trace in traces))
        signature = Signature(len(run.size), tuple(a.type for a in run.arguments), run.local_size)
        builder, cell_of, buffers = ir.Builder(), dict[ir.Value, int](), _shared_buffers(run)
        with nesting_limit():
            for part, places, own in zip(run.parts, run.places, cells_of_parts, strict=True):
                if not builder.terminated:
                    given = dict(zip(part.facts.reaches.accesses, own, strict=True))
                    _Copy(builder, part.facts, places, buffers, given, cell_of).block(
                        part.facts.trace.kernel.body
                    )
            kernel = ir.Kernel(name, signature.rank, run.words, options, builder.block, run.local_size)
            self._kernel, self._cells = forward_stores(
                kernel._replace(is_relaxed=True), cells._replace(of=cell_of)
            )
        live = demanded_bits(self._kernel)
        self.read = frozenset(v.data.words.address for v in self._cells.of if v.op != "store" and v in live)
        self._traces: dict[frozenset[int], Trace] = {}
        self._model = min(traces, key=permission.is_exempt)._replace(
            signature=signature, options=options, watches=(), uses_groups=bool(run.local_size), locations={}
        )

    def names_of(self, arrays: frozenset[int]) -> tuple[str, ...]:
        """Those that the kernels have for the arrays that they store to at these words."""
        stores = (
            value for value in self._cells.of if value.op == "store" and value.data.words.address in arrays
        )
        return tuple({store.data.words: store.data.name for store in stores}.values())

    def trace(self, unread: frozenset[int]) -> Trace:
        """The kernel without its stores to the arrays at these words."""
        if unread not in self._traces:
            with nesting_limit():
                unseen = unseen_stores(self._kernel, self._cells, unread)
                kernel = _Without(unseen).rewrite(self._kernel)
                kernel = Pruner(demanded_bits(kernel)).rewrite(kernel)
                self._traces[unread] = self._model._replace(
                    kernel=kernel, digest=digest(kernel, "fused"), written=written_arrays(kernel.body)
                )
        return self._traces[unread]


class _Without(Rewriter):
    def __init__(self, removed: set[ir.Value]) -> None:
        super().__init__()
        self._removed = removed

    def keeps(self, old: ir.Value) -> bool:
        return old not in self._removed


def _word_map(facts: Facts, places: tuple[int, ...]) -> dict[int, int]:
    pairs = zip(facts.reaches.arguments, places, strict=True)
    return {source + n: place + n for (type, source), place in pairs for n in range(word_count(type))}


def _shared_buffers(run: Run) -> dict[tuple[int, int], ir.Buffer]:
    """One for each array and width, so that the passes see one array. Copies and fills use unsigned types."""
    buffers: dict[tuple[int, int], ir.Buffer] = {}
    for facts, places in dict.fromkeys(zip((part.facts for part in run.parts), run.places, strict=True)):
        words = _word_map(facts, places)
        for own in dict.fromkeys(access.data for access in facts.reaches.accesses):
            key = words[own.words.address], own.type.bits
            if key not in buffers or (buffers[key].type.kind == "u" and own.type.kind != "u"):
                buffers[key] = ir.Buffer(own.name, own.type, ArrayWords.at(key[0], len(own.words.shape)))
    return buffers


class _Copy(Relaxer):
    """Copies one part. Its overflows are settled first, while its stores still show which values matter."""

    def __init__(
        self,
        builder: ir.Builder,
        facts: Facts,
        places: tuple[int, ...],
        buffers: Mapping[tuple[int, int], ir.Buffer],
        given: Mapping[ir.Value, int],
        cell_of: dict[ir.Value, int],
    ) -> None:
        super().__init__(facts.trace.kernel)
        self.builder = builder
        self._name, self._words = facts.trace.kernel.name, _word_map(facts, places)
        self._buffers, self._given, self._cell_of = buffers, given, cell_of
        self._own: dict[ir.Buffer, ir.Buffer] = {}

    def leaf(self, old: ir.Value) -> ir.Value:
        if old.op != "word" or old.data.number not in self._words:
            return old
        return leaf("word", old.type, old.data._replace(number=self._words[old.data.number]))

    def copy(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old in self._given:
            return self._access(old, *args)
        data: Any = old.data._replace(kernel=self._name) if isinstance(old.data, Site) else old.data
        if (old.op in ACCESSES or old.op == "allocate") and data.space != "table":
            data = self._own.setdefault(
                data, ir.Buffer(data.name, data.type, space=data.space, length=data.length)
            )
        return self.builder.emit(old.op, old.type, args, data)

    def _access(self, old: ir.Value, offset: ir.Value, *operands: ir.Value) -> ir.Value:
        builder = self.builder
        buffer = self._buffers[self._words[old.data.words.address], old.data.type.bits]
        if old.op == "store":
            operands = (builder.emit("bitcast", buffer.type, operands),)
        builder.forget_memory()
        access = builder.emit(
            old.op, buffer.type if old.op == "load" else old.type, (offset, *operands), buffer
        )
        self._cell_of[access] = self._given[old]
        return (
            access if old.op in ATOMICS or old.op == "store" else builder.emit("bitcast", old.type, (access,))
        )
