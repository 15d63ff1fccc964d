"""The kernel language, as a list of launches that can also be compiled with no device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO

import polykern as pk
from polykern.conformance.harness import case, cases_for, equal
from polykern.conformance.language import arithmetic, arrays, control, cooperation, faults, tiles
from polykern.conformance.language.example import Example

__all__ = ["EXAMPLES", "Example"]

EXAMPLES: dict[str, Callable[[], Example]] = {
    name: make
    for module in (arithmetic, control, arrays, cooperation, faults, tiles)
    for name, make in module.EXAMPLES.items()
}
"""Each makes its kernel, its NumPy arguments and what is expected of them."""


@cases_for(EXAMPLES)
def kernel(device: pk.Device, make: Callable[[], Example]) -> None:
    make().check(device)


@case
def print_is_ordered_by_work_item(device: pk.Device) -> None:
    with redirect_stdout(StringIO()) as printed:
        arrays.show.launch(2, pk.asarray([0.5, 0.25], "f4", device=device))
    equal(printed.getvalue(), "x[0] = 0.50 even\nx[1] = 0.25 odd\n")
