"""Fills each new local or private array with zeros, unless every element is written before any is read."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.variance import WITHIN_GROUP, Variance
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import barrier, counting, store, when
from polykern.compiler.ir.nodes import blocks_of
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings

_MOST_UNROLLED = 32
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "cast": int,
}


def zero_arrays(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    if not any(value.op == "allocate" for value in ir.instructions(kernel.body)):
        return kernel
    return _Zeroing(kernel, ir.I64 if settings.runs_gangs else ir.I32).rewrite(kernel)


class _Zeroing(Rewriter):
    def __init__(self, kernel: ir.Kernel, index_type: ir.Type) -> None:
        super().__init__()
        self._kernel = kernel
        self._control = Variance(kernel).control
        self._index_type = index_type

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op != "allocate":
            return super().instruction(old, args)
        builder, buffer = self.builder, old.data
        shape = self._kernel.local_size if buffer.space == "local" else None
        if shape and self.loop_depth:
            barrier(builder)  # the array of the trip before may still be in use
        if not (self._all_reach(buffer) and _is_written_first(self._kernel.body, buffer, shape)):
            own = places.local_index(builder, shape or (), self._index_type)
            self._fill(buffer, own, math.prod(shape or ()))
            if shape:
                barrier(builder)
        return old

    def _all_reach(self, buffer: ir.Buffer) -> bool:
        """Whether the whole group makes the stores with which the uses of a local buffer begin."""
        uses = (value for value in ir.instructions(self._kernel.body) if _uses(value, buffer))
        stores = itertools.takewhile(lambda value: value.op == "store", uses)
        return buffer.space == "private" or not any(self._control[store] & WITHIN_GROUP for store in stores)

    def _fill(self, buffer: ir.Buffer, own: ir.Value, sharers: int) -> None:
        builder, zero = self.builder, ir.constant(buffer.type, 0)
        if buffer.length > _MOST_UNROLLED * sharers:
            with counting(builder, own, buffer.length, sharers) as offset:
                store(builder, buffer, offset, zero)
            return
        for start in range(0, buffer.length, sharers):
            left = buffer.length - start
            with when(builder, builder.compare("lt", own, left) if left < sharers else ir.TRUE):
                store(builder, buffer, builder.binary("add", own, start), zero)


def _uses(statement: ir.Statement, buffer: ir.Buffer) -> bool:
    return any(value.op in ACCESSES and value.data is buffer for value in ir.instructions([statement]))


def _is_written_first(block: ir.Block, buffer: ir.Buffer, shape: Sequence[int] | None) -> bool:
    """Whether the uses begin with stores that cover the buffer. Reading them with no barrier is a race."""
    users = [statement for statement in block if _uses(statement, buffer)]
    if len(users) <= 1 and not any(isinstance(user, ir.Value) for user in users):
        return all(_is_written_first(inner, buffer, shape) for user in users for inner in blocks_of(user))
    stores = itertools.takewhile(lambda user: isinstance(user, ir.Value) and user.op == "store", users)
    offsets = [store.args[0] for store in stores if isinstance(store, ir.Value)]
    if len(offsets) * math.prod(shape or ()) < buffer.length:
        return False
    items = [dict(enumerate(ids)) for ids in itertools.product(*map(range, shape or ()))]
    return {_evaluate(offset, ids) for offset in offsets for ids in items} >= set(range(buffer.length))


def _evaluate(value: ir.Value, local_ids: Mapping[int, int], depth: int = 8) -> int | None:
    """An offset that depends on nothing but the local ids, for one work-item."""
    if value.op in ("constant", "local_id"):
        return value.data if value.op == "constant" else local_ids.get(value.data.number)
    if not depth or value.op not in _ARITHMETIC or not value.args[0].type.is_integer:
        return None
    operands = [_evaluate(arg, local_ids, depth - 1) for arg in value.args]
    return None if None in operands else int(value.type.wrap(_ARITHMETIC[value.op](*operands)))
