"""The NVIDIA target: PTX, which the driver compiles for its GPU. `Plan` describes the entry's interface."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import OPERATIONS
from polykern.compiler.plan import Target
from polykern.compiler.targets.interface import ENTRY, Compiled
from polykern.compiler.targets.llvm.gang import GangEmitter
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang, Vectors, VectorUnit
from polykern.errors import CompileError
from polykern.native import toolchain
from polykern.native.builder import I32, I64, VOID, Module, Value, pointer
from polykern.spec import ImageFormat, Word

FORMAT = ImageFormat.PTX
RUNS_GANGS = False

_GLOBAL = 1
_UNIT = VectorUnit(128, 64, mask_registers=True, is_simulated=True)
_LONGEST_UNROLLED = 64
_LONGEST_REPEATED = 300  # instructions; a longer kernel does not wait for memory
# PTX for an architecture runs on all later ones, and LLVM writes the oldest PTX version that knows it.
_ARCHITECTURES = (50, 60, 70, 75, 80)


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    accesses = [value for value in ir.instructions(kernel.body) if value.op in ("load", "store")]
    module = Module()
    machine = _Gpu(kernel, module, accesses, Aliasing(assumptions))
    lanes = Lanes(kernel)
    cost = sum(OPERATIONS[value.op].cost for value in ir.instructions(kernel.body))
    items = _items_per_thread(kernel, accesses, lanes, cost)
    _write_entry(machine, items, lanes)
    llvm = toolchain.machine("nvptx64-nvidia-cuda", _architecture(target))
    optimized = toolchain.optimized(
        module, llvm, 2 if has_loops(kernel.body) else ("sroa", "simplify_cfg", "instruction_combine")
    )

    def assembly() -> str:
        return str(llvm.emit_assembly(optimized))

    return Compiled(
        kernel,
        lambda: assembly().encode(),
        assembly,
        tuple(machine.sites),
        items,
        cost * items,
        (f"work-items per thread: {items}",),
    )


def _architecture(target: Target) -> str:
    number = int(target.processor.removeprefix("sm_").rstrip("af"))
    if number < _ARCHITECTURES[0]:
        raise CompileError(f"{target.processor} is too old: polykern needs sm_{_ARCHITECTURES[0]} or later")
    return f"sm_{max(known for known in _ARCHITECTURES if known <= number)}"


def _items_per_thread(kernel: ir.Kernel, accesses: list[ir.Value], lanes: Lanes, cost: int) -> int:
    """Several, so that accesses are 16 bytes wide: one element a thread cannot keep memory busy."""
    even = [access for access in accesses if lanes.varies(access.args[0]) and lanes.is_scalar(access.args[0])]
    if (
        has_loops(kernel.body)
        or cost > _LONGEST_REPEATED
        or not even
        or any(lanes.step(a.args[0]) != 1 for a in even)
    ):
        return 1
    return min(_UNIT.bits // 8 // max(access.data.type.bytes for access in even), 8)


def _write_entry(machine: _Gpu, items: int, lanes: Lanes) -> None:
    f, kernel = machine.function, machine.kernel
    machine.ids = [machine.thread_index(dimension, items) for dimension in range(kernel.rank)]
    if items == 1:
        Emitter(machine).block(kernel.body)
    else:
        vectors = Vectors(f, _UNIT, Gang(items))
        ends = machine.word(Word.GLOBAL_SIZE + kernel.rank - 1), machine.ids[-1]
        vectors.run_first(f.sub(*(f.resize(end, machine.index_type, signed=True) for end in ends)))
        GangEmitter(machine, lanes, vectors).block(kernel.body)
    f.ret()
    machine.finish()


class _Gpu(Machine):
    memory_space = _GLOBAL

    def __init__(
        self, kernel: ir.Kernel, module: Module, accesses: list[ir.Value], aliasing: Aliasing
    ) -> None:
        buffers = list(dict.fromkeys(access.data for access in accesses if access.data.words))
        written = [
            buffer for buffer in buffers if any(a.op == "store" and a.data is buffer for a in accesses)
        ]
        # A buffer that shares no written memory may be read through the read-only cache, and out of order.
        self._unaliased = {
            buffer
            for buffer in buffers
            if aliasing.apart(
                buffer,
                [other for other in (buffers if buffer in written else written) if other is not buffer],
            )
        }
        self.index_type = I32 if kernel.is_modest else I64
        self._read_only = self._unaliased.difference(written)
        types, attributes = [I64] * kernel.words, [""] * kernel.words
        for index in Word.FAULT_CLAIM, Word.FAULT_RECORD, *(buffer.words.address for buffer in buffers):
            types[index] = pointer(_GLOBAL)
        for buffer in self._unaliased:
            attributes[buffer.words.address] = "noalias"
        super().__init__(
            kernel, module.function(ENTRY, VOID, types, prefix="ptx_kernel", parameter_attributes=attributes)
        )

    def word(self, index: int) -> Value:
        return self.function.parameters[index]

    def address(self, index: int) -> Value:
        return self.function.parameters[index]

    def stop(self) -> None:
        self.function.ret()

    def publish(self, value: Value, address: Value) -> None:
        self.function.call("llvm.nvvm.membar.sys", VOID)
        self.function.emit(VOID, f"store volatile {value}, {address}, align 8")

    def access_notes(self, buffer: ir.Buffer, *, is_load: bool) -> str:
        return ", !invariant.load !{}" if buffer in self._read_only or not buffer.words else ""

    def loop_notes(self, loop: ir.Loop) -> str:
        """Unrolling lets the loads of several trips be in flight together, and share address registers."""
        values = list(ir.instructions(loop.body))
        if has_loops(loop.body) or len(values) > _LONGEST_UNROLLED or not any(v.op == "load" for v in values):
            return ""
        count = 8 if len(values) <= _LONGEST_UNROLLED // 2 else 4
        return ", !llvm.loop " + self.function.module.metadata(
            f'distinct !{{{{self}}, !{{!"llvm.loop.unroll.count", i32 {count}}}}}'
        )

    def thread_index(self, dimension: int, items: int) -> Value:
        """The id of this thread's first work-item along a dimension. A thread outside the launch returns."""
        f, axis = self.function, self.kernel.rank - 1 - dimension
        thread, size, block = (
            f.call(f"llvm.nvvm.read.ptx.sreg.{name}.{'xyz'[axis]}", I32) for name in ("tid", "ntid", "ctaid")
        )
        thread, size, block, origin, limit = (
            f.resize(value, self.index_type, signed=False)
            for value in (
                thread,
                size,
                block,
                self.word(Word.GROUP_ORIGIN + axis),
                self.word(Word.GLOBAL_SIZE + dimension),
            )
        )
        index = f.add(f.mul(f.add(block, origin), size), thread)
        if axis == 0:
            index = f.mul(index, items)
        with f.if_(f.compare("uge", index, limit)):
            f.ret()
        return f.resize(index, I64, signed=False)
