"""The generated submit function. It keeps the GIL, which guards the kernel's state and the command list."""

from __future__ import annotations

from functools import reduce

from polykern.adapters import geometry, statuses
from polykern.adapters.fields import Fields
from polykern.adapters.geometry import AXES
from polykern.adapters.level_zero.api import ABSENT
from polykern.adapters.level_zero.layout import TOO_MANY_AT_ONCE, Kernel, Shared
from polykern.adapters.portable import arguments, shapes
from polykern.adapters.portable.entry import NEVER, Entry
from polykern.native.builder import FALSE, I32, I64, PTR, Function, Module, Value, constant
from polykern.spec import Passing

_NULL = constant(PTR, 0)
_NO_EVENTS = _NULL, constant(I32, 0), _NULL


def generate() -> Module:
    module = Module()
    f = module.function("submit", I32, [PTR, PTR, PTR])
    state, queue, words = f.parameters
    kernel, entry = Fields(f, Kernel, state), Fields(f, Entry, state)
    device = Fields(f, Shared, kernel["device"])
    refuse_if(f, f.not_(device.is_set("is_usable")), statuses.FORKED)
    shape, grid = shapes.settle(f, entry, words)
    for axis, groups in zip(AXES, grid, strict=True):  # A 32-bit global offset could reach no further.
        geometry.refuse_if(f, f.compare("ugt", groups, entry[f"most_blocks_{axis}"]))
    with f.if_(entry.is_set("is_foreign")):
        too_much = f.compare("ugt", arguments.local_bytes(f, entry, words), kernel["most_local_bytes"])
        refuse_if(f, too_much, statuses.TOO_MUCH_LOCAL_MEMORY)

    with f.if_(f.and_(device.is_set("launch_with_arguments"), f.not_(kernel.is_set("is_cooperative")))):
        with arguments.changed(f, entry, words, device["epoch"]):
            pass
        entry["epoch"] = NEVER  # Should the driver lack the call, nothing is set.
        given = kernel["handle"], *_by_value(f, grid), *_by_value(f, shape), kernel["values"], _NULL
        status = f.call(device["launch_with_arguments"], I32, queue, *given, *_NO_EVENTS)
        with f.if_(f.not_(is_absent(f, status)), likely=True):
            f.ret(status)
        device["launch_with_arguments"] = 0

    _set_arguments(f, device, kernel, entry, words)
    _set_group_size(f, device, kernel, shape)
    with f.if_(kernel.is_set("is_cooperative")):
        _check_cooperative(f, device, kernel, grid)
    counts = f.allocate(I32, len(AXES))
    for index, groups in enumerate(grid):
        f.store(_narrow(f, groups), f.offset(counts, index, I32))
    launch = f.select(kernel.is_set("is_cooperative"), device["launch_cooperative"], device["launch"])
    f.ret(f.call(launch, I32, queue, kernel["handle"], counts, *_NO_EVENTS))
    return module


def refuse_if(f: Function, condition: Value, status: Value | int) -> None:
    with f.if_(condition, likely=False):
        f.ret(status)


def is_absent(f: Function, status: Value) -> Value:
    return reduce(f.or_, (f.compare("eq", status, result) for result in ABSENT))


def call(f: Function, entry_point: Value, *given: Value) -> None:
    """Return its status unless that is 0."""
    status = f.call(entry_point, I32, *given)
    refuse_if(f, f.compare("ne", status, 0), status)


def _narrow(f: Function, value: Value) -> Value:
    return f.resize(value, I32, signed=False)


def _by_value(f: Function, triple: list[Value]) -> tuple[Value, Value]:
    """A structure of three uint32, which x86-64 and Arm both pass in two registers."""
    x, y, z = triple
    return f.or_(x, f.binary("shl", y, 32)), z


def _set_arguments(f: Function, device: Fields, kernel: Fields, entry: Fields, words: Value) -> None:
    with arguments.changed(f, entry, words, device["epoch"]) as (index, parameter):
        is_local = f.compare("eq", parameter["passing"], Passing.LOCAL_MEMORY)
        size = f.select(is_local, parameter["value"], parameter["nbytes"])
        value = f.select(is_local, _NULL, parameter["bytes"])
        call(f, device["set_argument"], kernel["handle"], _narrow(f, index), size, value)


def _set_group_size(f: Function, device: Fields, kernel: Fields, shape: list[Value]) -> None:
    differs = FALSE
    for axis, size in zip(AXES, shape, strict=True):
        differs = f.or_(differs, f.compare("ne", size, kernel[f"group_{axis}"]))
    with f.if_(differs):
        kernel["group_x"] = 0
        call(f, device["set_group_size"], kernel["handle"], *(_narrow(f, size) for size in shape))
        for axis, size in zip(AXES, shape, strict=True):
            kernel[f"group_{axis}"] = size


def _check_cooperative(f: Function, device: Fields, kernel: Fields, grid: list[Value]) -> None:
    """Groups that wait for one that cannot start would hang the device."""
    suggested = f.variable(I32, 0)
    call(f, device["count_cooperative"], kernel["handle"], suggested.address)
    room = f.resize(suggested.get(), I64, signed=False)
    for groups in grid:
        room = f.binary("udiv", room, groups)
    refuse_if(f, f.compare("eq", room, 0), TOO_MANY_AT_ONCE)
