"""Compiles a traced kernel for a target: the passes, then the target, then the plan."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from typing import Any

from polykern.compiler import permission
from polykern.compiler.frontend.tracing import nesting_limit
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.passes import pipeline
from polykern.compiler.plan import Ability, Plan, Target, Variant
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.targets.needs import refuse_what_is_lacking
from polykern.compiler.trace import Trace
from polykern.errors import ArgumentValueError, CompileError
from polykern.native import tensor_maps, toolchain

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = Target("cpu", "x86-64-v3", "+avx2,+f16c", _X86)
_AVX512 = Target("cpu", "x86-64-v4", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+f16c", _X86)
_NEON = Target("cpu", "generic", "+neon", _ARM)
_USUAL = Ability.FLOAT64, Ability.WIDE_ATOMICS, Ability.SUBNORMALS
_NAMED = {
    "sse2": Target("cpu", "x86-64", "", _X86),
    "avx2": _AVX2,
    "avx512": _AVX512,
    "neon": _NEON,
    "cuda": Target("ptx", "sm_80"),
    "sm_90a": Target("ptx", "sm_90", f"+{tensor_maps.FEATURE}"),
    "opencl": Target.portable("opencl_c", False, [*_USUAL, Ability.EXACT_DIVISION]),
    "opencl_cpu": Target.portable("opencl_c", True, _USUAL),
    "spirv": Target.portable("spirv", False, [*_USUAL, Ability.EXACT_DIVISION, Ability.SHUFFLES]),
}


def named_target(name: str) -> Target:
    """The target that a user names, for which no device need be present."""
    if name == "cpu":
        triple, processor, features = toolchain.host()
        return Target("cpu", processor, features, triple)
    if re.fullmatch(r"sm_\d{2,3}[af]?", name) and name not in _NAMED:
        return Target("ptx", name)
    if found := re.fullmatch(r"(gfx[0-9a-f]{3,4})(?::wave(32|64))?", name):
        return Target("amdgpu", found[1], f"+wavefrontsize{found[2]}" if found[2] else "")
    if name not in _NAMED:
        raise ArgumentValueError(
            f"unknown target {name!r}: use cpu, {', '.join(_NAMED)} or a name such as sm_90 or gfx942"
        )
    return _NAMED[name]


def _backend(target: Target) -> Any:
    return importlib.import_module(f"polykern.compiler.targets.{target.name}")


def _compile(trace: Trace, target: Target, assumptions: Assumptions) -> Compiled:
    if trace.breakpoint:
        raise CompileError(
            "breakpoint() cannot stop compiled code: to debug the kernel, launch it on the python device, "
            'with queue=pk.device("python").default_queue',
            trace.breakpoint,
        )
    permission.require(trace, target)
    backend = _backend(target)
    with nesting_limit():
        kernel = pipeline.run(trace.kernel, backend.settings(trace.kernel, target, assumptions))
        if target.is_portable:
            refuse_what_is_lacking(trace, kernel, target)
        compiled: Compiled = backend.compile(kernel, target, assumptions)
    return compiled


def build(trace: Trace, target: Target, words: Sequence[int] | Assumptions | None) -> Variant:
    """The variant for launches like the one with these words; with none, the one that runs any launch."""
    if target.is_source:
        with nesting_limit():
            variant: Variant = _backend(target).build(trace)
        return variant
    assumptions = words if isinstance(words, Assumptions) else Assumptions(words)
    compiled = _compile(trace, target, assumptions)
    kernel = compiled.kernel
    plan = Plan(
        _backend(target).FORMAT,
        compiled.entry,
        kernel.name,
        kernel.rank,
        kernel.words,
        assumptions.guard,
        compiled.sites,
        compiled.items_per_unit,
        compiled.cost,
        has_loops(kernel.body),
        kernel.local_size,
        compiled.reserved_bytes,
        bool(kernel.epilogue),
        parameters=compiled.parameters,
        table=compiled.table,
        runs_alone=compiled.runs_alone,
        descriptors=compiled.descriptors,
        team=kernel.local_size[-1] if kernel.is_team and kernel.local_size else 1,
    )
    return Variant(compiled.image(), plan)


def explain(trace: Trace, target: Target, words: Sequence[int | None] | None) -> str:
    """What `build` would make, for a reader."""
    from polykern.compiler.report import report

    if target.is_source:
        target = named_target("cpu")
    assumptions = Assumptions(words)
    compiled = _compile(trace, target, assumptions)
    return report(trace, target, compiled, assumptions.guard)
