"""Says which work-items each thread of a portable target's grid runs, so that its body is all there is.

Afterwards an id is the thread's own in the grid. That may be larger than the launch, or one part of it; with
an epilogue it may be smaller. NVIDIA's driver has only 32 bits for a global id, so those are worked out here.

On a CPU no threads cooperate: one runs a whole group, region by region. The barriers of PoCL and of Intel's
runtime both give wrong results in some kernels.
"""

from __future__ import annotations

import math
from collections import Counter
from contextlib import ExitStack
from functools import partial, reduce

from polykern.compiler import ir
from polykern.compiler.analysis.speculation import first_few_bounds
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import counting, identity, load, store, when
from polykern.compiler.ir.nodes import blocks_of, has_loops, word
from polykern.compiler.ir.operations import ACCESSES, COMBINING, NEXT_ITEM
from polykern.compiler.ir.rewriter import Rewriter
from polykern.language.groups import SUBGROUP_SIZE
from polykern.spec import Word

_LONGEST_COPY = 2000  # statements
_LONGEST_UNROLLED = 60
_MOST_COST = {4: 40, 2: 300}  # of a work-item, for a thread to run so many
_SHARED = 1 << 40  # marks a variable of the thread's own, which is used between regions too
_CHAINS = 16  # running totals of one thread, whose sums need not wait for each other


def runs_alone(kernel: ir.Kernel, is_cpu: bool) -> bool:
    """Whether each of the driver's groups must be one thread."""
    return is_cpu and bool(kernel.local_size or kernel.epilogue)


def items_per_thread(kernel: ir.Kernel, is_cpu: bool) -> int:
    """Several on a GPU if they are brief: one element a thread cannot keep memory busy."""
    if is_cpu or kernel.rank > 1 or kernel.local_size or kernel.epilogue or has_loops(kernel.body):
        return 1
    cost = ir.cost(kernel.body)
    return next((items for items, most in _MOST_COST.items() if cost <= most), 1)


def place_work_items(kernel: ir.Kernel, is_cpu: bool, items: int, *, in_vectors: bool) -> ir.Kernel:
    placing = (_Alone if runs_alone(kernel, is_cpu) else _Placing)(kernel, is_cpu)
    placing.block(list(kernel.prologue))
    if kernel.epilogue:
        placing.repeat(kernel.body)
    elif items > 1:
        placing.several(kernel.body, items)
    else:
        placing.once(kernel.body, in_vectors)
    placing.block(list(kernel.epilogue))
    local_size = (1,) * kernel.rank if isinstance(placing, _Alone) else kernel.local_size
    return kernel._replace(body=placing.builder.block, prologue=(), epilogue=(), local_size=local_size)


def _number(number: int) -> ir.Value:
    return ir.constant(ir.I64, number)


