"""Kernels that the CPU runs in special ways, at sizes on both sides of each way's limits."""

import re

import numpy as np
import pytest
from groups.grouping import run

import polykern as pk

random = np.random.default_rng(4)


@pk.kernel(strict=True)
def along_rows(x, weights, first, running, scaled):
    i, total = pk.global_id(0), x.dtype.type(0)
    if i % 37 == 36:
        return
    for j in range(first, x.shape[1]):
        total += x[i, j] * weights[j]
        running[i, j] = total
    for j in range(first, x.shape[1]):
        scaled[i, j] += running[i, j] - total if weights[j] > 1 else x[i, j]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int16])
def test_work_items_that_walk_along_rows(device, dtype):
    for rows, columns, first in (1, 1, 0), (36, 64, 0), (70, 131, 3), (5, 13000, 1), (33, 5, 9):
        x, weights = (random.uniform(0, 3, shape).astype(dtype) for shape in ((rows, columns), columns))
        ones = np.ones_like(x)
        _, _, running, scaled = run(device, along_rows, rows, x, weights, first, ones, ones)
        sums = np.cumsum(x[:, first:] * weights[first:], 1, dtype)
        added = np.where(weights[first:] > 1, sums - sums[:, -1:], x[:, first:])
        for found, changed in (running, sums), (scaled, 1 + added):
            expected = ones.copy()
            expected[:, first:] = changed
            expected[36::37] = 1
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_rows_that_are_stored_and_added_up(device, in_place):
    @pk.kernel
    def squares(x, out, totals):
        i, total, before = pk.global_id(0), 0, 0
        for j in range(x.shape[1]):
            square = x[i, j] * x[i, j]
            out[i, j] = square
            total += square * j
        for j in range(x.shape[1]):
            before += out[i, j]
            out[i, j] = j
        totals[i] = total - before

    host = random.integers(0, 100, (45, 300))
    x, totals = pk.asarray(host, device=device), pk.zeros(45, np.int64, device=device)
    out = x if in_place else pk.zeros(host.shape, np.int64, device=device)
    squares.launch(45, x, out, totals)
    np.testing.assert_array_equal(totals.numpy(), host**2 @ (np.arange(300) - 1))
    assert (out.numpy() == np.arange(300)).all()


def test_rows_that_alias_keep_their_order(device):
    @pk.kernel
    def smear(source, target):
        i = pk.global_id(0)
        for j in range(target.shape[1]):
            target[i, j] = source[i, j] + 1

    whole = pk.zeros((40, 101), np.float32, device=device)
    smear.launch(40, whole[:, :-1], whole[:, 1:])
    np.testing.assert_array_equal(whole.numpy(), np.broadcast_to(np.arange(101), (40, 101)))


@pk.kernel
def edges(x, radius, out):
    i, j = pk.global_id()
    n = x.shape[1]
    out[0, i, j] = x[i, max(j - radius, 0)] + x[i, min(j + radius, n - 1)]
    out[1, i, j] = x[i, (j + 1) % n] - x[i, (j - 1) % n]
    out[2, i, j] = x[i, j - 1] * x[i, j + 1] if j != 0 and j != n - 1 else -1
    if j >= radius + i and j < n - radius:
        out[3, i, j] = x[i, j - radius] + x[i, j + radius]


@pytest.mark.parametrize("width", [1, 2, 15, 16, 33, 64, 200, 1031])
@pytest.mark.parametrize("radius", [0, 1, 40])
def test_the_edges_of_rows(device, width, radius):
    x = random.integers(0, 100, (3, width), np.int32)
    _, out = run(device, edges, x.shape, x, radius, np.zeros((4, *x.shape), np.int32))
    j, left, right = np.arange(width), np.roll(x, 1, 1), np.roll(x, -1, 1)
    sums = x[:, np.maximum(j - radius, 0)] + x[:, np.minimum(j + radius, width - 1)]
    inner = (j >= radius + np.arange(3)[:, None]) & (j < width - radius)
    np.testing.assert_array_equal(
        out, [sums, right - left, np.where((j > 0) & (j < width - 1), left * right, -1), sums * inner]
    )


def test_whole_tiles_are_assumed_only_while_they_are(device):
    @pk.kernel
    def tiled(x, out):
        for start in range(0, x.size, 4):
            out[pk.global_id(0)] += x[start + pk.global_id(0) % 4]

    x, out = pk.asarray(np.ones(16), device=device), pk.zeros(4, device=device)
    for length in 8, 8, 8, 12, 16:
        tiled.launch(4, x[:length], out)
    assert out.numpy().tolist() == [13] * 4
    with pytest.raises(IndexError, match="index 15"):
        tiled.launch(4, x[:15], out)
        device.wait()


