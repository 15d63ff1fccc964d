"""What a target hands back."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.plan import Passed, Site

ENTRY = "kernel"


class Compiled(NamedTuple):
    """Call `image` or `assembly`, not both: either one uses up the module."""

    kernel: ir.Kernel
    image: Callable[[], bytes]
    assembly: Callable[[], str]
    sites: tuple[Site, ...]
    items_per_unit: int
    cost: int
    reserved_bytes: int
    notes: tuple[str, ...] = ()  # for `explain`
    entry: str = ENTRY
    parameters: tuple[Passed, ...] = ()
    table: str = ""
    runs_alone: bool = False
    descriptors: tuple[tuple[int, ...], ...] = ()
