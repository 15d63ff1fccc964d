"""The CPU target: an object file whose entry runs a range of gangs or groups. `Plan` has its interface."""

from __future__ import annotations

import math
from functools import reduce

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS
from polykern.compiler.plan import Target
from polykern.compiler.targets.cpu_groups import GroupEmitter
from polykern.compiler.targets.cpu_machine import Cpu, read_word
from polykern.compiler.targets.gang_width import choose_gang, is_scattered
from polykern.compiler.targets.interface import ENTRY, Compiled
from polykern.compiler.targets.llvm.gang import GangEmitter
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang, Vectors, VectorUnit
from polykern.native import toolchain
from polykern.native.builder import I32, I64, PTR, Function, Module, Value
from polykern.spec import ImageFormat, Word

FORMAT = ImageFormat.CPU_OBJECT
RUNS_GANGS = True

# The IR arrives optimized, and LLVM's instruction combiner would undo the form of its masks.
_PASSES = ("sroa", "simplify_cfg", "aggressive_dce")


def vector_unit(target: Target) -> VectorUnit:
    features = set(target.features.split(","))
    if {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"} <= features:
        return VectorUnit(512, 32, mask_registers=True)
    if "+avx2" in features:
        return VectorUnit(256, 16, masked_words=True, converts_64_bits=False)
    is_x86 = target.triple.startswith("x86")
    return VectorUnit(128, 16 if is_x86 else 32, converts_64_bits=not is_x86)


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    unit, lanes, module = vector_unit(target), Lanes(kernel), Module()
    gang = choose_gang(kernel, lanes, unit)
    _write_unit_count(module, kernel, gang)
    entry = module.function(
        ENTRY, I32, [PTR, I64, I64, PTR], parameter_attributes=["noalias readonly", "", "", ""]
    )
    machine = Cpu(kernel, entry, gang, unit)
    _Entry(machine, lanes, unit).write()
    llvm = toolchain.machine(target.triple, target.processor, target.features)
    optimized = toolchain.optimized(module, llvm, _PASSES)
    values = list(ir.instructions(kernel.body))
    scattered = sum(gang.lanes > 1 and v.op in ACCESSES and is_scattered(v, lanes) for v in values)
    cost = sum(OPERATIONS[value.op].cost for value in values) * gang.pieces + scattered * gang.lanes + 4
    items = math.prod(_unit_shape(kernel, gang))
    return Compiled(
        kernel,
        lambda: llvm.emit_object(optimized),
        lambda: llvm.emit_assembly(optimized),
        tuple(machine.sites),
        items,
        cost * -(-items // gang.lanes),
        machine.scratch_bytes,
        (f"work-items at once: {gang.lanes}", f"gathers and scatters: {scattered}"),
    )


def _unit_shape(kernel: ir.Kernel, gang: Gang) -> tuple[int, ...]:
    return kernel.local_size or (*[1] * (kernel.rank - 1), gang.lanes)


def _unit_counts(f: Function, kernel: ir.Kernel, gang: Gang) -> list[Value]:
    """How many units the launch has along each dimension."""
    sizes = (read_word(f, Word.GLOBAL_SIZE + dimension) for dimension in range(kernel.rank))
    return [
        f.binary("udiv", f.add(size, n - 1), n)
        for size, n in zip(sizes, _unit_shape(kernel, gang), strict=True)
    ]


def _write_unit_count(module: Module, kernel: ir.Kernel, gang: Gang) -> None:
    f = module.function(f"{ENTRY}_units", I64, [PTR])
    f.ret(reduce(f.mul, _unit_counts(f, kernel, gang)))


class _Entry:
    """The units lie row after row. Each row's run of them is one tight loop."""

    def __init__(self, machine: Cpu, lanes: Lanes, unit: VectorUnit) -> None:
        self._machine = machine
        self._lanes = lanes
        self._unit = unit

    def write(self) -> None:
        machine = self._machine
        f, kernel = machine.function, machine.kernel
        _, begin, end, _ = f.parameters
        *outer, per_row = _unit_counts(f, kernel, machine.gang)
        Emitter(machine).block(kernel.prologue)
        if not outer:
            self._run_row([], begin, end)
        else:
            rows_end = f.binary("udiv", f.add(end, f.sub(per_row, 1)), per_row)
            with f.for_range(f.binary("udiv", begin, per_row), rows_end) as row:
                before = f.mul(row, per_row)
                place = [f.binary(op, row, outer[1]) for op in ("udiv", "urem")] if outer[1:] else [row]
                start, stop = f.sub(begin, before), f.sub(end, before)
                self._run_row(place, f.intrinsic("smax", start, 0), f.intrinsic("smin", stop, per_row))
        Emitter(machine).block(kernel.epilogue)
        f.ret(0)
        machine.finish()

    def _run_row(self, outer: list[Value], start: Value, stop: Value) -> None:
        machine = self._machine
        f, kernel, lanes = machine.function, machine.kernel, machine.gang.lanes
        if kernel.local_size:
            with f.for_range(start, stop) as group:
                machine.group_ids = [*outer, group]
                GroupEmitter(machine, lanes, self._run_gang).block(kernel.body)
            return
        with f.for_range(f.mul(start, lanes), f.mul(stop, lanes), lanes) as first:
            machine.ids = [*outer, first]
            self._run_gang(kernel.body, f.sub(machine.word(Word.GLOBAL_SIZE + len(outer)), first), {})

    def _run_gang(self, block: ir.Block, count: Value | None, known: dict[ir.Value, Value]) -> None:
        machine = self._machine
        emitter = Emitter(machine)
        if machine.gang.lanes > 1:
            vectors = Vectors(machine.function, self._unit, machine.gang)
            vectors.run_first(count)
            emitter = GangEmitter(machine, self._lanes, vectors)
        emitter.values |= known
        emitter.block(block)
