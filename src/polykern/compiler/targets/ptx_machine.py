"""What the emitters need from an NVIDIA GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.counted_loops import counted
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.guards import Assumptions, is_multiple
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES, ATOMICS, WRITES
from polykern.compiler.targets.interface import ENTRY
from polykern.compiler.targets.llvm import atomics, operations
from polykern.compiler.targets.llvm.machine import Machine, stored_type
from polykern.compiler.targets.llvm.vectors import Gang
from polykern.native.builder import (
    F32,
    I1,
    I32,
    I64,
    VOID,
    Module,
    Value,
    constant,
    integer,
    pointer,
    undefined,
)
from polykern.spec import Word

_GLOBAL, _SHARED = 1, 3
_WIDEST_LOAD = 16  # bytes
UNROLL_HINT = "llvm.loop.unroll.count"
_LONGEST_UNROLLED = 64  # instructions
_APPROXIMATIONS = {"rsqrt": "rsqrt.approx.f", "sqrt": "sqrt.approx.f", "divide": "div.full"}


def _read_in_turn(kernel: ir.Kernel) -> Iterator[ir.Buffer]:
    """The buffers that a loop reads from the start, one element in each trip, alike in all work-items."""
    loops = (counted(statement) for statement in ir.walk(kernel.body) if isinstance(statement, ir.Loop))
    for loop in loops:
        if loop and loop.start.op == "constant":
            yield from (
                v.data for v in ir.instructions(loop.rest) if v.op == "load" and v.args[0] is loop.counter
            )


class Gpu(Machine):
    memory_space = _GLOBAL

    def __init__(
        self, kernel: ir.Kernel, module: Module, gang: Gang, lanes: Lanes, assumptions: Assumptions
    ) -> None:
        values = list(ir.instructions([*kernel.body, *kernel.epilogue]))
        accesses = [value for value in values if value.op in ACCESSES and value.data.words]
        aliasing = Aliasing(assumptions)
        buffers = list(dict.fromkeys(access.data for access in accesses))
        written = {access.data for access in accesses if access.op in WRITES | ATOMICS}
        # A buffer that shares no written memory may be read through the read-only cache, and out of order.
        # One that is written must stay in order with barriers and fences, which LLVM would not see to.
        is_alone = not any(value.op in ("barrier", "fence") for value in values)
        unaliased = {
            buffer
            for buffer in buffers
            if (is_alone or buffer not in written)
            and aliasing.apart(buffer, (set(buffers) if buffer in written else written) - {buffer})
        }
        types, attributes = [I64] * kernel.words, [""] * kernel.words
        for index in Word.FAULT_CLAIM, Word.FAULT_RECORD, *(buffer.words.address for buffer in buffers):
            types[index] = pointer(_GLOBAL)
        for buffer in unaliased:
            attributes[buffer.words.address] = "noalias"
        for buffer in dict.fromkeys(
            _read_in_turn(kernel)
        ):  # so that several trips' elements come in one load
            if buffer.words and assumptions.wish(is_multiple([(1, (buffer.words.address,))], _WIDEST_LOAD)):
                attributes[buffer.words.address] += f" align {_WIDEST_LOAD}"
        shape = ",".join(map(str, reversed(kernel.local_size or ())))
        function = module.function(
            ENTRY,
            VOID,
            types,
            prefix="ptx_kernel",
            attributes=f'convergent "nvvm.reqntid"="{shape}"' if shape else "convergent",
            parameter_attributes=attributes,
        )
        super().__init__(kernel, function, gang)
        self.end = function.block()  # behind the work-items, ahead of the epilogue
        self._read_only = unaliased - written
        self._can_fault = any(value.op == "check" for value in values)
        self._stores_integers = any(v.op == "store" and v.data.type.is_integer for v in values)
        self._places: dict[ir.Buffer, Value | int] = {}
        self._shared: Value | None = None
        self._lanes = lanes

    def register(self, name: str, axis: int) -> Value:
        return self.function.call(f"llvm.nvvm.read.ptx.sreg.{name}.{'xyz'[axis]}", I32)

    def as_index(self, value: Value) -> Value:
        return self.function.resize(value, I32 if self.kernel.is_modest else I64, signed=False)

    def word(self, index: int) -> Value:
        return self.function.parameters[index]

    def address(self, index: int) -> Value:
        return self.function.parameters[index]

    def stop(self) -> None:
        self.function.jump(self.end)

    def publish(self, value: Value, address: Value) -> None:
        self.function.call("llvm.nvvm.membar.sys", VOID)
        self.function.emit(VOID, f"store volatile {value}, {address}, align 8")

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
        return atomics.shared(
            self.function, access, address, operands, "block" if access.data.space == "local" else "device"
        )

    def special(self, value: ir.Value, args: Sequence[Value]) -> Value | None:
        f = self.function
        match value.op:
            case "thread":
                return f.resize(
                    self._thread_count() if value.data.number else self._thread(), I64, signed=False
                )
            case "barrier":
                return self._barrier()
            case "fence":
                return f.emit(VOID, 'fence syncscope("device") seq_cst')
            case "bitcast" | "to_half" if self._stores_integers and value.args[0].type.is_float:
                return self._as_integer(operations.emit(f, value, list(args)))
            case "shuffle":
                return self._shuffle(args[0], f.resize(args[1], I32, signed=True))
        if (
            value.op in _APPROXIMATIONS
            and value.type is ir.F32
            and (value.data or value.op not in ("sqrt", "divide"))
        ):
            return self._each_lane(f"llvm.nvvm.{_APPROXIMATIONS[value.op]}", args)
        return None

    def _each_lane(self, intrinsic: str, args: Sequence[Value]) -> Value:
        f, type = self.function, args[0].type
        if not type.lanes:
            return f.call(intrinsic, F32, *args)
        result = undefined(type)
        for lane in range(type.lanes):
            result = f.insert(result, f.call(intrinsic, F32, *(f.extract(arg, lane) for arg in args)), lane)
        return result

    def _as_integer(self, bits: Value) -> Value:
        """Move a float's bits to a register of their own. If part of a register that a float instruction
        wrote is stored, NVIDIA's assembler (12.9, 13.0) stores the float converted to an integer."""
        f, type = self.function, bits.type
        if type.lanes:
            for lane in range(type.lanes):
                bits = f.insert(bits, self._as_integer(f.extract(bits, lane)), lane)
            return bits
        register = {16: "h", 32: "r", 64: "l"}[type.bits]
        move = f'asm "mov.b{type.bits} $0, $1;", "={register},{register}"'
        return f.emit(type, f"call {type.text} {move}({bits}) memory(none) nounwind willreturn")

    def _thread(self) -> Value:
        f, number = self.function, self.register("tid", 2)
        for axis in 1, 0:
            number = f.add(f.mul(number, self.register("ntid", axis)), self.register("tid", axis))
        return number

    def _thread_count(self) -> Value:
        x, y, z = (self.register("ntid", axis) for axis in range(3))
        return self.function.mul(self.function.mul(x, y), z)

    def _barrier(self) -> Value:
        """A thread that has faulted is gone, and no barrier waits for it. The others count, and stop too."""
        f, first = self.function, constant(I32, 0)
        if not (self._can_fault and self.kernel.local_size):
            return f.call("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, first)
        arrived = f.call("llvm.nvvm.barrier.cta.red.popc.aligned.all", I32, first, constant(I1, 1))
        f.jump_if(f.compare("ne", arrived, math.prod(self.kernel.local_size)), self.end, likely=False)
        return arrived

    def _shuffle(self, value: Value, source: Value) -> Value:
        f = self.function
        bits = f.cast("bitcast", value, integer(value.type.bits))
        result = constant(bits.type, 0)
        for shift in range(0, bits.type.bits, 32):
            part = f.resize(f.binary("lshr", bits, shift), I32, signed=False)
            moved = f.call(
                "llvm.nvvm.shfl.sync.idx.i32", I32, constant(I32, -1), part, source, constant(I32, 31)
            )
            result = f.or_(result, f.binary("shl", f.resize(moved, bits.type, signed=False), shift))
        return f.cast("bitcast", result, value.type)

    def access_notes(self, buffer: ir.Buffer, *, is_load: bool) -> str:
        return ", !invariant.load !{}" if buffer in self._read_only or buffer.space == "table" else ""

    def loop_notes(self, loop: ir.Loop) -> str:
        """Unrolling lets the loads of several trips be in flight together, and share address registers."""
        ops = [value.op for value in ir.instructions(loop.body)]
        loads = [value for value in ir.instructions(loop.body) if value.op == "load"]
        if has_loops(loop.body) or len(ops) > _LONGEST_UNROLLED or not loads or "barrier" in ops:
            return ""
        count = 8 if len(ops) <= _LONGEST_UNROLLED // 2 and not any(map(self._lanes.varies, loads)) else 4
        hint = f'distinct !{{{{self}}, !{{!"{UNROLL_HINT}", i32 {count}}}}}'
        return f", !llvm.loop {self.function.module.metadata(hint)}"
