"""The CPU target: an object file whose entry runs a range of gangs. `Plan` describes its interface."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.operations import OPERATIONS
from polykern.compiler.plan import Target
from polykern.compiler.targets.gang_width import choose_gang, is_scattered
from polykern.compiler.targets.interface import ENTRY, Compiled
from polykern.compiler.targets.llvm.gang import GangEmitter
from polykern.compiler.targets.llvm.machine import Machine
from polykern.compiler.targets.llvm.scalar import Emitter
from polykern.compiler.targets.llvm.vectors import Gang, Vectors, VectorUnit
from polykern.native import toolchain
from polykern.native.builder import I32, I64, PTR, Function, Module, Type, Value
from polykern.spec import ImageFormat, Word

FORMAT = ImageFormat.CPU_OBJECT
RUNS_GANGS = True

_POLL_INTERVAL = 1 << 16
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
    machine = _Cpu(kernel, entry)
    _write_entry(machine, gang, lanes, unit)
    llvm = toolchain.machine(target.triple, target.processor, target.features)
    optimized = toolchain.optimized(module, llvm, _PASSES)
    values = list(ir.instructions(kernel.body))
    scattered = sum(gang.lanes > 1 and v.op in ("load", "store") and is_scattered(v, lanes) for v in values)
    cost = sum(OPERATIONS[value.op].cost for value in values) * gang.pieces + scattered * gang.lanes
    notes = (f"work-items at once: {gang.lanes}", f"gathers and scatters: {scattered}")
    return Compiled(
        kernel,
        lambda: llvm.emit_object(optimized),
        lambda: llvm.emit_assembly(optimized),
        tuple(machine.sites),
        gang.lanes,
        cost + 4,
        notes,
    )


def _read_word(f: Function, index: int, type: Type = I64) -> Value:
    """The words never change, so LLVM may read one again instead of keeping it in a register."""
    return f.load(type, f.offset(f.parameters[0], int(index), I64), extra=", !invariant.load !{}")


def _gangs_per_row(f: Function, kernel: ir.Kernel, gang: Gang) -> Value:
    last = _read_word(f, Word.GLOBAL_SIZE + kernel.rank - 1)
    return f.binary("udiv", f.add(last, gang.lanes - 1), gang.lanes)


def _write_unit_count(module: Module, kernel: ir.Kernel, gang: Gang) -> None:
    f = module.function(f"{ENTRY}_units", I64, [PTR])
    count = _gangs_per_row(f, kernel, gang)
    for dimension in range(kernel.rank - 1):
        count = f.mul(count, _read_word(f, Word.GLOBAL_SIZE + dimension))
    f.ret(count)


def _write_entry(machine: _Cpu, gang: Gang, lanes: Lanes, unit: VectorUnit) -> None:
    """The units are gangs, row after row. Each row's run of them is one tight loop."""
    f, kernel = machine.function, machine.kernel
    _, begin, end, _ = f.parameters
    per_row, width = _gangs_per_row(f, kernel, gang), machine.word(Word.GLOBAL_SIZE + kernel.rank - 1)

    def run_row(outer_ids: list[Value], start: Value, stop: Value) -> None:
        with f.for_range(f.mul(start, gang.lanes), f.mul(stop, gang.lanes), gang.lanes) as first:
            machine.ids = [*outer_ids, first]
            if gang.lanes == 1:
                Emitter(machine).block(kernel.body)
            else:
                vectors = Vectors(f, unit, gang)
                vectors.run_first(f.sub(width, first))
                GangEmitter(machine, lanes, vectors).block(kernel.body)

    if kernel.rank == 1:
        run_row([], begin, end)
    else:
        rows_end = f.binary("udiv", f.add(end, f.sub(per_row, 1)), per_row)
        with f.for_range(f.binary("udiv", begin, per_row), rows_end) as row:
            before = f.mul(row, per_row)
            height = machine.word(Word.GLOBAL_SIZE + 1)
            ids = [row] if kernel.rank == 2 else [f.binary(op, row, height) for op in ("udiv", "urem")]
            run_row(
                ids,
                f.intrinsic("smax", f.sub(begin, before), 0),
                f.intrinsic("smin", f.sub(end, before), per_row),
            )
    f.ret(0)
    machine.finish()


class _Cpu(Machine):
    def __init__(self, kernel: ir.Kernel, function: Function) -> None:
        super().__init__(kernel, function)
        self._fuel = function.variable(I32, _POLL_INTERVAL)
        # Read at the entry, where each is outside every loop; LLVM drops those that go unused.
        self._words = [_read_word(function, index) for index in range(kernel.words)]
        self._addresses = [_read_word(function, index, PTR) for index in range(kernel.words)]

    def word(self, index: int) -> Value:
        return self._words[index]

    def address(self, index: int) -> Value:
        return self._addresses[index]

    def stop(self) -> None:
        self.function.ret(1)

    def publish(self, value: Value, address: Value) -> None:
        self.function.store(value, address, ordering="release")

    def before_trips(self) -> None:
        """Now and then, ask whether to stop: for Ctrl-C, or for another thread's fault."""
        f = self.function
        with f.if_(f.compare("sle", self._fuel.get(), 0), likely=False):
            self._fuel.set(_POLL_INTERVAL)
            context = f.parameters[3]
            with f.if_(f.compare("ne", f.call(f.load(PTR, context), I32, context), 0)):
                self.stop()

    def after_trip(self) -> Value:
        fuel = self.function.sub(self._fuel.get(), 1)
        self._fuel.set(fuel)
        return self.function.compare("sgt", fuel, 0)
