"""Tiles through branches, loops and calls, beside a work-item's scalars and faults."""

import inspect
import math
from typing import Any, NamedTuple

import numpy as np
import pytest

import polykern as pk
from tests.tiles.tiling import BFLOAT16, check, numbers


def test_branches_and_early_returns(device):
    def kernel(out, x):
        i = pk.global_id(0)
        t = pk.tile_load(x, (i, 0), (4, 40))
        if i == 5:
            return
        if t.sum() > 0:
            t = t * 2
        elif i % 2:
            t = pk.tile_full((4, 40), i, np.float32)
        pk.tile_store(out[i], (0, 0), t if i < 3 else -t)

    check(device, kernel, 8, np.ones((8, 4, 40), np.float32), numbers((10, 37)))


def test_loops_that_swap_and_transpose(device):
    def kernel(out, x, trips):
        a, b = pk.tile_load(x, (0, 0), (12, 12)), pk.tile_load(x, (3, 1), (12, 12))
        c, v = pk.tile_full((12, 12), 1, x.dtype), pk.tile_load(x[0], 0, 12)
        for n in range(trips):
            a, b, c = b, a + v, c.T + a
            if n == 1:
                continue
            v = a.max(0) - v
            if n == 4:
                break
            b = b.T
        pk.tile_store(out, (0, 0), a + 10 * b + 100 * c + v[:, None])

    for trips in 0, 1, 3, 9:
        check(device, kernel, 1, np.zeros((12, 12), np.int32), numbers((14, 14), np.int32), trips)


def test_a_loop_that_a_reduction_ends(device):
    def kernel(x, counts):
        i = pk.global_id(0)
        t = pk.tile_load(x[i], 0, 50)
        while t.max() < 100:
            before = t
            t += abs(t) + i
            counts[i] += (t - before).sum()
        pk.tile_store(x[i], 0, t)

    check(device, kernel, 3, numbers((3, 50), np.int32), np.zeros(3, np.int64))


class Moments(NamedTuple):
    total: Any
    squares: Any

    def __add__(self, t):
        return Moments(self.total + t, self.squares + t * t)


def clipped(t, limit=2):
    if limit < 0:
        return t
    return np.minimum(t, limit)


def test_helpers_and_tuples(device):
    def kernel(out, x):
        zeros = pk.tile_full((2, 24), 0, x.dtype)
        moments = Moments(zeros, zeros)
        for row in range(0, len(x), 2):
            moments += clipped(pk.tile_load(x, (row, 0), zeros.shape), limit=row - 3)
        for n in range(2):
            pk.tile_store(out[n], (0, 0), moments[n])

    check(device, kernel, 1, np.zeros((2, 2, 24), np.float32), numbers((9, 21)))


def attention(out, q, k, v, block: pk.Const, width: pk.Const):
    head, first = pk.global_id(0), pk.global_id(1) * block
    top = pk.tile_full((block, 1), -np.inf, np.float32)
    weight, total = pk.tile_full((block, 1), 0, np.float32), pk.tile_full((block, width), 0, np.float32)
    for start in range(0, k.shape[1], block):
        scores = pk.tile_matmul(q[head], k[head].T, (first, start), (block, block)) * 0.125
        scores = np.where(start + pk.tile_arange(block) < k.shape[1], scores, -np.inf)
        higher = np.maximum(top, scores.max(1, keepdims=True))
        p, fading = np.exp(scores - higher), np.exp(top - higher)
        weight = weight * fading + p.sum(1, keepdims=True)
        values = pk.tile_load(v[head], (start, 0), (block, width))
        total, top = total * fading + p.astype(v.dtype) @ values, higher
    pk.tile_store(out[head], (first, 0), total / weight)


@pytest.mark.parametrize(
    ("dtype", "block", "width", "tolerance"),
    [
        (np.float32, 16, 24, 1e-5),
        pytest.param(np.float32, 32, 64, 1e-5, marks=pytest.mark.compiled_only("it takes too long")),
        pytest.param(BFLOAT16, 64, 64, 2e-2, marks=pytest.mark.compiled_only("it takes too long")),
    ],
)
def test_attention_in_one_pass(device, dtype, block, width, tolerance):
    q, k, v = (numbers((2, block + 7, width), dtype, seed) for seed in range(3))
    check(device, attention, (2, 2), np.zeros_like(q), q, k, v, block, width, tolerance=tolerance)


def test_a_work_item_stores_and_counts_once(device):
    def kernel(x, counts, places):
        i, j = pk.global_id()
        x[i, j, 0] += 1
        t = pk.tile_load(x[i, j], 0, 200)
        before = x[i, j, 199]
        pk.tile_store(x[i, j], 0, t + x[i, j, 1])
        x[i, j, 5] = x[i, j, 150] + before
        pk.atomic_add(counts, 0, t.sum())
        places[pk.atomic_add(counts, 1, 1)] = 7

    check(
        device, kernel, (3, 5), numbers((3, 5, 200), np.int32), np.zeros(2, np.int64), np.zeros(20, np.int8)
    )


