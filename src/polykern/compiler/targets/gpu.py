"""What the targets `ptx` and `amdgpu` share: how threads run work-items. `Plan` describes the entry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, get_args

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP, Lanes
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.targets.gpu_alignment import promises
from polykern.compiler.targets.gpu_machine import UNROLL_HINT, Gpu, Register
from polykern.compiler.targets.gpu_whole import Whole
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.targets.llvm.gang import GangEmitter
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang, Vectors, VectorUnit
from polykern.native import toolchain
from polykern.native.builder import I64, Value
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.tiling.team import Team, Tiling

FEW_PASSES = (*toolchain.CLEAN_UP, "instruction_combine")

_UNIT = VectorUnit(128, 64, "", mask_registers=True, is_simulated=True)
_MOST_ITEMS = 8
_WIDEST_NARROW = 2  # bytes
_LONGEST_REPEATED = 300  # instructions; a longer kernel does not wait for memory


def team(tiling: Tiling) -> Team:
    from polykern.compiler.tiling.threads import VectorThreads

    return VectorThreads(tiling)


def written(kind: type[Gpu], kernel: ir.Kernel, assumptions: Assumptions) -> Gpu:
    """A machine whose function is the whole kernel."""
    lanes = Lanes(kernel)
    whole = _whole(kernel, lanes)
    usual, usual_lanes, _ = whole or (kernel, lanes, ())
    even = _even_accesses(usual, usual_lanes)
    is_contiguous = {usual_lanes.step(access.args[0]) for access in even} == {1}
    # Several, so that accesses are 16 bytes wide: one element a thread cannot keep memory busy.
    items = min(_UNIT.bits // 8 // _widest(even), _MOST_ITEMS) if whole or is_contiguous else 1
    promised = promises(usual, usual_lanes, items if whole else 1, assumptions)
    machine = kind(kernel, Gang(items), lanes, promised, assumptions)
    _write_entry(machine, whole)
    return machine


def _whole(kernel: ir.Kernel, lanes: Lanes) -> Whole | None:
    """For narrow elements that are interleaved, or that have edges."""
    even = _even_accesses(kernel, lanes)
    if not (even and _widest(even) <= _WIDEST_NARROW and kernel.is_modest) or kernel.epilogue:
        return None
    whole = Whole.of(kernel, lanes)
    steps = {whole.lanes.step(access.args[0]) for access in _even_accesses(whole.kernel, whole.lanes)}
    is_close = steps and steps <= set(range(1, LONGEST_SHUFFLED_STEP + 1))
    return whole if is_close and (whole.edges or steps != {1}) else None


def optimized(text: str, llvm: Any, passes: Sequence[str] | int) -> Any:
    """First follow the hints to unroll, and drop those that are left: LLVM would print a warning for each."""
    if UNROLL_HINT in text:
        unrolled = toolchain.optimized(
            text, llvm, (*FEW_PASSES, "loop_rotate", "simplify_cfg", "loop_unroll")
        )
        text = str(unrolled).replace(UNROLL_HINT, "")
    return toolchain.optimized(text, llvm, passes)


def compiled(machine: Gpu, image: Callable[[], bytes], assembly: Callable[[], str]) -> Compiled:
    kernel, items = machine.kernel, machine.gang.lanes
    sites, notes = tuple(machine.sites), (f"work-items per thread: {items}",)
    return Compiled(
        kernel, image, assembly, sites, items, ir.cost(kernel.body) * items, machine.reserved_bytes, notes
    )


def _even_accesses(kernel: ir.Kernel, lanes: Lanes) -> list[ir.Value]:
    """Those that are evenly spaced, if a thread may run several work-items."""
    accesses = [value for value in ir.instructions(kernel.body) if value.op in ACCESSES]
    if has_loops(kernel.body) or kernel.local_size or ir.cost(kernel.body) > _LONGEST_REPEATED:
        return []
    if any(access.data.space == "private" for access in accesses):
        return []
    plain = (access for access in accesses if access.op in ("load", "store"))
    return [access for access in plain if lanes.varies(access.args[0]) and lanes.is_scalar(access.args[0])]


def _widest(accesses: list[ir.Value]) -> int:
    return int(max(access.data.type.bytes for access in accesses))


def _write_entry(machine: Gpu, whole: Whole | None) -> None:
    f, kernel, items = machine.function, machine.kernel, machine.gang.lanes
    Emitter(machine).block(kernel.prologue)
    with ExitStack() as nesting:
        for dimension in range(kernel.rank):
            machine.ids.append(f.resize(_enter(machine, dimension, nesting), I64, signed=False))
        if items == 1:
            Emitter(machine).block(kernel.body)
        else:
            ends = machine.word(Word.GLOBAL_SIZE + kernel.rank - 1), machine.ids[-1]
            vectors, left = Vectors(f, _UNIT, machine.gang), f.sub(*map(machine.as_index, ends))
            if whole:
                whole.write(machine, vectors, left)
            else:
                vectors.run_first(left)
                GangEmitter(machine, machine.lanes, vectors).block(kernel.body)
    f.start(machine.end)
    Emitter(machine).block(kernel.epilogue)
    f.ret()
    machine.finish()


def _enter(machine: Gpu, dimension: int, nesting: ExitStack) -> Value:
    """The id of this thread's first work-item along a dimension. What follows runs only if it has one.

    A thread with an epilogue goes on to the blocks that the grid lacks, so that few threads run it.
    """
    f, kernel = machine.function, machine.kernel
    axis = kernel.rank - 1 - dimension
    thread, size, block, blocks = (
        machine.as_index(machine.register(name, axis)) for name in get_args(Register)
    )
    block = f.add(block, machine.as_index(machine.word(Word.GROUP_ORIGIN + axis)))
    if kernel.local_size:
        machine.group_ids.append(f.resize(block, I64, signed=False))
        machine.local_ids.append(f.resize(thread, I64, signed=False))
        return f.add(f.mul(block, size), thread)
    items, limit = (
        machine.gang.lanes if axis == 0 else 1,
        machine.as_index(machine.word(Word.GLOBAL_SIZE + dimension)),
    )
    first = f.mul(f.add(f.mul(block, size), thread), items)
    if kernel.epilogue:
        return nesting.enter_context(f.for_range(first, limit, f.mul(f.mul(blocks, size), items)))
    nesting.enter_context(f.if_(f.compare("ult", first, limit)))
    return first
