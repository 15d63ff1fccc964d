"""What the emitters need from a GPU whose code LLVM generates, whoever made it."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Literal

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import unaliased_buffers
from polykern.compiler.analysis.counted_loops import LONGEST_UNROLLED, counted, is_worth_unrolling, stepping
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.idioms import displaced
from polykern.compiler.ir.nodes import ALIGNMENT
from polykern.compiler.ir.operations import ACCESSES, ATOMICS, SYSTEM_WIDE, WRITES
from polykern.compiler.targets.gpu_alignment import Promise, starts_aligned
from polykern.compiler.targets.interface import ENTRY
from polykern.compiler.targets.llvm import atomics
from polykern.compiler.targets.llvm.machine import Machine, stored_type
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang
from polykern.native.builder import (
    I1,
    I32,
    I64,
    VOID,
    Module,
    Type,
    Value,
    constant,
    integer,
    pointer,
    undefined,
)
from polykern.spec import Word

Register = Literal["thread", "threads", "block", "blocks"]
"""A thread's number in its block, a block's in the grid, and how many there are of each."""

_GLOBAL, _SHARED = 1, 3
MOST_REGISTERS = 128  # for one tile
UNROLL_HINT = "llvm.loop.unroll.count"


def _reports_fault(value: ir.Value) -> bool:
    """Whether `lower_faults` wrote it, so that it has nothing to do with the arguments."""
    if value.op in ACCESSES:
        return bool(value.data.words and value.data.words.address < Word.ARGUMENTS)
    return value.op == "fence" and value.data is SYSTEM_WIDE


class Gpu(Machine):
    memory_space = _GLOBAL
    stack_space = 0
    calling_convention: str
    block_scope: str  # these two are LLVM's scopes of synchronization
    device_scope: str

    def __init__(
        self,
        kernel: ir.Kernel,
        gang: Gang,
        lanes: Lanes,
        promises: Mapping[ir.Value, Promise],
        assumptions: Assumptions,
    ) -> None:
        values = [v for v in ir.instructions([*kernel.body, *kernel.epilogue]) if not _reports_fault(v)]
        accesses = [value for value in values if value.op in ACCESSES and value.data.words]
        buffers = dict.fromkeys(access.data for access in accesses)
        written = {access.data for access in accesses if access.op in WRITES | ATOMICS}
        unaliased = unaliased_buffers(values, assumptions)
        types, attributes = [I64] * kernel.words, [""] * kernel.words
        for index in Word.FAULT_CLAIM, Word.FAULT_RECORD, *(buffer.words.address for buffer in buffers):
            types[index] = pointer(_GLOBAL)
        for buffer in unaliased:
            assert buffer.words
            attributes[buffer.words.address] = "noalias"
        tiled = (buffer for buffer in buffers if buffer in kernel.aligned)
        for address in {buffer.words.address for buffer in tiled if assumptions.wish(starts_aligned(buffer))}:
            attributes[address] += f" align {ALIGNMENT}"
        for type, attribute in self.more_parameters(kernel):
            types.append(type)
            attributes.append(attribute)
        module = Module(self.stack_space)
        function = module.function(
            ENTRY,
            VOID,
            types,
            prefix=self.calling_convention,
            attributes=f"convergent {self.entry_attributes(kernel, module)}",
            parameter_attributes=attributes,
        )
        super().__init__(kernel, function, gang)
        self.end = function.block()  # behind the work-items, ahead of the epilogue
        self._read_only = unaliased - written
        self._places: dict[ir.Buffer, Value | int] = {}
        self._shared: Value | None = None
        self._promises = promises
        self.lanes = lanes
        self.assumptions = assumptions

    def more_parameters(self, kernel: ir.Kernel) -> Sequence[tuple[Type, str]]:
        """Those that follow the words, with their attributes."""
        return ()

    @abstractmethod
    def entry_attributes(self, kernel: ir.Kernel, module: Module) -> str: ...

    @abstractmethod
    def register(self, name: Register, axis: int) -> Value:
        """An i32."""

    @abstractmethod
    def barrier(self) -> Value: ...

    @abstractmethod
    def shuffle_word(self, word: Value, source: Value) -> Value:
        """The i32 that another thread of the sub-group has. `source` is its number in the block."""

    def as_index(self, value: Value) -> Value:
        return self.function.resize(value, I32 if self.kernel.is_modest else I64, signed=False)

    def word(self, index: int) -> Value:
        given = self.function.parameters[index]
        return given if given.type == I64 else self.function.cast("ptrtoint", given, I64)

    def address(self, index: int) -> Value:
        return self.function.parameters[index]

    def alignment(self, access: ir.Value) -> int:
        promise = self._promises.get(access)
        if not promise or promise.counter or promise.is_for_first_item:
            return super().alignment(access)
        return self.alignment_after_first(access, 0)

    def alignment_after_first(self, access: ir.Value, further: int) -> int:
        """Of the element so much `further` on than that of the thread's first work-item."""
        if not (promise := self._promises.get(access)):
            return 0
        _, shift = displaced(access.args[0]) or (None, 0)
        return int(math.gcd(promise.elements, shift + further) * access.data.type.bytes)

    def along_row(self, access: ir.Value, emitter: Emitter) -> Value | None:
        """Once the loop is unrolled, LLVM works out which of its accesses are aligned."""
        promise, f = self._promises.get(access), self.function
        if not (promise and promise.counter):
            return None
        row = emitter.element_address(access.data, emitter.scalar(promise.start))
        assume = f.module.declare("llvm.assume", VOID, [I1]).ref
        f.emit(
            VOID,
            f'call void {assume}(i1 true) ["align"({row}, i64 {promise.elements * access.data.type.bytes})]',
        )
        counter = emitter.widened(emitter.scalar(promise.counter), promise.counter.type)
        return f.offset(row, counter, stored_type(access.data.type))

    def stop(self) -> None:
        self.function.jump(self.end)

    def memory(self, buffer: ir.Buffer) -> Value:
        if buffer not in self._places:
            self._places[buffer] = (
                self.reserve(buffer.bytes)
                if buffer.space == "local"
                else self.function.allocate(stored_type(buffer.type), max(buffer.length, 1), 16)
            )
        place = self._places[buffer]
        if isinstance(place, Value):
            return place
        self._shared = self._shared or self.function.module.external("local_memory", _SHARED)
        return self.function.offset(self._shared, place)

    def atomic(self, access: ir.Value, address: Value, operands: Sequence[Value]) -> Value:
        scope = self.block_scope if access.data.space == "local" else self.device_scope
        return atomics.shared(self.function, access, address, operands, scope)

    def special(self, value: ir.Value, args: Sequence[Value]) -> Value | None:
        f = self.function
        match value.op:
            case "thread":
                return f.resize(
                    self._thread_count() if value.data.number else self._thread(), I64, signed=False
                )
            case "barrier":
                return self.barrier()
            case "fence":
                return self.fence("" if value.data is SYSTEM_WIDE else self.device_scope, "seq_cst")
            case "shuffle":
                return self._shuffle(args[0], f.resize(args[1], I32, signed=True))
        return None

    def fence(self, scope: str, ordering: str) -> Value:
        """With no scope, it orders accesses for the host too."""
        return self.function.emit(VOID, f'fence syncscope("{scope}") {ordering}')

    def each_lane(self, operation: Callable[..., Value], *args: Value) -> Value:
        """Apply an operation on scalars, whose result has its first operand's type."""
        f, type = self.function, args[0].type
        if not type.lanes:
            return operation(*args)
        result = undefined(type)
        for lane in range(type.lanes):
            result = f.insert(result, operation(*(f.extract(arg, lane) for arg in args)), lane)
        return result

    def _thread(self) -> Value:
        f, number = self.function, self.register("thread", 2)
        for axis in 1, 0:
            number = f.add(f.mul(number, self.register("threads", axis)), self.register("thread", axis))
        return number

    def _thread_count(self) -> Value:
        x, y, z = (self.register("threads", axis) for axis in range(3))
        return self.function.mul(self.function.mul(x, y), z)

    def _shuffle(self, value: Value, source: Value) -> Value:
        f = self.function
        bits = f.cast("bitcast", value, integer(value.type.bits))
        result = constant(bits.type, 0)
        for shift in range(0, bits.type.bits, 32):
            part = f.resize(f.binary("lshr", bits, shift), I32, signed=False)
            moved = self.shuffle_word(part, source)
            result = f.or_(result, f.binary("shl", f.resize(moved, bits.type, signed=False), shift))
        return f.cast("bitcast", result, value.type)

    def access_notes(self, buffer: ir.Buffer, *, is_load: bool) -> str:
        return ", !invariant.load !{}" if buffer in self._read_only or buffer.space == "table" else ""

    def loop_notes(self, loop: ir.Loop) -> str:
        if not (count := self._unrolling(loop)):
            return ""
        further = ', !{!"llvm.loop.unroll.followup_unrolled"}' * self._waits_for_memory(loop)
        further += ', !{!"llvm.loop.mustprogress"}' * self._surely_ends(loop)
        hint = f'distinct !{{{{self}}, !{{!"{UNROLL_HINT}", i32 {count}}}{further}}}'
        return f", !llvm.loop {self.function.module.metadata(hint)}"

    def _surely_ends(self, loop: ir.Loop) -> bool:
        """Told so, LLVM counts the trips of a step that is no constant, and leaves no test between loads."""
        found = stepping(loop)
        if not found or found.step.op == "constant":
            return False
        if self._ranges.following.get(found.counter) not in self._ranges.faithful:
            return False
        low, high = self._ranges.of(found.step)
        return low > 0 if found.goes_up else high < 0

    @cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self.kernel)

    def _waits_for_memory(self, loop: ir.Loop) -> bool:
        """Such a loop is not marked as fully unrolled, so that NVIDIA's assembler starts more loads at once.
        One inside another, or with an end for each thread, is often too short to repay the added tests."""
        loads = any(value.op == "load" and self.lanes.varies(value) for value in ir.instructions(loop.body))
        is_ragged = (found := stepping(loop)) and self.lanes.varies(found.stop)
        return loads and not (is_ragged or self.kernel.is_team or loop in self._inner_loops)

    @cached_property
    def _inner_loops(self) -> set[ir.Statement]:
        loops = (statement for statement in ir.walk(self.kernel.body) if isinstance(statement, ir.Loop))
        return {inner for loop in loops for inner in ir.walk(loop.body) if isinstance(inner, ir.Loop)}

    def _unrolling(self, loop: ir.Loop) -> int:
        """A thread's part of a tile stays in registers only if every loop over it is unrolled whole."""
        values, found = list(ir.instructions(loop.body)), counted(loop)
        if self.kernel.is_team and found and found.stop.op == found.start.op == "constant":
            own = [v.data.length for v in values if v.op in ACCESSES and v.data.space == "private"]
            trips = found.stop.data - found.start.data
            if 0 < max(own, default=0) <= MOST_REGISTERS >= trips and not any(
                v.op == "barrier" for v in values
            ):
                return int(trips)
        if not is_worth_unrolling(loop):
            return 0
        is_uniform = not any(self.lanes.varies(value) for value in values if value.op == "load")
        return 8 if len(values) <= LONGEST_UNROLLED // 2 and is_uniform else 4
