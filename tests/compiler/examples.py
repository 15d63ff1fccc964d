"""Kernels of the usual kinds, each with arguments, for tests of what the compiler makes of them."""

import math
from typing import NamedTuple

import numpy as np

import polykern as pk

VECTOR, MATRIX = (lambda: np.ones(100, np.float32)), (lambda: np.ones((20, 50), np.float32))


class Example(NamedTuple):
    kernel: pk.Kernel
    size: tuple
    arguments: tuple
    local_size: tuple | None

    def explain(self, target):
        """The sections of the text, by their titles."""
        text = self.kernel.explain(
            *self.arguments, target=target, global_size=self.size, local_size=self.local_size
        )
        sections = text.split("\n\n", 1)[1].split("\n\nAssembly:\n")
        found = dict(section.split(":\n", 1) for section in sections[0].split("\n\n"))
        return found | {"Assembly": sections[1]}


EXAMPLES = {}


def example(size, *arguments, local_size=None, **options):
    def register(function):
        EXAMPLES[function.__name__] = Example(pk.kernel(**options)(function), size, arguments, local_size)

    return register


@example((100,), 2.0, VECTOR(), VECTOR())
def saxpy(a, x, y):
    y[pk.global_id(0)] += a * x[pk.global_id(0)]


@example((20, 50), MATRIX(), MATRIX())
def edges_by_inequality(x, out):
    i, j = pk.global_id()
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        out[i, j] = x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1]


@example((20, 50), MATRIX(), MATRIX())
def edges_by_equality(x, out):
    i, j = pk.global_id()
    if i == 0 or j == 0 or i == x.shape[0] - 1 or j == x.shape[1] - 1:
        return
    out[i, j] = x[i - 1, j - 1] + x[i + 1, j + 1]


@example((20, 50), MATRIX(), 3, MATRIX())
def clamped(x, radius, out):
    (i, j), total = pk.global_id(), 0.0
    for d in range(-radius, radius + 1):
        total += x[min(max(i + d, 0), x.shape[0] - 1), min(max(j + d, 0), x.shape[1] - 1)]
    out[i, j] = total


@example((100,), VECTOR(), VECTOR())
def periodic(x, out):
    i = pk.global_id(0)
    right = i + 1 if i + 1 < x.size else 0
    out[i] = x[(i - 1) % x.size] + x[right]


@example((100,), VECTOR(), VECTOR())
def pairs(x, out):
    i = pk.global_id(0)
    if i < x.size // 2:
        out[i] = x[2 * i] + x[2 * i + 1]


@example((20,), MATRIX(), VECTOR(), 2, VECTOR())
def slices(x, weights, skipped, out):
    i, total = pk.global_id(0), 0.0
    for value, weight in zip(x[i, skipped:], weights[1:], strict=False):
        total += value * weight
    out[i] = total


@example((100,), VECTOR(), VECTOR())
def in_tiles(x, out):
    i = pk.global_id(0)
    for start in range(0, x.size, 10):
        out[i] += x[start + i % 10]


def inside(i, n):
    if i < 0:
        return False
    return i < n


@example((128,), VECTOR(), 100, VECTOR())
def guarded_by_a_helper(x, n, out):
    i = pk.global_id(0)
    if inside(i - 2, n):
        out[i - 2] = x[i - 2]


@example((1000,), MATRIX(), np.ones(1000, np.float32))
def flattened(x, out):
    row, column = divmod(pk.global_id(0), x.shape[1])
    out[row * x.shape[1] + column] = x[row, column]


@example((10, 10), VECTOR(), VECTOR(), 10, VECTOR())
def flat_matmul(a, b, n, c):
    (i, j), total = pk.global_id(), 0.0
    for k in range(n):
        total += a[i * n + k] * b[k * n + j]
    c[i * n + j] = total


@example((8,), VECTOR())
def grid_stride(x):
    for i in range(pk.global_id(0), x.size, pk.global_size(0)):
        x[i] += 1


@example((20,), MATRIX(), MATRIX())
def softmax(x, out):
    i, total = pk.global_id(0), 0.0
    for j, value in enumerate(x[i]):
        out[i, j] = math.exp(value)
        total += out[i, j]
    for j in range(x.shape[1]):
        out[i, j] /= total


@example((20, 50), np.float32(0.1), 100, np.ones((20, 50), np.int32))
def escape_time(step, limit, out):
    i, j = pk.global_id()
    x, count = j * step, 0
    while count < limit and x < 4:
        x, count = x * x + i * step, count + 1
    out[i, j] = count


@example((100,), np.ones(100, np.uint8), np.ones(256, np.int32), np.ones(1, np.float32), np.ones(1))
def counts(x, bins, total, top):
    value = x[pk.global_id(0)]
    pk.atomic_add(bins, value, 1)
    pk.atomic_add(total, 0, value)
    pk.atomic_max(top, 0, value)


@example((100,), VECTOR(), VECTOR(), local_size=(50,))
def in_groups(x, out):
    own, tile = pk.local_id(0), pk.local_array(pk.local_size(0), np.float32)
    tile[own] = x[pk.group_id(0) * pk.local_size(0) + own]
    pk.barrier()
    out[pk.global_id(0)] = tile[49 - own] + pk.group_scan(tile[own]) + pk.group_max(np.float64(own))
    pk.fence()


@example((100,), VECTOR(), VECTOR(), fastmath=True)
def approximate(x, out):
    value = x[pk.global_id(0)]
    out[pk.global_id(0)] = (
        pk.rsqrt(value) + math.sqrt(value) / (value + 1) + math.exp(value) * math.log(value)
    )


@example((100,), VECTOR(), np.ones(100, np.int32), np.ones(101, np.int32), VECTOR(), local_size=(4,))
def sparse(x, columns, starts, out):
    i, total = pk.global_id(0), 0.0
    for k in range(starts[i], starts[i + 1]):
        total += x[columns[k]]
    out[i] = pk.group_sum(total)