@pytest.mark.parametrize(
    ("fields", "dtype"), [(2, np.float64), (3, np.float32), (3, np.uint8), (4, np.int16)]
)
def test_rows_of_a_few_fields(device, fields, dtype):
    @pk.kernel
    def advance(points, speeds, fields: pk.Const):
        i = pk.global_id(0)
        if i % 50 != 49:
            for field in reversed(range(fields)):
                points[i, field] += speeds[i, (field + 1) % fields]

    for length, spare in (1, 0), (203, 0), (70, 1):
        points, speeds = (random.integers(0, 99, (length, fields + spare)).astype(dtype) for _ in "ps")
        expected, moves = points.copy(), np.arange(length) % 50 != 49
        expected[moves, :fields] += np.roll(speeds[moves, :fields], -1, 1)
        np.testing.assert_array_equal(run(device, advance, length, points, speeds, fields)[0], expected)
    shared = pk.full((40, fields), 1, dtype, device=device)
    advance.launch(40, shared, shared, fields)
    assert (shared.numpy() == np.arange(fields + 1, 1, -1)).all()


@pytest.mark.parametrize("shape", [(5, 7, 3), (1031, 1), (1031, 4), (30, 37, 3), (30, 37, 5)])
def test_launches_with_a_narrow_last_dimension(device, shape):
    @pk.kernel
    def scale(x, places):
        ids = pk.global_id()
        if ids[-1] == 1:
            return
        x[ids] *= (2, 3)[places[ids]] + ids[-1] + pk.global_size()[-1]

    x, places = random.integers(0, 9, shape, np.int32), np.zeros(shape, np.int8)
    factors = np.where(np.arange(shape[-1]) == 1, 1, 2 + np.arange(shape[-1]) + shape[-1])
    np.testing.assert_array_equal(run(device, scale, shape, x, places)[0], x * factors)
    places[(last := tuple(n - 1 for n in shape))] = 2
    with pytest.raises(IndexError, match=re.escape(f"work-item {last}")):
        run(device, scale, shape, x, places)


def test_a_narrow_last_dimension_of_a_kernel_with_arrays_of_its_own(device):
    @pk.kernel
    def pick(out):
        i, j = pk.global_id()
        own = pk.private_array(3, np.int64)
        own[j] = i
        out[i, j] = own[i % 3] + j

    i, j = np.indices((1031, 3))
    np.testing.assert_array_equal(run(device, pick, i.shape, 0 * i)[0], i * (i % 3 == j) + j)


@pytest.mark.parametrize("taps", [0, 1, 5, 90])
def test_edges_that_move_with_a_loop(device, taps):
    @pk.kernel
    def convolve(x, weights, out):
        j = pk.global_id(0)
        for k in range(weights.size):
            out[0, j] += x[min(j + k, x.size - 1)] * weights[k]
        for k in range(weights.size):
            if j - k >= 0:
                out[1, j] += x[j - k] * weights[k]

    x, weights = random.integers(0, 9, 150), random.integers(0, 9, taps)
    out = run(device, convolve, 150, x, weights, np.ones((2, 150), np.int64))[2]
    j, k = np.arange(150)[:, None], np.arange(taps)
    np.testing.assert_array_equal(
        out - 1, [x[np.minimum(j + k, 149)] @ weights, (x[j - k] * (j >= k)) @ weights]
    )


def test_a_load_that_no_trip_makes_may_be_out_of_bounds(device):
    @pk.kernel
    def some(x, trips, out):
        i = pk.global_id(0)
        for trip in range(trips):
            if i < x.size and trip % 2:
                out[i] += x[i]

    for x in np.arange(5.0), np.zeros(0):
        out = run(device, some, 100_000, x, 6, np.zeros(100_000))[1]
        np.testing.assert_array_equal(out, np.pad(3 * x, (0, 100_000 - x.size)))


