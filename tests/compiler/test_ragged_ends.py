"""Rows that are no multiple of a gang, and loops that its lanes leave at different times."""

import math

import numpy as np
import pytest
from language.oracle import check, define
from tiles.tiling import walled

import polykern as pk

random = np.random.default_rng(11)


@pytest.mark.parametrize(
    "statement",
    [
        "out[i, j] = x[i, j] * 2 + j",
        "out[i, j] = x[i, max(j - 3, 0)] - x[i, min(j + 2, n - 1)]",
        "out[i, j] = x[i, int(x[i, j]) % n]",
        "out[i, j] += x[i, j]",
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_each_work_item_of_a_row_counts_once(device, statement, dtype):
    kernel = define(f"def kernel(x, n, out):\n    i, j = pk.global_id()\n    {statement}")
    for width in 17, 35, 61, 95, 150:
        x, out = random.integers(0, 4, (2, 2, width)).astype(dtype)
        check(device, kernel, x.shape, x, width, out)


@pk.kernel
def differences(x, out):
    i, j, k = pk.global_id()
    out[i, j, k] = x[i, j, min(k + 1, x.shape[2] - 1)] - x[i, j, k]


@pk.kernel
def sums_so_far(x, out):
    i, j, k = pk.global_id()
    for m in range(x.shape[2]):
        out[i, j, k] += x[i, j, m] if m <= k else 0


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_many_short_rows(dtype):
    for width in 5, 11, 23, 47:
        x = walled(random.integers(0, 4, (37, 29, width)).astype(dtype), at_end=True)
        for kernel, expected in (differences, np.diff(x, append=x[..., -1:])), (sums_so_far, x.cumsum(2)):
            out = np.zeros((37, 30, width + 1), dtype)
            kernel.launch(x.shape, x, out)
            np.testing.assert_array_equal(out, np.pad(expected, ((0, 0), (0, 1), (0, 1))))


def test_edges_that_move_from_row_to_row(device):
    def kernel(x, out):
        i, j = pk.global_id()
        out[i, j] = x[max(j - i, 0)] if j < 2 * i else -1

    check(device, kernel, (60, 90), np.arange(90, dtype=np.float32), np.zeros((60, 90), np.float32))


def test_each_atomic_of_a_row_counts_once(device):
    @pk.kernel
    def count(each, total):
        pk.atomic_add(each, pk.global_id(), 1)
        pk.atomic_add(total, 0, 1)

    each, total = (pk.zeros(shape, np.int32, device=device) for shape in ((3, 93), 1))
    count.launch(each.shape, each, total)
    assert (each.numpy() == 1).all() and total.numpy()[0] == 3 * 93


def test_a_row_that_is_updated_through_another_name(device):
    @pk.kernel
    def increased(x, out):
        i, j = pk.global_id()
        out[i, j] = x[i, j] + 1

    x, y = (pk.zeros((3, 93), np.float32, device=device) for _ in range(2))
    increased.launch(x.shape, x, y)
    increased.launch(x.shape, y, y)
    assert (y.numpy() == 2).all()


def test_partners_at_the_end_of_a_row(device):
    def kernel(x, distance, out):
        i, j = pk.global_id()
        out[i, j] = x[j ^ distance] + i

    x = random.random(128, np.float32)
    for width in 45, 93:
        check(device, kernel, (2, width), x, 5, np.zeros((2, width), np.float32))


@pytest.mark.parametrize(
    "steps",
    [
        ["total += x[i, k]"],
        ["if x[i, k] > 2:", "    total += math.sqrt(x[i, k]) / (x[i, k] + total)"],
        ["if x[i, k] > 7:", "    break", "total += x[i, k]"],
        ["total += x[i, k]", "if total > 20:", "    break"],
        ["if x[i, k] == 9:", "    return", "for _ in range(counts[k]):", "    total += x[i, k] * gain"],
    ],
)
def test_totals_of_lists_of_any_length(device, steps):
    lines = "".join(f"\n                {step}" for step in steps)
    kernel = define(f"""
        def kernel(x, counts, out):
            i, total, gain = pk.global_id(0), np.float32(1), x[0, 0]
            for k in range(counts[i]):{lines}
                gain = max(gain, x[i, k])
            out[i] = total + gain
    """)
    x, counts = random.integers(0, 10, (77, 12)).astype(np.float32), random.integers(0, 13, 77)
    check(device, kernel, 77, x, counts.astype(np.int32), np.zeros(77, np.float32))


def test_a_way_out_that_gives_the_total_from_before_the_trip(device):
    def kernel(x, limits, out):
        i, total = pk.global_id(0), np.float32(1)
        for k in range(len(x)):
            before = total
            if x[k, i] > 2:
                total += math.sqrt(x[k, i]) / total / x[k, i] + math.sqrt(total) / x[k, i]
            if total > limits[i]:
                total = before
                break
        out[i] = total

    x, limits = random.integers(0, 10, (12, 77)).astype(np.float32), 5 * random.random(77, np.float32)
    check(device, kernel, 77, x, limits, np.zeros(77, np.float32))


def test_the_last_of_three_coordinates_may_end_a_page():
    @pk.kernel
    def lengths(points, which, out):
        j = which[i := pk.global_id(0)]
        out[i] = points[j, 0] + 2 * points[j, 1] + 4 * points[j, 2]

    points, out = (
        walled(random.integers(0, 9, (50, 3)).astype(np.float32), at_end=True),
        np.zeros(200, np.float32),
    )
    which = np.minimum(np.arange(200, dtype=np.int32) // 3, 49)
    lengths.launch(200, points, which, out)
    np.testing.assert_array_equal(out, points[which] @ [1, 2, 4])
