"""Says which work-items each thread of a portable target's grid runs, so that its body is all there is.

Afterwards an id is the thread's own in the grid. That may be larger than the launch, or one part of it; with
an epilogue it may be smaller. NVIDIA's driver has only 32 bits for a global id, so those are worked out here.
"""

from __future__ import annotations

from functools import partial, reduce

from polykern.compiler import ir
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import counting, identity, load, store, when
from polykern.compiler.ir.nodes import has_loops, word
from polykern.compiler.ir.operations import COMBINING
from polykern.compiler.ir.rewriter import Rewriter
from polykern.spec import Word

_LONGEST_COPY = 2000  # statements
_LONGEST_BRIEF = 60
_CHAINS = 16  # running totals of one thread, whose sums need not wait for each other


def place_work_items(kernel: ir.Kernel, *, is_cpu: bool) -> ir.Kernel:
    """The result has a local size of 1 if it is best run so: a CPU gains nothing by sharing brief updates."""
    placing, length = _Placing(kernel, is_cpu), len(list(ir.walk(kernel.body)))
    builder = placing.builder
    if not kernel.epilogue:
        placing.once(kernel.body, twice=is_cpu and length <= _LONGEST_COPY)
        return kernel._replace(body=builder.block)
    placing.is_alone = is_cpu and length <= _LONGEST_BRIEF and not has_loops(kernel.body)
    for total in (value for value in ir.instructions(kernel.epilogue) if value.op == "total"):
        accumulator, op = total.data
        memory = ir.Buffer(accumulator.name, total.type, space="private", length=_CHAINS**placing.is_alone)
        placing.totals[accumulator] = memory
        for chain in range(memory.length):
            store(builder, memory, ir.constant(ir.I64, chain), identity(op, total.type))
    placing.block(list(kernel.prologue))
    placing.repeat(kernel.body)
    placing.block(list(kernel.epilogue))
    local_size = (1,) * kernel.rank if placing.is_alone else None
    return kernel._replace(body=builder.block, prologue=(), epilogue=(), local_size=local_size)


class _Placing(Rewriter):
    def __init__(self, kernel: ir.Kernel, is_cpu: bool) -> None:
        super().__init__()
        self.totals: dict[ir.Buffer, ir.Buffer] = {}
        self.is_alone = False  # each group is one thread
        self._chain = 0
        self._rank, self._local_size = kernel.rank, kernel.local_size
        self._type = ir.I32 if kernel.is_modest and not is_cpu else ir.I64
        self._asks_driver = kernel.is_modest and is_cpu and not kernel.local_size  # Its driver does best so.
        self._ids: dict[tuple[str, int], ir.Value] = {}

    def _index(self, leaf: ir.Value) -> ir.Value:
        return self.builder.cast(leaf, self._type)

    def once(self, body: ir.Block, *, twice: bool) -> None:
        """With `twice`, groups that lie wholly within the launch have a copy of their own, without masks."""
        builder, is_inside, all_are_inside = self.builder, ir.TRUE, ir.TRUE
        for dimension in range(self._rank):
            group, _, thread, threads = map(self._index, places.in_grid(dimension))
            origin = word(ir.I64, Word.GROUP_ORIGIN + self._rank - 1 - dimension)
            group = builder.binary("add", group, self._index(origin))
            start = builder.binary("mul", group, self._local_size[dimension] if self._local_size else threads)
            own = places.global_id(dimension) if self._asks_driver else builder.binary("add", start, thread)
            self._ids["group_id", dimension] = builder.cast(group, ir.I64)
            self._ids["global_id", dimension] = builder.cast(own, ir.I64)
            size, end = self._index(places.global_size(dimension)), builder.binary("add", start, threads)
            is_inside = builder.and_(is_inside, builder.compare("lt", own, size))
            all_are_inside = builder.and_(all_are_inside, builder.compare("le", end, size))
        if self._local_size:
            return self.block(body)
        if not twice:
            with when(builder, is_inside):
                return self.block(body)
        # A loop of one trip, or LLVM would merge the copies again.
        with builder.nested() as guarded, when(builder, is_inside), counting(builder, own, size, size):
            self.block(body)
        return builder.branch(all_are_inside, self.nested(body), guarded)

    def repeat(self, body: ir.Block, dimension: int = 0) -> None:
        """Each group takes one stretch of each dimension, and its threads take turns within that."""
        if dimension == self._rank:
            return self.block(body)
        builder = self.builder
        group, groups, thread, threads = map(self._index, self._in_grid(dimension))
        size, everyone = self._index(places.global_size(dimension)), builder.binary("mul", groups, threads)
        unsigned = ir.types.UNSIGNED[self._type.bits]
        operands = (builder.cast(value, unsigned) for value in (builder.binary("sub", size, 1), everyone))
        turns = builder.binary("add", builder.cast(builder.binary("quotient", *operands), self._type), 1)
        length = builder.binary("mul", turns, threads)
        start = builder.binary("add", builder.binary("mul", group, length), thread)
        stop = builder.binary("min", builder.binary("mul", builder.binary("add", group, 1), length), size)
        if self.is_alone and self.totals and dimension == self._rank - 1:
            count = builder.binary("max", builder.binary("sub", stop, start), 0)
            middle = builder.binary("add", start, builder.and_(count, -_CHAINS))
            with counting(builder, start, middle, _CHAINS) as first:
                for chain in range(_CHAINS):
                    self._chain = chain
                    self._ids["global_id", dimension] = builder.binary("add", first, self._chain)
                    self.block(body)
            start = middle
        with counting(builder, start, stop, threads) as own:
            self._ids["global_id", dimension] = builder.cast(own, ir.I64)
            return self.repeat(body, dimension + 1)

    def _in_grid(self, dimension: int) -> tuple[ir.Value, ...]:
        leaves = places.in_grid(dimension)
        return (*leaves[:2], ir.constant(ir.I64, 0), ir.constant(ir.I64, 1)) if self.is_alone else leaves

    def leaf(self, old: ir.Value) -> ir.Value:
        if old.op in ("global_id", "group_id"):
            return self._ids.get((old.op, old.data.number), old)
        if old.op != "thread":
            return old
        builder, number = self.builder, ir.constant(ir.I64, old.data.number)
        for _, _, thread, threads in map(self._in_grid, range(self._rank)):
            number = builder.binary("mul", number, threads)
            number = number if old.data.number else builder.binary("add", number, thread)
        return number

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder = self.builder
        if self.is_alone and old.op == "barrier":
            return old
        if self.is_alone and old.op in COMBINING and old.data.space == "local":
            return self._update(COMBINING[old.op], old.data, *args)
        if old.op == "accumulate":
            return self._update(
                old.data[1], self.totals[old.data[0]], ir.constant(ir.I64, self._chain), *args
            )
        if old.op != "total":
            return super().instruction(old, args)
        memory = self.totals[old.data[0]]
        chains = (load(builder, memory, ir.constant(ir.I64, chain)) for chain in range(memory.length))
        return reduce(partial(builder.binary, old.data[1]), chains)

    def _update(self, op: str, buffer: ir.Buffer, offset: ir.Value, operand: ir.Value) -> ir.Value:
        """Of memory that no other thread uses. The operand may be of any type of the elements' width."""
        builder = self.builder
        before = builder.emit("bitcast", operand.type, (load(builder, buffer, offset),))
        store(
            builder,
            buffer,
            offset,
            builder.emit("bitcast", buffer.type, (builder.binary(op, before, operand),)),
        )
        return before
