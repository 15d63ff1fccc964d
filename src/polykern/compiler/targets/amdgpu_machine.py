"""What the emitters need from an AMD GPU.

Atomics carry no promise about their memory, so LLVM uses a compare-and-swap loop wherever the processor's own
instruction would fail on host or shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.ir.places import MOST_LOOPING_THREADS
from polykern.compiler.targets.gpu_machine import Gpu, Register
from polykern.compiler.targets.llvm import operations
from polykern.native.builder import I16, I32, VOID, Module, Value, constant, pointer

_CONSTANT, _PRIVATE = 4, 5  # address spaces
_IDS = {"thread": "workitem", "block": "workgroup"}
HIDDEN = {"blocks": (0, I32), "threads": (12, I16)}
"""Where the runtime puts the sizes along x, y and z among the hidden arguments of code object version 5."""


def _block(kernel: ir.Kernel) -> tuple[int, ...]:
    return (*reversed(kernel.local_size or ()), 1, 1)[:3]


class AmdGpu(Gpu):
    stack_space = _PRIVATE
    calling_convention, block_scope, device_scope = "amdgpu_kernel", "workgroup", "agent"

    def entry_attributes(self, kernel: ir.Kernel, module: Module) -> str:
        """The fewer threads a block can have, the more registers each may use."""
        whole = '"uniform-work-group-size"="true" "amdgpu-flat-work-group-size"'
        if not kernel.local_size:
            return f'{whole}="1,{MOST_LOOPING_THREADS}"'
        threads, shape = math.prod(kernel.local_size), ", ".join(f"i32 {n}" for n in _block(kernel))
        return f'{whole}="{threads},{threads}" !reqd_work_group_size {module.metadata(f"!{{{shape}}}")}'

    def register(self, name: Register, axis: int) -> Value:
        f = self.function
        if axis >= self.kernel.rank:
            return constant(I32, name in HIDDEN)
        if name in _IDS:
            return f.call(f"llvm.amdgcn.{_IDS[name]}.id.{'xyz'[axis]}", I32)
        if name == "threads" and self.kernel.local_size:
            return constant(I32, _block(self.kernel)[axis])
        offset, type = HIDDEN[name]
        address = f.offset(f.call("llvm.amdgcn.implicitarg.ptr", pointer(_CONSTANT)), offset)
        return f.resize(f.load(type, f.offset(address, axis, type)), I32, signed=False)

    def publish(self, value: Value, address: Value) -> None:
        self.function.store(value, address, ordering="release")

    def barrier(self) -> Value:
        """The instruction only waits: the fences order memory."""
        self.fence(self.block_scope, "release")
        self.function.call("llvm.amdgcn.s.barrier", VOID)
        return self.fence(self.block_scope, "acquire")

    def shuffle_word(self, word: Value, source: Value) -> Value:
        """Waves hold a block's threads in order, and the instruction takes the lane modulo the wave.

        A sub-group is half of a wave of 64, which is as far as some processors can reach.
        """
        return self.function.call(
            "llvm.amdgcn.ds.bpermute", I32, self.function.binary("shl", source, 2), word
        )

    def special(self, value: ir.Value, args: Sequence[Value]) -> Value | None:
        if value.op == "to_half":
            return operations.emit(self.function, value, [self.each_lane(self._opaque, args[0])])
        if value.type is ir.F32:
            match value.op:
                case "rsqrt":
                    return self._divide(
                        constant(args[0].type, 1), self._root(args[0], "contract"), "contract"
                    )
                case "sqrt" if value.data:
                    return self._root(args[0])
                case "divide" if value.data:
                    return self._divide(args[0], args[1])
        return super().special(value, args)

    def _opaque(self, real: Value) -> Value:
        """Keep LLVM from merging a conversion to float16 with the arithmetic before it, which would then be
        rounded in another way. Its own `arithmetic.fence` ends the process if all lanes have one value."""
        call = f'call {real.type.text} asm "", "=v,0"({real}) memory(none) nounwind willreturn'
        return self.function.emit(real.type, call)

    # Without a bound in ULP these two are correctly rounded. Even with one, they keep subnormal numbers.

    def _divide(self, dividend: Value, divisor: Value, flags: str = "") -> Value:
        return self.function.emit(dividend.type, f"fdiv {flags} {dividend}, {divisor.ref}, {_within(2.5)}")

    def _root(self, square: Value, flags: str = "") -> Value:
        f, type = self.function, square.type
        sqrt = f.module.declare(f"llvm.sqrt.{type.suffix}", type, [type])
        return f.emit(type, f"call {flags} {type.text} {sqrt.ref}({square}), {_within(1.0)}")


def _within(ulp: float) -> str:
    return f"!fpmath !{{float {ulp}}}"
