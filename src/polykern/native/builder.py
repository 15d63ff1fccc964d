"""A small typed builder of LLVM IR text.

`llvmlite.ir` has no vector addressing or splat constants, and takes longer to build a kernel than LLVM
takes to compile it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeAlias


class Type(NamedTuple):
    """An LLVM type. `lanes` is 0 for a scalar; `suffix` names the type in an intrinsic's name."""

    text: str
    bits: int
    suffix: str
    lanes: int = 0
    scalar: Type | None = None

    @property
    def element(self) -> Type:
        return self.scalar or self

    @property
    def is_float(self) -> bool:
        return self.element.suffix[0] == "f"

    def of(self, element: Type) -> Type:
        """The type with as many lanes as this one, and another element."""
        return vector(element, self.lanes)


@cache
def integer(bits: int) -> Type:
    return Type(f"i{bits}", bits, f"i{bits}")


@cache
def pointer(space: int = 0) -> Type:
    return Type(f"ptr addrspace({space})" if space else "ptr", 64, f"p{space}")


@cache
def vector(element: Type, lanes: int) -> Type:
    """A vector type; with no lanes, the element itself."""
    if not lanes:
        return element
    return Type(f"<{lanes} x {element.text}>", element.bits, f"v{lanes}{element.suffix}", lanes, element)


VOID = Type("void", 0, "void")
I1, I8, I16, I32, I64 = map(integer, (1, 8, 16, 32, 64))
F16, F32, F64 = Type("half", 16, "f16"), Type("float", 32, "f32"), Type("double", 64, "f64")
BF16 = Type("bfloat", 16, "bf16")
PTR = pointer()


class Value(NamedTuple):
    """An LLVM value: a register, a global or a constant. `str` gives it with its type."""

    type: Type
    ref: str

    def __str__(self) -> str:
        return f"{self.type.text} {self.ref}"


Operand: TypeAlias = Value | int | float
"""A value, or a Python number that takes the type of the value beside it."""


