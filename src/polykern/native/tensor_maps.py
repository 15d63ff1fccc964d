"""How the PTX target asks the CUDA adapter for Hopper's tensor maps: one for each of `Plan.descriptors`.

The maps follow the words among the entry's parameters. Their elements have 16 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

FEATURE = "wgmma"
"""Of a target whose images may use them. Those run on compute capability 9.0 alone."""

MAP_BYTES, MAP_ALIGNMENT = 128, 64
ELEMENT_BYTES = 2
MOST_DIMENSIONS = 5
MOST_MAPS = 8


class TensorMap(NamedTuple):
    """Dimensions go from the one whose elements are neighbours outwards. A box is 1 long in all but two, and
    its rows of 64 or 128 bytes are swizzled."""

    box_columns: int
    box_rows: int  # negated, if a box has no more rows than the array
    address: int  # the rest are indices of words
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # of all but the first dimension

    def flattened(self) -> tuple[int, ...]:
        return *self[:3], *self.extents, *self.strides

    @staticmethod
    def of(numbers: Sequence[int]) -> TensorMap:
        end = 3 + (len(numbers) - 2) // 2
        return TensorMap(numbers[0], numbers[1], numbers[2], tuple(numbers[3:end]), tuple(numbers[end:]))