class _Placing(Rewriter):
    def __init__(self, kernel: ir.Kernel, is_cpu: bool, chains: int = 1) -> None:
        super().__init__()
        self._kernel, self._is_cpu = kernel, is_cpu
        self._type = ir.I32 if kernel.is_modest and not is_cpu else ir.I64
        self._ids: dict[tuple[str, int], ir.Value] = {}
        self._chains, self._chain = chains, 0
        self._totals: dict[tuple[ir.Buffer, str], ir.Buffer] = {}
        for value in ir.instructions([*kernel.body, *kernel.epilogue]):
            if value.op == "total":
                self._totals[value.data] = ir.Buffer("total", value.type, space="private", length=chains)
                self._empty(value)

    def _in_grid(self, dimension: int) -> tuple[ir.Value, ...]:
        return tuple(self.builder.cast(leaf, self._type) for leaf in places.in_grid(dimension))

    def _size(self, dimension: int) -> ir.Value:
        return self.builder.cast(places.global_size(dimension), self._type)

    def _quotient(self, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        builder, unsigned = self.builder, ir.types.UNSIGNED[self._type.bits]
        quotient = builder.binary(
            "quotient", builder.cast(dividend, unsigned), builder.cast(divisor, unsigned)
        )
        return builder.cast(quotient, self._type)

    def once(self, body: ir.Block, in_vectors: bool) -> None:
        """In a CPU's vectors, groups that lie wholly within the launch have a copy without masks."""
        builder, kernel, is_inside, all_are_inside = self.builder, self._kernel, ir.TRUE, ir.TRUE
        is_whole = self._is_cpu and kernel.is_modest
        for dimension in range(kernel.rank):
            (group, _, thread, threads), size = self._in_grid(dimension), self._size(dimension)
            if not is_whole:
                origin = word(ir.I64, Word.GROUP_ORIGIN + kernel.rank - 1 - dimension)
                group = builder.binary("add", group, builder.cast(origin, self._type))
            start = builder.binary(
                "mul", group, kernel.local_size[dimension] if kernel.local_size else threads
            )
            own = builder.binary("add", start, thread)
            if is_whole and not kernel.local_size:  # The driver vectorizes its own ids best.
                own = places.global_id(dimension)
            self._ids["group_id", dimension] = builder.cast(group, ir.I64)
            self._ids["global_id", dimension] = builder.cast(own, ir.I64)
            end = builder.binary("add", start, threads)
            is_inside = builder.and_(is_inside, builder.compare("lt", own, size))
            all_are_inside = builder.and_(all_are_inside, builder.compare("le", end, size))
        if kernel.local_size or not in_vectors or len(list(ir.walk(body))) > _LONGEST_COPY:
            with when(builder, ir.TRUE if kernel.local_size else is_inside):
                return self.block(body)
        # A loop of one trip, or LLVM would merge the copies again. Its counter is the id: a test of the id
        # that is moved out of it is taken by Intel's vectorizer to be the same in all lanes.
        whole = self.nested(body)
        with (
            builder.nested() as guarded,
            when(builder, is_inside),
            counting(builder, own, size, size) as item,
        ):
            self._ids["global_id", kernel.rank - 1] = builder.cast(item, ir.I64)
            self.block(body)
        return builder.branch(all_are_inside, whole, guarded)

    def several(self, body: ir.Block, items: int) -> None:
        """Threads in a row take turns in a stretch of work-items. In the last, each takes some neighbours."""
        builder, (group, _, thread, threads), size = self.builder, self._in_grid(0), self._size(0)
        group = builder.binary("add", group, builder.cast(word(ir.I64, Word.GROUP_ORIGIN), self._type))
        own = builder.binary("add", builder.binary("mul", group, threads), thread)
        start = builder.binary("mul", builder.and_(own, -SUBGROUP_SIZE), items)
        with builder.nested() as whole:
            first = builder.binary("add", start, builder.and_(own, SUBGROUP_SIZE - 1))
            for turn in range(items):
                self._ids["global_id", 0] = builder.cast(
                    builder.binary("add", first, turn * SUBGROUP_SIZE), ir.I64
                )
                self.block([] if builder.terminated else body)
        with builder.nested() as last:
            first = builder.binary("mul", own, items)
            with counting(
                builder, first, builder.binary("min", builder.binary("add", first, items), size), 1
            ) as item:
                self._ids["global_id", 0] = builder.cast(item, ir.I64)
                self.block(body)
        builder.branch(
            builder.compare("le", builder.binary("add", start, items * SUBGROUP_SIZE), size), whole, last
        )

    def repeat(self, body: ir.Block, dimension: int = 0) -> None:
        """Each of the grid's groups takes one stretch of each dimension, and its threads take turns in it."""
        builder, kernel = self.builder, self._kernel
        if dimension == kernel.rank:
            return self.block(body)
        (group, groups, thread, threads), size = self._in_grid(dimension), self._size(dimension)
        each = kernel.local_size[dimension] if kernel.local_size else 1
        size = self._quotient(size, ir.constant(self._type, each))
        turns = self._quotient(builder.binary("sub", size, 1), builder.binary("mul", groups, threads))
        length = builder.binary("mul", builder.binary("add", turns, 1), threads)
        start = builder.binary("add", builder.binary("mul", group, length), thread)
        stop = builder.binary("min", builder.binary("mul", builder.binary("add", group, 1), length), size)
        if self._chains > 1 and dimension == kernel.rank - 1:
            count = builder.binary("max", builder.binary("sub", stop, start), 0)
            middle = builder.binary("add", start, builder.and_(count, -self._chains))
            with counting(builder, start, middle, self._chains) as first:
                for chain in range(self._chains):
                    self._chain, self._ids["global_id", dimension] = (
                        chain,
                        builder.binary("add", first, chain),
                    )
                    self.block([] if builder.terminated else body)
            start = middle
        with counting(builder, start, stop, threads) as own:
            self._ids["group_id", dimension] = own = builder.cast(own, ir.I64)
            self._ids["global_id", dimension] = builder.binary("mul", own, each)
            return self.repeat(body, dimension + 1)

    def leaf(self, old: ir.Value) -> ir.Value:
        if old.op in ("global_id", "group_id", "local_id"):
            return self._ids.get((old.op, old.data.number), old)
        if old.op != "thread":
            return old
        builder, number = self.builder, ir.constant(self._type, old.data.number)
        for _, _, thread, threads in map(self._in_grid, range(self._kernel.rank)):
            number = builder.binary("mul", number, threads)
            number = number if old.data.number else builder.binary("add", number, thread)
        return builder.cast(number, ir.I64)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old.op == "accumulate":
            return self._update(old.data[1], self._totals[old.data], _number(self._chain), *args)
        if old.op != "total":
            return super().instruction(old, args)
        chains = [load(self.builder, self._totals[old.data], _number(n)) for n in range(self._chains)]
        self._empty(old)
        return reduce(partial(self.builder.binary, old.data[1]), chains)

    def _empty(self, total: ir.Value) -> None:
        for chain in range(self._chains):
            store(self.builder, self._totals[total.data], _number(chain), identity(total.data[1], total.type))

    def _update(self, op: str, buffer: ir.Buffer, offset: ir.Value, operand: ir.Value) -> ir.Value:
        """Of memory that no other thread uses. The operand may be of any type of the elements' width."""
        builder = self.builder
        before = builder.emit("bitcast", operand.type, (load(builder, buffer, offset),))
        after = builder.binary(op, before, operand)
        store(builder, buffer, offset, builder.emit("bitcast", buffer.type, (after,)))
        return before


class _Alone(_Placing):
    """A region becomes a loop over the work-items. What they keep between regions gets a place for each."""

    def __init__(self, kernel: ir.Kernel, is_cpu: bool) -> None:
        statements = list(ir.walk(kernel.body))
        is_brief = len(statements) <= _LONGEST_UNROLLED and not (kernel.local_size or has_loops(kernel.body))
        sums = any(value.op == "accumulate" for value in ir.instructions(kernel.body))
        super().__init__(kernel, is_cpu, _CHAINS if is_brief and sums else 1)
        self._count, self._slot = math.prod(kernel.local_size or ()), _number(0)
        self._spread = {
            buffer: ir.Buffer(buffer.name, buffer.type, space="local", length=buffer.length * self._count)
            for buffer, regions in _private_uses(kernel.body).items()
            if 1 < regions < _SHARED
        }

    def _in_grid(self, dimension: int) -> tuple[ir.Value, ...]:
        return *places.in_grid(dimension)[:2], _number(0), _number(1)

    def if_(self, old: ir.If) -> None:
        if old.condition.op != "each_item":
            return super().if_(old)
        builder, outside = self.builder, dict(self._ids)
        with ExitStack() as loops:
            for dimension, length in enumerate(self._kernel.local_size or ()):
                own = loops.enter_context(
                    counting(builder, _number(0), _taking_part(old, dimension, length), 1, NEXT_ITEM)
                )
                self._slot = builder.binary("add", builder.binary("mul", self._slot, length), own)
                self._ids["local_id", dimension] = own
                self._ids["global_id", dimension] = builder.binary(
                    "add", outside["global_id", dimension], own
                )
            self.block(old.then)
        self._ids, self._slot = outside, _number(0)
        return None

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder = self.builder
        if old.op == "barrier":
            return old
        if old.op in COMBINING and old.data.space == "local":
            return self._update(COMBINING[old.op], old.data, *args)
        if old.op not in ACCESSES or old.data not in self._spread:
            return super().instruction(old, args)
        offset = builder.binary("mul", builder.cast(args[0], ir.I64), self._count)
        offset = builder.binary("add", offset, self._slot)
        return builder.emit(old.op, old.type, (offset, *args[1:]), self._spread[old.data])


def _taking_part(region: ir.If, dimension: int, length: int) -> int:
    """How many work-items along a dimension do anything in a region."""
    bounds = first_few_bounds(region.then, dimension)
    if not bounds or any(bound.op != "constant" for bound, _ in bounds):
        return length
    return int(min(max(bound.data + more for bound, more in bounds), length))


def _private_uses(block: ir.Block, runs: int = 1) -> Counter[ir.Buffer]:
    """How many regions use each private array, counting one in a loop twice; or `_SHARED`."""
    uses: Counter[ir.Buffer] = Counter()
    for statement in block:
        if isinstance(statement, ir.If) and statement.condition.op == "each_item":
            accesses = (value for value in ir.instructions(statement.then) if value.op in ACCESSES)
            uses.update({access.data: runs for access in accesses if access.data.space == "private"})
        elif isinstance(statement, ir.Value) and statement.op in ACCESSES:
            uses[statement.data] = _SHARED
        else:
            for inner in blocks_of(statement):
                uses += _private_uses(inner, 2 if isinstance(statement, ir.Loop) else runs)
    return uses