@pk.kernel
def sparse(starts, columns, x, out):
    i, total = pk.global_id(0), 0
    for k in range(starts[i], starts[i + 1]):
        total += x[columns[k]]
    out[i] = total


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_loops_whose_checks_are_made_ahead_or_put_off(device, dtype):
    starts, ends = np.array([0, 3, 3, 1, 20, 40], dtype), np.iinfo(dtype)
    columns, x = random.integers(0, 9, 40, np.int32), random.integers(0, 99, 9)
    out = run(device, sparse, 5, starts, columns, x, np.zeros(5, np.int64))[3]
    assert out.tolist() == [x[columns[starts[i] : starts[i + 1]]].sum() for i in range(5)]
    stray = np.where(np.arange(40) == 30, 2**30, columns).astype(np.int32)
    for arguments, message in [
        ((starts, columns[:39], x), r"index 39 .* columns .* work-item 4"),
        ((starts - 1, columns, x), r"index -1 .* columns .* work-item 0"),
        ((starts, stray, x), r"index 1073741824 .* x .* work-item 4"),
        ((starts, columns, x[:0]), r"array x with shape \(0,\)"),
        ((np.array([ends.min, ends.max] + [0] * 4, dtype), columns, x), rf"index {ends.min} .* columns"),
        ((np.array([0] * 5 + [ends.max // 2 + 4], dtype), columns, x), r"index 40 .* columns"),
    ]:
        with pytest.raises(IndexError, match=message):
            run(device, sparse, 5, *arguments, np.zeros(5, np.int64))


def test_a_loop_that_steps_away_from_its_end_or_past_it_meets_a_check(device):
    @pk.kernel
    def strides(ends, x, out):
        i, total = pk.global_id(0), 0
        k, stop, step = ends[0], ends[1], ends[2]
        while k < stop:
            total += x[k]
            k += step
        k, stop, step = ends[3], ends[4], ends[5]
        while k > stop:
            total += 100 * x[k]
            k += step
        out[i] = total

    x, out, top = random.integers(0, 99, 30), np.zeros(3, np.int64), 2**31 - 1
    got = run(device, strides, 3, np.array([1, 29, 3, 28, 2, -5], np.int32), x, out)[2]
    assert (got == x[1:29:3].sum() + 100 * x[28:2:-5].sum()).all()
    for ends in [4, 9, -2, 0, 0, 0], [0, top, 2, 0, 0, 0], [0, 0, 0, 4, 1, 2], [0, 0, 0, 1, -top - 1, -2]:
        with pytest.raises(IndexError, match="array x"):
            run(device, strides, 3, np.array(ends, np.int32), x, out)


def test_loops_along_short_rows(device):
    @pk.kernel
    def moved(matrices, points, out):
        i = pk.global_id(0)
        for row in range(matrices.shape[1]):
            total = 0
            for column in range(points.shape[1]):
                total += matrices[i, row, column] * points[i, column]
            out[i, row] += total

    for rows, columns in (3, 3), (2, 4), (3, 1), (4, 5), (7, 2):
        matrices, points = random.integers(0, 9, (70, rows, columns)), random.integers(0, 9, (70, columns))
        *_, out = run(device, moved, 70, matrices, points, np.ones((70, rows), np.int64))
        np.testing.assert_array_equal(out, 1 + np.einsum("irc,ic->ir", matrices, points))
    with pytest.raises(IndexError, match=r"index \(\d+, 0, 2\)"):
        run(device, moved, 70, np.ones((70, 3, 2)), np.ones((70, 3)), np.ones((70, 3)))


@pytest.mark.parametrize("orders", ["FFF", "FCC", "CCF", "CFF"])
def test_arrays_in_either_order(device, orders):
    @pk.kernel
    def add(x, y, out):
        ids = pk.global_id()
        out[ids] += x[ids] * 2 + y[(max(ids[0] - 1, 0), *ids[1:])] + ids[0] - ids[-1]

    for shape in (3, 130), (130, 3), (129, 257), (256, 300), (17, 5, 131), (256, 2, 16):
        x, y, out = (np.array(random.integers(0, 99, shape), np.int32, order=order) for order in orders)
        ids = np.indices(shape)
        expected = out + x * 2 + np.concatenate([y[:1], y[:-1]]) + ids[0] - ids[-1]
        add.launch(shape, x, y, out, queue=device.default_queue)
        np.testing.assert_array_equal(out, expected)

    @pk.kernel
    def faulty(x, out):
        i, j = pk.global_id()
        out[i, j] = x[i, j]
        assert (i, j) != (7, 48)

    x, _, out = (np.zeros((40, 50), np.int32, order=order) for order in orders)
    with pytest.raises(AssertionError, match=r"work-item \(7, 48\)"):
        faulty.launch(x.shape, x, out, queue=device.default_queue)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int16])
def test_exchanges_with_a_partner_at_a_distance(device, dtype):
    @pk.kernel
    def step(x, distance):
        i = pk.global_id(0)
        other = i ^ distance
        if i < other < x.size and x[i] > x[other]:
            x[i], x[other] = x[other], x[i]

    @pk.kernel
    def in_groups(x, distance):
        own, values = pk.local_id(0), pk.local_array(pk.local_size(0), x.dtype)
        values[own] = x[pk.global_id(0)]
        pk.barrier()
        total = values[own ^ distance] if own ^ distance < len(values) else x.dtype.type(0)
        x[pk.global_id(0)] = total + values[own ^ 1]

    for distance in 1, 3, 4, 8, 21, 64, 200:
        x = random.integers(0, 999, 120).astype(dtype)
        partners = np.arange(101) ^ distance
        expected = x[:101].copy()
        for i, other in enumerate(partners):
            if i < other < 101:
                expected[[i, other]] = sorted(expected[[i, other]])
        np.testing.assert_array_equal(run(device, step, 101, x[:101], distance)[0], expected)
        for size in 40, 6:
            rows, own = x.reshape(-1, size), np.arange(size)
            expected = np.where(own ^ distance < size, rows[:, (own ^ distance) % size], 0) + rows[:, own ^ 1]
            np.testing.assert_array_equal(
                run(device, in_groups, 120, x, distance, local_size=size)[0], expected.ravel()
            )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_narrow_channels(device, dtype, channels):
    @pk.kernel
    def mix(image, out):
        i = pk.global_id(0)
        out[i] = sum(np.float32(image[i, c]) * 10**c for c in range(channels))

    image = random.integers(0, 256, (133, channels)).astype(dtype)
    np.testing.assert_array_equal(
        run(device, mix, 133, image, np.zeros(133))[1], image @ 10.0 ** np.arange(channels)
    )


@pytest.mark.parametrize("skipped", [0, 1, 4])
def test_outputs_that_are_written_past_the_cache(monkeypatch, skipped):
    monkeypatch.setattr("polykern.compiler.targets.cpu_streaming._LEAST_BYTES", 1000)

    @pk.kernel
    def both(x, doubled, points):
        i = pk.global_id(0)
        doubled[i] = 2 * x[i] + skipped
        points[i, 0], points[i, 1], points[i, 2] = x[i], -x[i], 7

    x = np.arange(100_003, dtype=np.float32)
    doubled, points = np.zeros(x.size + 8, np.float32), np.zeros((x.size + 8, 3), np.float32)
    both.launch(x.size, x, doubled[skipped:], points[skipped:])
    np.testing.assert_array_equal(doubled, np.pad(2 * x + skipped, (skipped, 8 - skipped)))
    np.testing.assert_array_equal(points[skipped:][: x.size], np.stack([x, -x, 0 * x + 7], 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_rows_with_edges_that_are_written_past_the_cache(monkeypatch, dtype):
    for limit in "_LEAST_BYTES", "_LEAST_ROW_BYTES", "_LEAST_RAGGED_ROW_BYTES":
        monkeypatch.setattr(f"polykern.compiler.targets.cpu_streaming.{limit}", 1)

    @pk.kernel
    def beside(x, out):
        i, j = pk.global_id()
        out[i, j] = x[i, max(j - 1, 0)] + x[i, min(j + 2, x.shape[1] - 1)]

    for width in range(1, 300):
        x, out = random.integers(1, 99, (3, width)).astype(dtype), np.zeros((3, 304), dtype)
        beside.launch(x.shape, x, out)
        padded = np.pad(x, ((0, 0), (1, 2)), "edge")
        np.testing.assert_array_equal(out, np.pad(padded[:, :-3] + padded[:, 3:], ((0, 0), (0, 304 - width))))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float64])
def test_rows_that_each_work_item_picks(device, dtype):
    @pk.kernel
    def picked(table, index, out):
        i = pk.global_id(0)
        for k in range(i % 4):
            j = index[(i + k) % index.size]
            out[i] += table[j, 2] * 3 - table[j, 1] + table[j, 0] * 5 + table[j, 4] - table[j, 3] * 2

    table, index = random.integers(0, 99, (50, 5)).astype(dtype), random.integers(0, 50, 77)
    for rows in table, table[::-1]:
        values = rows[index] @ [5, -1, 3, -2, 1]
        expected = [sum(values[(i + k) % 77] for k in range(i % 4)) for i in range(77)]
        picked.launch(77, rows, index, out := np.zeros(77, dtype), queue=device.default_queue)
        np.testing.assert_array_equal(out, expected)


def test_a_walk_along_rows_in_a_launch_of_another_order(device):
    @pk.kernel
    def numbered(weights, totals, out):
        i, j = pk.global_id()
        totals[j, i] = weights[j, i]
        for k in range(out.shape[2]):
            out[j, i, k] = i * 1000 + j * k + (i if k > j else j)

    weights, (j, i, k) = np.ones((5, 40), np.int64), np.indices((5, 40, 33))
    *_, out = run(device, numbered, (40, 5), weights, 0 * weights, 0 * k)
    np.testing.assert_array_equal(out, i * 1000 + j * k + np.where(k > j, i, j))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_rows_that_are_walked_again(device, dtype):
    @pk.kernel
    def products(x, y, out):
        i, j = pk.global_id()
        total = x.dtype.type(0)
        if (i + j) % 29 != 28:
            for k in range(i // 35, x.shape[1]):
                total += x[i, k] * y[j, k]
        out[i, j] = total

    @pk.kernel
    def against_each(x, y, out):
        j = pk.global_id(0)
        for i in range(len(x)):
            total = x.dtype.type(0)
            for k in range(i // 35, x.shape[1]):
                total += x[i, k] * y[j, k]
            out[i, j] = total if (i + j) % 29 != 28 else 0

    for rows, columns, depth in (40, 70, 8), (40, 70, 8), (37, 33, 300), (3, 520, 32), (2, 40, 9000):
        x, y = (random.integers(0, 4, (n, depth)).astype(dtype) for n in (rows, columns))
        i, j = np.indices((rows, columns))
        expected = (x * (np.arange(depth) >= i[:, :1] // 35)) @ y.T * ((i + j) % 29 != 28)
        for kernel, size in (products, i.shape), (against_each, columns):
            np.testing.assert_array_equal(run(device, kernel, size, x, y, i.astype(dtype))[-1], expected)


def test_a_row_that_changes_between_walks(device):
    @pk.kernel
    def grow(source, target):
        i = pk.global_id(0)
        for _ in range(3):
            total = 0
            for k in range(source.shape[1]):
                total += source[i, k]
            target[i, 0] = total

    x = pk.full((40, 9), 1, np.int32, device=device)
    grow.launch(40, x, x)
    assert (x.numpy()[:, 0] == 25).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_enlarging_and_shrinking(device, dtype):
    @pk.kernel
    def resample(x, scale, out):
        i = pk.global_id(0)
        out[0, i] = x[i // 3]
        if i % 50:
            out[1, i] = x[min(int(i * scale), len(x) - 1)]

    x, i = random.integers(1, 99, 1500).astype(dtype), np.arange(4499)
    for scale in 0.0, 0.3, 1.0, 1.01, 7.0:
        expected = x[i // 3], x[np.minimum(i * scale, 1499).astype(int)] * (i % 50 > 0)
        out = run(device, resample, i.size, x, scale, np.zeros((2, i.size), dtype))[-1]
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("width", "skipped"), [(64, 0), (64, 1), (67, 0), (8, 0)])
def test_pixels_in_rows_that_are_aligned_or_not(device, width, skipped):
    @pk.kernel
    def smooth(image, out):
        i, j = pk.global_id()
        left, right = max(j - 1, 0), min(j + 1, out.shape[1] - 1)
        for c in range(3):
            out[i, j, c] = (int(image[i, left, c]) * int(image[i, j, 2]) + int(image[i, right, c])) // 257

    host = random.integers(0, 256, (70, width + skipped, 3), np.uint8)
    image, out = (
        pk.asarray(host, device=device)[:, skipped:],
        pk.zeros((70, width, 3), np.uint8, device=device),
    )
    smooth.launch((70, width), image, out)
    padded = np.pad(host[:, skipped:].astype(int), ((0, 0), (1, 1), (0, 0)), "edge")
    np.testing.assert_array_equal(out.numpy(), (padded[:, :-2] * padded[:, 1:-1, 2:] + padded[:, 2:]) // 257)


def test_a_gpu_walks_an_aligned_row_in_wide_loads():
    @pk.kernel
    def row_sums(x, out):
        for element in x[pk.global_id(0)]:
            out[pk.global_id(0)] += element

    x, out = np.zeros((600, 40), np.float32), np.zeros(600, np.float32)
    is_wide = [
        ".v4." in row_sums.explain(rows, out, global_size=600, target="cuda")
        for rows in (x, x[:, 1:], np.zeros((600, 41), np.float32))
    ]
    assert is_wide == [True, False, False]


def test_a_gpu_starts_several_loads_of_a_grid_stride_loop_at_once():
    @pk.kernel
    def totals(x, out):
        total = 0.0
        for k in range(pk.global_id(0), x.size, pk.global_size(0)):
            total += x[k]
        out[pk.global_id(0)] = total

    text = totals.explain(
        np.zeros(9000, np.float32), np.zeros(600, np.float32), global_size=600, target="cuda"
    )
    assert max(run.count("ld.global") for run in text.split("bra")) >= 4
