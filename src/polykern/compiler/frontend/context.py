"""The state of reading one kernel: the IR so far, the calls in progress, and what was compiled in."""

from __future__ import annotations

import ast
import gc
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.dtypes import (
    scalar_type,
)
from polykern.compiler.frontend.source import FunctionNode, Source, is_fixed
from polykern.compiler.frontend.values import (
    Known,
    LargeInt,
    Operand,
    Tuple,
    View,
)
from polykern.compiler.ir.types import from_dtype
from polykern.compiler.plan import Site
from polykern.compiler.signature import Options, Signature, scalars_in
from polykern.compiler.trace import Watch
from polykern.errors import CompileError, Location
from polykern.spec import FaultKind

if TYPE_CHECKING:
    from polykern.compiler.frontend.merging import Join
    from polykern.compiler.printing import Template


class Frame:
    """One call being inlined. `parent` is the frame that defined it, if it is a closure."""

    def __init__(
        self,
        function: FunctionType,
        source: Source,
        node: FunctionNode,
        caller: Location | None,
        parent: Frame | None,
    ) -> None:
        self.function = function
        self.source = source
        self.node = node
        self.caller = caller
        self.parent = parent
        self.name = node.name if isinstance(node, ast.FunctionDef) else "<lambda>"
        self.is_library = is_fixed(function.__module__) and function.__module__.startswith(_LIBRARY)
        self.local_names: frozenset[str] = frozenset()
        self.variables: dict[str, Operand] = {}
        self.exits: dict[str, Join] = {}  # where "return", "break" and "continue" go
        self.weak_at_loop_entry: frozenset[str] = frozenset()


_LIBRARY = ("polykern.language", "polykern.compiler")


class Note(NamedTuple):
    """One thing that happened while the user's code was read. The python target follows these."""

    event: str
    frame: Frame
    node: ast.AST
    data: Any
    variables: dict[str, Operand]
    serial: int  # above those of the instructions built so far


class Deferred(NamedTuple):
    """How to compute a Python int again with its top bit, and in how many operations.

    It `is_wide` if it holds a product of two numbers that may well have 32 bits each.
    """

    again: Callable[[], LargeInt]
    size: int
    is_wide: bool


