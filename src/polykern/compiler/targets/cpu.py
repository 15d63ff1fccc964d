"""The CPU target: an object file whose entry runs a range of gangs or groups. `Plan` has its interface."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import TYPE_CHECKING

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.passes.settings import Settings
from polykern.compiler.plan import Target
from polykern.compiler.targets import cpu_streaming
from polykern.compiler.targets.cpu_bodies import Bodies, Body
from polykern.compiler.targets.cpu_entry import Entry, unit_counts, unit_shape
from polykern.compiler.targets.cpu_lone_items import Decision
from polykern.compiler.targets.cpu_machine import Cpu
from polykern.compiler.targets.cpu_short_rows import for_short_rows
from polykern.compiler.targets.gang_width import Weighed, is_scattered, weigh
from polykern.compiler.targets.interface import ENTRY, Compiled
from polykern.compiler.targets.llvm.gang_butterflies import is_butterfly
from polykern.compiler.targets.llvm.gang_rows import for_pairs_of_rows
from polykern.compiler.targets.llvm.vectors import Gang, VectorUnit
from polykern.compiler.targets.parallel_loops import Parallel, ParallelLoops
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


def _in_blocks(body: Body, unit: VectorUnit) -> set[ir.Value]:
    """The accesses that a gang makes a block at a time, though their elements are not side by side."""
    lanes, values = body.lanes, list(ir.instructions(body.kernel.body))
    found = {access for walk in body.walks.values() for access in walk.along}
    found |= body.records.contiguous(lanes)
    found |= {v for v in values if is_butterfly(v, lanes, body.kernel, unit)}
    return found | {v for v in values if v.op == "load" and unit.permutes and lanes.rises_slowly(v.args[0])}


def _shaped(bodies: Bodies, unit: VectorUnit, assumptions: Assumptions) -> tuple[Gang, Bodies]:
    """A work-item that runs alone has its parallel loops for walks."""

    def study(body: Body) -> tuple[Weighed, list[Parallel]]:
        weighed = weigh(body.kernel, body.lanes, unit, _in_blocks(body, unit), body.records.sharing())
        loops = ParallelLoops(body.kernel, body.walks, weighed.trips, unit, Aliasing(assumptions))
        return weighed, loops.best() if weighed.trips else []

    def alone(body: Body) -> Body:
        found = parallel if body is usual else study(body)[1]
        return body._replace(walks={walk.counted.loop: walk for walk, _ in found})

    weighed, parallel = study(usual := bodies.usual or bodies.general)
    if (gang := Decision(usual, weighed, parallel, assumptions).gang()).lanes > 1:
        return for_pairs_of_rows(gang, usual.walks.values()), bodies
    own = None if usual is bodies.general else alone(usual)
    return gang, bodies._replace(general=alone(bodies.general), usual=own)


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    unit, bodies, module = vector_unit(target), Bodies.of(kernel, Aliasing(assumptions)), Module()
    usual = bodies.usual or bodies.general
    values, in_blocks = list(ir.instructions(usual.kernel.body)), _in_blocks(usual, unit)
    gang, bodies = _shaped(bodies, unit, assumptions)
    may_step_back = gang.lanes > 1 and bodies.may_step_back(unit, Aliasing(assumptions))
    gang = for_short_rows(gang, bodies, unit, assumptions, steps_back=may_step_back)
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
            cpu_streaming.streamed(usual.kernel._replace(block=kernel.block), target, usual.records.stores),
        )
    Entry(machine, bodies, may_step_back=may_step_back).write()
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
