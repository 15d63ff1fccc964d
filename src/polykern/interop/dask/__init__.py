"""Dask: kernels over its arrays (`function`, `tiling`, `graphs`, `blocks`), and its workers' devices and
cores (`plugin`, `seating`). Dask does all the scheduling, and is imported only by a call of these."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from polykern.interop.optional import library

if TYPE_CHECKING:
    from polykern.interop.dask.function import DaskFunction
    from polykern.interop.dask.plugin import DaskPlugin
    from polykern.interop.functional import Extent, Output
    from polykern.runtime.kernel import Kernel

_EXTRA = "'polykern[dask]'"


def dask_function(
    kernel: Kernel,
    *,
    outputs: Mapping[str, Output],
    size: Extent = None,
    local_size: Extent = None,
    halo: int | Sequence[int] | None = None,
    chunks: Any = None,
) -> DaskFunction:
    """Make a kernel a function of Dask arrays, whose results are those of one launch over the whole arrays.

    How far a block reaches into its neighbours is worked out from the kernel. `halo` bounds that where it
    depends on data, and is checked. `chunks` splits the launch in another way than the inputs are split.
    """
    library("dask.array", "pk.dask_function", _EXTRA)
    from polykern.interop.dask.function import DaskFunction

    return DaskFunction(kernel, outputs, size, local_size, halo, chunks)


def dask_plugin(selector: str | None = None) -> DaskPlugin:
    """For `client.register_plugin`: gives each worker its share of its host's cores, and one of the best
    devices there that match the selector. Workers share a device only if there are too few."""
    library("distributed", "pk.dask_plugin", _EXTRA)
    from polykern.interop.dask.plugin import DaskPlugin

    return DaskPlugin(selector)
