"""Tiles. Their elements are small integers, whose sums are exact in any order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import polykern as pk
from polykern.compiler.signature import named_dtype
from polykern.conformance.fixtures import numbers
from polykern.conformance.language.example import Example


def _small(*shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    return np.asarray(numbers(*shape) * 37 % 11 - 5, dtype)


@pk.kernel
def _center(out: Any, total: Any, x: Any) -> None:
    first = pk.global_id(0) * 8
    t = pk.tile_load(x, (first, 0), (8, 40))
    pk.tile_store(out, (0, first), (t - t.max(axis=1, keepdims=True) + pk.tile_arange(40)).T)
    pk.atomic_add(total, 0, np.int32(t.sum(axis=0).sum()))


def _reductions() -> Example:
    x = _small(19, 37, dtype=np.int32)
    expected = {0: (x - x.max(axis=1, keepdims=True) + np.arange(37)).T, 1: x.sum()}
    return Example(_center, (3,), (np.zeros((37, 19), np.int32), np.zeros(1, np.int32), x), expected)


@pk.kernel
def _layer(out: Any, x: Any, weights: Any, bias: Any) -> None:
    row, column = pk.global_id(0) * 64, pk.global_id(1) * 32
    sums = pk.tile_matmul(x, weights.T, (row, column), (64, 32)) + pk.tile_load(bias, column, 32)
    pk.tile_store(out, (row, column), np.maximum(sums, 0))


def _product(dtype: str) -> Example:
    x, weights, bias = _small(70, 72), _small(40, 72), _small(40)
    given = (array.astype(named_dtype(dtype)) for array in (x, weights, bias))
    expected = np.maximum(x @ weights.T + bias, 0)
    return Example(_layer, (2, 2), (np.zeros_like(expected), *given), {0: expected})


@pk.kernel
def _recur(x: Any, trips: Any) -> None:
    a, b = pk.tile_load(x, (0, 0), (6, 6)), pk.tile_full((6, 6), 1, x.dtype)
    for _ in range(trips):
        a, b = b.T, np.clip(a @ b, -4, 4)
    pk.tile_store(x, (0, 0), a + b)


def _loop() -> Example:
    x = _small(6, 6)
    a, b = x, np.ones_like(x)
    for _ in range(3):
        a, b = b.T, np.clip(a @ b, -4, 4)
    return Example(_recur, (1,), (x, 3), {0: a + b})


@pk.kernel
def _divide(x: Any) -> None:
    row = x[pk.global_id(0)]
    t = 100 // pk.tile_load(row, 0, 128)
    pk.tile_store(row, 0, t - t.min())


def _fault() -> Example:
    x = np.ones((3, 128), np.int32)
    x[2, 77] = 0
    return Example(_divide, (3,), (x,), fault=(ZeroDivisionError, "work-item 2"))


EXAMPLES: dict[str, Callable[[], Example]] = {
    "tiles reduced and transposed": _reductions,
    **{f"a product of {dtype} tiles": partial(_product, dtype) for dtype in ("float32", "bfloat16")},
    "tiles through a loop": _loop,
    "fault in a tile": _fault,
}
