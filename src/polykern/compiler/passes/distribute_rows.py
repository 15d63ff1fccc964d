"""Splits a walk along a row that both stores results and adds them up, as softmax does, into two loops.

The first has independent trips, which a gang runs along the row. The second reads the results back.
"""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.rows import RowWalk, row_walks
from polykern.compiler.ir.idioms import counting, load
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings


def distribute_rows(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    if not (settings.runs_gangs and has_loops(kernel.body)):
        return kernel
    walks = row_walks(kernel, Lanes(kernel), Aliasing(settings.assumptions))
    splits = {loop: split for loop, walk in walks.items() if (split := _split(walk))}
    return _Distribution(splits).rewrite(kernel) if splits else kernel


class _Split:
    """`first` is what the stores need, and `second` what the parameters need besides the stored values."""

    def __init__(self, walk: RowWalk) -> None:
        counted = self.counted = walk.counted
        self.stores = {access.args[1]: access for access in walk.along if access.op == "store"}
        self.first = self._needed([access for access in walk.along if access.op == "store"], {})
        self.second = self._needed(
            [*counted.loop.following, *(s.args[0] for s in self.stores.values())], self.stores
        )

    def _needed(self, roots: list[ir.Value], given: dict[ir.Value, ir.Value]) -> set[ir.Value]:
        needed: set[ir.Value] = set()
        while roots:
            if (value := roots.pop()) in self.counted.inside and value not in needed:
                needed.add(value)
                roots += () if value in given else value.args
        return needed


def _split(walk: RowWalk) -> _Split | None:
    counted = walk.counted
    stores = [value for value in ir.instructions(counted.rest) if value.op == "store"]
    is_straight = all(isinstance(statement, ir.Value) for statement in counted.rest)
    if len(counted.loop.parameters) == 1 or not (
        stores and is_straight and all(store in walk.along for store in stores)
    ):
        return None
    split, written = _Split(walk), {store.data for store in stores}
    is_apart = split.first.isdisjoint(set(counted.loop.parameters) - {counted.counter})
    reads_old = any(value.op == "load" and value.data in written for value in split.second)
    is_simple = len(written) == len(stores) and all(value in counted.inside for value in split.stores)
    return split if is_apart and is_simple and not reads_old and counted.counter not in split.stores else None


class _Distribution(Rewriter):
    def __init__(self, splits: dict[ir.Loop, _Split]) -> None:
        super().__init__()
        self._splits = splits
        self._stores: dict[ir.Value, ir.Value] = {}  # whose values the loop being copied reads back

    def loop(self, old: ir.Loop) -> None:
        if split := self._splits.get(old):
            counted = split.counted
            with counting(self.builder, self.value(counted.start), self.value(counted.stop), 1) as counter:
                self.replacements[counted.counter] = counter
                self.block([statement for statement in counted.rest if statement in split.first])
            self._stores = split.stores
        super().loop(old)
        self._stores = {}

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old in self._stores:
            store = self._stores[old]
            return load(self.builder, store.data, self._offset(store.args[0]))
        return old if old in self._stores.values() else super().instruction(old, args)

    def _offset(self, old: ir.Value) -> ir.Value:
        """A store's offset may be computed only after the value that it stores."""
        if not any(old in split.counted.inside and old.args for split in self._splits.values()):
            return self.value(old)
        return self.builder.emit(old.op, old.type, tuple(map(self._offset, old.args)), old.data)
