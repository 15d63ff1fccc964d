"""`__cuda_array_interface__`, version 3, both ways. It serves libraries without DLPack, such as Numba."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from polykern.errors import ArgumentTypeError, ArgumentValueError, ExchangeError
from polykern.interop import dlpack
from polykern.runtime.layout import Layout, contiguous, integers, strided

_VERSION = 3


def consume(interface: Mapping[str, Any], name: str) -> tuple[Layout, int, bool, int | None]:
    """An array's layout and address, whether it is writable, and the stream on which it may be in use."""
    try:
        dtype, shape = np.dtype(interface["typestr"]), integers(interface["shape"], "its shape")
        if dtype.kind == "V" and (described := interface.get("descr")):
            dtype = np.lib.format.descr_to_dtype(described)
        address, read_only = integers(interface["data"][0], "its address")[0], interface["data"][1]
        strides, stream = interface.get("strides"), interface.get("stream")
        layout = contiguous(dtype, shape) if strides is None else strided(dtype, shape, strides)
        stream = None if stream is None else integers(stream, "its stream")[0]
        if interface["version"] > _VERSION:
            flaw = f"its version is {interface['version']}"
        elif shape and min(shape) < 0:
            flaw = "a length is negative"
        else:
            flaw = "stream 0 is ambiguous" if stream == 0 else ""
    except (LookupError, TypeError, ValueError) as error:
        flaw = f"{type(error).__name__}: {error}"
    if flaw:
        raise ArgumentValueError(f"{name} has a __cuda_array_interface__ that cannot be used: {flaw}")
    if interface.get("mask") is not None:
        raise ArgumentTypeError(f"{name} has a mask, whose meaning a kernel would lose")
    return layout, address, not read_only, stream and dlpack.stream_handle(dlpack.CUDA, stream)


def can_describe(dtype: np.dtype[Any]) -> bool:
    """A type that NumPy lacks, such as bfloat16, would come out as plain bytes."""
    if dtype.names:
        return all(can_describe(dtype[name].base) for name in dtype.names)
    return dtype.kind != "V" and np.dtype(dtype.str) == dtype


def export(layout: Layout, address: int, writable: bool) -> dict[str, Any]:
    """The interface of an array whose work the default stream has been made to follow."""
    if min(layout.strides, default=0) < 0:  # PyTorch aborts the process on one.
        raise ExchangeError("a reversed view is not shared with other libraries: export .copy() of it")
    return {
        "version": _VERSION,
        "shape": layout.shape,
        "typestr": layout.dtype.str,
        "descr": layout.dtype.descr,
        "data": (address if layout.size else 0, not writable),
        "strides": None if layout.is_contiguous else layout.strides,
        "stream": dlpack.DEFAULT_STREAMS[dlpack.CUDA],
    }
