"""The arrays that a fused function takes and makes: NumPy's, polykern's or PyTorch's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polykern.errors import ArgumentValueError
from polykern.interop.pytorch import has_tangent
from polykern.language.tiles import Packed
from polykern.runtime import creation, ordering
from polykern.runtime.array import Array, allocate
from polykern.runtime.devices import host_device
from polykern.runtime.layout import Layout, strided
from polykern.runtime.views import View, check_addressable, view_of
from polykern.spec import MemoryKind
from polykern.tensor.nodes import supported

if TYPE_CHECKING:
    from polykern.runtime.devices import Device

_PLAIN = {type(None), bool, int, float, str, tuple, list, dict}


class Input(NamedTuple):
    """What a plan takes for granted of an array. A packed one has its matrix's shape, and no strides."""

    layout: Layout
    device: Device | None
    library: Library
    is_packed: bool


class Library(NamedTuple):
    """`maker` gives what allocates such an array, and `view` takes a layout and an offset in bytes."""

    rank: int  # results are of the highest among the inputs
    maker: Callable[[Layout, Device], Callable[[], Any]]
    view: Callable[[Any, Layout, int], Any]


def _numpy_view(array: Any, layout: Layout, offset: int) -> Any:
    if array.flags.c_contiguous and layout.size:
        return np.ndarray(layout.shape, array.dtype, array, offset, layout.strides)
    address, is_read_only = array.__array_interface__["data"]
    return layout.over(address + offset, array, not is_read_only)


def _array_maker(layout: Layout, device: Device) -> Callable[[], Any]:
    return partial(allocate, device, MemoryKind.DEVICE, layout)


def _tensor_maker(layout: Layout, device: Device) -> Callable[[], Any]:
    torch = sys.modules["torch"]
    place = torch.device("cpu") if device.info.is_host else torch.device("cuda", device.index)
    strides = tuple(stride // layout.dtype.itemsize for stride in layout.strides)
    return partial(
        torch.empty_strided, layout.shape, strides, dtype=getattr(torch, layout.dtype.name), device=place
    )


def _tensor_view(tensor: Any, layout: Layout, offset: int) -> Any:
    size = layout.dtype.itemsize
    if min(layout.strides, default=0) < 0:
        raise ArgumentValueError("a slice of a PyTorch tensor cannot have a negative step")
    return tensor.as_strided(
        layout.shape, [s // size for s in layout.strides], tensor.storage_offset() + offset // size
    )


NUMPY = Library(0, lambda layout, _: partial(np.empty, layout.shape, layout.dtype), _numpy_view)
POLYKERN = Library(1, _array_maker, Array._moved)
PYTORCH = Library(2, _tensor_maker, _tensor_view)


def _packed_traits(value: Packed) -> tuple[Any, ...]:
    blocks, rows, columns = value
    return (
        _array_traits(blocks) if type(blocks) is Array else (identify(blocks) or (0, None))[1],
        rows,
        columns,
    )


def _tensor_traits(value: Any) -> tuple[Any, ...] | None:
    torch = sys.modules["torch"]
    if value.requires_grad and torch.is_grad_enabled():
        raise ArgumentValueError(
            "a fused function computes no gradients: call it under torch.no_grad(), or with .detach()"
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(value) or has_tangent(torch, value):
        raise ArgumentValueError(
            "a fused function takes no part in torch.func or in forward-mode derivatives"
        )
    if value.layout is not torch.strided or value.is_nested or value.is_neg():
        return None
    return type(value), value.dtype, value.shape, value.stride(), value.device


ATTRIBUTES = {
    np.ndarray: ("dtype", "shape", "strides"),
    Array: ("_layout.dtype", "_layout.packed", "_block.opened"),
}
_array_traits = attrgetter(*ATTRIBUTES[Array])
_TRAITS: dict[type, Callable[[Any], Any]] = {
    np.ndarray: attrgetter(*ATTRIBUTES[np.ndarray]),
    Array: _array_traits,
    Packed: _packed_traits,
}


def traits_of(kind: type) -> Callable[[Any], Any] | None:
    """What gives all that such an array's `Input` depends on, or None unless launches get it as it is."""
    if kind in _TRAITS:
        return _TRAITS[kind]
    return _tensor_traits if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor) else None


def identify(value: Any) -> tuple[Any, Any] | None:
    """If a value is an array: it as launches are to get it, and its traits."""
    if type(value) in _PLAIN:
        return None
    if (find := traits_of(type(value))) and (traits := find(value)):
        return value, traits
    if isinstance(value, bytes | bytearray) or not (view := view_of(value, "an argument")):
        return None
    return identify(view.numpy() if view.device is None else creation.asarray(value))


def describe(value: Any, name: str) -> Input:
    """Of what `identify` gave."""
    is_packed = type(value) is Packed
    view = view_of(value.blocks if is_packed else value, name)
    if not view:
        raise ArgumentValueError(f"{name} is not as pk.pack made it")
    check_addressable(view, name)
    dtype = supported(view.layout.dtype, name)
    if is_packed:
        return Input(strided(dtype, value.shape, (0, 0)), view.device, NUMPY, True)
    library = PYTORCH if view.tensor is not None else POLYKERN if view.block else NUMPY
    return Input(view.layout, view.device, library, False)


def home_of(inputs: Sequence[Input]) -> tuple[Device, Library]:
    """Where a function runs, and what its results are."""
    named = ((f"array {n}", View(each.layout, 0, False, None, each.device)) for n, each in enumerate(inputs))
    device = ordering.common_device(named, None) or host_device()
    # An array on the host that meets those of a device is copied there, and has no say.
    at_home = (each.library for each in inputs if each.device is device or device.info.is_host)
    return device, max(at_home, key=lambda library: library.rank, default=NUMPY)
