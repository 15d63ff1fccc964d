"""The interface of a portable image's entry: only the words that the code uses, as parameters."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import unaliased_buffers
from polykern.compiler.guards import Assumptions, Condition, all_of, is_address, is_multiple
from polykern.compiler.ir.nodes import operands_of
from polykern.compiler.ir.operations import ACCESSES, ATOMICS, WRITES
from polykern.compiler.plan import Passed
from polykern.spec import OPAQUE_OFFSET_BITS, Passing, Word

ENTRY = "polykern"


class Entry:
    """A kernel that has been through the last passes, and what an emitter must declare for it."""

    def __init__(self, kernel: ir.Kernel, assumptions: Assumptions, vector_width: int | None) -> None:
        self.kernel = kernel
        self.vector_width = vector_width  # None for a GPU
        values = list(ir.instructions(kernel.body))
        accesses = [value for value in values if value.op in ACCESSES]
        self.operations = {value.op for value in values}
        self.buffers: list[ir.Buffer] = list(dict.fromkeys(access.data for access in accesses))
        operands = (operand for statement in ir.walk(kernel.body) for operand in operands_of(statement))
        self.leaves = list(dict.fromkeys(v for v in operands if not v.serial and v.op != "constant"))

        own = [v for v in values if v.op not in ACCESSES or not is_for_faults(v.data)]
        alone = unaliased_buffers([v for v in own if not (v.op == "fence" and v.data)], assumptions)
        self.unaliased = {buffer.words.address for buffer in alone if buffer.words}
        self.written = {a.data.words.address for a in accesses if a.op in WRITES | ATOMICS and a.data.words}

        self.table = bytearray()
        self.table_offsets: dict[ir.Buffer, int] = {}
        for buffer in self.buffers:
            if buffer.space == "table":
                self.table_offsets[buffer] = len(self.table)
                self.table += buffer.content + bytes(16 - len(buffer.content) % 16)

        addresses = sorted({buffer.words.address for buffer in self.buffers if buffer.words})
        numbers = sorted({leaf.data.number for leaf in self.leaves if leaf.op == "word"})
        # Each parameter costs a launch, and the fault's two words are not known to a guard.
        arrays = [word for word in addresses if word >= Word.ARGUMENTS]
        are_whole = any(assumptions.wish(all_of(map(test, arrays))) for test in (is_address, _starts_buffer))
        self.with_offset = set(addresses) - set(arrays if are_whole else ())
        kinds = {False: (Passing.POINTER,), True: (Passing.POINTER, Passing.OFFSET)}
        passed = [(passing, word) for word in addresses for passing in kinds[word in self.with_offset]]
        passed += [(Passing.INTEGER, word) for word in numbers] + [(Passing.TABLE, 0)] * bool(self.table)
        self.parameters = tuple(Passed(passing, int(word), 8, 8) for passing, word in passed)

    def axis(self, leaf: ir.Value) -> int:
        """The launch's last dimension is x."""
        return int(self.kernel.rank - 1 - leaf.data.number)

    @staticmethod
    def length(buffer: ir.Buffer) -> int:
        """Of a local or private array: whole 32-bit words, which is what narrow atomics work on."""
        return max(buffer.bytes + -buffer.bytes % 4, 4, buffer.type.bytes) // buffer.type.bytes

    @property
    def group_shape(self) -> tuple[int, ...]:
        """As x, y and z; empty if any will do."""
        shape = self.kernel.local_size
        return (*reversed(shape), 1, 1)[:3] if shape else ()


def _starts_buffer(word: int) -> Condition:
    return is_multiple([(1, (word,))], 1 << OPAQUE_OFFSET_BITS)


def is_for_faults(buffer: ir.Buffer) -> bool:
    return buffer.words is not None and buffer.words.address in (Word.FAULT_CLAIM, Word.FAULT_RECORD)
