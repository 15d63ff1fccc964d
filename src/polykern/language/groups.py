"""What the work-items of a group do together. The compiler knows these by identity.

Every work-item of the group must reach a barrier or a group or sub-group operation, or none of them.
"""

from __future__ import annotations

from typing import Any, TypeVar

from polykern.language.intrinsics import only_in_kernels

T = TypeVar("T")

SUBGROUP_SIZE = 32


def local_array(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """A new array of zeros that the group's work-items share."""
    only_in_kernels("local_array")


def private_array(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """A new array of zeros that belongs to one work-item."""
    only_in_kernels("private_array")


def barrier() -> None:
    """Wait for the whole group. What any of its work-items stored before is visible to all afterwards."""
    only_in_kernels("barrier")


def fence() -> None:
    """Make this work-item's earlier accesses visible on the whole device before its later ones."""
    only_in_kernels("fence")


def group_sum(value: Any) -> Any:
    """The sum over the group. Bools and 8- and 16-bit values are added in 32 bits."""
    only_in_kernels("group_sum")


def group_min(value: T) -> T:
    """The least value in the group; NaN if any is."""
    only_in_kernels("group_min")


def group_max(value: T) -> T:
    """The greatest value in the group; NaN if any is."""
    only_in_kernels("group_max")


def group_any(value: object) -> bool:
    """Whether the value is true in any work-item of the group."""
    only_in_kernels("group_any")


def group_all(value: object) -> bool:
    """Whether the value is true in every work-item of the group."""
    only_in_kernels("group_all")


def group_scan(value: Any) -> Any:
    """The sum over this work-item and those before it in the group."""
    only_in_kernels("group_scan")


def group_broadcast(value: T, local_index: int | tuple[int, ...]) -> T:
    """One work-item's value. An int counts the group's work-items in order; a tuple is a local id."""
    only_in_kernels("group_broadcast")


def subgroup_size() -> int:
    """32 on every device. A sub-group is so many work-items in a row; a group's last one may have fewer."""
    return SUBGROUP_SIZE


def subgroup_id() -> int:
    """Which sub-group of its group this work-item is in."""
    only_in_kernels("subgroup_id")


def subgroup_local_id() -> int:
    """This work-item's lane: its place in its sub-group."""
    only_in_kernels("subgroup_local_id")


def subgroup_sum(value: Any) -> Any:
    """`group_sum` within each sub-group."""
    only_in_kernels("subgroup_sum")


def subgroup_min(value: T) -> T:
    """`group_min` within each sub-group."""
    only_in_kernels("subgroup_min")


def subgroup_max(value: T) -> T:
    """`group_max` within each sub-group."""
    only_in_kernels("subgroup_max")


def subgroup_any(value: object) -> bool:
    """`group_any` within each sub-group."""
    only_in_kernels("subgroup_any")


def subgroup_all(value: object) -> bool:
    """`group_all` within each sub-group."""
    only_in_kernels("subgroup_all")


def subgroup_scan(value: Any) -> Any:
    """`group_scan` within each sub-group."""
    only_in_kernels("subgroup_scan")


def subgroup_broadcast(value: T, lane: int) -> T:
    """The value in one lane of this sub-group; IndexError if it has no such lane."""
    only_in_kernels("subgroup_broadcast")


def subgroup_shuffle(value: T, lane: int) -> T:
    """The same as `subgroup_broadcast`, for a lane that each work-item chooses."""
    only_in_kernels("subgroup_shuffle")


def subgroup_shuffle_up(value: T, distance: int) -> T:
    """The value so many lanes lower, or this work-item's own if there is no such lane."""
    only_in_kernels("subgroup_shuffle_up")


def subgroup_shuffle_down(value: T, distance: int) -> T:
    """The value so many lanes higher, or this work-item's own if there is no such lane."""
    only_in_kernels("subgroup_shuffle_down")


def subgroup_shuffle_xor(value: T, mask: int) -> T:
    """The value in the lane `own ^ mask`, or this work-item's own if there is no such lane."""
    only_in_kernels("subgroup_shuffle_xor")
