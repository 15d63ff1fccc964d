"""`pk.Array`: typed, strided memory on a device. It has views and copies, and no arithmetic."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from polykern.errors import ArgumentTypeError, ArgumentValueError, Error, ExchangeError
from polykern.interop import dlpack
from polykern.runtime import capturing, ordering
from polykern.runtime.layout import Layout, contiguous, integers, strided
from polykern.runtime.queues import Queue, stream_of
from polykern.runtime.views import View, host_view
from polykern.spec import Feature, MemoryKind

if TYPE_CHECKING:
    from collections.abc import Iterator

    from polykern.runtime.devices import Device
    from polykern.runtime.pool import Block

_new, _new_tuple = object.__new__, tuple.__new__
_NOT_FOREIGN = None, None, None  # the last fields of a view
Scalar = TypeVar("Scalar", bound=np.generic, covariant=True)


class Array(Generic[Scalar]):
    """An array on a device. `pk.empty`, `pk.zeros`, `pk.full` and `pk.asarray` make one."""

    __slots__ = ("__weakref__", "_address", "_block", "_layout", "_offset", "_owner", "_writable")
    _address: int
    _block: Block
    _layout: Layout
    _offset: int
    _owner: object
    _writable: bool

    def __init__(self, *args: object, **keywords: object) -> None:
        raise ArgumentTypeError("make a pk.Array with pk.empty, pk.zeros, pk.full or pk.asarray")

    @staticmethod
    def from_native(
        address: int,
        shape: int | tuple[int, ...],
        dtype: DTypeLike,
        device: Device | str,
        *,
        strides: tuple[int, ...] | None = None,
        owner: object = None,
        own: bool = False,
        writable: bool = True,
        queue: Queue | None = None,
    ) -> Array[Any]:
        """An array over memory from elsewhere, which follows the work that `queue` has for it.

        `owner` is kept for as long as the memory is in use; with `own`, the memory is then freed.
        """
        from polykern.runtime import native

        return native.adopt_array(address, shape, dtype, device, strides, owner, own, writable, queue)

    def _polykern_view(self) -> View:
        block = self._block
        place = (
            self._layout,
            self._address,
            self._writable,
            self._owner,
            block.opened.device,
            block,
            self._offset,
        )
        return _new_tuple(View, place + _NOT_FOREIGN)

    def _moved(self, layout: Layout, offset: int = 0) -> Array[Any]:
        return over(self._block, self._owner, layout, self._offset + offset, self._writable)

    @property
    def device(self) -> Device:
        return self._block.opened.device

    @property
    def native(self) -> int:
        """The address of element (0, ..., 0), or a `cl_mem` that starts there, while the array lives."""
        block = self._block
        block.exposed = True
        return block.opened.context.export_memory(block.memory, self._offset, True)[0]

    @property
    def memory(self) -> str:
        """Where it lives: "device", "host" or "shared"."""
        return self._block.kind.name.lower()

    @property
    def dtype(self) -> np.dtype[Scalar]:
        return self._layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return self._layout.strides

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def itemsize(self) -> int:
        return self._layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def T(self) -> Array[Scalar]:
        return self._moved(strided(self.dtype, self.shape[::-1], self.strides[::-1]))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("an array with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """On the host, always a view: that of one element has no dimensions."""
        return self._moved(*self._layout.indexed(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        from polykern.runtime import transfers

        transfers.assign(self[key]._polykern_view(), value)

    def reshape(self, *shape: Any) -> Array[Scalar]:
        """A view with another shape. It never copies: it raises if the strides allow no view."""
        return self._moved(self._layout.reshaped(integers(shape[0] if len(shape) == 1 else shape, "shape")))

    def fill(self, value: Any, queue: Queue | None = None) -> None:
        """Set every element, on the device's default queue if no other is given."""
        from polykern.runtime import transfers

        transfers.fill(self._polykern_view(), value, stream_of(queue))

    def prefetch(self, to: str = "device", queue: Queue | None = None) -> None:
        """Queue a move of shared memory to the "device" or the "host". It changes only how fast it is."""
        if to not in ("device", "host"):
            raise ArgumentValueError(f"an array is prefetched to 'device' or 'host', not {to!r}")
        if self._block.kind is not MemoryKind.SHARED:
            raise ArgumentValueError(
                f"only shared memory can be prefetched, and this is {self.memory} memory"
            )
        view, count = self._polykern_view(), self._layout.high - self._layout.low
        stream = ordering.choose_stream([("the array", view)], stream_of(queue))
        if count and Feature.PREFETCH in self.device.info.features:
            ordering.enqueue(
                stream,
                [view],
                [],
                lambda: stream.context.prefetch(stream.handle, view.place(), count, to == "host"),
            )

    def copy(self) -> Array[Scalar]:
        """A contiguous copy in the same kind of memory."""
        from polykern.runtime import transfers

        result = allocate(self.device, self._block.kind, contiguous(self.dtype, self.shape))
        transfers.copy(result._polykern_view(), self._polykern_view(), None)
        return result

    def numpy(self) -> NDArray[Scalar]:
        """A copy on the host, made once the work that writes the array is done."""
        from polykern.runtime import transfers

        capturing.refuse(self.device, "reading an array back")
        result = np.empty(self.shape, self.dtype)
        try:
            transfers.copy(host_view(result), self._polykern_view(), None)
        except Error as error:
            raise error.with_traceback(None) from None
        return result

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ArgumentValueError(f"an array of shape {self.shape} is not one number")
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __eq__(self, other: object) -> bool:
        raise ArgumentTypeError("a pk.Array has no ==: compare .numpy() or .item() of it")

    __hash__ = None  # type: ignore[assignment]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """For `np.asarray`: a view where the host can reach the memory, else a copy."""
        capturing.refuse(self.device, "reading an array back")
        if self._block.memory.host_address is not None:
            ordering.settle(self._block)
            return np.array(self._polykern_view().numpy(), dtype, copy=copy)
        if copy is False:
            raise ArgumentValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._block.kind is MemoryKind.HOST or self.device.info.is_host:
            return dlpack.CPU, 0
        return self.device.info.dlpack_type, self.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Share the array. The consumer's stream is made to wait for the work that is queued on it."""
        own = self.__dlpack_device__()
        place = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        reachable = place == own or (place[0] == dlpack.CPU and self._block.memory.host_address is not None)
        if not reachable and (copy is False or place[0] != dlpack.CPU):
            raise ExchangeError(f"an array on {self.device} cannot be shared with DLPack's device {place}")
        # PyTorch aborts the process on a negative stride.
        reversed_view = min(self.strides, default=0) < 0
        if reversed_view and reachable and not copy:
            raise ExchangeError("a reversed view is not shared through DLPack: export .copy() of it")
        if place[0] == dlpack.CPU:
            self._block.exposed |= reachable and not copy
            view = host_view(self.numpy() if copy or not reachable else self.__array__())
            data, offset = view.address, 0
        else:
            view = (self.copy() if copy else self)._polykern_view()
            assert view.block
            data, offset = view.block.opened.context.export_memory(view.block.memory, view.offset, False)
            if place[0] not in dlpack.DEFAULT_STREAMS:  # The consumer has no way to name its queue.
                ordering.settle(view.block)
                stream = -1
            ordering.lend(view, None if stream == -1 else dlpack.stream_handle(place[0], stream))
        copied = bool(copy) or not reachable
        return dlpack.export(view.layout, data, view.writable, view.owner, place, max_version, copied, offset)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Share the array. The default stream is made to wait for the work that is queued on it."""
        from polykern.interop import cuda_array

        if self.__dlpack_device__()[0] != dlpack.CUDA or not cuda_array.can_describe(self.dtype):
            raise AttributeError(f"{self!r} has no __cuda_array_interface__")
        interface = cuda_array.export(self._layout, self._address, self._writable)
        ordering.lend(self._polykern_view(), self._block.opened.streams.default.handle)
        self._block.reusable = False  # The consumer does not say which stream it will use.
        return interface

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """As with NumPy, protocol 5 can hand over the host's memory in place."""
        in_place = int(protocol) >= 5 and self.device.info.is_host
        return _restore, (self.__array__() if in_place else self.numpy(), str(self.device), self.memory)

    def __copy__(self, memo: object = None) -> Array[Scalar]:
        capturing.refuse(self.device, "reading an array back")
        return self.copy()

    __deepcopy__ = __copy__

    def __sizeof__(self) -> int:
        """With its elements, wherever they are. Dask weighs results by this."""
        return object.__sizeof__(self) + self.nbytes

    def __repr__(self) -> str:
        """It never waits for the device, so it shows no values."""
        memory = "" if self.memory == "device" else f", memory={self.memory!r}"
        return f"pk.Array(shape={self.shape}, dtype={self.dtype}, device='{self.device}'{memory})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook shows the values too. That is a read-back, which waits and may raise a fault."""
        from polykern.runtime import display

        printer.text(repr(self))
        for line in [] if capturing.on(self.device) else display.values(self).splitlines():
            printer.break_()
            printer.text(line)


