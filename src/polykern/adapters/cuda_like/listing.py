"""Asks the driver for the kernels of a foreign binary, and the sizes of their parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING

from polykern.adapters.cuda_like.api import Listing
from polykern.errors import DriverError

if TYPE_CHECKING:
    from polykern.adapters.cuda_like.adapter import CudaLikeContext


def kernels(context: CudaLikeContext, program: int) -> Mapping[str, Sequence[int] | None]:
    api, count = context.driver.api, c_int()
    if not api.listing:
        return {}
    if missing := [symbol for symbol in api.listing if symbol not in context.driver.addresses]:
        raise DriverError(
            f"the {api.name} driver is too old to list a binary's kernels (it lacks {missing[0]}): update it"
        )
    context.call(api.listing.count_functions, byref(count), program)
    functions, found = (c_void_p * count.value)(), {}
    if count.value:
        context.call(api.listing.list_functions, functions, count.value, program)
    for function in filter(None, functions):
        name = c_char_p()
        context.call(api.listing.function_name, byref(name), function)
        found[(name.value or b"").decode(errors="replace")] = _parameter_sizes(context, api.listing, function)
    return found


def _parameter_sizes(context: CudaLikeContext, listing: Listing, function: int) -> list[int]:
    """The driver tells their number only by refusing the next."""
    offset, size = c_size_t(), c_size_t()
    context.call(listing.load_function, function)
    sizes: list[int] = []
    while not (status := context.status(listing.parameter, function, len(sizes), byref(offset), byref(size))):
        sizes.append(size.value)
    if status != context.driver.api.numbers.error_invalid_value:
        raise context.driver.error(status, f"{listing.parameter} failed")
    return sizes
