"""The routine behind `kernel.launch`, from finding an entry to calling the adapter."""

from __future__ import annotations

from polykern.interop.pytorch import Lease
from polykern.native.builder import I1, I32, I64, PTR, VOID, Function, Module, Value, constant
from polykern.runtime.launcher import Table, conditions, unpacking
from polykern.runtime.launcher.code import (
    NEXT_WEAK_REFERENCE,
    NULL,
    PAYLOAD,
    TUPLE_ITEMS,
    TYPE,
    TYPE_WEAK_LIST,
    Code,
    Frame,
    Record,
    Use,
    slot_offset,
)
from polykern.runtime.launcher.records import SPARE_WORD, Choice, Entry, Keyword, Tensors
from polykern.runtime.pool import Block
from polykern.runtime.streams import PROGRAM_BITS, State, Stream
from polykern.spec import MAX_RANK, MAX_WORDS, Word
from polykern.spec import Record as Fault

# What `run` gives.
_IN_PYTHON, _DONE, _RAISED = 0, 1, 2


def generate() -> Module:
    """`PyObject *launch(table, arguments, count, keywords)`, a METH_FASTCALL | METH_KEYWORDS function."""
    module = Module()
    fits, is_current, run = _define_fits(module), conditions.define_is_current(module), _define_run(module)
    code = Code(module, "launch", PTR, [PTR, PTR, I64, PTR], prefix="")
    f = code.f
    table, arguments, count, keywords = f.parameters
    words = f.allocate(I64, SPARE_WORD + 1, align=64)
    frame = code.record(Frame, f.allocate(I64, len(Frame._fields)))
    frame.set("table", table)
    for name in "blocks", "tensors":
        frame.set(name, f.allocate(I64, 1 + MAX_WORDS))  # An array takes at least as many words as a `Use`.

    # Other threads may replace the entries while the kernel runs.
    entries, result, decided = code.slot(table, Table, "entries"), f.variable(PTR), f.block()
    in_python = f.variable(I1, 1)
    f.call("Py_IncRef", VOID, entries)
    with f.for_range(0, code.length(entries)) as index:
        learned = code.tuple_item(entries, index)
        entry = code.record(Entry, code.at(PTR, code.tuple_item(learned, 0), PAYLOAD))
        call = entry.address, arguments, count, keywords, words, frame.address
        with f.if_(code.passes(fits, *call), likely=True):
            f.jump_if(f.not_(code.passes(is_current, entry.address)), decided, likely=False)
            with f.if_(entry.is_set("given_back"), likely=False):
                in_python.set(0)
                result.set(_given_back(code, learned, words, entry.word("given_back")))
                f.jump(decided)
            outcome = f.call(run, I32, entry.address, words, frame.address)
            in_python.set(f.compare("eq", outcome, _IN_PYTHON))
            result.set(NULL)
            with f.if_(f.compare("eq", outcome, _DONE), likely=True):
                result.set(code.singleton("_Py_NoneStruct"))
                f.call("Py_IncRef", VOID, result.get())
            f.jump(decided)
    f.start(decided)
    f.call("Py_DecRef", VOID, entries)

    with f.if_(in_python.get(), likely=False):
        f.ret(f.call("PyObject_Vectorcall", PTR, table, arguments, count, keywords))
    code.finish(result.get(), NULL)
    return module


def _given_back(code: Code, learned: Value, words: Value, count: Value) -> Value:
    """The tuple of a `Learned` and a launch's words as bytes, or null."""
    f = code.f
    for word in Word.FAULT_CLAIM, Word.FAULT_RECORD, Word.TAG:
        code.put(0, words, word)
    pair, data = f.variable(PTR, NULL), f.call("PyBytes_FromStringAndSize", PTR, words, f.mul(count, 8))
    with f.if_(f.compare("ne", data, NULL)):
        pair.set(f.call("PyTuple_New", PTR, constant(I64, 2)))
        with f.if_(f.compare("ne", pair.get(), NULL)):
            for index, item in enumerate((learned, data)):
                f.call("Py_IncRef", VOID, item)
                code.put(item, f.offset(pair.get(), TUPLE_ITEMS), index)
        f.call("Py_DecRef", VOID, data)
    return pair.get()


def _state(code: Code, frame: Record) -> Value:
    """The words of the stream's `State`."""
    return code.at(PTR, code.slot(frame.pointer("stream"), Stream, "state"), PAYLOAD)


