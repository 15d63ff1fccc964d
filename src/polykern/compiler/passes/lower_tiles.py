"""Makes a kernel with tiles into one with groups: each work-item becomes a team that shares its loops.

The whole team computes the work-item's scalars, and its first thread makes the stores, the atomics, and
the loads of what may change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir import places
from polykern.compiler.ir.idioms import when
from polykern.compiler.ir.operations import ALL_WRITES, ATOMICS
from polykern.compiler.ir.rewriter import InPlace
from polykern.compiler.ir.tiles import SINGLE, Encoding, Factor, Product, Shape, stated_shape, uses_tiles
from polykern.compiler.passes.settings import Settings
from polykern.compiler.tiling.keeping import Keeping, can_fault, operand_shapes
from polykern.compiler.tiling.lifetimes import Lifetimes
from polykern.compiler.tiling.shapes import Shapes, results_of
from polykern.compiler.tiling.storage import ZERO, Matrix, Place, Storage, Window, limits_of, number
from polykern.compiler.tiling.team import Loop, Multiplication, Team, Tiling
from polykern.compiler.tiling.threads import Alone, Threads
from polykern.errors import CompileError

_MOST_PRIVATE_BYTES = 3 << 19  # A driver's threads may have stacks of only 2 MiB.
_FIRST = Place(ZERO, ZERO, False)
_Turned = tuple[ir.Value, bool]


def lower_tiles(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    if not uses_tiles(kernel.body):
        return kernel
    lowering = _InGroups(
        kernel, settings.assumptions, settings.team or (Alone if settings.runs_gangs else Threads)
    )
    lowered, team = lowering.rewrite(kernel), lowering.team
    local_size = (*[1] * (kernel.rank - 1), team.size)
    own = {
        value.data
        for value in ir.instructions(lowered.body)
        if value.op in ("load", "store") and not value.data.words
    }
    if (size := sum(buffer.bytes for buffer in own if buffer.space == "private")) > _MOST_PRIVATE_BYTES:
        raise CompileError(
            f"the tiles of kernel {kernel.name} take {size} bytes of a thread's stack, and the limit is "
            f"{_MOST_PRIVATE_BYTES}: choose smaller ones"
        )
    return lowered._replace(
        local_size=local_size, is_team=True, aligned=frozenset(team.aligned), small=kernel.small | own
    )


class Lowering(InPlace):
    """`tiles` has where each tile is kept, or the window that a load would read."""

    def __init__(self, kernel: ir.Kernel, assumptions: Assumptions, team: Callable[[Tiling], Team]) -> None:
        super().__init__()
        self.shapes = Shapes(kernel.body)
        values = list(ir.instructions(kernel.body))
        written = {value.data for value in values if value.op in ATOMICS | ALL_WRITES}
        shapes = {stated_shape(v) for v in values if v.op in ("tile_store", "tile_reduce", "tile_product")}
        self.team = team(
            Tiling(kernel, self.builder, assumptions, shapes | set(map(self.shapes.of, values)), written)
        )
        self._aliasing = Aliasing(assumptions)
        self._keeping = Keeping(
            kernel.body, self.shapes, self._aliasing, written, keeps_loads=self.team.has_registers
        )
        self._lifetimes = Lifetimes(kernel.body, self.shapes, self._keeping)
        self._order = {step: position for position, step in enumerate(self.shapes.steps)}
        self.tiles: dict[ir.Value, Storage] = {}

    def may_disagree_on(self, buffer: ir.Buffer) -> bool:
        """Whether a store may come between two threads' loads of one element. They would then part ways."""
        if not buffer.words or self.team.size == 1 or self.team.runs_in_step:
            return False
        return not self._aliasing.apart(buffer, self.team.tiling.written)

    # Loops over tiles

    def _loop(self, values: Sequence[ir.Value], is_turned: bool, step: ir.Statement | None = None) -> Loop:
        """With a step, it computes that one, whose results are the values."""
        wanted = self.shapes.inputs[step] if step else values
        turns = is_turned != (isinstance(step, ir.Value) and step.op == "tile_transpose")
        steps, read = self._needs((value, turns) for value in wanted)
        if step and step not in self.tiles:
            steps.append((step, is_turned))
        elif isinstance(step, ir.Value):
            read.append((step, is_turned))
        sources = {key: self.tiles[key[0]].turned() if key[1] else self.tiles[key[0]] for key in read}

        def elements(place: Place) -> list[ir.Value]:
            sides = [_Elements(self, place, side) for side in (False, True)]
            for (value, side), source in sources.items():
                sides[side].replacements[value] = source.read(self.builder, place)
            for each, side in steps:
                if isinstance(each, ir.Value) and each.op == "tile_transpose":
                    sides[side].replacements[each] = sides[not side].value(each.args[0])
                else:
                    sides[side].block([each])
            return [sides[is_turned].value(value) for value in values]

        return Loop(list(sources.values()), elements)

    def _needs(self, wanted: Iterable[_Turned]) -> tuple[list[tuple[ir.Statement, bool]], list[_Turned]]:
        """The steps to compute, in order, and the tiles to read."""
        steps: dict[tuple[ir.Statement, bool], None] = {}
        read: dict[_Turned, None] = {}
        pending = list(wanted)
        while pending:
            value, is_turned = pending.pop()
            if value in self.tiles:
                read[value, is_turned] = None
            elif (step := self.shapes.makers.get(value)) and (step, is_turned) not in steps:
                steps[step, is_turned] = None
                pending += (
                    (each, is_turned != (value.op == "tile_transpose")) for each in self.shapes.inputs[step]
                )
        return sorted(steps, key=lambda pair: (self._order[pair[0]], pair[1])), list(read)

    def _fill(
        self, targets: Sequence[Storage], values: Sequence[ir.Value], step: ir.Statement | None = None
    ) -> None:
        """A column is filled as a row."""
        is_turned = targets[0].shape[0] > 1 == targets[0].shape[1]
        self.team.fill([t.turned() if is_turned else t for t in targets], self._loop(values, is_turned, step))

    def _copy(self, target: Storage, source: Storage) -> None:
        if target.shape[0] > 1 == target.shape[1] and isinstance(source, Window):
            target, source = target.turned(), source.turned()
        self.team.fill([target], Loop([source], lambda place: [source.read(self.builder, place)]))

    def _storage(self, value: ir.Value) -> Storage:
        is_used_in_place = self._keeping.is_used_in_place(value)
        return self.team.storage(value.type, self.shapes.of(value), is_used_in_place=is_used_in_place)

    def _window(self, access: ir.Value) -> Window:
        start, row_stride, column_stride, *limits = map(self.value, access.args[-7:-2])
        shape, is_aligned = stated_shape(access), self.team.is_aligned(access.data)
        return Window(
            access.data, shape, limits_of(limits, shape), start, (row_stride, column_stride), is_aligned
        )

    # Statements

    def block(self, block: ir.Block) -> None:
        outer = set(self.team.taken)
        for statement in block:
            if statement in self.shapes.steps:
                self._step(statement)
            elif isinstance(statement, ir.Value) and statement.op.startswith("tile_"):
                self._tile_operation(statement)
            else:
                super().block([statement])
            if self.builder.terminated:
                return
            if self.team.taken != outer:
                needed = (s for tile, s in self.tiles.items() if self._lifetimes.outlives(tile, statement))
                self.team.taken &= outer | {storage.buffer for storage in needed}

    def _step(self, step: ir.Statement) -> None:
        if isinstance(step, ir.Value) and step.op == "tile_load":
            self.tiles[step] = self._window(step)
        if step not in self._keeping.kept:
            return None
        results, shape = [r for r in results_of(step) if r.type is not ir.VOID], self.shapes.of_step(step)
        if not results:
            loop = self._loop((), False, step)
            self.team.each(shape, loop.sources, lambda run: _for_effects(loop, run))
            return self.team.meet()
        targets = [
            self._storage(r) if self.shapes.of(r) == shape else self.team.shared(r.type, shape)
            for r in results
        ]
        self._fill(targets, results, step)
        self.tiles.update(zip(results, targets, strict=True))
        if can_fault(step):  # Where one thread has stopped, the others store nothing.
            self.team.meet()

    def _tile_operation(self, old: ir.Value) -> None:
        match old.op:
            case "tile_load" if self.may_disagree_on(old.data):
                self._copy(shared := self.team.shared(old.type, SINGLE), self._window(old))
                self._define(old, shared)
            case "tile_load":
                self._define(old, self._window(old))
            case "tile_index" | "tile_transpose":
                self.replacements[old] = ZERO if old.op == "tile_index" else self.value(old.args[0])
            case "tile_store":
                self._fill([self._window(old)], old.args[:1])
            case "tile_reduce":
                self._reduce(old)
            case "tile_product":
                self._multiply(old)

    def _define(self, old: ir.Value, storage: Storage) -> None:
        if self.shapes.varies(old):
            self.tiles[old] = storage
        else:
            self.replacements[old] = storage.read(self.builder, _FIRST)
            self.team.meet()

    def _reduce(self, old: ir.Value) -> None:
        axis, shape = old.args[1].data, stated_shape(old)
        result = self.team.shared(old.type, self.shapes.of(old))
        if shape[1] == 1:
            self.team.reduce(old.data, 1 - axis, shape[::-1], self._loop(old.args[:1], True), result.turned())
        else:
            self.team.reduce(old.data, axis, shape, self._loop(old.args[:1], False), result)
        self._define(old, result)

    def _multiply(self, old: ir.Value) -> None:
        product = Product(*old.args)
        a, b = (self._matrix(old, side) for side in (0, 1))
        sums = self.team.multiply(
            Multiplication(old.type, a, b, self.value(product.batches), self.value(product.depth))
        )
        if not (isinstance(sums, Window) or self._keeping.is_used_in_place(old)):
            self._copy(shared := self.team.shared(old.type, sums.shape), sums)
            sums = shared
        self._define(old, sums)

    def _in_shared_memory(self, tile: ir.Value, shape: Shape) -> Window | None:
        """Where it is kept, if that is as `Team.shared` would hold a copy."""
        kept = self.tiles.get(tile)
        if isinstance(kept, Window) and kept.buffer.space == "local" and kept.shape == shape:
            return None if any(kept.limits) else kept
        return None

    def _matrix(self, product: ir.Value, side: int) -> Matrix:
        builder, operand, length = self.builder, product.args[side], stated_shape(product)[side]
        copy = None
        if operand.op == "tile_factor":
            buffer, factor = operand.data, Factor(*map(self.value, operand.args))
        else:
            shape = operand_shapes(product)[side]
            if not (window := self._in_shared_memory(operand, shape)):
                window = copy = self.team.shared(operand.type, shape)
                self._fill([window], [operand])
            strides = window.strides[side], window.strides[1 - side]
            buffer, factor = window.buffer, Factor(ZERO, ZERO, *strides, ZERO, number(length), ZERO)
        left = builder.binary("sub", factor.extent, builder.binary("min", factor.first, factor.extent))
        limit = builder.binary("max", builder.binary("min", left, length), 0)
        encoding = Encoding(product.args[side - 4].data)
        return Matrix(buffer, encoding, length, limit, *factor[:-1], bool(factor.is_in_panels.data), copy)

    # Merges. Only those of scalars are left.

    def keeps(self, old: ir.Value) -> bool:
        return not self.shapes.varies(old)

    def _give(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        """A value that needs what another would overwrite goes by way of a copy."""
        pairs = [(m, v) for m, v in zip(merges, values, strict=True) if self.shapes.varies(m) and m is not v]
        pairs.sort(key=lambda pair: -math.prod(self.shapes.of(pair[0])))
        reads = [self._needs([(value, False)])[1] for _, value in pairs]
        copies = []
        for n, (merge, value) in enumerate(pairs):
            is_needed = (merge, True) in reads[n] or any(
                merge is read for later in reads[n + 1 :] for read, _ in later
            )
            target = self._storage(merge) if is_needed else self.tiles[merge]
            self._fill([target], [value])
            copies += [(self.tiles[merge], target)] * is_needed
        for target, source in copies:
            self._copy(target, source)

    def _prepare(self, merges: Sequence[ir.Value]) -> None:
        self.tiles |= {merge: self._storage(merge) for merge in merges if self.shapes.varies(merge)}

    def scope(self, old: ir.Scope) -> None:
        self._prepare(old.results)
        super().scope(old)

    def jump(self, old: ir.Jump) -> None:
        self._give(old.scope.results, old.values)
        self.builder.jump(self.scopes[old.scope], self._pass(old.scope.results, old.values))

    def loop(self, old: ir.Loop) -> None:
        self._prepare(old.parameters)
        self._give(old.parameters, old.initial)
        super().loop(old)

    def trip(self, old: ir.Loop) -> None:
        self.block(old.body)
        if not self.builder.terminated:
            self._give(old.parameters, old.following)


def _for_effects(loop: Loop, run: Sequence[Place]) -> None:
    for place in run:
        loop.elements(place)


class _Elements(InPlace):
    """Computes steps for one place, or for the place with its row and column exchanged."""

    def __init__(self, lowering: Lowering, place: Place, is_turned: bool) -> None:
        super().__init__(lowering.builder)
        self._lowering = lowering
        self._indices = (place.column, place.row) if is_turned else (place.row, place.column)

    def value(self, old: ir.Value) -> ir.Value:
        return self.replacements.get(old) or self._lowering.value(old)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        return self._indices[args[0].data] if old.op == "tile_index" else super().instruction(old, args)


class _InGroups(Lowering):
    def value(self, old: ir.Value) -> ir.Value:
        if old.op == "global_id":
            return places.group_id(old.data.number, 1, old.data.high + 1)
        return super().value(old)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder, team = self.builder, self.team
        writes = old.op in ATOMICS or (old.op == "store" and old.data.space != "private")
        if team.size == 1 or not (writes or (old.op == "load" and self.may_disagree_on(old.data))):
            return super().instruction(old, args)
        result = team.shared(old.type, SINGLE) if old.type is not ir.VOID else None
        if writes:  # Every thread has passed the fence that may stand before it.
            team.meet()
        with when(builder, builder.compare("eq", team.thread, 0)):
            done = super().instruction(old, args)
            if result:
                result.write(builder, _FIRST, done)
        team.meet()
        if result:
            done = result.read(builder, _FIRST)
            team.meet()
        return done
