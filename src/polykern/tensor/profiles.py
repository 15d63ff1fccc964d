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
    Limits(1 << 15, 4096, 4096, 1 << 17, 1024, 512, 512),
    elements=4096,
    widest=1024,
    product_rows=32,
    sweeps=((96, 256),),
    product=(256, 256),
    packed_product=(64, 512),
    takes_steps=True,
)
_GPU = Profile(Limits(8192, 64, 64, 1 << 14, 64, 256, 2048), 2048, 1024, 16, ((32, 64),), (64, 64))
_LARGE_GPU = _GPU._replace(
    limits=Limits(8192, 256, 256, 1 << 16, 256, 256, 2048, 4096),
    product_rows=32,
    sweeps=((128, 64), (16, 128)),
    product=(32, 64),
    wide_products=((128, 128), (128, 64), (32, 64), (16, 32)),
    narrow_products=((128, 128), (32, 64)),
    narrow_sweeps=((64, 128), (16, 128)),
)
_HOPPER = _LARGE_GPU._replace(narrow_products=((128, 128), (128, 64), (64, 64), (64, 32)))
_ONE_THREAD = Profile(Limits(1024, 64, 64, 1 << 14, 64, 256, 512), 1024, 256, 16, ((16, 64),), (32, 64))
_INTERPRETED = Profile(Limits(64, 16, 16, 256, 16, 32, 64), 32, 8, 4, ((4, 8),), (4, 8))


def profile_of(info: DeviceInfo) -> Profile:
    target = info.target
    if target.is_source:
        return _INTERPRETED
    if "cpu" in (target.name, target.processor):
        return _ONE_THREAD if target.is_portable else _CPU
    if target.has(FEATURE):
        return _HOPPER
    return _LARGE_GPU if info.local_memory_bytes >= _MUCH_LOCAL_MEMORY else _GPU