def _define_fits(module: Module) -> Function:
    """`bool fits(entry, arguments, count, keywords, words, frame)`, which fills the words and the frame."""
    unpack = unpacking.define(module)
    code = Code(module, "fits", I1, [PTR, PTR, I64, PTR, PTR, PTR])
    f = code.f
    _, arguments, count, keywords, words, _ = f.parameters
    entry, frame = code.record(Entry, f.parameters[0]), code.record(Frame, f.parameters[5])
    code.require_equal(count, entry.word("positional"))
    for given in f.if_else(f.compare("ne", keywords, NULL)):
        code.require_equal(entry.length("keywords"), code.length(keywords) if given else 0)
    with f.for_range(0, entry.length("keywords")) as index:
        name, wanted = (
            code.tuple_item(keywords, index),
            entry.item("keywords", Keyword, index).pointer("name"),
        )
        with f.if_(f.compare("ne", name, wanted), likely=False):
            code.require_equal(f.call("PyUnicode_Compare", I32, name, wanted), 0)

    frame.set("stream", entry.pointer("stream"))
    for field in "blocks", "tensors":
        code.put(0, frame.pointer(field), 0)
    for d in range(MAX_RANK):
        code.put(1, words, Word.GLOBAL_SIZE + d)
        code.put(0, words, Word.GROUP_ORIGIN + d)
    code.require(code.passes(unpack, entry.address, arguments, words, frame.address))
    conditions.check_sizes(code, entry, words)
    with entry.each("tensors", Tensors) as tensors, f.if_(f.not_(entry.is_set("is_host"))):
        _check_current_stream(code, tensors, frame)
    return code.finish()


def _check_current_stream(code: Code, tensors: Record, frame: Record) -> None:
    f = code.f
    current, device = f.allocate(I64), tensors.place("device")
    status = f.call(
        tensors.pointer("current_stream"), I32, code.at(I32, device, 0), code.at(I32, device, 4), current
    )
    with f.if_(f.compare("ne", status, 0), likely=False):
        f.call("PyErr_Clear", VOID)
        f.jump(code.refused)
    code.require_equal(f.load(I64, current), code.element(I64, _state(code, frame), State.HANDLE))


def _define_run(module: Module) -> Function:
    """`int32 run(entry, words, frame)`, for a call that fits.

    No Python code runs between the checks of the stream and the submit, so no other thread does either.
    """
    choose = conditions.define_choose(module)
    code = Code(module, "run", I32, [PTR] * 3)
    f = code.f
    entry, words, frame = (
        code.record(Entry, f.parameters[0]),
        f.parameters[1],
        code.record(Frame, f.parameters[2]),
    )
    choice = code.record(Choice, f.call(choose, PTR, entry.address, words))
    code.require(f.compare("ne", choice.address, NULL))
    with entry.each("tensors", Tensors) as tensors, frame.each("tensors", Use) as use:
        lease = _lease(code, tensors, use, frame.pointer("stream"))
        with f.if_(use.is_set("written")):
            _bump_version(code, tensors, lease)

    state = _state(code, frame)
    claim, record = f.allocate(I64), f.allocate(I64, Fault.LENGTH)
    code.put(0, record, Fault.SITE)
    for on_host in f.if_else(entry.is_set("is_host")):
        if on_host:
            _check_synchronous(code, entry, frame, state)
            code.put(0, claim, 0)
            head = claim, record, choice.word("number")
        else:
            head = _join_stream(code, frame, state, choice)
        for word, value in zip((Word.FAULT_CLAIM, Word.FAULT_RECORD, Word.TAG), head, strict=True):
            code.put(value, words, word)

    handle = code.element(PTR, state, State.HANDLE)
    status = f.call(choice.pointer("submit"), I32, choice.pointer("state"), handle, words)
    failed = f.or_(f.compare("ne", status, 0), f.compare("ne", code.element(I64, record, Fault.SITE), 0))
    with f.if_(failed, likely=False):
        _raise_failure(code, choice, status, record)
    return code.finish(_DONE, _IN_PYTHON)


def _checked(code: Code, result: Value) -> Value:
    """The result of a call into Python, unless it raised."""
    with code.f.if_(code.f.compare("eq", result, NULL), likely=False):
        code.f.ret(_RAISED)
    return result


def _call(code: Code, function: Value, *arguments: Value) -> Value:
    block = code.f.allocate(PTR, len(arguments))
    for index, argument in enumerate(arguments):
        code.put(argument, block, index)
    return code.f.call("PyObject_Vectorcall", PTR, function, block, constant(I64, len(arguments)), NULL)


