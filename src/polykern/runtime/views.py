"""Any array that a launch or a copy accepts, described in one way."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from polykern.adapters.interface import Memory, Place
from polykern.compiler.signature import alignment_of
from polykern.errors import ArgumentTypeError, ArgumentValueError, IntegerOverflowError
from polykern.interop import dlpack, pytorch
from polykern.runtime.devices import Device, device_holding, dlpack_device
from polykern.runtime.layout import Layout, strided

if TYPE_CHECKING:
    from polykern.runtime.pool import Block
    from polykern.runtime.streams import Stream

_NO_ARRAYS = np.generic, type

_ADVICE = {  # on what is no array for a kernel, by the library that it is from
    "dask": "map the kernel over its blocks with pk.dask_function",
    "jax": "pass an array of numbers, such as jax.random.key_data(...) of a key",
    "scipy": "pass the arrays that it is made of, such as .data, .indices and .indptr",
    "pandas": "pass .to_numpy() of it, or for an output a new array",
    "xarray": "pass .data of it",
}


class View(NamedTuple):
    """An array: a host array if it has no device, polykern's if it has a block, else another library's."""

    layout: Layout
    address: int  # the launch word for element (0, ..., 0)
    writable: bool
    owner: object  # keeps the memory alive
    device: Device | None = None
    block: Block | None = None
    offset: int = 0  # within the block
    stream: Stream | None = None  # its library's current stream, if the library tells
    tensor: Any = None  # set for a PyTorch tensor
    source: Any = None  # another library's device array, which can tell its current stream again

    def moved(self, layout: Layout, offset: int = 0) -> View:
        """Another view of the same memory, which starts `offset` bytes further on."""
        return View(layout, self.address + offset, *self[2:6], self.offset + offset, *self[7:])

    def owned_by(self, owner: object) -> View:
        return tuple.__new__(View, (*self[:3], owner, *self[4:]))

    @property
    def is_on_host(self) -> bool:
        return self.device is None or self.device.info.is_host

    @property
    def is_usual(self) -> bool:
        """Whether it is of a kind that the native launcher reads."""
        if isinstance(self.owner, np.ndarray):
            return not isinstance(cast(object, self.owner.base), memoryview)
        return self.block is not None or self.tensor is not None

    @property
    def needs_staging(self) -> bool:
        """Whether no kernel but the host's can use it in place."""
        return self.block.reached_by is None if self.block else self.device is None

    def place(self) -> Place:
        """Where its lowest byte is, for a copy."""
        if self.block and not self.block.opened.is_host:
            return Place(self.block.memory, self.offset + self.layout.low)
        if self.is_on_host:
            return Place(None, self.address + self.layout.low)
        return Place(Memory(self.address + self.layout.low, None), 0)

    def numpy(self) -> NDArray[Any]:
        """A NumPy array over memory that the host can reach."""
        start = self.block and self.block.memory.host_address
        return self.layout.over(start + self.offset if start else self.address, self.owner, self.writable)

    def overlaps(self, other: View) -> bool:
        return (
            self.address + self.layout.low < other.address + other.layout.high
            and other.address + other.layout.low < self.address + self.layout.high
        )


def host_view(array: NDArray[Any], name: str = "") -> View:
    address, read_only = array.__array_interface__["data"]
    return View(strided(array.dtype, array.shape, array.strides), address, not read_only, array)


# For the usual classes. Those two subclasses add nothing which a kernel would lose.
_readers: dict[type, Callable[[Any, str], View]] = dict.fromkeys(
    (np.ndarray, np.memmap, np.recarray), host_view
)


def view_over(
    device: Device,
    handle: int,
    offset: int,
    layout: Layout,
    owner: object,
    writable: bool = True,
    stream: Stream | None = None,
    source: object = None,
) -> View:
    """An array whose element (0, ..., 0) is so many bytes into the memory, which `owner` keeps alive."""
    if handle:
        device.admit("memory", handle)
    word, nbytes, may_write, keeper = device.open().context.import_memory(handle)
    if nbytes is not None and layout.size and not 0 <= offset + layout.low < offset + layout.high <= nbytes:
        raise ArgumentValueError(
            f"the array covers bytes {offset + layout.low} to {offset + layout.high} of a buffer of {nbytes}"
        )
    owner = owner if keeper is None else (owner, keeper)
    return View(layout, word + offset, writable and may_write, owner, device, None, 0, stream, None, source)


