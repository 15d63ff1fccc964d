"""What OpenCL C and SPIR-V share: the last passes, and the entry's parameters."""

from __future__ import annotations

import base64
from collections.abc import Callable, Collection

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.ir.verifier import verify
from polykern.compiler.passes.lower_atomics import lower_atomics
from polykern.compiler.passes.lower_faults import lower_faults
from polykern.compiler.passes.lower_to_basics import lower_to_basics
from polykern.compiler.passes.place_work_items import items_per_thread, place_work_items, runs_alone
from polykern.compiler.passes.remove_dead import remove_dead
from polykern.compiler.passes.settings import Settings
from polykern.compiler.plan import Ability, Target
from polykern.compiler.targets.gang_width import is_scattered, weigh
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.targets.llvm.vectors import VectorUnit
from polykern.compiler.targets.portable.entry import ENTRY, Entry
from polykern.language.groups import SUBGROUP_SIZE

_SPARE_LOCAL_BYTES = 24 << 10  # of the 32 KiB that every device has; running totals take the rest
_WORK_TO_HIDE_A_GATHER = 24  # instructions


def settings(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Settings:
    """A driver's sub-groups are known to be work-items in a row only if whole ones fit the last dimension."""
    in_rows = kernel.local_size is not None and kernel.local_size[-1] % SUBGROUP_SIZE == 0
    shuffles = in_rows and target.has(Ability.SHUFFLES) and target.processor != "cpu"
    return Settings(
        assumptions,
        runs_gangs=target.processor == "cpu",
        converts_halves=False,
        adds_float32=target.has(Ability.FLOAT_ATOMICS),
        shuffles=shuffles,
        spare_local_bytes=_SPARE_LOCAL_BYTES,
    )


def compile_with(
    write: Callable[[Entry], tuple[Callable[[], bytes], Callable[[], str]]],
    kernel: ir.Kernel,
    target: Target,
    assumptions: Assumptions,
    adds_float32_in: Collection[str],
) -> Compiled:
    """`write` gives the image and the assembly. `adds_float32_in` are the spaces with atomic sums, if any."""
    is_cpu = target.processor == "cpu"
    # A CPU's own division and roots are exact, whatever its driver promises.
    is_inexact = not target.has(Ability.EXACT_DIVISION) and (kernel.options.strict or not is_cpu)
    lowered, sites = lower_faults(kernel)
    items = items_per_thread(kernel, is_cpu)
    width = _vector_width(kernel) if is_cpu else None
    lowered = place_work_items(lowered, is_cpu, items, in_vectors=bool(width and width > 1))
    lowered = lower_atomics(lowered, adds_float32_in if target.has(Ability.FLOAT_ATOMICS) else ())
    lowered = lower_to_basics(lowered, divides_in_float64=is_inexact and target.has(Ability.FLOAT64))
    lowered = remove_dead(lowered, Settings(assumptions))
    verify(lowered)
    entry = Entry(lowered, assumptions, width)
    return Compiled(
        kernel,
        *write(entry),
        sites,
        items,
        ir.cost(kernel.body),
        sum(buffer.bytes + -buffer.bytes % 16 for buffer in entry.buffers if buffer.space == "local"),
        entry=ENTRY,
        parameters=entry.parameters,
        table=base64.b64encode(entry.table).decode(),
        runs_alone=runs_alone(kernel, is_cpu),
    )


def _vector_width(kernel: ir.Kernel) -> int:
    """How many work-items a CPU should run at once, as polykern's own target judges it."""
    lanes = Lanes(kernel)
    values = list(ir.instructions(kernel.body))
    # Intel's vectorizer can misplace the elements of private arrays.
    if runs_alone(kernel, True) or any(v.op in ACCESSES and v.data.space == "private" for v in values):
        return 1
    # It also mixes up the lanes where it joins uniform loads of arms that work-items take apart.
    branches = (s for s in ir.walk(kernel.body) if isinstance(s, ir.If) and lanes.varies(s.condition))
    loads = {v for branch in branches for v in ir.instructions([branch]) if v.op == "load" and v.data.words}
    if sum(not lanes.varies(load) for load in loads) > 1:
        return 1
    if weigh(kernel, lanes, VectorUnit(256, 16, ""), (), {}).gang.lanes == 1:
        return 1
    scattered = sum(
        value.op in ACCESSES and bool(value.data.words) and is_scattered(value, lanes) for value in values
    )
    if scattered * _WORK_TO_HIDE_A_GATHER > ir.cost(values):
        return 1
    return 8 if scattered else 16
