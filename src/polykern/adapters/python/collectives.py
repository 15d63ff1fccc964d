"""Group operations and atomics on NumPy scalars. Floats are added in the order that `strict` prescribes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from polykern.language.groups import SUBGROUP_SIZE

_DISTANCES = [1 << step for step in range(SUBGROUP_SIZE.bit_length() - 1)]


def _extreme(choose: Callable[..., Any], a: Any, b: Any) -> Any:
    """NaN wins, and -0.0 is less than 0.0."""
    return a if a != a else b if b != b else choose(a, b, key=lambda number: (number, not np.signbit(number)))


COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "min": partial(_extreme, min),
    "max": partial(_extreme, max),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def _reduced(combine: Callable[[Any, Any], Any], lanes: Sequence[Any]) -> Any:
    for distance in reversed(_DISTANCES):
        lanes = [*map(combine, lanes, lanes[distance:]), *lanes[max(len(lanes) - distance, 0) : distance]]
    return lanes[0]


def _scanned(combine: Callable[[Any, Any], Any], lanes: Sequence[Any]) -> Sequence[Any]:
    for distance in _DISTANCES:
        lanes = [*lanes[:distance], *map(combine, lanes[distance:], lanes)]
    return lanes


def results(op: str, how: str | None, offers: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
    """What each work-item of a group gets, given each one's operands."""
    if op == "barrier":
        return [None] * len(offers)
    if how is None:
        return [offers[source % len(offers)][0] for _, source in offers]
    combine, values = COMBINE[how], [value for (value,) in offers]
    subgroups = [values[start : start + SUBGROUP_SIZE] for start in range(0, len(values), SUBGROUP_SIZE)]
    if op.endswith("reduce"):
        totals = [_reduced(combine, lanes) for lanes in subgroups]
        if op == "group_reduce":
            return [_reduced(combine, totals)] * len(values)
        return [total for total, lanes in zip(totals, subgroups, strict=True) for _ in lanes]
    sums: list[Any] = []
    for lanes in subgroups:
        own = _scanned(combine, lanes)
        sums += [combine(sums[-1], value) for value in own] if sums and op == "group_scan" else own
    return sums
