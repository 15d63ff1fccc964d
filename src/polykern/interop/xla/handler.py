"""The generated handler that XLA calls for each launch.

It takes no GIL, for which it could wait 5 ms whenever the program's own thread is busy. It calls Python only
for a launch that no `Route` fits, and to report a failure.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from polykern.adapters.fields import Fields
from polykern.interop import huge_pages
from polykern.interop.xla import api
from polykern.native.builder import I1, I32, I64, PTR, Function, Module, Value, constant
from polykern.runtime.launcher.code import NULL, Code, Record
from polykern.runtime.launcher.conditions import define_evaluate
from polykern.runtime.launcher.records import Test, Verdict
from polykern.spec import MAX_WORDS, Word
from polykern.spec import Record as Fault

BUCKETS = 1024
PLATFORMS = {"cpu": 1, "CUDA": 2, "ROCM": 10}
"""Each has a handler of its name. The numbers are DLPack's for its devices."""


class Shared(ctypes.Structure):
    """What Python gives the handler."""

    _fields_ = (
        ("describe", ctypes.c_void_p),  # error (frame)
        ("find_route", ctypes.c_void_p),  # error (frame, key, device type, stream, place for the route)
        ("report", ctypes.c_void_p),  # error (frame, route, status, fault record)
        ("routes", ctypes.c_int64 * BUCKETS),  # by key: the first of a chain
    )


class Array(NamedTuple):
    is_result: bool
    position: int  # among the call's operands or its results
    word: int
    nbytes: int


class Content(NamedTuple):
    value: int


class Route(NamedTuple):
    """How to launch one variant for one call on one stream. See `launcher.records` for its layout."""

    following: int
    key: int
    stream: int  # 0 on the host
    words: tuple[Content, ...]  # with no addresses
    arrays: tuple[Array, ...]
    guard: tuple[Test]
    submit: int
    state: int
    fault_record: int  # where the host sees a device's; on the host each launch has its own


def generate() -> Module:
    module = Module()
    shared = module.data("shared", bytes(ctypes.sizeof(Shared)), kind="global")
    execute = _define_execute(module, shared)
    for platform, device_type in PLATFORMS.items():
        f = module.function(platform, PTR, [PTR])
        frame, stream = Fields(f, api.CallFrame, f.parameters[0]), NULL
        with f.if_(frame.is_set("extension_start"), likely=False):
            f.ret(f.call(Fields(f, Shared, shared)["describe"], PTR, frame.base))
        if platform != "cpu":
            request = Fields(f, api.StreamRequest)
            request["struct_size"], request["extension_start"] = ctypes.sizeof(api.StreamRequest), 0
            request["ctx"], request["stream"] = frame["ctx"], 0
            _pass_on(f, f.call(Fields(f, api.Api, frame["api"])["XLA_FFI_Stream_Get"], PTR, request.base))
            stream = request["stream"]
        f.ret(f.call(execute, PTR, frame.base, constant(I64, device_type), stream))
    return module


def _pass_on(f: Function, error: Value) -> None:
    with f.if_(f.compare("ne", error, NULL), likely=False):
        f.ret(error)


def _define_fits(module: Module) -> Function:
    """`bool fits(frame, route, words)` writes the words, and tells whether the variant's guard holds."""
    evaluate = define_evaluate(module)
    code = Code(module, "fits", I1, [PTR] * 3)
    f = code.f
    frame, route, words = (
        Fields(f, api.CallFrame, f.parameters[0]),
        code.record(Route, f.parameters[1]),
        f.parameters[2],
    )
    f.call("memcpy", PTR, words, route.item("words", Content, 0).address, f.mul(route.length("words"), 8))
    operands = Fields(f, api.Arguments, frame.address("args"))["args"]
    results = Fields(f, api.Results, frame.address("rets"))["rets"]
    with route.each("arrays", Array) as array:
        buffer = code.element(
            PTR, f.select(array.is_set("is_result"), results, operands), array.word("position")
        )
        start = f.load(I64, Fields(f, api.Buffer, buffer).address("data"))
        for n, word in enumerate((start, start, f.add(start, array.word("nbytes")))):
            code.put(word, words, f.add(array.word("word"), n))
    code.require_equal(f.call(evaluate, I64, route.item("guard", Test, 0).address, words), Verdict.HOLDS)
    return code.finish()


def _define_execute(module: Module, shared_address: Value) -> Function:
    """`error execute(frame, device type, stream)`."""
    fits = _define_fits(module)
    code = Code(module, "execute", PTR, [PTR, I64, PTR])
    f = code.f
    (frame, device_type, stream), shared = f.parameters, Fields(f, Shared, shared_address)
    attributes = Fields(f, api.Attributes, Fields(f, api.CallFrame, frame).address("attrs"))["attrs"]
    key = f.load(I64, Fields(f, api.Scalar, f.load(PTR, attributes))["value"])
    first = f.load(PTR, f.offset(shared.address("routes"), f.and_(key, BUCKETS - 1), I64), ordering="acquire")
    words, found = f.allocate(I64, MAX_WORDS), f.variable(PTR, first)
    with f.loop() as loop:
        with f.if_(f.compare("eq", found.get(), NULL), likely=False):
            _pass_on(f, f.call(shared["find_route"], PTR, frame, key, device_type, stream, found.address))
            code.passes(fits, frame, found.get(), words)
            f.jump(loop.exit)
        route = code.record(Route, found.get())
        with f.if_(
            f.and_(f.compare("eq", route.word("key"), key), f.compare("eq", route.pointer("stream"), stream))
        ):
            f.jump_if(code.passes(fits, frame, route.address, words), loop.exit, likely=True)
        found.set(route.pointer("following"))
    _launch(code, shared, frame, code.record(Route, found.get()), words)
    return code.finish(NULL, NULL)


def _ask_for_huge_pages(code: Code, route: Record, words: Value) -> None:
    """`huge_pages.advise`, for each large result."""
    if huge_pages.ADVICE is None:
        return
    f, page = code.f, huge_pages.PAGE_BYTES
    with route.each("arrays", Array) as array:
        is_large = f.compare("sge", array.word("nbytes"), huge_pages.LEAST_BYTES)
        with f.if_(f.and_(array.is_set("is_result"), is_large), likely=False):
            address = code.element(I64, words, array.word("word"))
            start, end = (
                f.and_(f.add(address, page - 1), -page),
                f.and_(f.add(address, array.word("nbytes")), -page),
            )
            f.call("madvise", I32, start, f.sub(end, start), constant(I32, huge_pages.ADVICE))


def _launch(code: Code, shared: Fields, frame: Value, route: Record, words: Value) -> None:
    f = code.f
    record, status = f.variable(PTR, route.pointer("fault_record")), f.variable(I32, 0)
    with f.if_(f.not_(route.is_set("fault_record"))):
        claim, own = f.variable(I64, 0), f.allocate(I64, Fault.LENGTH)
        code.put(0, own, Fault.SITE)
        code.put(claim.address, words, Word.FAULT_CLAIM)
        code.put(own, words, Word.FAULT_RECORD)
        record.set(own)
        _ask_for_huge_pages(code, route, words)

    def has_fault() -> Value:
        return f.compare("ne", code.element(I64, record.get(), Fault.SITE), 0)

    with f.if_(f.not_(has_fault()), likely=True):
        status.set(
            f.call(route.pointer("submit"), I32, route.pointer("state"), route.pointer("stream"), words)
        )
    with f.if_(f.or_(f.compare("ne", status.get(), 0), has_fault()), likely=False):
        f.ret(f.call(shared["report"], PTR, frame, route.address, status.get(), record.get()))