def test_a_private_array_beside_tiles(device):
    @pk.kernel
    def kernel(x):
        sums = pk.private_array(3, np.float32)
        for n in range(len(x)):
            sums[n % 3] += pk.tile_load(x[n], 0, 64).sum()
        pk.tile_store(x[0], 0, pk.tile_arange(64) * sums[1])

    x = numbers((7, 64))
    kernel.launch(1, out := pk.asarray(x.copy(), device=device))
    assert out.numpy()[0].tolist() == (np.arange(64) * x[1::3].sum()).tolist()


def test_a_work_item_prints_once(device, capsys):
    @pk.kernel
    def kernel(x):
        i = pk.global_id(0)
        print(i, pk.global_size(0), pk.tile_load(x[i], 0, 100).sum())

    kernel.launch(2, pk.full((2, 90), 1, np.int32, device=device))
    device.wait()
    assert capsys.readouterr().out == "0 2 90\n1 2 90\n"


def faulty(x, kind):
    i, j = pk.global_id()
    t = pk.tile_load(x, (4 * i, 64 * j), (4, 64))
    if kind == 0:
        assert t.min() > 0, "not positive"
    elif kind == 1:
        t = 100 // t
    elif kind == 2:
        t += x[4 * i, 64 * j * t.min() + t.min() - 1]
    elif kind == 3:
        t += math.floor(np.float32(1) / t).astype(np.int32)
    pk.tile_store(x, (4 * i, 64 * j), t + 7)


@pytest.mark.parametrize(
    ("kind", "error", "text"),
    [
        (0, AssertionError, "assert t.min()"),
        (1, ZeroDivisionError, "100 // t"),
        (2, IndexError, "t += x"),
        (3, OverflowError, "math.floor"),
    ],
)
def test_a_fault_names_its_work_item_and_line(device, kind, error, text):
    x = np.ones((12, 128), np.int32)
    x[10, 100] = 0
    with pytest.raises(error, match=r"work-item \(2, 1\)") as raised:
        pk.kernel(faulty).launch((3, 2), given := pk.asarray(x.copy(), device=device), kind)
        device.wait()
    lines, first = inspect.getsourcelines(faulty)
    assert f"line {first + next(n for n, line in enumerate(lines) if text in line)}" in str(raised.value)
    assert (given.numpy()[8:, 64:] == x[8:, 64:]).all()


def test_masks_through_a_loop(device):
    def kernel(out, x, trips):
        mask, flags = pk.tile_load(x, (0, 0), (20, 20)) > 0, pk.tile_load(out, (0, 0), (20, 20))
        for _ in range(trips):
            mask, flags = mask.T ^ flags, (mask & flags.any(0)) | (~mask.all(1)[:, None] & mask.T)
        pk.tile_store(out, (0, 0), mask ^ flags.T)

    check(device, kernel, 1, numbers((19, 19), bool), numbers((20, 18)), 3)


def test_a_product_sees_each_scalar_store(device):
    def kernel(x, total, trips):
        own = x[pk.global_id(0)]
        for _ in range(trips):
            own[0, 0] += pk.tile_matmul(own, own, (0, 0), (1, 1)).sum() % 3
        pk.atomic_add(total, 0, int(pk.tile_load(own, (0, 0), (1, 1)).sum()))

    check(device, kernel, 20, numbers((20, 3, 3)), np.zeros(1, np.int32), 3)


@pytest.mark.compiled_only("it takes too long")
def test_more_work_items_than_a_grid_has_blocks(device):
    @pk.kernel
    def kernel(x):
        i, j, k = pk.global_id()
        pk.tile_store(x[i, j, k], 0, pk.tile_arange(3) + i + 10 * j + 100 * k)

    for size in (70_001, 1, 2), (1, 70_001, 2), (2, 1, 70_001):
        kernel.launch(size, x := pk.zeros((*size, 3), np.int32, device=device))
        i, j, k, n = np.indices(x.shape)
        assert (x.numpy() == n + i + 10 * j + 100 * k).all()


def test_an_atomics_result_beside_tiles_of_its_type(device):
    def kernel(x, count):
        for _ in range(2):
            first = pk.atomic_add(count, 0, 3)
            t = pk.tile_load(x, (0, 0), (8, 8))
            pk.tile_store(x, (0, 0), t.T + first + pk.tile_load(x, (1, 1), (1, 1)))

    check(device, kernel, 1, numbers((8, 8), np.int32), np.ones(1, np.int32))
