"""The AMD target: a relocatable object for one processor, which the adapter links. It needs no ROCm."""

from __future__ import annotations

import math
from typing import Any

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions
from polykern.compiler.passes.lower_faults import lower_faults
from polykern.compiler.passes.settings import Settings
from polykern.compiler.plan import Site, Target
from polykern.compiler.targets import gpu
from polykern.compiler.targets.amdgpu_machine import AmdGpu
from polykern.compiler.targets.interface import Compiled
from polykern.errors import CompileError
from polykern.native import outlining, toolchain
from polykern.spec import ImageFormat

FORMAT = ImageFormat.AMDGPU_OBJECT
_TRIPLE = "amdgcn-amd-amdhsa"

_GCN = "900 902 904 906 908 909 90a 90c 942 950"
_RDNA = (
    "1010 1011 1012 1013 1030 1031 1032 1033 1034 1035 1036 1100 1101 1102 1103 1150 1151 1152 1153 1200 1201"
)
WAVES = {f"gfx{n}": sizes for names, sizes in ((_GCN, (64,)), (_RDNA, (32, 64))) for n in names.split()}
"""The processors, each with the sizes of wave that it runs, the usual one first."""

LONGEST_FUNCTION = 8000  # lines of LLVM IR
_MOST_THREADS = 1024
_CODE_OBJECT_VERSION = """
!llvm.module.flags = !{!1000000}
!1000000 = !{i32 1, !"amdhsa_code_object_version", i32 500}
"""


def settings(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Settings:
    return Settings(assumptions, team=gpu.team)


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    llvm = _machine(target)
    if math.prod(kernel.local_size or ()) > _MOST_THREADS:
        raise CompileError(
            f"local_size {kernel.local_size} is too large: on {target.processor} a group can have at most "
            f"{_MOST_THREADS} work-items"
        )
    sites: tuple[Site, ...] = ()
    if any(value.op in ("barrier", "shuffle") for value in ir.instructions(kernel.body)):
        kernel, sites = lower_faults(kernel)  # No barrier tells how many work-items have come.
    machine = gpu.written(AmdGpu, kernel, assumptions)
    # Pieces are ordinary functions, which have no barriers and no local memory.
    if len(machine.function.lines) > LONGEST_FUNCTION and not (kernel.local_size or kernel.epilogue):
        outlining.cut(machine.function)
    optimized = _optimized(str(machine.function.module), llvm)
    compiled = gpu.compiled(
        machine, lambda: llvm.emit_object(optimized), lambda: llvm.emit_assembly(optimized)
    )
    return compiled._replace(sites=sites or compiled.sites)


def _optimized(text: str, llvm: Any) -> Any:
    """Even a simple kernel gets the whole pipeline, which finds out that it needs none of HIP's services."""
    return gpu.optimized(text + _CODE_OBJECT_VERSION, llvm, 2)


def _machine(target: Target) -> Any:
    """With xnack and sramecc left out, its code runs however they are set."""
    return toolchain.machine(_TRIPLE, target.processor, f"+wavefrontsize{_wave(target)}")


def _wave(target: Target) -> int:
    """LLVM would end the process over a processor or a size that it does not know."""
    if not (sizes := WAVES.get(target.processor)):
        raise CompileError(f"polykern cannot compile for {target.processor}: it knows {', '.join(WAVES)}")
    size = next((size for size in (32, 64) if target.has(f"wavefrontsize{size}")), sizes[0])
    if size not in sizes:
        raise CompileError(f"{target.processor} has no waves of {size} work-items")
    return size