def _lease(code: Code, tensors: Record, use: Record, stream: Value) -> Value:
    """A tensor's `Lease` for its address and the stream. Python grants one that is missing."""
    f, tensor = code.f, use.pointer("object")
    weak_list = code.at(I64, code.at(PTR, tensor, TYPE), TYPE_WEAK_LIST)
    cursor, lease, leased = f.variable(PTR, code.at(PTR, tensor, weak_list)), f.variable(PTR), f.block()
    with f.loop() as loop:
        lease.set(reference := cursor.get())
        f.jump_if(f.compare("eq", reference, NULL), loop.exit)
        cursor.set(code.at(PTR, reference, NEXT_WEAK_REFERENCE))
        f.jump_if(f.compare("ne", code.at(PTR, reference, TYPE), tensors.pointer("lease_type")), loop.next)
        f.jump_if(f.compare("ne", code.slot(reference, Lease, "stream"), stream), loop.next)
        address = code.address_in(code.slot(reference, Lease, "address"))
        f.jump_if(f.compare("eq", address, use.word("address")), leased, likely=True)
    lease.set(granted := _checked(code, _call(code, tensors.pointer("lease"), tensor, stream)))
    f.call("Py_DecRef", VOID, granted)  # It stays in the table of leases.
    code.require(f.compare("ne", granted, code.singleton("_Py_NoneStruct")))
    f.start(leased)
    return lease.get()


def _bump_version(code: Code, tensors: Record, lease: Value) -> None:
    f = code.f
    tensor = f.variable(I64, code.address_in(code.slot(lease, Lease, "versioned")))
    with f.if_(f.compare("ne", tensor.get(), 0), likely=True):
        f.call(tensors.pointer("bump_version"), VOID, tensor.address)


def _check_synchronous(code: Code, entry: Record, frame: Record, state: Value) -> None:
    """On the host: the launch is not one for a queue's thread, and need not wait for any."""
    f = code.f
    code.require(
        f.or_(entry.is_set("has_host_array"), f.compare("eq", code.element(I64, state, State.THREADED), 0))
    )
    code.require_equal(code.element(I64, state, State.RECORD_ON_HOST), 0)
    with frame.each("blocks", Use) as use:
        code.require_equal(code.length(code.slot(use.pointer("object"), Block, "users")), 0)


def _join_stream(code: Code, frame: Record, state: Value, choice: Record) -> tuple[Value, Value, Value]:
    """Number a launch that needs no ordering and follows no fault. Gives its claim, record and tag."""
    f, stream = code.f, frame.pointer("stream")
    fault = code.element(I64, code.element(PTR, state, State.RECORD_ON_HOST), Fault.SITE)
    with f.if_(f.compare("ne", fault, 0), likely=False):
        code.require(code.is_true(code.slot(frame.pointer("table"), Table, "passes_gate")))
    with frame.each("blocks", Use) as use:
        users, ordered = code.slot(use.pointer("object"), Block, "users"), f.block()
        with f.if_(use.is_set("written")):
            code.require_equal(code.length(users), 1)
            code.require_equal(code.slot(use.pointer("object"), Block, "writer"), stream)
        with f.for_range(0, code.length(users)) as index:
            f.jump_if(f.compare("eq", code.tuple_item(users, index), stream), ordered, likely=True)
        f.jump(code.refused)
        f.start(ordered)

    number = f.add(code.element(I64, state, State.LAUNCHES), 1)
    code.put(number, state, State.LAUNCHES)
    code.put(f.add(code.element(I64, state, State.CHECKED), choice.word("can_fault")), state, State.CHECKED)
    with frame.each("blocks", Use) as use, f.if_(use.is_set("written")):
        slot = f.offset(use.pointer("object"), slot_offset(Block, "written_by"))
        previous = f.load(PTR, slot)
        f.store(_checked(code, f.call("PyLong_FromLongLong", PTR, number)), slot)
        f.call("Py_DecRef", VOID, previous)
    tag = f.or_(f.binary("shl", number, PROGRAM_BITS), choice.word("number"))
    return code.element(I64, state, State.CLAIM), code.element(I64, state, State.RECORD), tag


def _raise_failure(code: Code, choice: Record, status: Value, record: Value) -> None:
    f = code.f
    with f.if_(f.compare("eq", f.call("PyErr_Occurred", PTR), NULL)):
        numbers = [
            _checked(code, f.call("PyLong_FromLongLong", PTR, f.resize(status, I64, signed=True))),
            _checked(code, f.call("PyLong_FromVoidPtr", PTR, record)),
        ]
        error = _call(code, choice.pointer("failure"), *numbers)
        for number in numbers:
            f.call("Py_DecRef", VOID, number)
        f.call("PyErr_SetObject", VOID, code.at(PTR, _checked(code, error), TYPE), error)
        f.call("Py_DecRef", VOID, error)
    f.ret(_RAISED)
