"""Says which work-items each thread of a portable target's grid runs, so that its body is all there is.

Afterwards an id is the thread's own in the grid. That may be larger than the launch, or one part of it; with
an epilogue it may be smaller. NVIDIA's driver has only 32 bits for a global id, so those are worked out here.
"""

from __future__ import annotations

from contextlib import ExitStack

from polykern.compiler import ir
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import counting, identity, load, store, when
from polykern.compiler.ir.nodes import word
from polykern.compiler.ir.rewriter import Rewriter
from polykern.spec import Word

_FIRST = ir.constant(ir.I64, 0)


def place_work_items(kernel: ir.Kernel, *, is_cpu: bool) -> ir.Kernel:
    placing = _Placing(kernel, is_cpu)
    builder = placing.builder
    for total in (value for value in ir.instructions(kernel.epilogue) if value.op == "total"):
        accumulator, op = total.data
        placing.totals[accumulator] = ir.Buffer(accumulator.name, total.type, space="private", length=1)
        store(builder, placing.totals[accumulator], _FIRST, identity(op, total.type))
    placing.block(list(kernel.prologue))
    with ExitStack() as nesting:
        for dimension in range(kernel.rank):
            (placing.repeat if kernel.epilogue else placing.locate)(dimension, nesting)
        placing.block(kernel.body)
    placing.block(list(kernel.epilogue))
    return kernel._replace(body=builder.block, prologue=(), epilogue=())


class _Placing(Rewriter):
    def __init__(self, kernel: ir.Kernel, is_cpu: bool) -> None:
        super().__init__()
        self.totals: dict[ir.Buffer, ir.Buffer] = {}
        self._rank, self._local_size = kernel.rank, kernel.local_size
        self._type = ir.I32 if kernel.is_modest and not is_cpu else ir.I64
        self._is_whole = kernel.is_modest and is_cpu and not kernel.local_size  # Its driver does best so.
        self._ids: dict[tuple[str, int], ir.Value] = {}

    def _index(self, leaf: ir.Value) -> ir.Value:
        return self.builder.cast(leaf, self._type)

    def locate(self, dimension: int, nesting: ExitStack) -> None:
        builder, own = self.builder, places.global_id(dimension)
        if not self._is_whole:
            group, _, thread, threads = map(self._index, places.in_grid(dimension))
            origin = word(ir.I64, Word.GROUP_ORIGIN + self._rank - 1 - dimension)
            group = builder.binary("add", group, self._index(origin))
            start = builder.binary("mul", group, self._local_size[dimension] if self._local_size else threads)
            own = builder.binary("add", start, thread)
            self._ids["group_id", dimension] = builder.cast(group, ir.I64)
            self._ids["global_id", dimension] = builder.cast(own, ir.I64)
        if not self._local_size:
            size = self._index(places.global_size(dimension))
            nesting.enter_context(when(builder, builder.compare("lt", own, size)))

    def repeat(self, dimension: int, nesting: ExitStack) -> None:
        """Each group takes one stretch of the dimension, and its threads take turns within that."""
        builder = self.builder
        group, groups, thread, threads = map(self._index, places.in_grid(dimension))
        size, everyone = self._index(places.global_size(dimension)), builder.binary("mul", groups, threads)
        unsigned = ir.types.UNSIGNED[self._type.bits]
        operands = (builder.cast(value, unsigned) for value in (builder.binary("sub", size, 1), everyone))
        turns = builder.binary("add", builder.cast(builder.binary("quotient", *operands), self._type), 1)
        length = builder.binary("mul", turns, threads)
        start = builder.binary("mul", group, length)
        stop = builder.binary("min", builder.binary("add", start, length), size)
        own = nesting.enter_context(counting(builder, builder.binary("add", start, thread), stop, threads))
        self._ids["global_id", dimension] = builder.cast(own, ir.I64)

    def leaf(self, old: ir.Value) -> ir.Value:
        if old.op in ("global_id", "group_id"):
            return self._ids.get((old.op, old.data.number), old)
        if old.op != "thread":
            return old
        builder, number = self.builder, ir.constant(ir.I64, old.data.number)
        for _, _, thread, threads in map(places.in_grid, range(self._rank)):
            number = builder.binary("mul", number, threads)
            number = number if old.data.number else builder.binary("add", number, thread)
        return number

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op not in ("accumulate", "total"):
            return super().instruction(old, args)
        builder, memory = self.builder, self.totals[old.data[0]]
        total = load(builder, memory, _FIRST)
        if args:
            store(builder, memory, _FIRST, builder.binary(old.data[1], total, args[0]))
        return total
