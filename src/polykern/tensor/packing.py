"""`pk.pack`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.language.intrinsics import global_id
from polykern.language.tiles import PACKED_DEPTH, PANEL_BYTES, Packed, panel_shape
from polykern.runtime import creation
from polykern.runtime.kernel import kernel
from polykern.tensor.nodes import is_float

if TYPE_CHECKING:
    from polykern.runtime.devices import Device


@kernel
def _into_panels(blocks: Any, matrix: Any) -> None:
    panel, line, column = global_id()
    n, rows = panel * blocks.shape[2] + column, blocks.shape[3]
    for row in range(rows):
        k = line * rows + row
        if k < matrix.shape[0] and n < matrix.shape[1]:
            blocks[panel, line, column, row] = matrix[k, n]
        else:
            blocks[panel, line, column, row] = 0


def pack(matrix: Any, *, device: Device | str | None = None) -> Packed:
    """A copy of a matrix in the layout in which a device multiplies by it fastest: `x @ pk.pack(w)`.

    By default it is on the matrix's own device.
    """
    if isinstance(matrix, Packed):
        raise ArgumentTypeError("this matrix is packed already")
    source = creation.asarray(matrix, device=device)
    if source.ndim != 2:
        raise ArgumentValueError(f"pk.pack takes a matrix, not an array of shape {source.shape}")
    if not is_float(source.dtype) or source.itemsize > 8:
        raise ArgumentTypeError(f"pk.pack takes floats of 16 to 64 bits, not {source.dtype}")
    (depth, length), home = source.shape, source.device
    if home.info.target.name != "cpu":  # Aligned rows are all that other devices need.
        room = creation.empty(
            (depth, length + -length % (PANEL_BYTES // source.itemsize)), source.dtype, device=home
        )
        creation.copy(blocks := room[:, :length], source)
        return Packed(blocks, depth, length)
    columns, rows = panel_shape(source.itemsize)
    shape = -(-length // columns), (depth + -depth % PACKED_DEPTH) // rows, columns, rows
    _into_panels.launch(shape[:3], blocks := creation.empty(shape, source.dtype, device=home), source)
    return Packed(blocks, depth, length)
