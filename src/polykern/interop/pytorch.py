"""PyTorch tensors as arguments. Nothing here imports PyTorch."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.interop import dlpack
from polykern.runtime.layout import Layout, strided

if TYPE_CHECKING:
    from polykern.runtime.streams import Stream


def _torch() -> Any:
    return sys.modules["torch"]


def _flaw(tensor: Any) -> str | None:
    """Why a dense tensor's memory does not hold its values. DLPack's C functions look for none of this."""
    if tensor.is_neg():
        return "a negated view: pass .resolve_neg() of it"
    if tensor.is_conj():
        return "a conjugate view: pass .resolve_conj() of it"
    try:
        if tensor.data_ptr() > tensor.storage_offset() * tensor.element_size() or not tensor.numel():
            return None
    except RuntimeError:
        pass
    return "a tensor with no memory of its own"


def describe(tensor: Any, name: str) -> tuple[Layout, int, tuple[int, int] | None]:
    """A tensor's layout, address and DLPack device; `None` stands for the host."""
    torch = _torch()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}, whose meaning a kernel would lose")
    if tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided:
        raise ArgumentValueError(
            f"{name} is a sparse, nested or quantized tensor: pass a dense one, such as .to_dense() of it"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ArgumentValueError(
            f"{name} is on PyTorch's {tensor.device.type!r} device, which runs no kernel: "
            'pass a tensor that has values on the "cpu" or on "cuda"'
        )
    if flaw := _flaw(tensor):
        raise ArgumentValueError(f"{name} is {flaw}")
    dtype = dlpack.named_dtype(str(tensor.dtype).removeprefix("torch."), name)
    layout = strided(dtype, tensor.shape, [dtype.itemsize * stride for stride in tensor.stride()])
    place = (
        None if tensor.is_cpu else (dlpack.ROCM if torch.version.hip else dlpack.CUDA, tensor.get_device())
    )
    return layout, tensor.data_ptr(), place


def current_stream(tensor: Any) -> int:
    """As PyTorch's own compiled code finds it. `torch.cuda.current_stream` takes as long as a launch."""
    return int(_torch()._C._cuda_getCurrentRawStream(tensor.get_device()))


def is_capturing() -> bool:
    """Whether PyTorch is capturing a graph, in which nothing runs and asking about an event is an error."""
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())


def mark_written(tensors: Sequence[Any]) -> None:
    """Let autograd see that these tensors have changed."""
    for tensor in tensors:
        _torch().autograd.graph.increment_version(tensor)


@cache
def version_bumper() -> int | None:
    """The address of `torch::autograd::impl::bump_version(const Tensor &)`, which `mark_written` ends in.

    A `Tensor` is one pointer, `Lease.versioned`. The mangled name vouches for the function's signature.
    """
    function = getattr(
        ctypes.CDLL(_torch()._C.__file__), "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", None
    )
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


class Lease(weakref.ref[Any]):
    """Says that a tensor at this address is fit for launches on this stream, and will outlast them.

    The native launcher finds it among the tensor's weak references.
    """

    __slots__ = ("address", "key", "stream", "versioned")
    address: int
    key: int
    stream: Stream
    versioned: int  # the address of its `TensorImpl`, or 0 if it has no version to bump


_leases: dict[int, Lease] = {}
_torch_streams: dict[Stream, Any] = {}


def _expire(lease: Lease, leases: dict[int, Lease] = _leases) -> None:
    leases.pop(lease.key, None)


def lease(tensor: Any, stream: Stream) -> Lease | None:
    """Lease a tensor to PyTorch's current stream, unless it is unfit for a kernel.

    PyTorch's allocator then keeps the memory for that stream's work. A reference held here would stop it
    from reusing a temporary's memory in stream order, and take an event to let go.
    """
    if _flaw(tensor):
        return None
    if not stream.opened.is_host:
        if stream not in _torch_streams:
            _torch_streams[stream] = _torch().cuda.current_stream(tensor.get_device())
        tensor.record_stream(_torch_streams[stream])
    try:
        versioned = tensor._cdata if tensor._version >= 0 else 0
    except RuntimeError:  # It was made in inference mode.
        versioned = 0
    key, address = id(tensor), tensor.data_ptr()
    granted = Lease(tensor, _expire)
    # The launcher, on another thread, may see it already. It passes over one that has no stream.
    granted.key, granted.address, granted.versioned, granted.stream = key, address, versioned, stream
    _leases[key] = granted
    return granted


def has_tangent(torch: Any, tensor: Any) -> bool:
    forward = torch.autograd.forward_ad
    return forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None
