"""Making and copying arrays."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from polykern.adapters.interface import Memory
from polykern.compiler.signature import named_dtype
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime import capturing, devices
from polykern.runtime.array import Array, allocate, over
from polykern.runtime.devices import Device
from polykern.runtime.layout import Layout, contiguous, integers
from polykern.runtime.pool import Block, Loan, Pool, memory_kind
from polykern.runtime.queues import Queue, stream_of
from polykern.runtime.views import View, check_addressable, converted, host_view, view_of
from polykern.spec import MemoryKind

Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

_MOST_REQUESTS = 1024
_requests: dict[tuple[Any, ...], tuple[Pool, Layout, object]] = {}  # arguments of `empty` that were checked
os.register_at_fork(after_in_child=_requests.clear)


def device_of(device: Device | str | None) -> Device:
    if isinstance(device, Device):
        return device
    if isinstance(device, str):
        return devices.selected(device)
    return devices.host_device() if device is None else devices.device(device)


def shape_of(shape: Any) -> tuple[int, ...]:
    lengths = integers(shape, "shape")
    if lengths and min(lengths) < 0:
        raise ArgumentValueError(f"shape {lengths} has a negative length")
    return lengths


def dtype_of(dtype: Any) -> np.dtype[Any]:
    try:
        result = named_dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{dtype!r} is not a NumPy dtype") from None
    if (
        result.hasobject
        or result.kind in "SUT"
        or result.subdtype
        or not result.itemsize
        or not result.isnative
    ):
        raise ArgumentTypeError(f"a pk.Array cannot hold dtype {result}")
    return result


def empty(
    shape: Shape,
    dtype: DTypeLike = np.float64,
    *,
    device: Device | str | None = None,
    memory: str = "device",
) -> Array[Any]:
    """An array whose values are unspecified. With no `device` it is on the CPU."""
    if isinstance(device, str):
        device = devices.selected(device)
    try:
        pool, layout, checked = _requests[shape, dtype, device, memory]
    except (KeyError, TypeError):
        checked = None
    # `True` and `1.0` are equal to 1, and are no lengths.
    if checked is None or not (
        shape is checked or type(shape) is int or (type(shape) is tuple and {*map(type, shape)} == {int})
    ):
        layout = contiguous(dtype_of(dtype), shape_of(shape))
        kind = memory_kind(memory)
        pool = device_of(device).open().pools[kind]
        if len(_requests) >= _MOST_REQUESTS:
            _requests.clear()
        with suppress(TypeError):
            _requests[shape, dtype, device, memory] = pool, layout, shape
    claim = pool.take(layout.high)
    return over(claim.block, claim, layout)


def zeros(
    shape: Shape,
    dtype: DTypeLike = np.float64,
    *,
    device: Device | str | None = None,
    memory: str = "device",
) -> Array[Any]:
    """An array of zeros."""
    return full(shape, np.zeros((), dtype_of(dtype)), device=device, memory=memory)


def full(
    shape: Shape,
    value: Any,
    dtype: DTypeLike | None = None,
    *,
    device: Device | str | None = None,
    memory: str = "device",
) -> Array[Any]:
    """An array with one value throughout. With no `dtype` it has the one that NumPy gives the value."""
    result = empty(
        shape, converted(value, None).dtype if dtype is None else dtype, device=device, memory=memory
    )
    result.fill(value)
    return result


def asarray(
    x: Any,
    dtype: DTypeLike | None = None,
    *,
    device: Device | str | None = None,
    memory: str | None = None,
    copy: bool | None = None,
) -> Array[Any]:
    """`x` as a `pk.Array`, sharing its memory if it is already where it is wanted.

    A host array that is given a `device` is copied even for the CPU, so that a program means the same on
    every device; `copy=False` shares it instead, and raises where that is impossible.
    """
    from polykern.runtime import transfers

    wanted = None if dtype is None else dtype_of(dtype)
    view = view_of(x, "x") or host_view(converted(x, wanted))
    if wanted is None:
        own = view.layout.dtype
        wanted = dtype_of(own if own.isnative else own.newbyteorder("="))
    home = view.device if device is None and view.device else device_of(device)
    own_kind = view.block.kind if view.block and view.device is home else MemoryKind.DEVICE
    kind = own_kind if memory is None else memory_kind(memory)
    in_place = view.device is home if view.device else home.info.is_host and (device is None or copy is False)
    if in_place and not copy and kind is own_kind and wanted == view.layout.dtype:
        return x if isinstance(x, Array) else borrow(view, home)
    if copy is False:
        raise ArgumentValueError(f"x cannot become a {wanted} array on {home} without a copy")
    if view.device is not home:
        capturing.refuse(home, "a copy from the host or another device")
    if wanted != view.layout.dtype:
        view = host_view(converted(transfers.on_host(view, None).numpy(), wanted))
    result = allocate(home, kind, contiguous(wanted, view.layout.shape))
    transfers.copy(result._polykern_view(), view, None)
    return result


def borrow(view: View, device: Device) -> Array[Any]:
    check_addressable(view, "x")
    opened, low = device.open(), view.address + view.layout.low
    memory = Memory(low, low if opened.is_host else None)
    block = Block(opened, MemoryKind.DEVICE, memory, view.layout.high - view.layout.low)
    block.exposed = True
    if not opened.is_host:
        block.writer = view.stream or opened.streams.default
        block.users = (block.writer,)
        if block.writer.transient:
            block.writer.tail = block.writer.record()
    owner = view.owner if view.tensor is None else view.tensor.detach()
    return over(block, Loan(block, owner), view.layout, -view.layout.low, view.writable)


def keep_with(array: Array[Any], owner: object) -> None:
    """Replace what a borrowed array keeps alive."""
    assert isinstance(array._owner, Loan)
    array._owner.owner = owner


def copy(dst: Any, src: Any, queue: Queue | None = None) -> None:
    """Copy between arrays of one shape and dtype, wherever they are. They may overlap.

    A copy within one device is queued; one to or from the host, or another device, is finished on return.
    """
    from polykern.runtime import transfers

    target, source = view_of(dst, "dst"), view_of(src, "src")
    if target is None or source is None:
        name, value = ("src", src) if target else ("dst", dst)
        raise ArgumentTypeError(f"{name} must be an array, not {type(value).__name__}")
    dtype_of(target.layout.dtype)
    transfers.copy(target, source, stream_of(queue))
