"""The CPU target: an object file whose entry runs a range of gangs or groups. `Plan` has its interface."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import TYPE_CHECKING

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.interleaving import leave_no_gap, rows_of
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.passes.settings import Settings
from polykern.compiler.plan import Target
from polykern.compiler.targets import cpu_streaming
from polykern.compiler.targets.cpu_entry import Bodies, Entry, unit_counts, unit_shape
from polykern.compiler.targets.cpu_few_items import for_few_items
from polykern.compiler.targets.cpu_machine import Cpu
from polykern.compiler.targets.gang_width import choose_gang, is_scattered
from polykern.compiler.targets.interface import ENTRY, Compiled
from polykern.compiler.targets.llvm.gang_butterflies import is_butterfly
from polykern.compiler.targets.llvm.vectors import VectorUnit
from polykern.native import toolchain
from polykern.native.builder import I32, I64, PTR, Module
from polykern.spec import ImageFormat

if TYPE_CHECKING:
    from polykern.compiler.tiling.team import Team, Tiling

FORMAT = ImageFormat.CPU_OBJECT
LONGEST_FUNCTION = 12_000  # lines of LLVM IR

_ROWS_SHARING_A_WALK = 32

# The IR arrives optimized, and LLVM's instruction combiner would undo the form of its masks.
_PASSES = ("sroa", "simplify_cfg", "aggressive_dce")


def settings(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Settings:
    converts_halves = not target.triple.startswith("x86") or target.has("f16c")
    team = partial(_team, target, converts_halves)
    return Settings(
        assumptions,
        runs_gangs=True,
        writes_own_loops=True,
        converts_halves=converts_halves,
        shuffles=False,
        team=team,
    )


def _team(target: Target, converts_halves: bool, tiling: Tiling) -> Team:
    from polykern.compiler.targets.cpu_tiles import team_for

    return team_for(target, vector_unit(target), tiling, converts_halves=converts_halves)


def vector_unit(target: Target) -> VectorUnit:
    features = set(target.features.split(","))
    if {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"} <= features:
        # On AMD's cores, gathers that walk through memory took up to four times as long as single loads.
        return VectorUnit(512, 32, "v", mask_registers=True, gathers=not target.processor.startswith("znver"))
    if "+avx2" in features:
        return VectorUnit(256, 16, "x", masked_words=True, converts_64_bits=False)
    is_x86 = target.triple.startswith("x86")
    return VectorUnit(128, *((16, "x") if is_x86 else (32, "w")), converts_64_bits=not is_x86)


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    unit, bodies, module = vector_unit(target), Bodies.of(kernel, Aliasing(assumptions)), Module()
    usual = bodies.usual or bodies.general
    in_blocks = {access for walk in usual.walks.values() for access in walk.along}
    in_blocks |= {store for store, all in usual.interleaved.items() if leave_no_gap(all, usual.lanes)}
    values = list(ir.instructions(usual.kernel.body))
    in_blocks |= {v for v in values if is_butterfly(v, usual.lanes, kernel, unit)}
    in_blocks |= {
        v for v in values if v.op == "load" and unit.permutes and usual.lanes.rises_slowly(v.args[0])
    }
    rows = [*usual.gathered.values(), *(row for all in usual.interleaved.values() for row in rows_of(all))]
    gang = choose_gang(usual.kernel, usual.lanes, unit, in_blocks, {v: len(row) for row in rows for v in row})
    gang = for_few_items(gang, usual, assumptions)
    if any(walk.in_next_row for walk in usual.walks.values()) and gang.lanes > 1 and not kernel.block:
        kernel = kernel._replace(block=(_ROWS_SHARING_A_WALK, 1))
    accesses = (
        value for value in values if value.op in ACCESSES and value not in in_blocks and gang.lanes > 1
    )
    scattered = [access for access in accesses if is_scattered(access, usual.lanes)]
    count = module.function(f"{ENTRY}_units", I64, [PTR])
    count.ret(reduce(count.mul, unit_counts(count, kernel, gang)))
    attributes = ["noalias readonly", "", "", ""]
    machine = Cpu(
        kernel,
        module.function(ENTRY, I32, [PTR, I64, I64, PTR], parameter_attributes=attributes),
        gang,
        unit,
        target.features,
        scatters=bool(scattered),
    )
    if gang.lanes > 1:
        machine.lead(cpu_streaming.leaders(usual.kernel))
        cpu_streaming.start(
            machine,
            cpu_streaming.streamed(usual.kernel._replace(block=kernel.block), target, usual.interleaved),
        )
    Entry(machine, bodies).write()
    if len(machine.function.lines) > LONGEST_FUNCTION and not kernel.is_team:
        from polykern.native.outlining import cut

        cut(machine.function)
    llvm = toolchain.machine(target.triple, target.processor, target.features)
    optimized = toolchain.optimized(module, llvm, _PASSES)

    cost = ir.cost(values) * gang.pieces + len(scattered) * gang.lanes + 4
    items = math.prod(unit_shape(kernel, gang))
    names = ", ".join(dict.fromkeys(access.data.name for access in scattered))
    return Compiled(
        kernel,
        lambda: llvm.emit_object(optimized),
        lambda: llvm.emit_assembly(optimized),
        tuple(machine.sites),
        items,
        cost * -(-items // gang.lanes),
        machine.scratch_bytes,
        (
            f"work-items at once: {gang.lanes}",
            f"gathers and scatters: {len(scattered)}" + (names and f" ({names})"),
        ),
    )
