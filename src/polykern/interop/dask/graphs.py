"""Writes the tasks of one call: a launch for each block, on windows that are made of the inputs' chunks."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize

from polykern.compiler.blocks.shifting import words_for
from polykern.interop.dask import blocks
from polykern.interop.dask.tiling import Block, Tiling


class Argument(NamedTuple):
    """An array or a scalar of the launch, outside any tuple."""

    name: str
    first: int  # its first word
    source: Any  # a Dask array; the words of a scalar; or None for an output that starts from no input
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None


class Graph:
    """`outputs` maps the first word of each, in order, to whether it must start as zeros."""

    def __init__(
        self,
        tiling: Tiling,
        program: blocks.Program,
        arguments: Sequence[Argument],
        outputs: Mapping[int, bool],
    ) -> None:
        self._tiling, self._program, self._arguments, self._outputs = tiling, program, arguments, outputs
        self._positions = {argument.first: position for position, argument in enumerate(arguments)}
        self._sums = {
            first: [dimension for dimension, division in tiling.divisions[first].items() if not division]
            for first in outputs
        }
        self._inputs = [each.source for each in arguments if isinstance(each.source, da.Array)]
        self._edges = {
            each.name: [[0, *itertools.accumulate(lengths)] for lengths in each.chunks]
            for each in self._inputs
        }
        self._tasks: dict[Any, Any] = {}
        self.spans = {block: [self._spans(each, block) for each in arguments] for block in tiling.blocks}

    def _spans(self, argument: Argument, block: Block) -> tuple[range, ...]:
        return tuple(self._tiling.span((argument.first, axis), block) for axis in range(len(argument.shape)))

    def arrays(self, label: str) -> list[Any]:
        """The outputs."""
        token = tokenize(repr((self._program, self._outputs, self.spans, self._tiling.cuts)), self._arguments)
        name, shared = (
            f"{label}-{token}",
            Counter(item for each in self.spans.values() for item in enumerate(each)),
        )
        self._names = f"{label}_halo-{token}", f"{label}_window-{token}"
        self._numbers: dict[object, int] = {}
        is_single = len(self._outputs) == 1
        for block, spans in self.spans.items():
            values = [self._value(n, own, shared[n, own] > 1) for n, own in enumerate(spans)]
            key = name, *(self._place(next(iter(self._outputs)), block) if is_single else block)
            self._tasks[key] = Task(key, self._call(block), *values)
        graph = HighLevelGraph.from_collections(name, self._tasks, self._inputs)
        results = []
        for number, first in enumerate(self._outputs):
            own_name, own_graph = name, graph
            if not is_single:
                own_name = f"{label}_{self._arguments[self._positions[first]].name}-{token}"
                keys = {(own_name, *self._place(first, block)): (name, *block) for block in self.spans}
                layer = {
                    key: Task(key, operator.getitem, TaskRef(both), number) for key, both in keys.items()
                }
                own_graph = HighLevelGraph(
                    {**graph.layers, own_name: layer}, {**graph.dependencies, own_name: {name}}
                )
            results.append(self._output(first, own_name, own_graph))
        return results

    def _output(self, first: int, name: str, graph: Any) -> Any:
        """Each dimension that is summed over is one more axis, until then."""
        argument, sums = self._arguments[self._positions[first]], self._sums[first]
        chunks: list[tuple[int, ...]] = [(length,) for length in argument.shape]
        for division in filter(None, self._tiling.divisions[first].values()):
            chunks[division.axis] = tuple(map(len, division.parts))[:: -1 if division.is_reversed else 1]
        chunks[:0] = [(1,) * len(self._tiling.cuts[dimension]) for dimension in sums]
        array = da.Array(graph, name, tuple(chunks), meta=np.empty((0,) * len(chunks), argument.dtype))
        if not sums:
            return array
        total = array.sum(tuple(range(len(sums))), argument.dtype)
        return total if argument.source is None else total + argument.source

    def _place(self, first: int, block: Block) -> tuple[int, ...]:
        """The chunk of an output that a block makes."""
        place = [0] * len(self._arguments[self._positions[first]].shape)
        for dimension, division in self._tiling.divisions[first].items():
            if division:
                number = block[dimension]
                place[division.axis] = len(division.parts) - 1 - number if division.is_reversed else number
        return *(block[dimension] for dimension in self._sums[first]), *place

    def _call(self, block: Block) -> blocks.Call:
        tiling = self._tiling
        ids = tuple(cuts[number] for cuts, number in zip(tiling.cuts, block, strict=True))
        axes = [(self._positions[array], axis) for array, axis in tiling.windows]
        words = words_for(
            [ids[dimension].start for dimension in tiling.split],
            [tiling.cuts[dimension][-1].stop for dimension in tiling.split],
            [self.spans[block][position][axis].start for position, axis in axes],
            [self._arguments[position].shape[axis] for position, axis in axes],
        )
        outputs = tuple((self._positions[first], len(self._sums[first])) for first in self._outputs)
        return blocks.Call(self._program, ids, tuple(words), outputs)

    def _value(self, position: int, spans: tuple[range, ...], is_shared: bool) -> Any:
        name, first, source, *_ = self._arguments[position]
        if source is None or self._sums.get(first):
            return DataNode(
                None, blocks.Fresh(tuple(map(len, spans)), self._outputs[first] or bool(self._sums[first]))
            )
        if not isinstance(source, da.Array):
            return DataNode(None, source)
        if (position, spans) in self._numbers:
            return TaskRef((self._names[1], self._numbers[position, spans]))
        along = map(_pieces, self._edges[source.name], spans)
        pieces, parts = [], []
        for each in itertools.product(*along):
            numbers, slices, starts = zip(*each, strict=True) if each else ((), (), ())
            pieces.append(blocks.Piece(starts, tuple(map(len, slices))))
            parts.append(self._part(name, source, numbers, slices))
        described = (DataNode(None, each) for each in (name, tuple(map(len, spans)), source.dtype, pieces))
        if not is_shared or len(pieces) <= 1:
            return Task(None, blocks.window, *described, *parts)
        key = self._names[1], self._numbers.setdefault((position, spans), len(self._numbers))
        self._tasks[key] = Task(key, blocks.window, *described, *parts)
        return TaskRef(key)

    def _part(self, name: str, source: Any, numbers: tuple[int, ...], slices: tuple[range, ...]) -> Any:
        """A part of a chunk is a task of its own, so that only the part goes to another worker."""
        chunk = TaskRef((source.name, *numbers))
        shape = tuple(lengths[number] for lengths, number in zip(source.chunks, numbers, strict=True))
        if tuple(map(len, slices)) == shape:
            return chunk
        key = self._names[0], self._numbers.setdefault((source.name, numbers, slices), len(self._numbers))
        index = tuple(slice(each.start, each.stop) for each in slices)
        described = (DataNode(None, each) for each in (name, shape, source.dtype, index))
        self._tasks[key] = Task(key, blocks.part, chunk, *described)
        return TaskRef(key)


def _pieces(edges: Sequence[int], span: range) -> Iterator[tuple[int, range, int]]:
    """Each chunk that a span meets along one axis, the indices within it, and where those go in the span."""
    position = span.start
    while position < span.stop:
        index = position % edges[-1]
        number = bisect.bisect_right(edges, index) - 1
        count = min(edges[number + 1] - index, span.stop - position)
        yield number, range(index - edges[number], index - edges[number] + count), position - span.start
        position += count
