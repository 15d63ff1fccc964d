"""The NVIDIA target: PTX, which the driver compiles for its GPU."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.passes.settings import Settings
from polykern.compiler.plan import Target
from polykern.compiler.targets import gpu
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.targets.ptx_machine import NvidiaGpu
from polykern.errors import CompileError
from polykern.native import ptx_errata, toolchain
from polykern.spec import ImageFormat

FORMAT = ImageFormat.PTX

# PTX for an architecture runs on all later ones, and LLVM writes the oldest PTX version that knows it.
_ARCHITECTURES = (70, 75, 80)


def settings(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Settings:
    return Settings(assumptions)


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    llvm = toolchain.machine("nvptx64-nvidia-cuda", _architecture(target))
    machine = gpu.written(NvidiaGpu, kernel, assumptions)
    is_simple = not (has_loops(kernel.body) or kernel.local_size or kernel.epilogue)
    optimized = gpu.optimized(str(machine.function.module), llvm, gpu.FEW_PASSES if is_simple else 2)

    def assembly() -> str:
        return ptx_errata.avoided(llvm.emit_assembly(optimized))

    return gpu.compiled(machine, lambda: assembly().encode(), assembly)


def _architecture(target: Target) -> str:
    number = int(target.processor.removeprefix("sm_").rstrip("af"))
    if number < _ARCHITECTURES[0]:
        raise CompileError(f"{target.processor} is too old: polykern needs sm_{_ARCHITECTURES[0]} or later")
    return f"sm_{max(known for known in _ARCHITECTURES if known <= number)}"
