"""The tiles and limits that suit each kind of device."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from polykern.native.tensor_maps import FEATURE

if TYPE_CHECKING:
    from polykern.adapters.interface import DeviceInfo

Tile: TypeAlias = tuple[int, int]

_MUCH_LOCAL_MEMORY = 160 << 10


class Limits(NamedTuple):
    """The longest axes that tiles hold whole, and when to sweep along a product's rows instead."""

    row: int  # for reductions
    product_row: int  # the same, where a product gives the row or takes it
    producer_depth: int  # where an element-wise function gives a product's left operand
    small_matrix: int  # the elements of a right operand that each few rows may read again
    unswept_row: int  # the longest that is better held whole
    swept_width: int  # the depth of a product that is swept, and the columns of one that takes it
    swept_rows: int  # in all, that keep the device busy
    row_part: int = 1 << 15  # the shortest, where a long row is reduced in parts
    stored_row: int = 0  # the longest for which a product of over half that width is sooner stored


class Profile(NamedTuple):
    """Where there are several tiles, the shapes of a call decide. The largest comes first."""

    limits: Limits
    elements: int  # in the tiles of a stage without products
    widest: int  # of those, unless they hold whole rows
    product_rows: int  # where a product has whole rows or computes an operand
    sweeps: tuple[Tile, ...]  # of a product that is swept
    product: Tile  # of any other, unless the fields below have some
    wide_products: tuple[Tile, ...] = ()  # for one product of float32
    narrow_products: tuple[Tile, ...] = ()  # for one of 16-bit floats
    narrow_sweeps: tuple[Tile, ...] = ()
    packed_product: Tile | None = None  # for a packed operand of wider floats
    takes_steps: bool = False  # so that a launch uses only as much of a tile as divides its work best

    def halved(self) -> Profile:
        """For a function whose kernels have proved to need too much local memory."""
        sweep, product = (
            (max(rows // 2, 1), max(columns // 2, 1)) for rows, columns in (self.sweeps[-1], self.product)
        )
        limits = Limits(*(limit // 2 for limit in self.limits))._replace(swept_width=self.limits.swept_width)
        return Profile(
            limits,
            self.elements // 2,
            max(self.widest // 2, 4),
            max(self.product_rows // 2, 1),
            (sweep,),
            product,
        )


_CPU = Profile(
    Limits(
        row=1 << 15,
        product_row=4096,
        producer_depth=4096,
        small_matrix=1 << 17,
        unswept_row=1024,
        swept_width=512,
        swept_rows=512,
    ),
    elements=4096,
    widest=1024,
    product_rows=32,
    sweeps=((96, 256),),
    product=(256, 256),
    packed_product=(128, 256),
    takes_steps=True,
)
_GPU = Profile(
    Limits(
        row=8192,
        product_row=64,
        producer_depth=64,
        small_matrix=1 << 14,
        unswept_row=64,
        swept_width=256,
        swept_rows=2048,
        row_part=2048,
    ),
    elements=2048,
    widest=1024,
    product_rows=16,
    sweeps=((32, 64),),
    product=(64, 64),
)
_LARGE_GPU = _GPU._replace(
    limits=_GPU.limits._replace(
        product_row=256, producer_depth=256, small_matrix=1 << 16, unswept_row=256, stored_row=4096
    ),
    product_rows=32,
    sweeps=((128, 64), (16, 128)),
    product=(32, 64),
    wide_products=((128, 128), (128, 64), (32, 64), (16, 32)),
    narrow_products=((128, 128), (32, 64)),
    narrow_sweeps=((64, 128), (16, 128)),
)
_HOPPER = _LARGE_GPU._replace(narrow_products=((128, 128), (128, 64), (64, 64), (64, 32)))
_ONE_THREAD = _GPU._replace(
    limits=_GPU.limits._replace(row=1024, swept_rows=512, row_part=_CPU.limits.row_part),
    elements=1024,
    widest=256,
    sweeps=((16, 64),),
    product=(32, 64),
)
_INTERPRETED = Profile(
    Limits(
        row=64,
        product_row=16,
        producer_depth=16,
        small_matrix=256,
        unswept_row=16,
        swept_width=32,
        swept_rows=64,
    ),
    elements=32,
    widest=8,
    product_rows=4,
    sweeps=((4, 8),),
    product=(4, 8),
)


def profile_of(info: DeviceInfo) -> Profile:
    target = info.target
    if target.is_source:
        return _INTERPRETED
    if "cpu" in (target.name, target.processor):
        return _ONE_THREAD if target.is_portable else _CPU
    if target.has(FEATURE):
        return _HOPPER
    return _LARGE_GPU if info.local_memory_bytes >= _MUCH_LOCAL_MEMORY else _GPU
