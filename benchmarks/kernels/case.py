"""How a kernel family describes its cases."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.rows import Target, WrongResultError


class Problem(NamedTuple):
    """The arguments, of which the last is the output, and what one run must leave in `output[where]`."""

    arguments: tuple[Any, ...]
    expected: np.ndarray
    tolerance: float = 0  # as a share of the largest expected value
    where: Any = ...  # a sample, if the whole reference would take too long
    outliers: float = 0  # the share of values that may be further off, where rounding is amplified

    def check(self, output: np.ndarray) -> None:
        lowest = output.min()
        if np.isnan(lowest) or (output.dtype.kind == "i" and lowest < 0):
            raise WrongResultError("the output has a NaN, or a value that was never written")
        found, expected = output[self.where].ravel(), self.expected.ravel()
        limit = self.tolerance * max(expected.max(), -expected.min())
        pieces = (slice(start, start + 65536) for start in range(0, expected.size, 65536))
        right = sum(np.count_nonzero(abs(found[piece] - expected[piece]) <= limit) for piece in pieces)
        if expected.size - right > self.outliers * expected.size:
            raise WrongResultError(f"{expected.size - right} of {expected.size} values are wrong")


class Twin(NamedTuple):
    """The kernel in one language; `benchmarks.peers` says what `code` is in each.

    Sizes are in NumPy's order. `work_items` maps the case's size to the global size, where they differ.
    """

    language: str
    code: Any
    local_size: tuple[int, ...] | None = None
    work_items: Callable[..., tuple[int, ...]] | None = None
    style: str = ""  # what sets it apart, if it is not written as polykern's kernel is
    options: Mapping[str, Any] = {}

    def global_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        return self.work_items(*size) if self.work_items else size


class Case(NamedTuple):
    """`problem(generator, *size)` poses it. `sizes` has "quick", "small", and the large "cpu" and "cuda"."""

    name: str
    problem: Callable[..., Problem]
    sizes: Mapping[str, tuple[int, ...]]
    twins: Sequence[Twin]  # polykern's first
    targets: Mapping[str, Sequence[Target]]  # for "cpu" and "cuda"


def uniform(generator: np.random.Generator, low: float, high: float, *shape: int) -> np.ndarray:
    values = generator.random(shape, np.float32)
    values *= high - low
    values += low
    return values


def noise(generator: np.random.Generator, *shape: int) -> np.ndarray:
    """Random bytes, made eight at a time."""
    count = math.prod(shape)
    return generator.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count].reshape(shape)


def blank(*shape: int, dtype: type = np.float32) -> np.ndarray:
    """An output in which `Problem.check` notices any element that was not written."""
    return np.full(shape, -1 if np.dtype(dtype).kind == "i" else np.nan, dtype)


def sample(length: int, count: int) -> np.ndarray:
    """At most `count` indices, spread from the first to the last."""
    return np.linspace(0, length - 1, min(length, count)).round().astype(np.intp)


def one_per_row(rows: int, *_: int) -> tuple[int]:
    return (rows,)
