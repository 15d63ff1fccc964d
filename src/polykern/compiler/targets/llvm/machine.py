"""What the emitters need from a target: the launch's words, memory, and how to report a fault."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import Counted
from polykern.compiler.ir.idioms import known_factor
from polykern.compiler.ir.nodes import ALIGNMENT
from polykern.compiler.plan import FoldedSite, Site
from polykern.compiler.targets.llvm.atomics import neutral
from polykern.compiler.targets.llvm.operations import type_of
from polykern.compiler.targets.llvm.vectors import Gang
from polykern.native.builder import FALSE, I8, I32, I64, Function, Type, Value, Variable, constant, integer
from polykern.spec import Record, Word

if TYPE_CHECKING:
    from polykern.compiler.targets.llvm.scalar import Emitter


class Machine(ABC):
    """One kernel function being written. The ids are the running work-item's, or its gang's first, in the
    order of `Kernel.dimensions`."""

    memory_space = 0
    owns_local_memory = False  # no other thread uses it, and a gang may stray by its own length around it

    def __init__(self, kernel: ir.Kernel, function: Function, gang: Gang) -> None:
        self.kernel = kernel
        self.function = function
        self.gang = gang
        self.ids: list[Value] = []
        self.group_ids: list[Value] = []
        self.local_ids: list[Value] = []
        self.slot = constant(I64, 0)  # the number of the work-item among those whose private arrays are kept
        self.sites: dict[Site, int] = {}
        self.reserved_bytes = 0
        self.retry = ""  # the block for a check that is marked `RETRY`
        self.bypasses: dict[ir.Buffer, Value] = {}  # see `Addresses.bypass`
        self._bases: dict[ir.Buffer, Value] = {}
        self._fault_block = function.block()
        self._report: list[Variable] = []
        self.totals: dict[ir.Buffer, list[Variable]] = {}
        for value in ir.instructions([*kernel.body, *kernel.epilogue]):
            if value.op == "total":
                nothing = neutral(value.data[1], value.type, gang.width if gang.lanes > 1 else 0)
                self.totals[value.data[0]] = [
                    function.variable(nothing.type, nothing) for _ in range(gang.pieces)
                ]

    @abstractmethod
    def word(self, index: int) -> Value:
        """A word of the launch, as an i64."""

    @abstractmethod
    def address(self, index: int) -> Value:
        """A word of the launch that is an address."""

    @abstractmethod
    def stop(self) -> None:
        """Leave the function after a fault."""

    @abstractmethod
    def publish(self, value: Value, address: Value) -> None:
        """Store a word that the host sees only after the stores before it."""

    @abstractmethod
    def memory(self, buffer: ir.Buffer) -> Value:
        """The address of a local or private buffer. A gang's private elements are interleaved."""

    @abstractmethod
    def atomic(self, access: ir.Value, address: Value, operands: Sequence[Value]) -> Value:
        """One work-item's atomic operation."""

    @abstractmethod
    def special(self, value: ir.Value, args: Sequence[Value]) -> Value | None:
        """A fence, barrier, shuffle or thread's number; or arithmetic that the machine does its own way."""

    def reserve(self, size: int) -> int:
        """The offset of so many more bytes of the memory that the plan asks for."""
        start = self.reserved_bytes
        self.reserved_bytes += size + -size % (64 if self.owns_local_memory else 16)
        return start

    def repeats(self, words: Sequence[Value]) -> Value:
        """Whether this place is known to have had the same i64s when this thread last came by."""
        return FALSE

    def read_ahead(self, access: ir.Value, first: Value, step: int, lanes: int) -> None:  # noqa: B027
        """Runs before a gang accesses evenly spaced elements of an argument."""

    def before_trips(self) -> None:  # noqa: B027
        """Runs before a loop, and again whenever `after_trip` breaks it off."""

    def runs_unbroken(self, loop: ir.Loop) -> Counted | None:
        """A loop that needs no `after_trip`, since it can `spend` its trips beforehand."""
        return None

    def spend(self, trips: Value) -> None:  # noqa: B027
        """Count work as so many trips."""

    def after_trip(self, trips: int = 1) -> Value | None:
        """Whether a loop may go straight on to its next trip; None if it always may."""
        return None

    def loop_notes(self, loop: ir.Loop) -> str:
        """The metadata of a loop's last branch."""
        return ""

    def alignment(self, access: ir.Value) -> int:
        """0 for no more than the element's own. It is stated, since LLVM may simplify away what shows it
        before it joins neighbours."""
        if access.data not in self.kernel.aligned:
            return 0
        return int(min(known_factor(access.args[0]) * access.data.type.bytes, ALIGNMENT))

    def along_row(self, access: ir.Value, emitter: Emitter) -> Value | None:
        """The address of an access, less its constant part, if the machine has its own way to write that."""
        return None

    def access_notes(self, buffer: ir.Buffer, *, is_load: bool) -> str:
        """The metadata of an access."""
        return ""

    def leaf(self, value: ir.Value) -> Value:
        f, type = self.function, type_of(value.type)
        if value.op == "constant":
            return constant(type, value.data)
        if ids := {"global_id": self.ids, "group_id": self.group_ids, "local_id": self.local_ids}.get(
            value.op
        ):
            return ids[self.kernel.dimensions.index(value.data.number)]
        if value.op == "thread" and (number := self.special(value, ())):
            return number
        return f.cast(
            "bitcast", f.resize(self.word(value.data.number), integer(type.bits), signed=False), type
        )

    def base(self, buffer: ir.Buffer) -> Value:
        """The address of a buffer's first element."""
        if buffer.words:
            return self.address(buffer.words.address)
        if buffer.space != "table":
            return self.memory(buffer)
        if buffer not in self._bases:
            name = f"table{len(self._bases)}"
            self._bases[buffer] = self.function.module.data(
                name, buffer.content or b"\0", space=self.memory_space
            )
        return self._bases[buffer]

    def fault(self, site: Site, ids: Sequence[Value], values: Sequence[Value]) -> None:
        """End the current block with a fault. The ids and values are i64."""
        f, ids = self.function, self.group_ids if self.kernel.is_team else ids
        if isinstance(site, FoldedSite):
            ids = [*ids, constant(I64, site.last_id)]
        words = [constant(I64, self.sites.setdefault(site, len(self.sites)) + 1), *ids, *values]
        self._report += (f.variable(I64) for _ in words[len(self._report) :])
        for variable, word in zip(self._report, words, strict=False):
            variable.set(word)
        f.jump(self._fault_block)

    def finish(self) -> None:
        """Write the one block that all faults share. The first work-item to get there fills the record."""
        f = self.function
        if not self._report:
            return
        f.start(self._fault_block)
        site, *rest = (variable.get() for variable in self._report)
        places = [
            *(
                Record.WORK_ITEM + d
                for d in dict.fromkeys([*self.kernel.dimensions, *range(self.kernel.rank)])
            ),
            *range(Record.VALUES, Record.LENGTH),
        ]
        earlier = f.atomic("xchg", self.address(Word.FAULT_CLAIM), constant(I32, 1), "monotonic")
        with f.if_(f.compare("eq", earlier, 0)):
            record = self.address(Word.FAULT_RECORD)
            for place, word in zip([Record.TAG, *places], [self.word(Word.TAG), *rest], strict=False):
                f.store(word, f.offset(record, int(place), I64))
            self.publish(site, f.offset(record, int(Record.SITE), I64))
        self.stop()


def stored_type(type: ir.Type) -> Type:
    """An element as it lies in memory."""
    return I8 if type is ir.BOOL else type_of(type)
