"""A product on Hopper. The copy engine (TMA) fills a ring of stages in shared memory, and each group of four
warps multiplies 64 rows from there (`wgmma`), one step behind which the first warp refills the ring.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from polykern.compiler import ir
from polykern.compiler.guards import between
from polykern.compiler.ir.tiles import Shape
from polykern.compiler.targets.ptx_assembly import assemble, listed, shared_address
from polykern.compiler.targets.ptx_mma import TYPE_NAMES
from polykern.compiler.targets.ptx_tma import STEP, Fetch
from polykern.compiler.tiling.storage import ONE
from polykern.compiler.tiling.team import Multiplication, Tiling
from polykern.native.builder import F32, I1, I32, I64, Function, Value, constant
from polykern.native.tensor_maps import ELEMENT_BYTES

if TYPE_CHECKING:
    from polykern.compiler.targets.ptx_machine import NvidiaGpu

_GROUP_ROWS = 64
_INSTRUCTION_DEPTH = 16
_RING_ALIGNMENT = 1024  # bytes: eight swizzled rows
_MOST_STAGES = 8
_SHALLOW = STEP, 2 * STEP
_SMALL_STEP = 12 << 10  # bytes. Two such share a stage, since its barriers would take longer than one
# The ring's bytes. The widest tiles fill a multiprocessor's registers, and of the others two share it.
_WHOLE_RING, _HALF_RING, _WIDEST = 192 << 10, 96 << 10, 128 * 256
_SWIZZLES = {128: 1, 64: 2}  # a descriptor's code for rows of so many bytes


def suits(shape: Shape) -> bool:
    rows, columns = shape
    return rows in (64, 128, 256) and columns % 16 == 0 and columns <= min(256, _WIDEST // rows)


def most_depth(product: Multiplication, tiling: Tiling) -> int | None:
    """What a shallow product can be taken not to exceed."""
    depth = product.depth
    if product.batches is ONE and depth.op == "word":
        return next((n for n in _SHALLOW if tiling.assumptions.wish(between(depth.data.number, 0, n))), None)
    return None


class GroupProduct:
    """A `MachineCode`. Its tensor maps are the entry's from `first_map` on."""

    def __init__(
        self,
        product: Multiplication,
        fetches: Sequence[Fetch],
        sums: ir.Buffer,
        ring: ir.Buffer,
        first_map: int,
        may_repeat: bool,
        most_depth: int | None,
    ) -> None:
        self.may_repeat = may_repeat
        self.product, self.fetches, self.ring = product, fetches, ring
        self.written = (sums,)
        self.maps = {first_map + n: fetch.map for n, fetch in enumerate(fetches)}
        self.step_bytes = sum(fetch.bytes for fetch in fetches)
        self.depth = STEP * (2 if self.step_bytes <= _SMALL_STEP else 1)  # of a stage
        self.stage_bytes = self.step_bytes * self.depth // STEP
        room = _WHOLE_RING if product.a.length * product.b.length == _WIDEST else _HALF_RING
        self.stages = max(min(room // self.stage_bytes, _MOST_STAGES), 3)
        if most_depth:  # Then no stage is refilled, and a smaller ring leaves room for more blocks.
            self.stages = min(self.stages, -(-most_depth // self.depth))
        ring.length = max(ring.length, (self.stages * self.stage_bytes + _RING_ALIGNMENT) // ELEMENT_BYTES)
        self.barriers = ir.Buffer("barriers", ir.I64, space="local", length=2 * self.stages)
        places = ((m.first, m.extent, *fetch.others) for m, fetch in zip(product[1:3], fetches, strict=True))
        self.operands = (product.batches, product.depth, *itertools.chain(*places))

    def __repr__(self) -> str:
        a, b = self.product.a.buffer.name, self.product.b.buffer.name
        return f"wgmma of {a} and {b}, through {self.stages} stages that TMA fills"

    def emit(self, machine: NvidiaGpu, args: Sequence[Value]) -> None:
        _Ring(self, machine, args).run()


class _Cursor:
    """A stage of the ring, and the parity of the times that it has gone round."""

    def __init__(self, f: Function, stages: int) -> None:
        self._f, self._stages = f, stages
        self.stage, self.parity = f.variable(I32, 0), f.variable(I32, 0)

    def advance(self) -> None:
        f = self._f
        wraps = f.compare("eq", following := f.add(self.stage.get(), 1), self._stages)
        self.stage.set(f.select(wraps, constant(I32, 0), following))
        self.parity.set(f.binary("xor", self.parity.get(), f.resize(wraps, I32, signed=False)))


class _Ring:
    """A stage's first barrier tells that it is full, and its second that every warp has read it."""

    def __init__(self, code: GroupProduct, machine: NvidiaGpu, args: Sequence[Value]) -> None:
        f = self._f = machine.function
        self._code, self._machine = code, machine
        batches, depth, *rest = args
        self._depth = f.resize(depth, I32, signed=False)
        self._steps = f.mul(batches, f.binary("udiv", f.add(depth, code.depth - 1), code.depth))
        self._places = []
        self._stage_bytes = constant(I32, code.stage_bytes)
        for fetch in code.fetches:
            first, extent, *others = (rest.pop(0) for _ in range(2 + len(fetch.others)))
            if (
                fetch.map.box_rows < 0
            ):  # The engine is slow to make zeros, and the sums of those rows are unused.
                missing = f.intrinsic("smax", f.sub(constant(I64, fetch.length), extent), 0)
                saved = f.mul(f.resize(missing, I32, signed=False), code.depth * ELEMENT_BYTES)
                self._stage_bytes = f.sub(self._stage_bytes, saved)
            # Past the end, any start that stays aligned will do.
            first = f.select(f.compare("ult", first, extent), first, f.and_(f.add(extent, STEP), -STEP))
            self._places.append([f.resize(value, I32, signed=False) for value in (first, *others)])
        start = shared_address(f, machine.base(code.ring))
        self._start = f.and_(f.add(start, _RING_ALIGNMENT - 1), -_RING_ALIGNMENT)
        self._barriers = shared_address(f, machine.base(code.barriers))
        self._thread = machine.register("thread", 0)
        # By way of a shuffle, the assembler knows that a warp's threads agree on it.
        self._warp = machine.shuffle_word(f.binary("lshr", self._thread, 5), constant(I32, 0))
        self._is_first_lane = f.compare("eq", f.and_(self._thread, 31), 0)
        self._batch, self._k = f.variable(I32, 0), f.variable(I32, 0)  # of the next step to fetch

    def _do(self, text: str, *operands: Value) -> None:
        assemble(self._f, text, (), operands, uses_memory=True)

    def _barrier(self, stage: Value, which: int) -> Value:
        return self._f.add(self._f.add(self._barriers, self._f.mul(stage, 16)), 8 * which)

    def _wait(self, barrier: Value, parity: Value) -> None:
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 is_done, [$0], $1;"
        self._do(f"{{ .reg .pred is_done; again: {attempt} @!is_done bra again; }}", barrier, parity)

    def run(self) -> None:
        f, code = self._f, self._code
        (sums,), is_first_warp = code.written, f.compare("eq", self._warp, 0)
        totals = [f.variable(F32, 0) for _ in range(sums.length)]
        self._start_ring(is_first_warp)
        reading, refilling = _Cursor(f, code.stages), _Cursor(f, code.stages)
        with f.for_range(0, self._steps) as step:
            self._wait(self._barrier(reading.stage.get(), 0), reading.parity.get())
            values = self._finished(self._multiply(reading.stage.get(), [total.get() for total in totals]), 1)
            for total, value in zip(totals, values, strict=True):
                total.set(value)
            reading.advance()
            with f.if_(
                f.and_(f.compare("sgt", step, 0), f.compare("sle", f.add(step, code.stages), self._steps))
            ):
                is_read = self._barrier(refilling.stage.get(), 1)
                self._do("@$0 mbarrier.arrive.shared::cta.b64 _, [$1];", self._is_first_lane, is_read)
                with f.if_(is_first_warp):
                    self._wait(is_read, refilling.parity.get())
                    self._fetch(refilling.stage.get())
                refilling.advance()
        for n, value in enumerate(self._finished([total.get() for total in totals], 0)):
            slot = n // 2 % 2 * sums.length // 2 + n // 4 * 2 + n % 2
            f.store(value, f.offset(self._machine.base(sums), slot, F32))
        self._machine.barrier()
        if code.may_repeat:
            ends = [f"mbarrier.inval.shared::cta.b64 [$1+{8 * n}];" for n in range(2 * code.stages)]
            self._by_first_thread(ends)

    def _by_first_thread(self, statements: Sequence[str]) -> None:
        """`$1` is the first barrier. If each thread took one, the assembler would make a slow loop of it."""
        is_other = self._f.compare("ne", self._thread, 0)
        self._do(f"{{ @$0 bra done; {' '.join(statements)} done: }}", is_other, self._barriers)

    def _start_ring(self, is_first_warp: Value) -> None:
        """The fence parts earlier uses of the ring's memory from the engine's."""
        f, code = self._f, self._code
        counts = enumerate([1, code.product.a.length // 16] * code.stages)
        starts = [f"mbarrier.init.shared::cta.b64 [$1+{8 * n}], {count};" for n, count in counts]
        self._by_first_thread([*starts, "fence.proxy.async.shared::cta;"])
        with f.if_(is_first_warp):
            self._do("bar.warp.sync -1;")
            with f.for_range(
                0, f.resize(f.intrinsic("smin", self._steps, code.stages), I32, signed=False)
            ) as stage:
                self._fetch(stage)
        self._machine.barrier()

    def _fetch(self, stage: Value) -> None:
        """One thread of the warp asks for the next step."""
        f = self._f
        with f.if_(*assemble(f, "elect.sync _|$0, -1;", [I1])):
            self._copy(stage)
        wraps = f.compare("sge", following := f.add(self._k.get(), self._code.depth), self._depth)
        self._k.set(f.select(wraps, constant(I32, 0), following))
        self._batch.set(f.add(self._batch.get(), f.resize(wraps, I32, signed=False)))

    def _copy(self, stage: Value) -> None:
        f = self._f
        is_full = self._barrier(stage, 0)
        self._do("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", is_full, self._stage_bytes)
        for step, target in enumerate(self._steps_of(stage)):
            self._copy_step(target, f.add(self._k.get(), step * STEP), is_full)

    def _steps_of(self, stage: Value) -> list[Value]:
        f, code = self._f, self._code
        start = f.add(self._start, f.mul(stage, code.stage_bytes))
        return [f.add(start, skipped) for skipped in range(0, code.stage_bytes, code.step_bytes)]

    def _copy_step(self, target: Value, k: Value, is_full: Value) -> None:
        f, code = self._f, self._code
        for index, fetch, (first, *others) in zip(code.maps, code.fetches, self._places, strict=True):
            if fetch.batch_axis is not None:
                others[fetch.batch_axis] = f.add(others[fetch.batch_axis], self._batch.get())
            rank, described = 2 + len(others), self._machine.tensor_map(index)
            copy = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            for outer in [0] if fetch.runs_along_depth else range(0, fetch.length, fetch.map.box_columns):
                corner = (k, first) if fetch.runs_along_depth else (f.add(first, outer), k)
                box = f.add(target, outer * STEP * ELEMENT_BYTES)
                self._do(
                    f"{copy} [$0], [$2, {listed(3, rank)}], [$1];", box, is_full, described, *corner, *others
                )
            target = f.add(target, fetch.bytes)

    def _multiply(self, stage: Value, totals: list[Value]) -> list[Value]:
        f, code, count = self._f, self._code, len(totals)
        a, b = code.fetches
        name = TYPE_NAMES[code.product.a.encoding]
        rows = f.mul(f.binary("lshr", self._warp, 2), _GROUP_ROWS * STEP * ELEMENT_BYTES)
        instruction = (
            f"wgmma.mma_async.sync.aligned.m64n{b.length}k16.f32.{name}.{name} {listed(0, count)}, "
            f"${2 * count}, ${2 * count + 1}, 1, 1, 1, "
            f"{not a.runs_along_depth:d}, {not b.runs_along_depth:d};"
        )
        self._do("wgmma.fence.sync.aligned;")
        for start, k in itertools.product(self._steps_of(stage), range(0, STEP, _INSTRUCTION_DEPTH)):
            matrices = (
                self._descriptor(a, f.add(start, rows), k),
                self._descriptor(b, f.add(start, a.bytes), k),
            )
            totals = assemble(
                f, instruction, [F32] * count, [*totals, *matrices], uses_memory=True, updates=True
            )
        self._do("wgmma.commit_group.sync.aligned;")
        return totals

    def _finished(self, totals: list[Value], running: int) -> list[Value]:
        """Wait until at most so many steps run. The totals pass through, so that no use comes earlier."""
        text = f"wgmma.wait_group.sync.aligned {running};"
        return assemble(self._f, text, [F32] * len(totals), totals, uses_memory=True, updates=True)

    def _descriptor(self, fetch: Fetch, start: Value, k: int) -> Value:
        """The address, the distance between boxes, that between groups of eight rows, and the swizzle."""
        f, row_bytes = self._f, fetch.map.box_columns * ELEMENT_BYTES
        skipped, between_boxes = (
            (k * ELEMENT_BYTES, 16) if fetch.runs_along_depth else (k * row_bytes, STEP * row_bytes)
        )
        fields = between_boxes // 16 << 16 | 8 * row_bytes // 16 << 32 | _SWIZZLES[row_bytes] << 62
        address = f.binary("lshr", f.and_(start, 0x3FFFF), 4)
        return f.add(f.resize(address, I64, signed=False), fields + skipped // 16)