def view_of(value: Any, name: str) -> View | None:
    """Describe a value if it is an array. `name` is what errors call it."""
    if read := _readers.get(type(value)):
        return read(value, name)
    if hasattr(type(value), "_polykern_view"):
        view: View = value._polykern_view()
        return view
    if isinstance(value, View):
        return value
    if isinstance(value, np.ndarray):
        raise ArgumentTypeError(
            f"{name} is a {type(value).__name__}, whose meaning a kernel would lose: "
            "pass np.asarray(...) of it to use the bare elements"
        )
    if isinstance(value, _NO_ARRAYS):
        return None
    if type(value) is getattr(sys.modules.get("cupy"), "ndarray", None):
        from polykern.interop import cupy

        return _readers.setdefault(type(value), cupy.Reader().view_of)(value, name)
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _tensor_view(value, name)
    if "pyopencl" in sys.modules and any(c.__module__.startswith("pyopencl") for c in type(value).__mro__):
        from polykern.interop import pyopencl

        if shared := pyopencl.view_of(value, name):
            return shared
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise ArgumentTypeError(f"{name} is being traced by JAX: call the kernel through pk.jax_function")
    if (buffer := buffer_of(value, name)) is not None:
        return host_view(buffer)
    if hasattr(value, "__dlpack__"):
        return _dlpack_view(value, name)
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _cuda_array_view(value, interface, name)


def buffer_of(value: Any, name: str) -> NDArray[Any] | None:
    """A NumPy array over a value's buffer, if it has one. C's `char` becomes uint8, as `bytes` does."""
    try:
        memory = memoryview(value)
    except TypeError:
        return None
    except (ValueError, BufferError, RuntimeError) as error:  # Device arrays refuse in all these ways.
        if hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__"):
            return None
        raise ArgumentValueError(f"{name} is a {type(value).__name__} with no buffer: {error}") from None
    try:
        array = np.asarray(memory)
    except (ValueError, RuntimeError):
        raise ArgumentTypeError(
            f"{name} is a buffer of format {memory.format!r}, which is no dtype: "
            "give it one with np.frombuffer(..., dtype)"
        ) from None
    return array.view(np.uint8) if memory.format[-1] == "c" else array


def advice_on_passing(
    value: object, otherwise: str = "annotate the parameter with pk.Const to compile a value in"
) -> str:
    """What to do with a value that `view_of` does not take."""
    if isinstance(value, list | range):
        return "pass a NumPy array or a tuple"
    if hasattr(type(value), "__array__") or hasattr(value, "__array_interface__"):
        otherwise = "pass np.asarray(...) of it, which may be a copy"
    return _ADVICE.get(dlpack.library_of(value), otherwise) if hasattr(type(value), "shape") else otherwise


def advice_on_writing(values: Sequence[object]) -> str:
    """What to do if one of a launch's values is a read-only output."""
    if any(dlpack.library_of(value) == "jax" for value in values):
        return "JAX's arrays never change, so have the output returned by pk.jax_function"
    return "pass a writable array"


def _tensor_view(tensor: Any, name: str) -> View:
    layout, address, place = pytorch.describe(tensor, name)
    if place is None:
        return View(layout, address, True, tensor, tensor=tensor)
    device = dlpack_device(*place)
    stream = device.open().streams.borrow(pytorch.current_stream(tensor), transient=False)
    return View(layout, address, True, tensor, device, stream=stream, tensor=tensor)


def _dlpack_view(value: Any, name: str) -> View:
    place = dlpack.device_of(value, name)
    if place is None:
        return host_dlpack_view(value, name)
    device = dlpack_device(*place)
    streams = device.open().streams
    handle = dlpack.current_stream(value, *place)
    stream = None if handle is None else streams.borrow(handle, transient=True)
    number = dlpack.stream_number(place[0], (stream or streams.default).handle)
    layout, data, offset, writable, capsule = dlpack.consume(value, name, number)
    return view_over(device, data, offset, layout, capsule, writable, stream, value)


def host_dlpack_view(value: Any, name: str) -> View:
    layout, data, offset, writable, capsule = dlpack.consume(value, name, None)
    return View(layout, data + offset, writable, capsule)


def _cuda_array_view(value: Any, interface: Any, name: str) -> View:
    from polykern.interop import cuda_array

    layout, address, writable, handle = cuda_array.consume(interface, name)
    device = device_holding(address, dlpack.CUDA) if address or not layout.size else None
    if device is None:
        raise ArgumentValueError(f"{name} is not in the memory of any available CUDA device")
    stream = None if handle is None else device.open().streams.borrow(handle, transient=True)
    return View(layout, address, writable, value, device, stream=stream, source=value)


def check_addressable(view: View, name: str) -> None:
    """Refuse an array whose elements a kernel cannot load and store."""
    dtype = view.layout.dtype
    if not dtype.isnative:
        raise ArgumentValueError(f"{name} is byte-swapped ({dtype.str}): convert it with .astype(...)")
    if not dtype.itemsize:
        raise ArgumentTypeError(f"{name} has dtype {dtype}, whose elements are empty")
    if view.layout.size and (
        view.address % alignment_of(dtype) or any(stride % dtype.itemsize for stride in view.layout.strides)
    ):
        raise ArgumentValueError(f"{name} is misaligned for {dtype}: pass a copy of it")


def converted(value: Any, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """`np.asarray`, with polykern's errors."""
    try:
        return np.asarray(value, dtype)
    except (OverflowError, ValueError, TypeError) as error:
        errors = {OverflowError: IntegerOverflowError, ValueError: ArgumentValueError}
        raise errors.get(type(error), ArgumentTypeError)(str(error)) from None
