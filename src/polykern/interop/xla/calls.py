"""The calls that JAX has traced, and what the handler asks of Python.

A compiled JAX function names a call by a digest of its content. So JAX's cache on disk stays valid, and a
function from another process gives an error. Calls are kept for good, as that function may be.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.adapters.fields import immortal
from polykern.errors import DeviceNotFoundError, DriverError, NameNotFoundError
from polykern.interop.xla import api, handler
from polykern.interop.xla.handler import BUCKETS, Array, Content, Route
from polykern.native import routines
from polykern.runtime.devices import OpenDevice, device_holding, host_device
from polykern.runtime.launcher import recipe, records
from polykern.runtime.locks import SETUP
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.plan import Target
    from polykern.compiler.trace import Trace
    from polykern.runtime.streams import Stream
    from polykern.runtime.variants import Family, Program

TARGET = "polykern_launch"


class Call(NamedTuple):
    trace: Trace
    family_for: Callable[[Trace, Target], Family]
    words: tuple[int, ...]
    arrays: tuple[Array, ...]


class _Kept(NamedTuple):
    """What a route needs alive."""

    table: Any
    program: Program
    stream: int
    owner: Stream | None  # of the fault record


_calls: dict[int, Call] = {}
_routes: dict[tuple[int, int, int], int] = {}
_kept: dict[int, _Kept] = immortal({})


def register(call: Call) -> int:
    """The key by which XLA names it."""
    content = repr((call.trace.digest, call.words, call.arrays)).encode()
    key = int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1
    _calls.setdefault(key, call)
    return key


@cache
def handlers() -> dict[str, Any]:
    """For each of XLA's platforms."""
    pointer, word = ctypes.c_void_p, ctypes.c_int64
    for name, function, parameters in (
        ("describe", _describe, ()),
        ("find_route", _find_route, (word, word, word, pointer)),
        ("report", _report, (word, ctypes.c_int32, word)),
    ):
        callback = immortal(ctypes.CFUNCTYPE(pointer, word, *parameters)(_giving_errors(function)))
        setattr(_shared(), name, ctypes.cast(callback, pointer))
    return {platform: api.Function(_library()[platform]) for platform in handler.PLATFORMS}


def _library() -> Any:
    return routines.load("xla_handler", handler.generate, ["shared", *handler.PLATFORMS])


def _shared() -> handler.Shared:
    return handler.Shared.from_address(_library()["shared"])


def _giving_errors(function: Callable[..., None]) -> Callable[..., int | None]:
    """No exception can cross XLA, so its text does."""

    def callback(address: int, *arguments: int) -> int | None:
        frame = api.CallFrame.from_address(address)
        try:
            function(frame, *arguments)
        except BaseException as error:
            text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace")
            request = api.ErrorRequest(ctypes.sizeof(api.ErrorRequest), None, text, api.INVALID_ARGUMENT)
            create = api.Function(api.Api.from_address(frame.api).XLA_FFI_Error_Create)
            made: int = create(ctypes.byref(request))
            return made
        return None

    return callback


def _describe(frame: api.CallFrame) -> None:
    """XLA asks which version the handler speaks. Minor ones only add to the interface."""
    extension = api.MetadataExtension.from_address(frame.extension_start)
    version = api.Api.from_address(frame.api).api_version
    if extension.extension_base.type != api.METADATA_EXTENSION or version.major_version != api.MAJOR_VERSION:
        raise DriverError("this version of JAX is too new: upgrade polykern")
    metadata = api.Metadata.from_address(extension.metadata)
    metadata.api_version, metadata.traits = version, 0


def _address(frame: api.CallFrame, array: Array) -> int:
    buffers = frame.rets.rets if array.is_result else frame.args.args
    return (
        api.Buffer.from_address((ctypes.c_int64 * (array.position + 1)).from_address(buffers)[-1]).data or 0
    )


def _find_route(frame: api.CallFrame, key: int, device_type: int, stream: int, place: int) -> None:
    if not (call := _calls.get(key)):
        raise NameNotFoundError("this function calls a kernel that JAX has not traced in this process")
    words = list(call.words)
    for array in call.arrays:
        start = _address(frame, array)
        words[array.word : array.word + 3] = start, start, start + array.nbytes
    largest = max(call.arrays, key=lambda array: array.nbytes)
    is_host = device_type == handler.PLATFORMS["cpu"]
    if not (device := host_device() if is_host else device_holding(words[largest.word], device_type)):
        raise DeviceNotFoundError("JAX runs the kernel on a device that is not among pk.devices()")
    opened = device.open()
    program = call.family_for(call.trace, device.info.target).load(call.trace, opened, words)
    with SETUP:
        if (known := (key, stream, program.number)) not in _routes:
            _routes[known] = _add_route(key, call, program, stream)
    ctypes.c_int64.from_address(place).value = _routes[known]


@cache
def _fault_owner(opened: OpenDevice) -> Stream:
    """XLA may destroy its streams at any time, so one of ours holds their faults."""
    return opened.streams.create()


def _add_route(key: int, call: Call, program: Program, stream: int) -> int:
    words, owner = list(call.words), None if program.opened.is_host else _fault_owner(program.opened)
    words[Word.TAG] = program.number
    if owner:
        words[Word.FAULT_CLAIM], words[Word.FAULT_RECORD] = owner.fault_words
    chains: Sequence[int] = _shared().routes
    route = Route(
        chains[key % BUCKETS],
        key,
        stream,
        tuple(map(Content, words)),
        call.arrays,
        (recipe.test_of(program.plan.guard, {}),),
        *program.opened.context.detached(program.submitter),
        ctypes.addressof(owner.host_record) if owner else 0,
    )
    address: int = (table := records.pack(route)).ctypes.data
    _kept[address] = _Kept(table, program, stream, owner)
    with SETUP:  # Taking a lock orders the table's stores before this one.
        _shared().routes[key % BUCKETS] = address
    return address


def _report(frame: api.CallFrame, route: int, status: int, record: int) -> None:
    """On a device, the fault may be that of an earlier launch."""
    _, program, stream, owner = _kept[route]
    if status or not owner:
        raise program.failure(status, record)
    owner.context.wait(stream)
    fault = owner.take_fault()
    owner.drain()
    raise fault or DriverError("a kernel has faulted, as was raised on another thread")
