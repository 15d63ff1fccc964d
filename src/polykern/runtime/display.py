"""Devices and arrays as notebooks and the command line show them."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from polykern.runtime.array import Array
    from polykern.runtime.devices import Device

DEVICE_COLUMNS = ("device", "type", "name", "units", "memory")


def device_row(device: Device) -> tuple[object, ...]:
    info = device.info
    return device, info.type.name, info.name, info.compute_units, f"{info.memory_bytes / 2**30:.1f} GiB"


def device_table(devices: Sequence[Device]) -> str:
    """In HTML."""

    def row(tag: str, cells: Iterable[object]) -> str:
        written = (f'<{tag} style="text-align: left">{html.escape(str(cell))}</{tag}>' for cell in cells)
        return f"<tr>{''.join(written)}</tr>"

    body = "".join(row("td", device_row(device)) for device in devices)
    return f"<table><thead>{row('th', DEVICE_COLUMNS)}</thead><tbody>{body}</tbody></table>"


def values(array: Array[Any]) -> str:
    """As NumPy prints them. Of a large array, only the corners that it prints are read back."""
    options = np.get_printoptions()
    if array.size <= options["threshold"]:
        return np.array2string(array.numpy(), separator=", ")
    return np.array2string(_corners(array, options["edgeitems"], 0), separator=", ", threshold=0)


def _corners(array: Array[Any], edge: int, axis: int) -> NDArray[Any]:
    """A long axis keeps one element more than its two edges, which NumPy then prints as dots."""
    if axis == array.ndim:
        return array.numpy()
    if array.shape[axis] <= 2 * edge + 1:
        return _corners(array, edge, axis + 1)
    ends = slice(edge + 1), slice(array.shape[axis] - edge, None)
    return np.concatenate(
        [_corners(array[(slice(None),) * axis + (end,)], edge, axis + 1) for end in ends], axis
    )
