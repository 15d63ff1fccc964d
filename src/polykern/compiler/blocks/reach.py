"""Which part of each array some of a launch's work-items may touch, by interval arithmetic on their ids."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias, cast

import numpy as np

from polykern.compiler import ir
from polykern.compiler.analysis.demand import demanded_bits
from polykern.compiler.analysis.intervals import Interval, hull, whole
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.blocks.coordinates import Coordinates, axes_of, remainder_in, summed
from polykern.compiler.ir.nodes import operands_of
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.remove_dead import Pruner
from polykern.compiler.signature import ArrayWords, Signature
from polykern.spec import Word

Axis: TypeAlias = tuple[int, int]
"""An array, as the index of its first word, and one of its axes."""


class Reach:
    """`words` has the launch's sizes, shapes and the scalars that are known.

    An axis is `cyclic` if its array is only read, and all its indices of the form `i % length` stay within
    a lap of it. They count as `i`, so that a periodic stencil reaches just past the ends.
    """

    def __init__(
        self, kernel: ir.Kernel, signature: Signature, words: Mapping[int, int], written: Collection[int]
    ) -> None:
        self._coordinates = coordinates = Coordinates(kernel, signature)
        self._words, self._kernel = words, kernel
        probe = _Probe(coordinates).rewrite(kernel)
        self._probe = Pruner(demanded_bits(probe)).rewrite(probe)
        self.lengths = {
            (first, axis): words[ArrayWords.at(first, coordinates.types[first].ndim).shape[axis]]
            for first, axis in axes_of(coordinates.types)
        }
        laps: dict[Axis, bool] = {}
        for axis, (_, *division) in self._indices({}):
            if division and axis[0] not in written and axis[0] not in coordinates.opaque:
                (low, high), length = division[0], self.lengths[axis]
                is_near = division[1] == (length, length) and -length <= low and high < 2 * length
                laps[axis] = laps.get(axis, True) and is_near
        self.cyclic = {axis for axis, is_near in laps.items() if is_near}

    def of(self, ids: Mapping[int, range]) -> dict[Axis, range]:
        """The indices along every axis, for the work-items whose ids in some dimensions are these."""
        found: dict[Axis, list[Interval]] = {}
        for axis, ((low, high), *division) in self._indices(ids):
            if division and axis in self.cyclic:
                found.setdefault(axis, []).append(division[0])
            elif (low := max(low, 0)) <= (high := min(high, self.lengths[axis] - 1)):
                found.setdefault(axis, []).append((low, high))
        spans = {axis: hull(intervals) for axis, intervals in found.items()}
        spans |= {axis: (0, n - 1) for axis, n in self.lengths.items() if axis[0] in self._coordinates.opaque}
        return dict.fromkeys(self.lengths, range(0)) | {
            a: range(low, high + 1) for a, (low, high) in spans.items()
        }

    def is_opaque(self, array: int) -> bool:
        return array in self._coordinates.opaque

    def only_adds_to(self, array: int) -> bool:
        """Whether the array is a sum, of which each block can make a part."""
        body = self._kernel.body
        used = {value for statement in ir.walk(body) for value in operands_of(statement)}
        buffered = (v for v in ir.instructions(body) if isinstance(v.data, ir.Buffer) and v.data.words)
        dtype = self._coordinates.types[array].dtype
        return dtype.kind in "iuf" and all(
            access.op == "atomic_add" and access not in used and access.type.dtype == dtype
            for access in buffered
            if access.data.words.address == array
        )

    def _indices(self, ids: Mapping[int, range]) -> Iterator[tuple[Axis, list[Interval]]]:
        ranges = _Ranges(self._probe, self._words, ids)
        for mark in ranges.reached(self._probe.body):
            if mark.op == "machine" and mark in ranges.operands:
                yield mark.data, ranges.operands[mark]


class _Probe(Rewriter):
    """A kernel that stores nothing. It marks each index of each access, with the operands of any `%`."""

    def __init__(self, coordinates: Coordinates) -> None:
        super().__init__()
        self._coordinates = coordinates

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if (terms := self._coordinates.terms.get(old)) is not None:
            for axis in range(len(old.data.words.shape)):
                remainder = remainder_in(terms, axis)
                operands = summed(self, terms, axis), *map(self.value, remainder.args if remainder else ())
                self.builder.emit("machine", ir.VOID, operands, (old.data.words.address, axis))
        if old.op == "store":
            self.builder.forget_memory()
            return old
        return super().instruction(old, args)


class _Bounds(dict[ir.Value, list[Interval]]):
    def __missing__(self, value: ir.Value) -> list[Interval]:
        return [whole(arg.type) for arg in value.args]


class _Ranges(Ranges):
    """With the launch at hand, and without the branches that none of the work-items takes."""

    def __init__(self, kernel: ir.Kernel, words: Mapping[int, int], ids: Mapping[int, range]) -> None:
        self._words, self._ids, self._local_size = words, ids, kernel.local_size or ()
        super().__init__(kernel)

    def of(self, value: ir.Value) -> Interval:
        if value.op == "word" and not value.type.is_float and value.data.number in self._words:
            return (int(value.type.wrap(self._words[value.data.number])),) * 2
        if value.op not in ("global_id", "group_id"):
            return super().of(value)
        dimension = value.data.number
        ids = self._ids.get(dimension, range(self._words[Word.GLOBAL_SIZE + dimension]))
        step = self._local_size[dimension] if value.op == "group_id" else 1
        return ids[0] // step, ids[-1] // step

    def reached(self, block: ir.Block) -> Iterator[ir.Value]:
        for statement in block:
            if isinstance(statement, ir.If):
                must, may = self.of(statement.condition)
                arms = [statement.then] * may + [statement.otherwise] * (not must)
                for arm in arms:
                    yield from self.reached(arm)
                if all(map(ir.terminates, arms)):
                    return
            elif isinstance(statement, ir.Scope | ir.Loop):
                yield from self.reached(statement.body)
            elif isinstance(statement, ir.Value):
                yield statement

    def _block(
        self, block: ir.Block, given: tuple[ir.Value, bool] | None = None, loop: ir.Loop | None = None
    ) -> None:
        if not isinstance(self.operands, _Bounds):  # A loop's analysis looks into the branches left out.
            self.operands = _Bounds()
        if not given or self._here(given[0]) != (not given[1],) * 2:
            super()._block(cast(ir.Block, self._up_to_exit(block)), given, loop)

    def _up_to_exit(self, block: ir.Block) -> Iterator[ir.Statement]:
        """Lazy, since each condition's range is known only once the statements before it are done."""
        for statement in block:
            is_taken = isinstance(statement, ir.If) and self._here(statement.condition) == (1, 1)
            yield statement
            if is_taken and isinstance(statement, ir.If) and ir.terminates(statement.then):
                return

    def _instruction(self, value: ir.Value) -> None:
        super()._instruction(value)
        if value.op == "load" and value.data.content and value.type.is_integer:
            table = np.frombuffer(value.data.content, value.type.dtype)
            self._ranges[value] = int(table.min()), int(table.max())