def constant(type: Type, number: int | float) -> Value:
    """A constant, the same in every lane."""
    element = type.element
    if element.is_float:
        text = f"0x{struct.pack('>d', number).hex()}"
    elif element.suffix[0] == "p":
        text = f"inttoptr (i64 {number} to {element.text})" if number else "null"
    else:
        half = 1 << (element.bits - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return Value(type, f"splat ({element.text} {text})" if type.lanes else text)


TRUE, FALSE = constant(I1, 1), constant(I1, 0)


def constants(element: Type, numbers: Sequence[int]) -> Value:
    """A constant vector."""
    lanes = ", ".join(str(constant(element, number)) for number in numbers)
    return Value(vector(element, len(numbers)), f"<{lanes}>")


def aligned(address: Value, element: Type) -> Value:
    """An address as the argument of a masked intrinsic, which otherwise takes it for misaligned."""
    return Value(address.type, f"align {element.bits // 8} {address.ref}")


def undefined(type: Type) -> Value:
    return Value(type, "undef")


def _like(other: Value, operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(other.type, operand)


class Module:
    """Functions, declarations and globals. `str` gives the text that LLVM parses."""

    def __init__(self, stack_space: int = 0) -> None:
        self.stack_space = stack_space  # the address space of locals
        self._functions: dict[str, Function] = {}
        self._declarations: dict[str, str] = {}
        self._lines: list[str] = []

    def function(
        self,
        name: str,
        result: Type,
        parameters: Sequence[Type],
        *,
        prefix: str = "",
        attributes: str = "",
        parameter_attributes: Sequence[str] = (),
    ) -> Function:
        """Define a function. `prefix` is its linkage and calling convention, such as "internal"."""
        function = self._functions[name] = Function(self, name, result, parameters)
        extras = parameter_attributes or [""] * len(parameters)
        listed = ", ".join(
            f"{p.type.text} {a} {p.ref}" for p, a in zip(function.parameters, extras, strict=True)
        )
        function.header = f'define {prefix} {result.text} @"{name}"({listed}) nounwind {attributes}'
        return function

    def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> Value:
        """The address of a function; it is declared as external unless this module defines it."""
        if name not in self._declarations:
            listed = ", ".join(p.text for p in parameters)
            self._declarations[name] = f'declare {result.text} @"{name}"({listed})'
        return Value(PTR, f'@"{name}"')

    def data(self, name: str, content: bytes, *, kind: str = "internal constant", space: int = 0) -> Value:
        """A global that holds these bytes, aligned to 64. `kind` is "global" for an exported variable."""
        linkage, _, mutability = kind.rpartition(" ")
        escaped = "\\" + content.hex("\\") if content else ""
        declared = f"{linkage} addrspace({space}) {mutability} [{len(content)} x i8]"
        self._lines.append(f'@"{name}" = {declared} c"{escaped}", align 64')
        return Value(pointer(space), f'@"{name}"')

    def external(self, name: str, space: int) -> Value:
        """Memory that is defined elsewhere, aligned to 16."""
        self._lines.append(f'@"{name}" = external addrspace({space}) global [0 x i8], align 16')
        return Value(pointer(space), f'@"{name}"')

    def add(self, text: str) -> None:
        """Add any definition."""
        self._lines.append(text)

    def metadata(self, content: str) -> str:
        """Add a metadata node, and give the reference to it. `{self}` in it stands for that reference."""
        reference = f"!{len(self._lines)}"
        self._lines.append(f"{reference} = {content.replace('{self}', reference)}")
        return reference

    def __str__(self) -> str:
        declared = [text for name, text in self._declarations.items() if name not in self._functions]
        return "\n".join([*self._lines, *declared, *map(str, self._functions.values())])


class Variable(NamedTuple):
    """A mutable local, which LLVM turns into registers."""

    function: Function
    type: Type
    address: Value

    def get(self) -> Value:
        return self.function.load(self.type, self.address)

    def set(self, value: Operand) -> None:
        self.function.store(value if isinstance(value, Value) else constant(self.type, value), self.address)


class Loop(NamedTuple):
    """The blocks to jump to for `continue` and `break`."""

    next: str
    exit: str


class Function:
    """A function being written. Code after a terminator goes into an unreachable block."""

    def __init__(self, module: Module, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self.module = module
        self.result = result
        self.address = Value(PTR, f'@"{name}"')
        self.parameters = [Value(type, f"%p{n}") for n, type in enumerate(parameters)]
        self.header = ""
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self.types = {parameter.ref: parameter.type for parameter in self.parameters}
        self.sizes: dict[str, int] = {}  # the bytes of each allocation
        self.variables: dict[str, tuple[Type, int]] = {}  # by address: its type, and the line declaring it
        self._count = 0
        self.terminated = False

    def __str__(self) -> str:
        end = [] if self.terminated else ["ret void" if self.result is VOID else "unreachable"]
        return "\n".join([self.header + " {", *self.allocations, *self.lines, *end, "}"])

    # Instructions

    def emit(self, type: Type, text: str) -> Value:
        """Append any instruction, given the type of its result."""
        if self.terminated:
            self.start(self.block())
        if type is VOID:
            self.lines.append(text)
            return Value(VOID, "")
        self._count += 1
        ref = f"%v{self._count}"
        self.lines.append(f"{ref} = {text}")
        self.types[ref] = type
        return Value(type, ref)

    def binary(self, opcode: str, left: Value, right: Operand) -> Value:
        """`opcode` is LLVM's, with any flags: "add", "shl nsw", "fmul"."""
        return self.emit(left.type, f"{opcode} {left}, {_like(left, right).ref}")

    def add(self, left: Value, right: Operand) -> Value:
        return self.binary("add", left, right)

    def sub(self, left: Value, right: Operand) -> Value:
        return self.binary("sub", left, right)

    def mul(self, left: Value, right: Operand) -> Value:
        return self.binary("mul", left, right)

    def and_(self, left: Value, right: Operand) -> Value:
        return self.binary("and", left, right)

    def or_(self, left: Value, right: Operand) -> Value:
        return self.binary("or", left, right)

    def not_(self, value: Value) -> Value:
        return self.binary("xor", value, -1)

    def compare(self, predicate: str, left: Value, right: Operand) -> Value:
        """`predicate` is LLVM's: "eq", "slt", "uge", "olt"."""
        instruction = "fcmp" if left.type.is_float else "icmp"
        return self.emit(left.type.of(I1), f"{instruction} {predicate} {left}, {_like(left, right).ref}")

    def select(self, condition: Value, chosen: Value, otherwise: Operand) -> Value:
        return self.emit(chosen.type, f"select {condition}, {chosen}, {_like(chosen, otherwise)}")

    def cast(self, opcode: str, value: Value, type: Type) -> Value:
        return value if value.type == type else self.emit(type, f"{opcode} {value} to {type.text}")

    def resize(self, value: Value, element: Type, *, signed: bool) -> Value:
        """Truncate or extend an integer, or each lane of a vector of them."""
        opcode = "trunc" if element.bits < value.type.bits else "sext" if signed else "zext"
        return self.cast(opcode, value, value.type.of(element))

    def offset(self, address: Value, index: Operand, element: Type = I8) -> Value:
        """The address `index` elements further on; a vector of addresses for a vector of indices."""
        index = index if isinstance(index, Value) else constant(I64, index)
        type = address.type if address.type.lanes else index.type.of(address.type)
        return self.emit(type, f"getelementptr {element.text}, {address}, {index}")

    def load(
        self, type: Type, address: Value, *, ordering: str = "", align: int = 0, extra: str = ""
    ) -> Value:
        """With an `ordering` ("monotonic", "acquire", "seq_cst") the load is atomic."""
        atomic = "atomic " if ordering else ""
        return self.emit(type, f"load {atomic}{type.text}, {address} {ordering}{_align(type, align)}{extra}")

    def store(
        self, value: Value, address: Value, *, ordering: str = "", align: int = 0, extra: str = ""
    ) -> None:
        atomic = "atomic " if ordering else ""
        self.emit(VOID, f"store {atomic}{value}, {address} {ordering}{_align(value.type, align)}{extra}")

    def atomic(self, operation: str, address: Value, value: Value, ordering: str = "seq_cst") -> Value:
        """Read, modify ("add", "xchg", "or", ...) and write; gives the old value."""
        return self.emit(value.type, f"atomicrmw {operation} {address}, {value} {ordering}")

    def compare_exchange(self, address: Value, old: Value, new: Operand, ordering: str = "seq_cst") -> Value:
        """Store `new` if the location holds `old`; gives what it held."""
        text = f"cmpxchg {address}, {old}, {_like(old, new)} {ordering} monotonic"
        return self.member(self.emit(pair(old.type, I1), text), 0, old.type)

    def member(self, aggregate: Value, index: int, type: Type) -> Value:
        return self.emit(type, f"extractvalue {aggregate}, {index}")

    def call(self, callee: str | Value | Function, result: Type, *arguments: Value) -> Value:
        """Call a function of this module, an external one or an intrinsic by name, or an address."""
        if isinstance(callee, str):
            callee = self.module.declare(callee, result, [argument.type for argument in arguments])
        address = callee.address if isinstance(callee, Function) else callee
        return self.emit(result, f"call {result.text} {address.ref}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, first: Value, *rest: Operand) -> Value:
        """Call an intrinsic that is overloaded on its first argument and returns that type: "smin"."""
        return self.call(
            f"llvm.{name}.{first.type.suffix}", first.type, first, *(_like(first, r) for r in rest)
        )

    def with_overflow(self, name: str, left: Value, right: Operand) -> tuple[Value, Value]:
        """The wrapped result of "sadd", "ssub", "smul" or "umul", and whether it overflowed."""
        flag = left.type.of(I1)
        intrinsic = f"llvm.{name}.with.overflow.{left.type.suffix}"
        both = self.call(intrinsic, pair(left.type, flag), left, _like(left, right))
        return self.member(both, 0, left.type), self.member(both, 1, flag)

    def splat(self, value: Value, lanes: int) -> Value:
        type = vector(value.type, lanes)
        if not value.ref.startswith("%"):
            return Value(type, f"splat ({value})")
        first = self.insert(Value(type, "poison"), value, 0)
        return self.emit(type, f"shufflevector {first}, {type.text} poison, <{lanes} x i32> zeroinitializer")

    def extract(self, source: Value, lane: Operand) -> Value:
        index = lane if isinstance(lane, Value) else constant(I32, lane)
        return self.emit(source.type.element, f"extractelement {source}, {index}")

    def insert(self, source: Value, value: Value, lane: Operand) -> Value:
        index = lane if isinstance(lane, Value) else constant(I32, lane)
        return self.emit(source.type, f"insertelement {source}, {value}, {index}")

    def shuffle(self, first: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        text = f"shufflevector {first}, {second or undefined(first.type)}, {constants(I32, lanes)}"
        return self.emit(vector(first.type.element, len(lanes)), text)

    # Locals

    def allocate(self, type: Type, count: int = 1, align: int = 0) -> Value:
        """Stack memory that lasts for the whole call."""
        self._count += 1
        aligned = f", align {align}" if align else ""
        space = f", addrspace({self.module.stack_space})" if self.module.stack_space else ""
        self.allocations.append(f"%v{self._count} = alloca {type.text}, i32 {count}{aligned}{space}")
        self.sizes[f"%v{self._count}"] = count * max(type.lanes, 1) * max(type.bits // 8, 1)
        return Value(pointer(self.module.stack_space), f"%v{self._count}")

    def variable(self, type: Type, initial: Operand | None = None) -> Variable:
        variable = Variable(self, type, self.allocate(type))
        self.variables[variable.address.ref] = type, len(self.lines)
        if initial is not None:
            variable.set(initial)
        return variable

    # Control flow

    def block(self) -> str:
        """The name of a new block, which `start` must place."""
        self._count += 1
        return f"b{self._count}"

    def start(self, block: str) -> None:
        """Go on in `block`, falling into it from the code before."""
        self.jump(block)
        self.lines.append(f"{block}:")
        self.terminated = False

    def terminate(self, text: str) -> None:
        if not self.terminated:
            self.lines.append(text)
            self.terminated = True

    def jump(self, block: str, extra: str = "") -> None:
        self.terminate(f"br label %{block}{extra}")

    def branch(self, condition: Value, then: str, otherwise: str, *, likely: bool | None = None) -> None:
        weights = {None: "", True: "i32 2000, i32 1", False: "i32 1, i32 2000"}[likely]
        hint = weights and f', !prof !{{!"branch_weights", {weights}}}'
        self.terminate(f"br {condition}, label %{then}, label %{otherwise}{hint}")

    def jump_if(self, condition: Value, block: str, *, likely: bool | None = None) -> None:
        rest = self.block()
        self.branch(condition, block, rest, likely=likely)
        self.start(rest)

    def switch(self, value: Value, cases: dict[int, str], default: str) -> None:
        listed = " ".join(f"{constant(value.type, case)}, label %{block}" for case, block in cases.items())
        self.terminate(f"switch {value}, label %{default} [{listed}]")

    def ret(self, value: Operand | None = None) -> None:
        if value is not None and not isinstance(value, Value):
            value = constant(self.result, value)
        self.terminate(f"ret {'void' if value is None else value}")

    @contextmanager
    def if_(self, condition: Value, *, likely: bool | None = None) -> Iterator[None]:
        then, end = self.block(), self.block()
        self.branch(condition, then, end, likely=likely)
        self.start(then)
        yield
        self.start(end)

    def if_else(self, condition: Value, *, likely: bool | None = None) -> Iterator[bool]:
        """`for taken in f.if_else(c):` writes the two arms, with `taken` true and then false."""
        if condition is TRUE or condition is FALSE:
            yield condition is TRUE
            return
        then, otherwise, end = self.block(), self.block(), self.block()
        self.branch(condition, then, otherwise, likely=likely)
        for block in then, otherwise:
            self.start(block)
            yield block is then
            self.jump(end)
        self.start(end)

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        """A loop that repeats until its body jumps out."""
        loop = Loop(self.block(), self.block())
        self.start(loop.next)
        yield loop
        self.jump(loop.next)
        self.start(loop.exit)

    @contextmanager
    def for_range(self, start: Operand, stop: Value, step: Operand = 1) -> Iterator[Value]:
        """A loop upwards over signed integers of the type of `stop`; gives the index."""
        counter = self.variable(stop.type, start)
        with self.loop() as loop:
            index = counter.get()
            self.jump_if(self.compare("sge", index, stop), loop.exit)
            yield index
            counter.set(self.add(index, step))


def pair(first: Type, second: Type) -> Type:
    return Type(f"{{{first.text}, {second.text}}}", 0, "pair")


def _align(type: Type, align: int) -> str:
    """Accesses are aligned as one element is, unless told otherwise."""
    return f", align {align or max(type.bits // 8, 1)}"