class Context:
    """`node` is the syntax being compiled, which errors and faults point at."""

    def __init__(
        self,
        signature: Signature,
        options: Options,
        call: Callable[[Context, Operand, Sequence[Operand]], Operand],
    ) -> None:
        self.signature = signature
        self.options = options
        self.float_type = from_dtype(options.float_type) or ir.F64
        self.builder = ir.Builder()
        self.frames: list[Frame] = []
        self.joins: list[Join] = []
        self.node: ast.AST = ast.Pass()
        self.watches: dict[tuple[int, str], Watch] = {}
        self.locations: dict[ir.Value, Location] = {}  # of accesses, group operations and float64 values
        self.loops_begun = 0
        self.after_loops: dict[int, list[Callable[[], None]]] = {}  # tests, by the number of each open loop
        self.counters: set[ir.Value] = set()  # the variables of loops over ranges
        self.python_floats: set[ir.Value] = set()  # the words behind which the host puts their roundings
        self.statements_read = 0
        self.iterators: dict[int, tuple[Operand, int]] = {}  # by id, with the depth at which it is usable
        self.uses_groups = False
        self.breakpoint: Location | None = None
        self.journal: list[Note] | None = None
        # Set while the python target reads one operation: CPython then runs the user's functions, and prints.
        self.delegate: Callable[[Frame], Operand] | None = None
        self.printer: Callable[[Operand], None] | None = None
        self.addresses: dict[ir.Buffer, ir.Value] = {}  # of the buffers that no words describe then
        self.prints: list[Template] = []
        self.output: ir.Buffer | None = None  # where `print` writes
        self.terms: dict[int, tuple[Operand, Operand, Operand]] = {}  # by the id of each sum or product
        self.as_large: dict[ir.Value, Deferred] = {}  # see `large_integers.defer`
        # So many low bits of each int equal those of another, which cannot fault.
        self.low_bits: dict[ir.Value, tuple[ir.Value, int]] = {}
        self._aliases: dict[tuple[ir.Buffer, ir.Type], ir.Buffer] = {}
        self.tables: dict[int, tuple[object, View]] = {}  # by the id of each compiled-in array
        self._call = call

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def loop_depth(self) -> int:
        return len(self.after_loops)

    @property
    def fusable(self) -> bool | None:
        """The `data` of a float addition or product here. The library's own code rounds as it is written."""
        return None if self.options.strict or self.frame.is_library else True

    @property
    def approximate(self) -> bool | None:
        """The `data` of a float division or square root here."""
        return True if self.options.fastmath and not self.frame.is_library else None

    def buffer_as(self, buffer: ir.Buffer, type: ir.Type) -> ir.Buffer:
        """The memory of an argument, as elements of any type."""
        if type is not buffer.type and (buffer, type) not in self._aliases:
            self._aliases[buffer, type] = ir.Buffer(buffer.name, type, buffer.words)
        return self._aliases.get((buffer, type), buffer)

    def call(self, function: Callable[..., Any], *arguments: Operand) -> Operand:
        """Inline a function that is written in the kernel language."""
        return self._call(self, Known(function), arguments)

    def call_operand(self, function: Operand, *arguments: Operand) -> Operand:
        return self._call(self, function, arguments)

    def note(self, event: str, data: object = None) -> None:
        """Add to the journal, if one is kept."""
        if self.journal is not None and not (frame := self.frame).is_library:
            self.journal.append(Note(event, frame, self.node, data, dict(frame.variables), ir.Scope().serial))

    # Errors and faults

    def location(self) -> Location:
        frame = self.frame
        if frame.is_library and frame.caller:
            return frame.caller
        return frame.source.locate(self.node, frame.name, frame.caller)

    def fail(self, message: str) -> NoReturn:
        raise CompileError(message, self.location() if self.frames else None)

    def located(self, op: str, type: ir.Type, args: Sequence[ir.Value], data: object = None) -> ir.Value:
        """Build an instruction whose line an error may have to name."""
        value = self.builder.emit(op, type, tuple(args), data)
        self.locations.setdefault(value, self.location())
        return value

    def site(self, kind: FaultKind, *message: str | ir.Value) -> tuple[Site, tuple[ir.Value, ...]]:
        """A fault here, and the integers that its message shows."""
        pieces, values = [""], []
        for part in message:
            if isinstance(part, str) or part.op == "constant":
                pieces[-1] += part if isinstance(part, str) else str(part.data)
            else:
                pieces.append("")
                values.append(part)
        unsigned = tuple(n for n, value in enumerate(values) if value.type is ir.U64)
        return Site(kind, tuple(pieces), self.location(), unsigned), tuple(values)

    def check(self, condition: ir.Value, kind: FaultKind, *message: str | ir.Value) -> None:
        """Fault unless the condition holds."""
        if condition is not ir.TRUE:
            site, values = self.site(kind, *message)
            self.builder.emit("check", ir.VOID, (condition, *values), site)

    def checked(self, value: ir.Value, fits: ir.Value, *message: str | ir.Value) -> ir.Value:
        """A value whose use raises OverflowError unless it `fits`."""
        site, values = self.site(FaultKind.OVERFLOW, *message)
        return self.builder.emit("checked", value.type, (value, fits, *values), site)

    # Objects from outside the kernel

    def watch(self, holder: object, name: str, value: object) -> None:
        if not (self.frames and self.frame.is_library):
            self.watches[id(holder), name] = Watch(holder, name, value)

    def class_attribute(self, cls: type, name: str) -> object:
        """What a class or its bases define under a name, unbound; None if nothing."""
        for base in cls.__mro__:
            if name in vars(base):
                if base.__module__ != "builtins":
                    (namespace,) = gc.get_referents(vars(base))  # the dict behind the proxy
                    self.watch(namespace, name, vars(base)[name])
                return vars(base)[name]
        return None

    def own_method(self, operand: Operand, name: str, *arguments: Operand) -> Operand | None:
        """The result of a NamedTuple's special method, if its class defines one in Python."""
        method = self.class_attribute(operand.cls, name) if isinstance(operand, Tuple) else None
        return self.call(method, operand, *arguments) if isinstance(method, FunctionType) else None

    def type_of(self, dtype: np.dtype[Any], what: str = "") -> ir.Type:
        subject = f"{what} has the type {dtype}, which" if what else f"the type {dtype}"
        return scalar_type(dtype) or self.fail(
            f"{subject} is not supported in kernels: use bool, an integer, float16, bfloat16, float32, "
            "float64, complex64 or complex128"
        )

    def element_dtype(self, dtype: np.dtype[Any], what: str = "") -> np.dtype[Any]:
        """A dtype that an array may have: a number's, or a record of them."""
        if not (dtype.names and dtype.itemsize):
            return self.type_of(dtype, what).dtype
        for scalar, _ in scalars_in(dtype):
            self.type_of(scalar, f"a field of {what or dtype}")
        return dtype
