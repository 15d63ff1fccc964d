"""Indexing, views, tables, private arrays and records."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import numbers
from polykern.conformance.language.example import Example

_PRIMES = np.array([2, 3, 5, 7, 11, 13, 17], np.int32)
_PRIMES.flags.writeable = False


@pk.kernel
def show(x: Any) -> None:
    i = pk.global_id(0)
    print(f"x[{i}] = {x[i]:.2f}", "odd" if i % 2 else "even")


@pk.kernel
def _stencil(out: Any, x: Any) -> None:
    i, j = pk.global_id()
    above = x[i - 1, j] if i > 0 else 0
    out[i, j] = above + x[i, (j + 1) % x.shape[1]] + x[i, max(j - 1, 0)]


def _edges() -> Example:
    x = numbers(5, 70, dtype=np.float32)
    expected = np.pad(x, ((1, 0), (0, 0)))[:-1] + np.roll(x, -1, 1) + np.c_[x[:, :1], x[:, :-1]]
    return Example(_stencil, x.shape, (np.zeros_like(x), x), {0: expected})


@pk.kernel
def _walk(out: Any, x: Any) -> None:
    i = pk.global_id(0)
    row, total = x[i], 0
    for a, b in zip(row[1::2], row[::-1], strict=False):
        total += a * b
    out[i] = total + row[-1] + x.T[2, i]


def _views() -> Example:
    x = numbers(37, 21)
    expected = (x[:, 1::2] * x[:, :-11:-1]).sum(1) + x[:, -1] + x[:, 2]
    return Example(_walk, (37,), (np.zeros(37, np.int32), x), {0: expected})


@pk.kernel
def _move(out: Any, x: Any, order: Any, count: Any) -> None:
    i = pk.global_id(0)
    if i < count and x[i] % 3:
        out[order[i]] = x[order[i]] * _PRIMES[x[i] % 7]


def _gathers() -> Example:
    x, order, expected = numbers(45), numbers(45) * 7 % 45, np.zeros(45, np.int16)
    expected[order] = np.where(x % 3, x[order] * _PRIMES[x % 7], 0)
    return Example(_move, (64,), (np.zeros_like(expected), x, order, 45), {0: expected})


@pk.kernel
def _count_digits(out: Any, x: Any) -> None:
    i = pk.global_id(0)
    counts = pk.private_array(10, np.int32)
    for value in x[i]:
        counts[value % 10] += 1
    out[i] = counts[i % 10]


def _private() -> Example:
    x = numbers(40, 13) ** 2
    expected = (x % 10 == numbers(40, 1) % 10).sum(1)
    return Example(_count_digits, (40,), (np.zeros(40, np.int32), x), {0: expected})


@pk.kernel
def _drift(bodies: Any) -> None:
    i = pk.global_id(0)
    body = bodies[i]
    body["alive"] = i % 2 == 0
    body["at"][i % 3] -= body["mass"] + i


def _records(align: bool) -> Example:
    bodies = np.ones(20, np.dtype([("alive", "?"), ("mass", "i2"), ("at", "f4", (3,))], align=align))
    expected, i = bodies.copy(), numbers(20)
    expected["alive"] = i % 2 == 0
    expected["at"][i, i % 3] -= 1 + i
    return Example(_drift, (20,), (bodies,), {0: expected})


EXAMPLES: dict[str, Callable[[], Example]] = {
    "edges": _edges,
    "views": _views,
    "gathers and tables": _gathers,
    "private arrays": _private,
    "aligned records": partial(_records, align=True),
    "packed records": partial(_records, align=False),
}
