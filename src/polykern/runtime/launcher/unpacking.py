"""The part of the routine that runs an entry's steps: it checks each argument and writes its words."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from polykern.compiler.signature import ArrayWords
from polykern.interop import dlpack
from polykern.native.builder import (
    F32,
    F64,
    I1,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Operand,
    Value,
    constant,
)
from polykern.runtime.array import Array
from polykern.runtime.launcher import records
from polykern.runtime.launcher.code import BYTES_DATA, NULL, PAYLOAD, TUPLE_ITEMS, TYPE, Code, Frame
from polykern.runtime.launcher.records import Entry, Form, Kind, Step, Tensors
from polykern.runtime.layout import Layout
from polykern.runtime.pool import Block
from polykern.runtime.queues import Queue
from polykern.runtime.streams import Stream
from polykern.runtime.views import View

# Offsets in `PyArrayObject_fields`, and its flag.
_NDIM, _SHAPE, _STRIDES, _DTYPE, _FLAGS = 24, 32, 40, 56, 64
_WRITEABLE = 0x400
_RECORD_DATA, _RECORD_DTYPE = 24, 32  # in `PyVoidScalarObject`
_EQUAL = constant(I32, 2)  # Py_EQ


def define(module: Module) -> Function:
    """`bool unpack(entry, arguments, words, frame)`: whether the call fits. It sets no Python error."""
    code = Code(module, "unpack", I1, [PTR] * 4)
    f = code.f
    entry, arguments = code.record(Entry, f.parameters[0]), f.parameters[1]
    groups = f.allocate(PTR, records.MOST_GROUPS)
    defaults = entry.pointer("defaults")
    code.put(arguments, groups, records.CALL)
    # Defaults are counted from their end.
    code.put(f.offset(f.offset(defaults, TUPLE_ITEMS), code.length(defaults), PTR), groups, records.DEFAULTS)
    with entry.each("steps", Step) as step:
        _StepWriter(code, step.address, groups).write()
    return code.finish()


class _StepWriter:
    """One step. The readers of numbers and arrays each leave what they read for a shared ending."""

    def __init__(self, code: Code, step: Value, groups: Value) -> None:
        self.code, self.f, self.groups = code, code.f, groups
        f = self.f
        self.entry, self.step = code.record(Entry, f.parameters[0]), code.record(Step, step)
        self.frame = code.record(Frame, f.parameters[3])
        group = code.element(PTR, groups, self.step.word("group"))
        self.object = code.element(PTR, group, self.step.word("position"))
        self.words = f.offset(f.parameters[2], self.step.word("word"), I64)
        self.integer, self.real = f.variable(I64), f.variable(F64)
        self.address, self.shape, self.strides = f.variable(I64), f.variable(PTR), f.variable(PTR)
        self.stride_bytes = f.variable(I64)
        self.got_integer, self.got_real, self.got_array, self.done = (f.block() for _ in range(4))

    def write(self) -> None:
        code, f, step = self.code, self.f, self.step
        code.require_equal(code.at(PTR, self.object, TYPE), step.pointer("type"))
        readers: dict[Kind, Callable[[], None]] = {
            Kind.SAME: self.read_same,
            Kind.TUPLE: self.read_tuple,
            Kind.QUEUE: self.read_queue,
            Kind.INT: partial(self.read_int, "PyLong_AsLongLong"),
            Kind.UNSIGNED_INT: partial(self.read_int, "PyLong_AsUnsignedLongLong"),
            Kind.SIGNED_BITS: partial(self.read_bits, "ashr"),
            Kind.UNSIGNED_BITS: partial(self.read_bits, "lshr"),
            Kind.DOUBLE: lambda: self.give_real(f.load(F64, self.payload())),
            Kind.SINGLE: lambda: self.give_real(f.cast("fpext", f.load(F32, self.payload()), F64)),
            Kind.NUMPY_ARRAY: self.read_numpy_array,
            Kind.OWN_ARRAY: self.read_own_array,
            Kind.TENSOR: self.read_tensor,
            Kind.RECORD: self.read_record,
            Kind.VIEW: self.read_view,
        }
        code.switch(step.word("kind"), readers)
        endings = {
            self.got_integer: self.write_integer,
            self.got_real: self.write_real,
            self.got_array: self.write_array,
        }
        for block, ending in endings.items():
            f.jump(self.done)
            f.start(block)
            ending()
        f.start(self.done)

    def refuse_on_error(self, failed: Value) -> None:
        with self.f.if_(failed, likely=False):
            self.f.call("PyErr_Clear", VOID)
            self.f.jump(self.code.refused)

    def read_same(self) -> None:
        self.code.require_equal(self.object, self.step.pointer("expected"))
        self.code.put(0, self.words, 0)

    def read_record(self) -> None:
        code, f, nbytes = self.code, self.f, self.step.word("itemsize")
        self.check_dtype(code.at(PTR, self.object, _RECORD_DTYPE))
        code.put(0, self.words, f.binary("lshr", f.sub(nbytes, 1), 3))
        f.call("memcpy", PTR, self.words, code.at(PTR, self.object, _RECORD_DATA), nbytes)

    def read_tuple(self) -> None:
        self.code.require_equal(self.code.length(self.object), self.step.word("length"))
        self.code.put(self.f.offset(self.object, TUPLE_ITEMS), self.groups, self.step.word("word"))

    def read_queue(self) -> None:
        stream = self.code.slot(self.object, Queue, "_stream")
        self.code.require_equal(self.code.slot(stream, Stream, "opened"), self.entry.pointer("opened"))
        self.frame.set("stream", stream)

    # Numbers

    def payload(self) -> Value:
        return self.f.offset(self.object, self.f.add(self.step.word("offset"), PAYLOAD))

    def read_int(self, converter: str) -> None:
        f = self.f
        self.integer.set(value := f.call(converter, I64, self.object))
        with f.if_(f.compare("eq", value, -1), likely=False):
            self.refuse_on_error(f.compare("ne", f.call("PyErr_Occurred", PTR), NULL))
        f.jump(self.got_integer)

    def read_bits(self, shift_right: str) -> None:
        f = self.f
        unused = f.sub(constant(I64, 64), f.mul(self.step.word("itemsize"), 8))
        bits = f.binary("shl", f.load(I64, self.payload()), unused)
        self.integer.set(f.binary(shift_right, bits, unused))
        f.jump(self.got_integer)

    def give_real(self, value: Value) -> None:
        self.real.set(value)
        self.f.jump(self.got_real)

    def write_integer(self) -> None:
        f, value = self.f, self.integer.get()
        self.code.require(f.compare("sge", value, self.step.word("low")))
        self.code.require(f.compare("sle", value, self.step.word("high")))
        with f.if_(f.compare("ne", self.step.word("form"), Form.INTEGER), likely=False):
            self.give_real(f.cast("sitofp", value, F64))
        f.store(value, self.words)

    def write_real(self) -> None:
        code, f, value = self.code, self.f, self.real.get()
        single = f.cast("fptrunc", value, F32)
        single_bits = f.resize(f.cast("bitcast", single, I32), I64, signed=False)

        def python_float() -> None:
            f.store(value, self.words)
            back = f.cast("fpext", single, F64)
            grew = f.compare("ogt", f.intrinsic("fabs", back), f.intrinsic("fabs", value))
            odd = f.sub(single_bits, f.resize(grew, I64, signed=False))
            odd = f.or_(odd, f.resize(f.compare("une", back, value), I64, signed=False))
            code.put(f.or_(single_bits, f.binary("shl", odd, 32)), self.words, 1)

        def float32() -> None:
            fits = f.compare("une", f.intrinsic("fabs", single), math.inf)
            code.require(f.or_(fits, f.compare("oeq", f.intrinsic("fabs", value), math.inf)))
            f.store(single_bits, self.words)

        code.switch(
            self.step.word("form"),
            {
                Form.PYTHON_FLOAT: python_float,
                Form.FLOAT64: lambda: f.store(value, self.words),
                Form.FLOAT32: float32,
            },
        )

    # Arrays

    def check_dtype(self, dtype: Value) -> None:
        f, expected = self.f, self.step.pointer("expected")
        with f.if_(f.compare("ne", dtype, expected), likely=False):
            self.code.require_equal(self.code.at(PTR, dtype, TYPE), self.code.at(PTR, expected, TYPE))
            equal = f.call("PyObject_RichCompareBool", I32, dtype, expected, _EQUAL)
            self.refuse_on_error(f.compare("ne", equal, 1))

    def check_writable(self, writable: Value) -> None:
        self.code.require(self.f.or_(writable, self.f.not_(self.step.is_set("written"))))

    def give_array(
        self, ndim: Value, address: Value, shape: Value, strides: Value, unit: Operand = 1
    ) -> None:
        self.code.require_equal(self.f.resize(ndim, I64, signed=True), self.step.word("length"))
        self.address.set(address)
        self.shape.set(shape)
        self.strides.set(strides)
        self.stride_bytes.set(unit)
        self.f.jump(self.got_array)

    def read_numpy_array(self) -> None:
        f, field = self.f, partial(self.code.at, address=self.object)
        self.check_dtype(field(PTR, offset=_DTYPE))
        self.check_writable(f.compare("ne", f.and_(field(I32, offset=_FLAGS), _WRITEABLE), 0))
        self.give_array(
            field(I32, offset=_NDIM),
            field(I64, offset=PAYLOAD),
            field(PTR, offset=_SHAPE),
            field(PTR, offset=_STRIDES),
        )

    def read_own_array(self) -> None:
        code, slot = self.code, partial(self.code.slot, self.object, Array)
        block, address = slot("_block"), code.address_in(slot("_address"))
        code.require_equal(code.slot(block, Block, "reached_by"), self.entry.pointer("opened"))
        self.frame.append("blocks", block, address, self.step.word("written"))
        self.give_laid_out(slot("_layout"), address, slot("_writable"))

    def read_view(self) -> None:
        code, field = self.code, partial(self.code.field, self.object, View)
        code.require_equal(field("device"), self.step.pointer("device"))
        self.give_laid_out(field("layout"), code.address_in(field("address")), field("writable"))

    def give_laid_out(self, layout: Value, address: Value, writable: Value) -> None:
        code, f = self.code, self.f
        self.check_dtype(code.field(layout, Layout, "dtype"))
        self.check_writable(code.is_true(writable))
        packed = f.offset(code.field(layout, Layout, "packed"), BYTES_DATA)
        ndim, shape = f.load(I64, packed), f.offset(packed, 1, I64)
        self.give_array(ndim, address, shape, f.offset(shape, ndim, I64))

    def read_tensor(self) -> None:
        code, f, fields = self.code, self.f, dlpack.Tensor
        tensors = self.entry.item("tensors", Tensors, 0)
        described = f.allocate(I64, 6)
        field = partial(code.at, address=described)
        self.refuse_on_error(
            f.compare("ne", f.call(tensors.pointer("describe"), I32, self.object, described), 0)
        )
        code.require_equal(field(I64, offset=fields.device_type.offset), tensors.word("device"))
        dtype = f.resize(field(I32, offset=fields.code.offset), I64, signed=False)
        code.require_equal(dtype, self.step.word("expected"))
        address = f.add(field(I64, offset=fields.data.offset), field(I64, offset=fields.byte_offset.offset))
        self.frame.append("tensors", self.object, address, self.step.word("written"))
        self.give_array(
            field(I32, offset=fields.ndim.offset),
            address,
            field(PTR, offset=fields.shape.offset),
            field(PTR, offset=fields.strides.offset),
            self.step.word("itemsize"),
        )

    def write_array(self) -> None:
        """The words of `ArrayWords`."""
        code, f, layout = self.code, self.f, ArrayWords.at(0, 0)
        ndim, itemsize, address = self.step.word("length"), self.step.word("itemsize"), self.address.get()
        code.require_equal(f.and_(address, f.sub(self.step.word("alignment"), 1)), 0)
        self.write_if_plain(ndim, itemsize, address)
        shape = f.offset(self.words, layout.shape.start, I64)
        strides = f.offset(shape, ndim, I64)
        low, high = f.variable(I64, address), f.variable(I64, f.add(address, itemsize))
        empty = f.variable(I1, 0)
        with f.for_range(0, ndim) as d:
            length = code.element(I64, self.shape.get(), d)
            given = f.mul(code.element(I64, self.strides.get(), d), self.stride_bytes.get())
            stride = f.select(f.compare("sgt", length, 1), given, itemsize)
            code.put(length, shape, d)
            code.put(self.in_elements(stride, itemsize), strides, d)
            reach = f.mul(f.sub(length, 1), stride)
            low.set(f.add(low.get(), f.intrinsic("smin", reach, 0)))
            high.set(f.add(high.get(), f.intrinsic("smax", reach, 0)))
            empty.set(f.or_(empty.get(), f.compare("eq", length, 0)))
        with f.if_(empty.get(), likely=False):
            low.set(address)
            high.set(address)
            with f.for_range(0, ndim) as d:
                code.put(1, strides, d)
        for word, value in (layout.address, address), (layout.low, low.get()), (layout.high, high.get()):
            code.put(value, self.words, word)

    def write_if_plain(self, ndim: Value, itemsize: Value, address: Value) -> None:
        """A shorter way for the commonest array: contiguous, with one dimension."""
        f, layout = self.f, ArrayWords.at(0, 1)
        with f.if_(f.compare("eq", ndim, 1), likely=True):
            stride = f.mul(f.load(I64, self.strides.get()), self.stride_bytes.get())
            with f.if_(f.compare("eq", stride, itemsize), likely=True):
                length = f.load(I64, self.shape.get())
                words = {
                    layout.address: address,
                    layout.low: address,
                    layout.high: f.add(address, f.mul(length, itemsize)),
                    layout.shape[0]: length,
                    layout.strides[0]: constant(I64, 1),
                }
                for word, value in words.items():
                    self.code.put(value, self.words, word)
                f.jump(self.done)

    def in_elements(self, stride: Value, itemsize: Value) -> Value:
        """A stride divided by the item size, exactly. A division is slow, and seldom needed."""
        f = self.f
        elements = f.variable(I64, f.binary("ashr", stride, f.intrinsic("cttz", itemsize, constant(I1, 1))))
        with f.if_(f.compare("ne", f.mul(elements.get(), itemsize), stride), likely=False):
            self.code.require_equal(f.binary("srem", stride, itemsize), 0)
            elements.set(f.binary("sdiv", stride, itemsize))
        return elements.get()
