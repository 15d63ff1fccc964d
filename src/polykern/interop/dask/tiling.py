"""Cuts a launch into blocks, and finds the window that each has on each array."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from polykern.compiler.blocks.reach import Axis, Reach
from polykern.compiler.blocks.shifting import Window

Chunks: TypeAlias = tuple[tuple[int, ...], ...]
Block: TypeAlias = tuple[int, ...]
"""A block's number along each dimension of the launch."""


class Division(NamedTuple):
    """How the blocks along one dimension share an output: each has a part of one axis."""

    axis: int
    parts: list[range]
    is_reversed: bool


class Tiling:
    """`cuts` has the ids of each block along each dimension.

    Blocks must not write the same elements. Along each split dimension an output has a `Division`, or else
    None, and is then the sum of the blocks' results. `joined` has the dimensions that allow neither, and so
    are not split, each with the output that is to blame.
    """

    def __init__(
        self,
        reach: Reach,
        size: Sequence[int],
        local_size: Sequence[int] | None,
        inputs: Mapping[int, Chunks],
        outputs: Collection[int],
        halo: Sequence[int] | None,
        chunks: Chunks | None,
    ) -> None:
        self._reach, self._size, self._inputs, self._halo = reach, size, inputs, halo
        self._whole = reach.of({})
        self._spans: dict[int, list[dict[Axis, range]]] = {}  # what each block along a dimension touches
        self.cuts = [[range(length)] for length in size]
        self.divisions: dict[int, dict[int, Division | None]] = {output: {} for output in outputs}
        self.joined: dict[int, int] = {}
        for dimension, length in enumerate(size):
            lengths = chunks[dimension] if chunks else self._followed(dimension)
            self._split(dimension, _cut(length, lengths, local_size[dimension] if local_size else 1))
        self.split = list(self._spans)
        self.windows = {
            (output, division.axis): Window(output, division.axis, False, False)
            for output, divisions in self.divisions.items()
            for division in filter(None, divisions.values())
        }
        for array, own in inputs.items():
            for axis, lengths in enumerate(own):
                if len(lengths) > 1 and array not in outputs and not reach.is_opaque(array):
                    is_checked = self._exceeds_halo((array, axis))
                    is_cyclic = (array, axis) in reach.cyclic and not is_checked
                    self.windows[array, axis] = Window(array, axis, is_cyclic, is_checked)

    @property
    def blocks(self) -> list[Block]:
        return list(itertools.product(*(range(len(cuts)) for cuts in self.cuts)))

    def span(self, axis: Axis, block: Block) -> range:
        """What a block holds of an axis. It may run over either end."""
        if axis not in self.windows:
            return range(self._reach.lengths[axis])
        for dimension, division in self.divisions.get(axis[0], {}).items():
            if division and division.axis == axis[1]:
                return division.parts[block[dimension]]
        if self.windows[axis].is_checked:
            return self._with_halo(axis, block[axis[1]])
        spans = [self._whole[axis], *(each[block[d]][axis] for d, each in self._spans.items())]
        return range(max(span.start for span in spans), min(span.stop for span in spans)) or range(0)

    def _followed(self, dimension: int) -> Sequence[int]:
        """The finest chunks of an axis whose index goes with the id."""
        middle = self._size[dimension] // 2
        narrowed = self._reach.of({dimension: range(middle, middle + 1)})
        following = [
            lengths
            for array, own in self._inputs.items()
            for axis, lengths in enumerate(own)
            if narrowed[array, axis] != self._whole[array, axis]
            or (axis == dimension and self._has_halo((array, axis)))
        ]
        return max(following, key=len, default=(1,))

    def _split(self, dimension: int, cuts: list[range]) -> None:
        if len(cuts) == 1:
            return
        spans = [self._reach.of({dimension: ids}) for ids in cuts]
        divisions = {}
        for output, others in self.divisions.items():
            taken = {division.axis for division in others.values() if division}
            axes = [axis for axis in self._reach.lengths if axis[0] == output and axis[1] not in taken]
            found = (_divide(a[1], self._reach.lengths[a], [span[a] for span in spans]) for a in axes)
            divisions[output] = next(filter(None, found), None)
            if not divisions[output] and not self._reach.only_adds_to(output):
                self.joined[dimension] = output
                return
        self.cuts[dimension], self._spans[dimension] = cuts, spans
        for output, division in divisions.items():
            self.divisions[output][dimension] = division

    def _has_halo(self, axis: Axis) -> bool:
        number = axis[1]
        return (
            bool(self._halo) and number < len(self._size) and self._reach.lengths[axis] == self._size[number]
        )

    def _with_halo(self, axis: Axis, number: int) -> range:
        assert self._halo
        ids, depth = self.cuts[axis[1]][number], min(self._halo[axis[1]], self._size[axis[1]])
        return range(ids.start - depth, ids.stop + depth)

    def _exceeds_halo(self, axis: Axis) -> bool:
        """Whether the halo is given, and is less than what can be proved."""
        spans = self._spans.get(axis[1], []) if self._has_halo(axis) else []
        pairs = ((span[axis], self._with_halo(axis, number)) for number, span in enumerate(spans))
        return any(span and (span.start < held.start or span.stop > held.stop) for span, held in pairs)


def _cut(length: int, chunks: Sequence[int], step: int) -> list[range]:
    """Ids in the proportions of some chunks, in whole steps."""
    total = sum(chunks) or 1
    edges = {0, length, *(edge * length // total // step * step for edge in itertools.accumulate(chunks))}
    return [range(*pair) for pair in itertools.pairwise(sorted(edges))]


def _divide(axis: int, length: int, spans: list[range]) -> Division | None:
    """Parts that cover an axis and hold one of the spans each, if those follow one another."""
    for order in 1, -1:
        touched = [span for span in spans[::order] if span]
        if all(first.stop <= second.start for first, second in itertools.pairwise(touched)):
            edges = [length]
            for span in spans[::-order]:
                edges.append((span.start if span is not touched[0] else 0) if span else edges[-1])
            parts = [range(*pair) for pair in itertools.pairwise([0, *edges[-2::-1]])]
            return Division(axis, parts[::order], order < 0)
    return None
