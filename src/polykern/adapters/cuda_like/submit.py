"""The generated code through which every call that needs a context reaches the driver.

It makes the device's primary context current for that one call, so another library's stays as it was. Being
native, it cannot be parted from its clean-up by a `KeyboardInterrupt`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from polykern.adapters import geometry
from polykern.adapters.cuda_like import tensor_maps
from polykern.adapters.cuda_like.api import Api, Numbers
from polykern.adapters.cuda_like.layout import CALL_ARGUMENTS, Device, Program
from polykern.adapters.fields import Fields
from polykern.adapters.statuses import FORKED
from polykern.native.builder import I32, I64, PTR, Function, Module, Value, Variable, constant


def generate(api: Api) -> Module:
    module = Module()
    _define_call(module, api)
    _define_submit(module, api)
    return module


@contextmanager
def in_context(f: Function, api: Api, device: Fields) -> Iterator[Variable]:
    """Run the body with the device's context current, if that can be done. Gives the status."""
    status = f.variable(I32, FORKED)
    with f.if_(device.is_set("is_usable"), likely=True):
        current = f.variable(PTR, 0)  # A device's number fills only its low half.
        f.call(device["current_context"], I32, current.address)
        foreign = f.compare("ne", current.get(), device["context"])
        status.set(0)
        with f.if_(foreign):
            status.set(f.call(device["push_context"], I32, device["context"]))
        with f.if_(f.compare("eq", status.get(), 0), likely=True):
            yield status
            with f.if_(foreign):
                f.call(device["pop_context"], I32, current.address if api.has_contexts else current.get())


def _define_call(module: Module, api: Api) -> None:
    """`int32 call(device, entry point, arguments...)`, for which fewer arguments do no harm.

    The thread's capture mode is relaxed meanwhile, or an allocation or a query would spoil a graph that
    PyTorch is capturing on any thread.
    """
    f = module.function("call", I32, [PTR] * (2 + CALL_ARGUMENTS))
    device, (entry_point, *arguments) = Fields(f, Device, f.parameters[0]), f.parameters[1:]
    with in_context(f, api, device) as status:
        mode = f.variable(I32, api.numbers.stream_capture_mode_relaxed)
        f.call(device["exchange_capture_mode"], I32, mode.address)
        status.set(f.call(entry_point, I32, *arguments))
        f.call(device["exchange_capture_mode"], I32, mode.address)
    f.ret(status.get())


def _define_submit(module: Module, api: Api) -> None:
    """It keeps the GIL, so that launches reach the driver in the order in which the runtime noted them."""
    f = module.function("submit", I32, [PTR, PTR, PTR])
    program, (stream, words) = Fields(f, Program, f.parameters[0]), f.parameters[1:]
    device = Fields(f, Device, program["device"])
    extent = geometry.threads(f, program, words)
    block = geometry.block(f, device, program, extent, program["spread"])
    grid = geometry.grid(f, device, program, extent, block)
    parameters = _parameter_buffer(f, api.numbers, words, program.address("parameter_bytes"))
    limits = _limits(f, device, block, most) if (most := api.most_threads_along_axis) else device
    with in_context(f, api, device) as status:
        null = constant(PTR, 0)
        listed, extra = f.variable(PTR, null), f.variable(PTR, parameters)
        with f.if_(program.is_set("map_count"), likely=False):
            listed.set(tensor_maps.parameters(f, program, words, status))
            extra.set(null)
        with (
            f.if_(f.compare("eq", status.get(), 0), likely=True),
            geometry.parts(f, limits, grid, status, words) as (_, part),
        ):
            sizes = [f.resize(size, I32, signed=False) for size in (*part, *block, program["local_bytes"])]
            status.set(
                f.call(device["launch"], I32, program["function"], *sizes, stream, listed.get(), extra.get())
            )
    f.ret(status.get())


def _limits(f: Function, device: Fields, block: list[Value], most_threads: int) -> Fields:
    """The most blocks of this shape along each axis."""
    limits = Fields(f, Device)
    for axis, threads in zip(geometry.AXES, block, strict=True):
        room = f.binary("udiv", constant(I64, most_threads), threads)
        limits[f"most_blocks_{axis}"] = f.intrinsic("umin", device[f"most_blocks_{axis}"], room)
    return limits


def _parameter_buffer(f: Function, numbers: Numbers, words: Value, size: Value) -> Value:
    """The launch's `extra` argument: the words are already laid out as the kernel's parameters are."""
    items = (
        constant(PTR, numbers.launch_param_buffer_pointer),
        words,
        constant(PTR, numbers.launch_param_buffer_size),
        size,
        constant(PTR, numbers.launch_param_end),
    )
    extra = f.allocate(PTR, len(items))
    for index, item in enumerate(items):
        f.store(item, f.offset(extra, index, PTR))
    return extra
