"""What the emitters need from an NVIDIA GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial

from polykern.compiler import ir
from polykern.compiler.targets.gpu_machine import Gpu, Register
from polykern.compiler.targets.llvm import operations
from polykern.native.builder import F32, I1, I16, I32, PTR, VOID, Module, Type, Value, constant
from polykern.native.tensor_maps import MAP_ALIGNMENT, MAP_BYTES, TensorMap

_REGISTERS = {"thread": "tid", "threads": "ntid", "block": "ctaid", "blocks": "nctaid"}
_APPROXIMATIONS = {"rsqrt": "rsqrt.approx.f", "sqrt": "sqrt.approx.f", "divide": "div.full"}


class NvidiaGpu(Gpu):
    calling_convention, block_scope, device_scope = "ptx_kernel", "block", "device"

    def entry_attributes(self, kernel: ir.Kernel, module: Module) -> str:
        shape = ",".join(map(str, reversed(kernel.local_size or ())))
        return shape and f'"nvvm.reqntid"="{shape}"'

    def more_parameters(self, kernel: ir.Kernel) -> Sequence[tuple[Type, str]]:
        attributes = f'byval([{MAP_BYTES} x i8]) align {MAP_ALIGNMENT} "nvvm.grid_constant"'
        return [(PTR, attributes) for _ in tensor_maps(kernel)]

    def tensor_map(self, number: int) -> Value:
        return self.function.parameters[self.kernel.words + number]

    def register(self, name: Register, axis: int) -> Value:
        return self.function.call(f"llvm.nvvm.read.ptx.sreg.{_REGISTERS[name]}.{'xyz'[axis]}", I32)

    def publish(self, value: Value, address: Value) -> None:
        self.function.call("llvm.nvvm.membar.sys", VOID)
        self.function.emit(VOID, f"store volatile {value}, {address}, align 8")

    def barrier(self) -> Value:
        """A thread that has faulted is gone, and no barrier waits for it. The others count, and stop too."""
        f, first = self.function, constant(I32, 0)
        if not (self._can_fault and self.kernel.local_size):
            return f.call("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, first)
        arrived = f.call("llvm.nvvm.barrier.cta.red.popc.aligned.all", I32, first, constant(I1, 1))
        f.jump_if(f.compare("ne", arrived, math.prod(self.kernel.local_size)), self.end, likely=False)
        return arrived

    def shuffle_word(self, word: Value, source: Value) -> Value:
        everyone, last = constant(I32, -1), constant(I32, 31)
        return self.function.call("llvm.nvvm.shfl.sync.idx.i32", I32, everyone, word, source, last)

    def special(self, value: ir.Value, args: Sequence[Value]) -> Value | None:
        if value.op == "to_bfloat16":
            return self._to_bfloat16(args[0])
        if value.op == "select" and self._multiplies and _is_maximum(value):
            return self.function.intrinsic("maximum", *args[1:])
        if value.op in ("bitcast", "to_half") and self._stores_integers and value.args[0].type.is_float:
            return self.each_lane(self._as_integer, operations.emit(self.function, value, list(args)))
        if value.op in _APPROXIMATIONS and value.type is ir.F32 and (value.data or value.op == "rsqrt"):
            return self.each_lane(
                partial(self.function.call, f"llvm.nvvm.{_APPROXIMATIONS[value.op]}", F32), *args
            )
        return super().special(value, args)

    @cached_property
    def _multiplies(self) -> bool:
        """On the tensor cores, whose results have no promise about the sign of a zero."""
        return bool(tensor_maps(self.kernel))

    @cached_property
    def _can_fault(self) -> bool:
        return any(value.op == "check" for value in ir.instructions(self.kernel.body))

    @cached_property
    def _stores_integers(self) -> bool:
        values = ir.instructions([*self.kernel.body, *self.kernel.epilogue])
        return any(value.op == "store" and value.data.type.is_integer for value in values)

    def _as_integer(self, bits: Value) -> Value:
        """Move a float's bits to a register of their own. If part of a register that a float instruction
        wrote is stored, NVIDIA's assembler (12.9, 13.0) stores the float converted to an integer."""
        f, type = self.function, bits.type
        register = {16: "h", 32: "r", 64: "l"}[type.bits]
        move = f'asm "mov.b{type.bits} $0, $1;", "={register},{register}"'
        return f.emit(type, f"call {type.text} {move}({bits}) memory(none) nounwind willreturn")

    def _to_bfloat16(self, value: Value) -> Value:
        """The instruction for two numbers is several times as fast as that for one."""
        f = self.function

        def convert(bits: Value) -> Value:
            code = 'asm "cvt.rn.bf16x2.f32 $0, 0f00000000, $1;", "=r,r"'
            return self._as_integer(f.emit(I32, f"call i32 {code}({bits}) memory(none) nounwind willreturn"))

        return f.resize(
            self.each_lane(convert, f.cast("bitcast", value, value.type.of(I32))), I16, signed=False
        )


def _is_maximum(select: ir.Value) -> bool:
    """Whether it is NumPy's, which takes three instructions to give its second operand for two zeros."""
    test, a, b = select.args
    parts = {(part.op, *part.args) for part in test.args}
    return select.type is ir.F32 and test.op == "or" and parts == {("lt", b, a), ("ne", a, a)}


def tensor_maps(kernel: ir.Kernel) -> list[TensorMap]:
    """Those that a kernel's products need, each at its number."""
    codes = (value.data for value in ir.instructions(kernel.body) if value.op == "machine")
    numbered = {n: found for code in codes for n, found in getattr(code, "maps", {}).items()}
    return [numbered.get(n, found) for found in list(numbered.values())[:1] for n in range(max(numbered) + 1)]
