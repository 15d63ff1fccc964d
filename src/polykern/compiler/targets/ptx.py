"""The NVIDIA target: PTX, which the driver compiles for its GPU."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions
from polykern.compiler.passes.settings import Settings
from polykern.compiler.plan import Target
from polykern.compiler.targets import gpu
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.targets.ptx_machine import NvidiaGpu, tensor_maps
from polykern.errors import CompileError
from polykern.native import ptx_errata, toolchain
from polykern.native.tensor_maps import FEATURE
from polykern.spec import ImageFormat

if TYPE_CHECKING:
    from polykern.compiler.tiling.team import Team, Tiling

FORMAT = ImageFormat.PTX
_TRIPLE = "nvptx64-nvidia-cuda"

# LLVM's optimizers take time by the square of a kernel's length, so a longer one is left to the driver's.
LONGEST_OPTIMIZED = 8000  # lines of LLVM IR
_LOOP_LINES = 50  # what unrolling adds for each loop

# PTX for an architecture runs on all later ones, and LLVM writes the oldest PTX version that knows it.
_ARCHITECTURES = (70, 75, 80)


def settings(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Settings:
    is_ampere = _architecture(target) == f"sm_{_ARCHITECTURES[-1]}"
    return Settings(
        assumptions, rounds_to_bfloat16=is_ampere, team=partial(_team, target) if is_ampere else gpu.team
    )


def _team(target: Target, tiling: Tiling) -> Team:
    from polykern.compiler.targets.ptx_tiles import Warps

    return Warps(tiling, has_wgmma=target.has(FEATURE))


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    descriptors = tuple(each.flattened() for each in tensor_maps(kernel))
    processor = "sm_90a" if descriptors else _architecture(target)
    machine = gpu.written(NvidiaGpu, kernel, assumptions)
    loops = sum(isinstance(statement, ir.Loop) for statement in ir.walk(kernel.body))
    if len(machine.function.lines) + _LOOP_LINES * loops > LONGEST_OPTIMIZED and not kernel.is_team:
        llvm = toolchain.machine(_TRIPLE, processor, level=0)
        optimized = toolchain.optimized(machine.function.module, llvm)
    else:
        llvm = toolchain.machine(_TRIPLE, processor)
        is_simple = not (loops or kernel.local_size or kernel.epilogue)
        optimized = gpu.optimized(str(machine.function.module), llvm, gpu.FEW_PASSES if is_simple else 2)

    def assembly() -> str:
        return ptx_errata.avoided(llvm.emit_assembly(optimized))

    return gpu.compiled(machine, lambda: assembly().encode(), assembly)._replace(descriptors=descriptors)


def _architecture(target: Target) -> str:
    number = int(target.processor.removeprefix("sm_").rstrip("af"))
    if number < _ARCHITECTURES[0]:
        raise CompileError(f"{target.processor} is too old: polykern needs sm_{_ARCHITECTURES[0]} or later")
    return f"sm_{max(known for known in _ARCHITECTURES if known <= number)}"