def over(block: Block, owner: object, layout: Layout, offset: int = 0, writable: bool = True) -> Array[Any]:
    """An array in a block that `owner` keeps for it."""
    array: Array[Any] = _new(Array)
    array._block = block
    array._owner = owner
    array._layout = layout
    array._offset = offset
    array._writable = writable
    array._address = block.opened.context.word(block.memory, offset) if offset else block.address
    return array


def allocate(device: Device, kind: MemoryKind, layout: Layout) -> Array[Any]:
    """A new array, whose values are unspecified."""
    claim = device.open().pools[kind].take(layout.high - layout.low)
    return over(claim.block, claim, layout, -layout.low)


def _restore(values: NDArray[Any], origin: Device | str, memory: str) -> Array[Any]:
    """It lands on a Dask worker's own device, else on the one it left, its backend's first, or the CPU."""
    from polykern.runtime import devices, workers
    from polykern.runtime.creation import asarray

    device = workers.own_device()
    for selector in str(origin), str(origin).partition(":")[0]:
        with suppress(Error):
            device = device or devices.selected(selector)
    device = device or devices.host_device()
    if memory == "shared" and Feature.SHARED_MEMORY not in device.info.features:
        memory = "host"
    in_place = device.info.is_host and memory == "device" and values.flags.writeable and values.flags.aligned
    return asarray(values, device=device, memory=memory, copy=False if in_place else None)
