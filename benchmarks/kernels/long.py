"""Writes kernels of any length, of several kinds, for timing the compiler.

Each is `long(x, out)`, where `x` has a row for each work-item and a column for each line.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import polykern as pk

GROUP = 64

_START = """\
import math
import numpy as np
import polykern as pk

{helpers}

@pk.kernel
def long(x, out):
    i = pk.global_id(0)
    a, b = x[i, 0], x[i, 1] + {salt}
"""


def _arithmetic(k: int) -> Iterator[str]:
    yield f"a = a * 0.5 + b * {1 / (k + 4)}"
    yield f"b = abs(b - a) * 0.25 + {k % 7}"


def _maths(k: int) -> Iterator[str]:
    yield f"a = a * 0.25 + math.{('sin', 'tanh', 'cos')[k % 3]}(b) * 0.25"
    yield f"b = b * 0.5 + a * {1 / (k + 4)}"


def _accesses(k: int) -> Iterator[str]:
    yield f"a = a * 0.5 + x[i, {2 * k}]"
    yield f"x[i, {2 * k + 1}] = a + b"


def _gathers(k: int) -> Iterator[str]:
    yield f"j = int(x[i, {k}] * {k % 50 + 1})"
    yield f"a = a * 0.5 + x[j, {k}]"


def _branches(k: int) -> Iterator[str]:
    yield f"if x[i, {k}] > 0.5:"
    yield f"    a = a * 0.5 + x[i, {k + 1}]"
    yield "else:"
    yield f"    out[i] = b = b * 0.5 + {k % 7}"


def _returns(k: int) -> Iterator[str]:
    yield f"a = a * 0.5 + x[i, {k}]"
    yield f"if a > {1.9 + 1 / (k + 10)}:"
    yield f"    out[i] = {k}"
    yield "    return"


def _loops(k: int) -> Iterator[str]:
    yield f"for j in range({k % 5}, x.shape[1] - {k}):"
    yield f"    a = a * 0.5 + x[i, j + {k}]"


def _barriers(k: int) -> Iterator[str]:
    if k == 0:
        yield f"own, shared = pk.local_id(0), pk.local_array({GROUP}, np.float32)"
    yield "shared[own] = a"
    yield "pk.barrier()"
    yield f"a = a * 0.5 + 0.25 * shared[(own + {k + 1}) % {GROUP}] + x[i, {k}]"
    yield "pk.barrier()"


def _repeated(step: Callable[[int], Iterator[str]]) -> Callable[[int], tuple[list[str], list[str]]]:
    return lambda lines: ([], [line for k in range(lines // len(list(step(1)))) for line in step(k)])


def _helpers(lines: int) -> tuple[list[str], list[str]]:
    """Chains of calls 25 deep, each made from a branch of the last."""
    helpers, depth = [], 25
    for k in range(lines // 4):
        inner = f"step_{k + 1}(a * 0.5 + 1, b)" if (k + 1) % depth and k + 1 < lines // 4 else "a"
        helpers += [f"def step_{k}(a, b):", f"    if a < b + {k + 2}:", f"        a = {inner}"]
        helpers.append(f"    return a * 0.5 + b * {1 / (k + 4)}")
    return helpers, [f"a = step_{k}(a, b)" for k in range(0, lines // 4, depth)]


KINDS = {
    "arithmetic": _repeated(_arithmetic),
    "maths": _repeated(_maths),
    "accesses": _repeated(_accesses),
    "gathers": _repeated(_gathers),
    "branches": _repeated(_branches),
    "returns": _repeated(_returns),
    "loops": _repeated(_loops),
    "barriers": _repeated(_barriers),
    "helpers": _helpers,
}


def source(kind: str, lines: int, salt: int = 0) -> str:
    """A module with a kernel of about so many lines. A new salt makes one that no cache has seen."""
    helpers, body = KINDS[kind](lines)
    start = _START.format(helpers="\n".join(helpers), salt=salt)
    return start + "".join(f"    {line}\n" for line in (*body, "out[i] = a + b"))


def arguments(lines: int) -> list[np.ndarray]:
    return [np.random.default_rng(0).random((GROUP, lines + 8), np.float32), np.zeros(GROUP, np.float32)]


def launch(kernel: Any, kind: str, x: Any, out: Any, **options: Any) -> None:
    kernel.launch(out.size, x, out, local_size=GROUP if kind == "barriers" else None, **options)


def expected(kernel: Any, kind: str, lines: int, count: int = GROUP) -> np.ndarray:
    """What CPython gives for the first work-items: so many, or the whole group that barriers need."""
    x, out = arguments(lines)
    out = out if kind == "barriers" else out[:count]
    launch(kernel, kind, x, out, queue=pk.device("python").default_queue)
    return out
