"""Tiles: small arrays of a constant shape, on which one work-item computes with all of a core or a block.

A tile has one or two dimensions. NumPy's operators, ufuncs and reductions apply to it, and give new tiles.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polykern.language.intrinsics import only_in_kernels

Place: TypeAlias = int | tuple[int, ...]

PANEL_BYTES = 64
PACKED_DEPTH = 32


def panel_shape(itemsize: int) -> tuple[int, int]:
    """How many columns a panel has, and how many rows lie interleaved in each of its lines."""
    rows = max(4 // itemsize, 1)
    return PANEL_BYTES // (itemsize * rows), rows


class Packed(NamedTuple):
    """A matrix laid out to be the right operand of products on one device. `pk.pack` makes one.

    `blocks` is the matrix itself, or for a CPU its panels: `blocks[n // c, k // r, n % c, k % r]` is element
    `[k, n]`, where `c` and `r` are the `panel_shape`. Zeros pad the rows to a multiple of `PACKED_DEPTH`.
    """

    blocks: Any
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> Any:
        return self.blocks.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        """The matrix on the host, so that NumPy itself can multiply by it."""
        blocks = self.blocks.numpy()
        if blocks.ndim == 4:
            panels, lines, columns, rows = blocks.shape
            blocks = blocks.transpose(1, 3, 0, 2).reshape(lines * rows, panels * columns)
        return np.array(blocks[: self.rows, : self.columns], dtype)


def tile_load(array: Any, origin: Place, shape: Place) -> Any:
    """The part of an array that starts at `origin`, with zeros where it passes the array's end."""
    only_in_kernels("tile_load")


def tile_store(array: Any, origin: Place, tile: Any) -> None:
    """Assign a tile to the part of an array that starts at `origin`. What passes the end is left out."""
    only_in_kernels("tile_store")


def tile_full(shape: Place, value: Any, dtype: Any) -> Any:
    """A tile whose elements all have one value."""
    only_in_kernels("tile_full")


def tile_arange(length: int) -> Any:
    """The integers from 0 up to `length`, as int64."""
    only_in_kernels("tile_arange")


def tile_matmul(a: Any, b: Any, origin: Place, shape: Place) -> Any:
    """`tile_load(a @ b, origin, shape)`, in float32 unless an operand is float64.

    Each operand is a matrix or a tile, and `b` may be `Packed`. Of two stacks of matrices, it is the sum of
    their products. Beside an array, a tile may be too deep: the rest of it is left out.
    """
    only_in_kernels("tile_matmul")
