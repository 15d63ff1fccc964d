"""DLPack, both ways. Capsules that go out are made by NumPy, so no deleter ever runs Python code."""

from __future__ import annotations

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import lru_cache
from typing import Any

import numpy as np

from polykern.compiler import signature
from polykern.errors import ArgumentTypeError, ArgumentValueError, ExchangeError
from polykern.runtime.layout import Layout, contiguous, strided

CPU, CUDA, OPENCL, ROCM = 1, 2, 4, 10
_HOST_TYPES = (CPU, 3, 11)  # plain, and pinned by CUDA or ROCm
_MANAGED_TYPES = {13: CUDA}

_LEGACY_STREAM, _THREADS_STREAM = 1, 2  # handles, in CUDA and HIP alike
_NO_ORDERING = -1
DEFAULT_STREAMS = {CUDA: 1, ROCM: 0}
"""For device types with streams, DLPack's number for the default one, whose handle is 0."""

_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_READ_ONLY, _COPIED = 1, 2
_IMMUTABLE = ("jax", "tensorflow", "pyarrow")  # libraries whose capsules need not say that they are read-only


class Tensor(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = (
        ("data", c_int64),  # with a sign, as a launch's words have
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`. The older `DLManagedTensor` starts with its tensor."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class ExchangeTable(ctypes.Structure):
    """`DLPackExchangeAPI`: the C functions that an array type may offer."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("previous", c_void_p),
        ("allocate", c_void_p),
        ("export_managed", c_void_p),
        ("import_managed", c_void_p),
        ("describe", c_void_p),
        ("current_stream", c_void_p),
    )


_is_capsule = ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_content = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_CurrentStream = ctypes.PYFUNCTYPE(c_int32, c_int32, c_int32, POINTER(c_uint64))


def _open(capsule: object) -> tuple[Tensor, _Versioned | None]:
    if not _is_capsule(capsule, b"dltensor_versioned"):
        return Tensor.from_address(_content(capsule, b"dltensor")), None
    managed = _Versioned.from_address(_content(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise BufferError(f"it uses DLPack {managed.major}")
    return managed.tensor, managed


def named_dtype(name: str, owner: str) -> np.dtype[Any]:
    """The dtype with a name such as "float32"; `owner` is the array that an error blames."""
    try:
        return signature.named_dtype(name)
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"{owner} has dtype {name}, which polykern does not support: convert it, say to float32"
        ) from None


def type_code(dtype: np.dtype[Any]) -> int | None:
    return _TYPE_CODES.get(dtype.name.rstrip("0123456789")) if dtype.char not in "gG" else None


def exchange_table(cls: type) -> ExchangeTable | None:
    capsule = getattr(cls, "__dlpack_c_exchange_api__", None)
    if capsule is None or not _is_capsule(capsule, b"dlpack_exchange_api"):
        return None
    table = ExchangeTable.from_address(_content(capsule, b"dlpack_exchange_api"))
    return table if table.major == 1 else None


def library_of(value: object) -> str:
    """The package that a value's class is from."""
    package = type(value).__module__.partition(".")[0]
    return "jax" if package == "jaxlib" else package


def _refusal(name: str, error: Exception) -> Exception:
    """Each library refuses with errors of its own."""
    refused = ArgumentValueError(f"{name} cannot be shared through DLPack: {error}")
    return error if isinstance(error, MemoryError) else refused


def device_of(array: Any, name: str) -> tuple[int, int] | None:
    """The type and number of an array's device; `None` for host memory."""
    try:
        type, index = map(int, array.__dlpack_device__())
    except Exception as error:
        raise _refusal(name, error) from None
    return None if type in _HOST_TYPES else (_MANAGED_TYPES.get(type, type), index)


def stream_number(type: int, handle: int) -> int | None:
    """What `__dlpack__` calls a stream."""
    if type == ROCM and handle == _THREADS_STREAM:  # It has no number, and only the array's library tells it.
        return _NO_ORDERING
    return handle or DEFAULT_STREAMS[type] if type in DEFAULT_STREAMS else None


def stream_handle(type: int, number: int | None) -> int:
    return 0 if number is None or (type in DEFAULT_STREAMS and number == _LEGACY_STREAM) else number


def current_stream(array: Any, type: int, index: int) -> int | None:
    """The handle of the stream on which an array's library is working, if it tells."""
    if table := exchange_table(array.__class__):
        handle = c_uint64()
        _CurrentStream(table.current_stream)(type, index, handle)
        return stream_handle(type, handle.value)
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(array, cupy.ndarray):
        return stream_handle(type, cupy.cuda.get_current_stream(index).ptr)
    number = _cuda_interface(array).get("stream")
    return None if number is None else stream_handle(type, number)


def _cuda_interface(array: Any) -> dict[str, Any]:
    try:
        return dict(array.__cuda_array_interface__)
    except (AttributeError, TypeError, RuntimeError):  # It has none, or none for this dtype.
        return {}


def consume(array: Any, name: str, stream: int | None) -> tuple[Layout, int, int, bool, object]:
    """An array's layout; its address, or on OpenCL its buffer, and the bytes to add to that; whether it is
    writable; and the capsule that keeps it alive."""
    ordering = {} if stream is None else {"stream": stream}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **ordering)
        except TypeError:
            capsule = array.__dlpack__(**ordering)
        tensor, managed = _open(capsule)
    except Exception as error:
        raise _refusal(name, error) from None
    ndim, strides = tensor.ndim, tensor.strides
    steps = tuple(strides[:ndim]) if strides else None
    layout = _layout(name, tensor.code, tensor.bits, tensor.lanes, tuple(tensor.shape[:ndim]), steps)
    # Writes to a copy would be lost. The older protocol has no flags.
    if library_of(array) in _IMMUTABLE:
        fixed = True
    elif managed:
        fixed = managed.flags & (_READ_ONLY | _COPIED)
    else:
        _, fixed = _cuda_interface(array).get("data", (0, False))
    return layout, tensor.data, tensor.byte_offset, not fixed, capsule


@lru_cache(maxsize=256)
def _layout(
    name: str, code: int, bits: int, lanes: int, shape: tuple[int, ...], strides: tuple[int, ...] | None
) -> Layout:
    kind = next((kind for kind, own in _TYPE_CODES.items() if own == code), None)
    known = kind and f"{kind}{bits}{f' x {lanes}' * (lanes != 1)}".replace("bool8", "bool")
    dtype = named_dtype(known or f"DLPack's code {code} of {bits} bits", name)
    if strides is None:
        return contiguous(dtype, shape)
    # The product wraps as it would in C: CuPy divides a negative stride as if it were unsigned.
    return strided(dtype, shape, [c_int64(dtype.itemsize * stride).value for stride in strides])


def export(
    layout: Layout,
    address: int,
    writable: bool,
    owner: object,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
    copied: bool,
    offset: int = 0,
) -> Any:
    """A capsule for memory on any device. NumPy describes it as plain bits, and never reads it."""
    code, size = type_code(layout.dtype), layout.dtype.itemsize
    if code is None:
        raise ExchangeError(f"DLPack cannot describe dtype {layout.dtype}")
    bits = np.dtype(f"u{size}" if size <= 8 else f"c{size}")
    try:
        capsule = (
            layout._replace(dtype=bits).over(address, owner, writable).__dlpack__(max_version=max_version)
        )
    except BufferError as error:
        raise ExchangeError(str(error)) from None
    tensor, managed = _open(capsule)
    tensor.code, (tensor.device_type, tensor.device_id) = code, device
    tensor.byte_offset += offset
    if managed and copied:
        managed.flags |= _COPIED
    return capsule
