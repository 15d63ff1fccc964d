"""Control flow that differs from one work-item to the next."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polykern.conformance.language.example import Example, as_in_python, pairs

Results = tuple[Any, ...]


class _Point(NamedTuple):
    x: Any
    y: Any

    def squared(self) -> Any:
        return self.x * self.x + self.y * self.y


def _branches(a: Any, b: Any) -> Results:
    if a < 0:
        return a, b, -1
    if b != 0 and a // b > 2:
        kind = 1
    elif 0 < a <= 9 < b or a in (12, 15):
        kind = 2
    else:
        kind = 3
    return a if a > b else b, a and b, kind


def _while_loops(a: Any, b: Any) -> Results:
    n, steps = abs(a) + 1, 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
        if steps > 2 * abs(b):
            break
    else:
        steps = -steps
    return n, steps


def _counted_loops(a: Any, b: Any) -> Results:
    total = last = 0
    for i in range(a, b, 2 if a < b else -3):
        if i % 5 == 0:
            continue
        for j in range(abs(i)):
            if j * j > abs(i):
                break
            total += j
        if total > 60:
            return total, i, 1
        last = i
    return total, last, 0


def _scaled(point: _Point, *extra: Any, by: Any = 2) -> _Point:
    return _Point(point.x * by + sum(extra), point.y * by)


def _tuples_and_helpers(a: Any, b: Any) -> Results:
    x, y = _scaled(_Point(a, b), 1, b, by=3)
    choices = a, b, x, y
    weighted = sum(n * value for n, value in enumerate(choices))
    return choices[a % 4], _scaled(_Point(y, x)).squared(), weighted, (a, b) < (b, a)


def _example(function: Callable[[Any, Any], Results]) -> Example:
    return as_in_python(function, pairs(range(-6, 27, 3), range(-8, 20, 4), np.int32), np.int64)


EXAMPLES: dict[str, Callable[[], Example]] = {
    "branches": partial(_example, _branches),
    "while loops": partial(_example, _while_loops),
    "counted loops": partial(_example, _counted_loops),
    "tuples and helpers": partial(_example, _tuples_and_helpers),
}
