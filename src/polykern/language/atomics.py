"""Atomic operations on one element of an argument or a local array. The compiler knows these by identity.

They are relaxed, and atomic on the whole device. Each one that reads gives the value that was there before.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from polykern.language.intrinsics import only_in_kernels

Index: TypeAlias = Any  # an integer, or a tuple of them


def atomic_add(array: Any, index: Index, value: Any) -> Any:
    """Add to an element. Floats may be added in any order and grouping."""
    only_in_kernels("atomic_add")


def atomic_min(array: Any, index: Index, value: Any) -> Any:
    """Keep the lesser. Among floats -0.0 is less than 0.0, and NaN wins."""
    only_in_kernels("atomic_min")


def atomic_max(array: Any, index: Index, value: Any) -> Any:
    """Keep the greater. Among floats 0.0 is greater than -0.0, and NaN wins."""
    only_in_kernels("atomic_max")


def atomic_and(array: Any, index: Index, value: Any) -> Any:
    """`&=` on an integer element."""
    only_in_kernels("atomic_and")


def atomic_or(array: Any, index: Index, value: Any) -> Any:
    """`|=` on an integer element."""
    only_in_kernels("atomic_or")


def atomic_xor(array: Any, index: Index, value: Any) -> Any:
    """`^=` on an integer element."""
    only_in_kernels("atomic_xor")


def atomic_exchange(array: Any, index: Index, value: Any) -> Any:
    """Replace an element."""
    only_in_kernels("atomic_exchange")


def atomic_cas(array: Any, index: Index, old: Any, new: Any) -> Any:
    """Replace an element by `new` if it has the bits of `old`."""
    only_in_kernels("atomic_cas")


def atomic_load(array: Any, index: Index) -> Any:
    """Read an element that other work-items may be changing."""
    only_in_kernels("atomic_load")


def atomic_store(array: Any, index: Index, value: Any) -> None:
    """Write an element that other work-items may be reading."""
    only_in_kernels("atomic_store")
