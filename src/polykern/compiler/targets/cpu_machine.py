"""What the emitters need from a CPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import Counted, counted
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.targets import cpu_streaming
from polykern.compiler.targets.llvm import atomics
from polykern.compiler.targets.llvm.machine import Machine, stored_type
from polykern.compiler.targets.llvm.vectors import Gang, VectorUnit
from polykern.native.builder import I32, I64, PTR, VOID, Function, Type, Value, constant

_POLL_INTERVAL = 1 << 16
_LONGEST_UNBROKEN = 48  # instructions
_GROUP_READ_AHEAD, _SCATTER_READ_AHEAD = 4096, 1024  # bytes
_LINE_BYTES = 64
_MARGIN = 512  # bytes around the scratch memory, for the lanes of a gang that are off
_MOST_ON_STACK = 4096  # bytes of one private array


def read_word(f: Function, index: int, type: Type = I64) -> Value:
    """The words never change, so LLVM may read one again instead of keeping it in a register."""
    return f.load(type, f.offset(f.parameters[0], int(index), I64), extra=", !invariant.load !{}")


class Cpu(Machine):
    owns_local_memory = True

    def __init__(
        self,
        kernel: ir.Kernel,
        function: Function,
        gang: Gang,
        unit: VectorUnit,
        features: str,
        *,
        scatters: bool,
    ) -> None:
        super().__init__(kernel, function, gang)
        self.unit = unit
        self.scatters = scatters
        self._leads: dict[ir.Value, Value] = {}
        self._features = features
        self.routines: dict[object, Function] = {}
        self._fuel = function.variable(I64, _POLL_INTERVAL)
        self._visited, self._bits = function.variable(I64, 0), (1 << n for n in range(64))
        # Read at the entry, where each is outside every loop; LLVM drops those that go unused.
        self._words = [read_word(function, index) for index in range(kernel.words)]
        self._addresses = [read_word(function, index, PTR) for index in range(kernel.words)]
        self._context = function.parameters[3]
        self._scratch = function.load(PTR, function.offset(self._context, 1, PTR))
        self._places: dict[ir.Buffer, Value | int] = {}
        regions = (
            s.then for s in ir.walk(kernel.body) if isinstance(s, ir.If) and s.condition.op == "each_item"
        )
        self._regions_using = Counter(
            buffer
            for region in regions
            for buffer in {v.data for v in ir.instructions(region) if v.op in ACCESSES}
        )

    @property
    def scratch_bytes(self) -> int:
        return self.reserved_bytes and self.reserved_bytes + 2 * _MARGIN

    def word(self, index: int) -> Value:
        return self._words[index]

    def address(self, index: int) -> Value:
        return self._addresses[index]

    def stop(self) -> None:
        cpu_streaming.finish(self)
        self.function.ret(1)

    def publish(self, value: Value, address: Value) -> None:
        self.function.store(value, address, ordering="release")

    def is_kept(self, buffer: ir.Buffer) -> bool:
        """A private array that several regions use is kept for every work-item of the group."""
        return buffer.space == "private" and self._regions_using[buffer] > 1

    def memory(self, buffer: ir.Buffer) -> Value:
        f, lanes, is_kept = self.function, self.gang.lanes, self.is_kept(buffer)
        if buffer not in self._places:
            *outer, row = self.kernel.local_size or (1,)
            copies = (
                math.prod(outer) * (row + -row % lanes)
                if is_kept
                else lanes
                if buffer.space == "private"
                else 1
            )
            if buffer.space == "private" and not is_kept and buffer.bytes * lanes <= _MOST_ON_STACK:
                self._places[buffer] = f.allocate(stored_type(buffer.type), max(buffer.length, 1) * lanes, 64)
            else:
                self._places[buffer] = _MARGIN + self.reserve(buffer.bytes * copies)
        place = self._places[buffer]
        start = f.offset(self._scratch, place) if isinstance(place, int) else place
        return f.offset(start, f.mul(self.slot, buffer.bytes)) if is_kept else start

    def atomic(self, access: ir.Value, address: Value, operands: Sequence[Value]) -> Value:
        if access.data.space == "local":
            return atomics.unshared(self.function, access, address, operands)
        return atomics.shared(self.function, access, address, operands, "")

    def special(self, value: ir.Value, args: Sequence[Value]) -> Value | None:
        match value.op:
            case "thread":  # number 0 of 1
                return constant(I64, value.data.number)
            case "barrier":
                return constant(I64, 0)
            case "fence":
                return self.function.emit(VOID, "fence seq_cst")
        return None

    def repeats(self, words: Sequence[Value]) -> Value:
        """The scratch memory outlasts a launch, so what is noted there counts only once its bit is set."""
        f, bit = self.function, next(self._bits, 0)
        is_same = f.compare("ne", f.and_(self._visited.get(), bit), 0)
        self._visited.set(f.or_(self._visited.get(), bit))
        notes = self.memory(ir.Buffer("notes", ir.I64, space="local", length=len(words)))
        for number, word in enumerate(words):
            note = f.offset(notes, number, I64)
            is_same = f.and_(is_same, f.compare("eq", f.load(I64, note), word))
            f.store(word, note)
        return is_same

    def lead(self, loads: Sequence[ir.Value]) -> None:
        """Say, at the entry, which loads are the first to reach each line of an array."""
        self._leads = dict.fromkeys(loads, cpu_streaming.lead(self, loads))

    def read_ahead(self, access: ir.Value, first: Value, step: int, lanes: int) -> None:
        """The processor's own prefetches stop at each page. Besides, a group reads in bursts, and scattered
        accesses crowd them out."""
        apart = step * access.data.type.bytes
        if step == 1 and self.kernel.local_size:
            first = self.function.offset(first, _GROUP_READ_AHEAD)
        elif access in self._leads and 0 < apart <= 2 * _LINE_BYTES:
            first = self.function.offset(first, self._leads[access])
        elif step == 1 and self.scatters:
            first = self.function.offset(first, _SCATTER_READ_AHEAD)
        else:
            return
        for ahead in range(0, lanes * apart, _LINE_BYTES):
            hints = (constant(I32, number) for number in (0, 2, 1))  # to read, into the second cache, data
            self.function.call("llvm.prefetch.p0", VOID, self.function.offset(first, ahead), *hints)

    def before_trips(self) -> None:
        """Now and then, ask whether to stop: for Ctrl-C, or for another thread's fault."""
        f = self.function
        with f.if_(f.compare("sle", self._fuel.get(), 0), likely=False):
            self._fuel.set(_POLL_INTERVAL)
            with f.if_(f.compare("ne", self._poll(), 0)):
                self.stop()

    def _poll(self) -> Value:
        """Through a routine that saves vector registers. Otherwise LLVM keeps some of a loop's values on the
        stack throughout, for the sake of this rare call."""
        # Not `intel_ocl_bicc`, which saves more: LLVM misreads its own stack slots after such a call.
        f, convention = self.function, "preserve_allcc"
        if self.unit.bits < 256:
            return f.call(f.load(PTR, self._context), I32, self._context)
        if "poll" not in self.routines:
            # LLVM's own clearing of the registers' upper halves would come after they are restored.
            features = f'"target-features"="{self._features},-vzeroupper"'
            poll = f.module.function("poll", I32, [PTR], prefix=f"internal {convention}", attributes=features)
            poll.call("llvm.x86.avx.vzeroupper", VOID)
            poll.ret(poll.call(poll.load(PTR, *poll.parameters), I32, *poll.parameters))
            self.routines["poll"] = poll
        return f.emit(I32, f"call {convention} i32 {self.routines['poll'].address.ref}({self._context})")

    def runs_unbroken(self, loop: ir.Loop) -> Counted | None:
        """A short body that steps along an array is soon at its end."""
        found = counted(loop)
        if not found or has_loops(found.rest):
            return None
        if ir.cost(found.rest) > _LONGEST_UNBROKEN:
            return None
        accesses = (s for s in found.rest if isinstance(s, ir.Value) and s.op in ("load", "store"))
        walks = any(a.data in self.kernel.small and found.counts_along(a.args[0]) for a in accesses)
        return found if walks else None

    def spend(self, trips: Value) -> None:
        f = self.function
        self._fuel.set(f.intrinsic("usub.sat", self._fuel.get(), trips))

    def after_trip(self, trips: int = 1) -> Value:
        fuel = self.function.sub(self._fuel.get(), trips)
        self._fuel.set(fuel)
        return self.function.compare("sgt", fuel, 0)
