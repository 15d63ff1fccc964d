"""Arrays that stream through a CPU: inputs that are asked for early, and outputs that bypass the cache.

The cache then need not read each line before it is overwritten. That pays only for an array that is larger
than the cache, and is written line after whole line: a plain store to a line that has just bypassed the cache
waits for it to come back from memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

from polykern.compiler import ir
from polykern.compiler.ir.folding import evaluate
from polykern.compiler.ir.idioms import without_constants
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.plan import Target
from polykern.compiler.targets.llvm.gang_memory import STREAMING_ALIGNMENT
from polykern.compiler.targets.llvm.machine import Machine
from polykern.native.builder import I64, VOID, Value, constant
from polykern.spec import Word

_LEAD = 2048  # bytes
_LEAST_READ_BYTES, _LEAST_BYTES = 8 << 20, 24 << 20
_MOST_STREAMS = 2  # through one array. Those behind them are a stencil's, and find their lines in the cache.
_LARGE, _SOME_ID = 1 << 20, 10
_GUESSED = ("add", "sub", "mul", "min", "max", "modulo", "cast")
_LEAST_ROW_BYTES, _LEAST_RAGGED_ROW_BYTES = 1 << 10, 16 << 10  # The ends of a row may go through the cache.


def leaders(kernel: ir.Kernel) -> list[ir.Value]:
    """Of the loads whose places follow from the ids and differ by more than a constant, the foremost."""
    loaded: set[ir.Value] = set()
    first: dict[object, ir.Value] = {}
    builder = ir.Builder()
    for value in ir.instructions(kernel.body):
        is_loaded = any(arg in loaded or arg.op == "merge" for arg in value.args)
        if value.op == "load" and value.data.words and not is_loaded:
            first.setdefault((value.data, without_constants(builder, value.args[0])[0]), value)
        if is_loaded or value.op == "load":
            loaded.add(value)
    streams: dict[ir.Buffer, list[ir.Value]] = {}
    for load in sorted(first.values(), key=lambda load: -_guess(load.args[0])):
        streams.setdefault(load.data, []).append(load)
    return [load for own in streams.values() for load in own[:_MOST_STREAMS]]


def _guess(value: ir.Value, depth: int = 8) -> int:
    """An offset inside some large launch. Earlier words, and so outer strides, are taken to be larger."""
    if value.op == "constant":
        return int(value.data)
    if value.op == "word":
        return int(_LARGE // (value.data.number + 1))
    if not (depth and value.op in _GUESSED and value.args[0].type.is_integer):
        return _SOME_ID
    args = tuple(ir.constant(ir.I64, _guess(arg, depth - 1)) for arg in value.args)
    return int(evaluate(value.op, ir.I64, args) or 0)


def lead(machine: Machine, loads: Sequence[ir.Value]) -> Value:
    """How many bytes ahead to ask for. Small arrays are in some core's cache already."""
    f, arrays = machine.function, dict.fromkeys(load.data.words for load in loads)
    sizes = (f.sub(machine.word(words.high), machine.word(words.low)) for words in arrays)
    is_large = f.compare("sge", reduce(f.add, sizes, constant(I64, 0)), _LEAST_READ_BYTES)
    return f.select(is_large, constant(I64, _LEAD), 0)


def streamed(
    kernel: ir.Kernel, target: Target, interleaved: Mapping[ir.Value, Sequence[ir.Value]]
) -> list[ir.Buffer]:
    """The arguments that nothing touches but one store of every work-item."""
    if not target.processor.startswith("znver") or kernel.block or kernel.is_team:
        return []
    if any(value.op == "fence" for value in ir.instructions(kernel.body)):
        return []
    accesses = (v for v in ir.instructions(kernel.body) if v.op in ACCESSES and v.data.words)
    uses = Counter(access.data for access in accesses if interleaved.get(access, [access])[0] is access)
    stores = (value.data for value in _unconditional(kernel.body) if value.op == "store")
    return [buffer for buffer in dict.fromkeys(stores) if uses[buffer] == 1]


def _unconditional(block: ir.Block) -> Iterator[ir.Value]:
    for statement in block:
        if isinstance(statement, ir.Value):
            yield statement
        elif isinstance(statement, ir.If) and statement.condition.op == "each_item":
            yield from _unconditional(statement.then)


def start(machine: Machine, buffers: Sequence[ir.Buffer]) -> None:
    """Decide for this launch. Every address has some bit set, so all bits mean never."""
    f = machine.function
    row = machine.word(Word.GLOBAL_SIZE + machine.kernel.dimensions[-1])
    read = dict.fromkeys(v.data.words for v in ir.instructions(machine.kernel.body) if v.op == "load")
    for buffer in buffers:
        assert buffer.words
        low, high = machine.word(buffer.words.low), machine.word(buffer.words.high)
        strides = map(machine.word, buffer.words.strides[: len(machine.kernel.dimensions) - 1])
        is_ragged = f.compare("ne", f.and_(reduce(f.or_, strides, row), _aligned_items(buffer) - 1), 0)
        least = f.select(is_ragged, constant(I64, _LEAST_RAGGED_ROW_BYTES), _LEAST_ROW_BYTES)
        tests = [
            f.compare("sge", f.sub(high, low), _LEAST_BYTES),
            f.compare("sge", f.mul(row, buffer.type.bytes), least),
        ]
        for other in filter(None, read):  # What is updated in place is in the cache already.
            ends = (machine.word(other.high), low), (high, machine.word(other.low))
            tests.append(f.or_(*(f.compare("ule", end, start) for end, start in ends)))
        machine.bypasses[buffer] = f.select(reduce(f.and_, tests), constant(I64, STREAMING_ALIGNMENT - 1), -1)


def aligned(machine: Machine, end: Value) -> Value:
    """Where whole gangs must end, so that one which steps back bypasses the cache like those under it."""
    f = machine.function
    for buffer, bits in machine.bypasses.items():
        end = f.and_(end, f.select(f.compare("ne", bits, -1), constant(I64, -_aligned_items(buffer)), -1))
    return end


def _aligned_items(buffer: ir.Buffer) -> int:
    return STREAMING_ALIGNMENT // buffer.type.bytes


def finish(machine: Machine) -> None:
    """Other threads see such stores only behind a fence."""
    f = machine.function
    if machine.bypasses:
        with f.if_(f.compare("ne", reduce(f.and_, machine.bypasses.values()), -1), likely=False):
            f.call("llvm.x86.sse.sfence", VOID)
