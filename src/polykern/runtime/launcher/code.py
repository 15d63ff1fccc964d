"""What the pieces of the routine share: access to records, to the frame and to Python's objects."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from polykern.native.builder import I1, I32, I64, PTR, Function, Module, Operand, Type, Value, constant

NULL = constant(PTR, 0)

# Offsets in CPython's and NumPy's public structures.
TYPE = 8
PAYLOAD = 16  # a float's or a NumPy scalar's value; a tuple's length; an ndarray's data
TUPLE_ITEMS = tuple.__basicsize__
BYTES_DATA = bytes.__basicsize__ - 1
TYPE_WEAK_LIST = 208  # tp_weaklistoffset
NEXT_WEAK_REFERENCE = 48


class Frame(NamedTuple):
    """What unpacking leaves for the rest of a launch. Each list is a length, followed by `Use` records."""

    table: int
    stream: int
    blocks: int
    tensors: int


class Use(NamedTuple):
    object: int
    address: int
    written: int


def slot_offset(cls: type, name: str) -> int:
    """Where instances keep one of their `__slots__`, as its descriptor's `PyMemberDef` says."""
    member = ctypes.c_void_p.from_address(id(getattr(cls, name)) + 40).value
    assert member
    return ctypes.c_ssize_t.from_address(member + 16).value


class Record(NamedTuple):
    """A record in memory, whose fields are those of a NamedTuple."""

    code: Code
    cls: Any
    address: Value

    def place(self, field: str) -> Value:
        return self.code.f.offset(self.address, self.cls._fields.index(field), I64)

    def word(self, field: str) -> Value:
        return self.code.f.load(I64, self.place(field))

    def pointer(self, field: str) -> Value:
        return self.code.f.load(PTR, self.place(field))

    def is_set(self, field: str) -> Value:
        return self.code.f.compare("ne", self.word(field), 0)

    def set(self, field: str, value: Operand) -> None:
        self.code.f.store(value if isinstance(value, Value) else constant(I64, value), self.place(field))

    def length(self, field: str) -> Value:
        return self.code.f.load(I64, self.pointer(field))

    def item(self, field: str, cls: Any, index: Operand) -> Record:
        """One record of a list."""
        f, size = self.code.f, len(cls._fields)
        skipped = f.mul(index, size) if isinstance(index, Value) else index * size
        return Record(self.code, cls, f.offset(f.offset(self.pointer(field), 1, I64), skipped, I64))

    @contextmanager
    def each(self, field: str, cls: Any) -> Iterator[Record]:
        """A loop over a list."""
        f = self.code.f
        cursor = f.variable(PTR, self.item(field, cls, 0).address)
        end = self.item(field, cls, self.length(field)).address
        with f.loop() as loop:
            address = cursor.get()
            f.jump_if(f.compare("eq", address, end), loop.exit)
            cursor.set(f.offset(address, len(cls._fields), I64))
            yield Record(self.code, cls, address)

    def append(self, field: str, *values: Value) -> None:
        count = self.length(field)
        added = self.item(field, Use, count)
        for name, value in zip(Use._fields, values, strict=True):
            added.set(name, value)
        self.code.f.store(self.code.f.add(count, 1), self.pointer(field))


class Code:
    """A function of the routine. A failed `require` goes to `refused`, which ends it with a given result."""

    def __init__(
        self, module: Module, name: str, result: Type, parameters: Sequence[Type], prefix: str = "internal"
    ) -> None:
        self.f: Function = module.function(name, result, parameters, prefix=prefix)
        self.refused = self.f.block()

    def require(self, condition: Value) -> None:
        rest = self.f.block()
        self.f.branch(condition, rest, self.refused, likely=True)
        self.f.start(rest)

    def require_equal(self, left: Value, right: Operand) -> None:
        self.require(self.f.compare("eq", left, right))

    def finish(self, result: Operand = 1, refusal: Operand = 0) -> Function:
        self.f.ret(result)
        self.f.start(self.refused)
        self.f.ret(refusal)
        return self.f

    def record(self, cls: Any, address: Value) -> Record:
        return Record(self, cls, address)

    def at(self, type: Type, address: Value, offset: Operand) -> Value:
        """Load from a byte offset."""
        return self.f.load(type, self.f.offset(address, offset))

    def element(self, type: Type, address: Value, index: Operand) -> Value:
        return self.f.load(type, self.f.offset(address, index, type))

    def put(self, value: Operand, address: Value, index: Operand) -> None:
        """Store one of an array of words."""
        word = value if isinstance(value, Value) else constant(I64, value)
        self.f.store(word, self.f.offset(address, index, I64))

    def slot(self, instance: Value, cls: type, name: str) -> Value:
        return self.at(PTR, instance, slot_offset(cls, name))

    def length(self, sequence: Value) -> Value:
        return self.at(I64, sequence, PAYLOAD)

    def tuple_item(self, sequence: Value, index: Operand) -> Value:
        return self.element(PTR, self.f.offset(sequence, TUPLE_ITEMS), index)

    def field(self, instance: Value, cls: Any, name: str) -> Value:
        """Of a NamedTuple."""
        return self.tuple_item(instance, cls._fields.index(name))

    def address_in(self, integer: Value) -> Value:
        """The low 64 bits of a Python int."""
        return self.f.call("PyLong_AsUnsignedLongLongMask", I64, integer)

    def is_true(self, boolean: Value) -> Value:
        return self.f.compare("eq", boolean, self.singleton("_Py_TrueStruct"))

    def singleton(self, name: str) -> Value:
        return self.f.module.declare(name, I32, [])

    def passes(self, check: Function, *arguments: Value) -> Value:
        return self.f.call(check, I1, *arguments)

    def switch(self, value: Value, cases: Mapping[Any, Callable[[], None]]) -> None:
        """Write each case with its function. One that does not jump away goes on after the switch."""
        blocks, end = {int(number): self.f.block() for number in cases}, self.f.block()
        self.f.switch(value, blocks, self.refused)
        for number, write in cases.items():
            self.f.start(blocks[number])
            write()
            self.f.jump(end)
        self.f.start(end)
