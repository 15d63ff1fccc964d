"""What the passes know of the target and of the launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from polykern.compiler.guards import Assumptions

if TYPE_CHECKING:
    from polykern.compiler.tiling.team import Team, Tiling


class Settings(NamedTuple):
    """The defaults suit a GPU."""

    assumptions: Assumptions
    runs_gangs: bool = (
        False  # it is a CPU: a thread runs a whole group, and work-items in the lanes of vectors
    )
    writes_own_loops: bool = False  # over the launch, so it follows `Kernel.order` and can `RETRY` a gang
    converts_halves: bool = True  # it has instructions for float16
    rounds_to_bfloat16: bool = False  # with one instruction
    adds_float32: bool = True  # atomically, with one instruction
    spare_local_bytes: int = 64 << 10  # for a kernel without groups
    shuffles: bool = True  # the work-items of a sub-group can exchange values without a barrier
    team: Callable[[Tiling], Team] | None = None  # who computes on tiles, if not the portable `Threads`
