"""What the passes know of the target and of the launch."""

from __future__ import annotations

from typing import NamedTuple

from polykern.compiler.guards import Assumptions


class Settings(NamedTuple):
    assumptions: Assumptions
    runs_gangs: bool  # the target keeps uniform and affine integers in 64-bit scalar registers
    converts_halves: bool = True  # it has instructions for float16
