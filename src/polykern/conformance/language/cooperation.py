"""Groups, sub-groups and atomics."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import polykern as pk
from polykern.compiler.signature import named_dtype
from polykern.conformance.fixtures import numbers
from polykern.conformance.language.example import Example


def _shuffled(count: int) -> NDArray[Any]:
    """Small numbers of both signs, whose sums are exact in any type and any order."""
    return np.array([n * 37 % 11 - 5 for n in range(count)], np.int32)


@pk.kernel
def _locate(out: Any) -> None:
    sizes = (*pk.global_size(), *pk.local_size(), *pk.group_count())
    out[pk.global_id()] = (*pk.local_id(), *pk.group_id(), *sizes)


def _geometry() -> Example:
    size, local = (4, 3, 10), (2, 3, 5)
    group_ids, local_ids = np.divmod(np.moveaxis(np.indices(size), 0, -1), local)
    sizes = np.broadcast_to((*size, *local, 2, 1, 2), (*size, 9))
    expected = np.concatenate([local_ids, group_ids, sizes], -1)
    return Example(_locate, size, (np.zeros(expected.shape, np.int32),), {0: expected}, local)


@pk.kernel
def _multiply(out: Any, a: Any, b: Any) -> None:
    (i, j), (row, column) = pk.global_id(), pk.local_id()
    left, right = pk.local_array((4, 4), np.float32), pk.local_array((4, 4), np.float32)
    total = np.float32(0)
    for start in range(0, a.shape[1], 4):
        left[row, column], right[row, column] = a[i, start + column], b[start + row, j]
        pk.barrier()
        for k in range(4):
            total += left[row, k] * right[k, column]
        pk.barrier()
    out[i, j] = total


def _tiles() -> Example:
    a, b = (_shuffled(96).reshape(shape).astype(np.float32) for shape in ((8, 12), (12, 8)))
    return Example(_multiply, (8, 8), (np.zeros((8, 8), np.float32), a, b), {0: a @ b}, (4, 4))


@pk.kernel
def _collect(out: Any, x: Any) -> None:
    i = pk.global_id(0)
    v = x[i]
    reduced = pk.group_sum(v), pk.group_min(v), pk.group_max(v), pk.group_any(v > 4), pk.group_all(v > -5)
    out[i] = (*reduced, pk.group_scan(v), pk.group_broadcast(v, 33))


def _group_operations(name: str) -> Example:
    x = (_shuffled(80) + numbers(80) // 40).astype(name)
    rows = x.reshape(2, 40)
    reduced = rows.sum(1), rows.min(1), rows.max(1), (rows > 4).any(1), (rows > -5).all(1)
    columns = [*(np.repeat(r, 40) for r in reduced), rows.cumsum(1).ravel(), np.repeat(rows[:, 33], 40)]
    return Example(_collect, (80,), (np.zeros((80, 7), name), x), {0: np.stack(columns, 1)}, (40,))


@pk.kernel
def _exchange(out: Any, x: Any) -> None:
    i = pk.global_id(0)
    v = x[i]
    moved = pk.subgroup_shuffle_xor(v, 1), pk.subgroup_shuffle_up(v, 3), pk.subgroup_broadcast(v, 2)
    out[i] = (pk.subgroup_id(), pk.subgroup_sum(v), pk.subgroup_max(v), pk.subgroup_scan(v), *moved)


def _subgroups() -> Example:
    x = _shuffled(40)
    expected = [
        (n, part.sum(), part.max(), part[: k + 1].sum(), part[k ^ 1], part[k - 3 if k >= 3 else k], part[2])
        for n, part in enumerate((x[:32], x[32:]))
        for k in range(len(part))
    ]
    return Example(_exchange, (40,), (np.zeros((40, 7), np.int32), x), {0: expected}, (40,))


@pk.kernel
def _update(totals: Any, own: Any, x: Any) -> None:
    i = pk.global_id(0)
    pk.atomic_add(totals, 0, x[i])
    pk.atomic_min(totals, 1, x[i])
    pk.atomic_max(totals, 2, x[i])
    old = pk.atomic_exchange(own, i, x[i])
    pk.fence()
    pk.atomic_cas(own, i, 3, old)


def _atomics(name: str) -> Example:
    dtype = named_dtype(name)
    x = (_shuffled(70) + 5 * (dtype.kind == "u")).astype(dtype)
    arguments = np.array([0, 2, 2, 9], dtype), np.full(70, 8, dtype), x
    totals = [x.astype(int).sum(), x.astype(int).min(), x.astype(int).max(), 9]
    return Example(_update, (70,), arguments, {0: totals, 1: np.where(x == 3, 8, x)})


@pk.kernel
def _take_tickets(taken: Any, counter: Any, bits: Any) -> None:
    i = pk.global_id(0)
    taken[pk.atomic_add(counter, 0, 1)] = 1
    bit = np.uint32(1) << np.uint32(i % 29)
    pk.atomic_or(bits, 0, bit)
    pk.atomic_and(bits, 1, ~bit)
    pk.atomic_xor(bits, 2, bit)


def _tickets() -> Example:
    arguments = np.zeros(300, np.uint8), np.zeros(1, np.int32), np.array([0, 2**32 - 1, 0], np.uint32)
    return Example(_take_tickets, (300,), arguments, {0: 1, 1: 300, 2: [2**29 - 1, 7 << 29, 2**10 - 1]})


@pk.kernel
def _count(counts: Any, x: Any) -> None:
    local = pk.local_array(11, np.int32)
    pk.atomic_add(local, x[pk.global_id(0)], 1)
    pk.barrier()
    if pk.local_id(0) < 11:
        pk.atomic_add(counts, pk.local_id(0), local[pk.local_id(0)])


def _histogram() -> Example:
    x = _shuffled(192) ** 2 % 11
    return Example(_count, (192,), (np.zeros(11, np.int32), x), {0: np.bincount(x, minlength=11)}, (64,))


_ATOMIC_TYPES = ("int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64")

EXAMPLES: dict[str, Callable[[], Example]] = {
    "geometry": _geometry,
    "tiles": _tiles,
    **{f"group {name}": partial(_group_operations, name) for name in ("int64", "float32")},
    "sub-groups": _subgroups,
    **{f"atomic {name}": partial(_atomics, name) for name in _ATOMIC_TYPES},
    "tickets and bits": _tickets,
    "local atomics": _histogram,
}
