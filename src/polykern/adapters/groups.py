"""The shape of a group that a kernel's local size fixes."""

from __future__ import annotations

import math

from polykern.compiler.plan import Plan
from polykern.errors import ArgumentValueError


def fixed_block(plan: Plan, most_threads: int) -> tuple[int, int, int]:
    """The block of a kernel that has a local size, as x, y and z; zeros for any other."""
    if plan.local_size is None:
        return 0, 0, 0
    *_, z, y, items = 1, 1, *(plan.local_size[::-1] if plan.call else plan.local_size)
    block = -(-items // plan.items_per_unit), y, z
    if math.prod(block) > most_threads:
        raise too_large(plan, most_threads)
    return block


def too_large(plan: Plan, most_threads: int) -> ArgumentValueError:
    return ArgumentValueError(
        f"local_size {plan.local_size} is too large: on this device a group of kernel "
        f"{plan.kernel_name} can have at most {most_threads * plan.items_per_unit} work-items"
    )


def check_demand(kernel: str, local_size: tuple[int, ...] | None, demanded: tuple[int, ...]) -> None:
    """A foreign kernel may have been built for one shape: x, y and z, or else zeros or nothing."""
    if any(demanded) and (*(local_size or (0,)), 1, 1)[:3] != demanded:
        raise ArgumentValueError(
            f"kernel {kernel} was built for groups of {demanded}: give that as its local_size"
        )
