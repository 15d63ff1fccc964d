"""Loops along a work-item's own row whose trips are reordered, or pass an element on, against CPython."""

import numpy as np
import pytest
from groups.grouping import run
from language.oracle import check, define
from tiles.tiling import walled

import polykern as pk

random = np.random.default_rng(8)

UPDATES = {
    "a sum and a count": "total += int(v) * int(w[t]) - i; other += v == 7",
    "on a condition": "total = total - int(v) if v > 3 else total + 1",
    "extremes": "total = max(total, int(v)); other = int(v) if int(v) < other else other",
    "bits": "total ^= int(v) << t % 9; other |= int(v) & t",
    "with a store": "total += int(v); y[i, t] = v // 2",
    "one that is read": "total += int(v); y[i, t] = total % 100",
    "one from the other": "total += int(v); other += total",
    "two ways": "total = max(total + int(v), 0)",
    "taken away": "total = int(v) - total",
    "set anew": "total = total + 1 if v else 0",
}


@pytest.mark.parametrize("name", UPDATES)
def test_totals(device, name):
    kernel = define(f"""
        def kernel(x, w, y, out):
            i = pk.global_id(0)
            total, other = i - 5, 3
            if i % 7 != 2:
                for t in range(1, x.shape[1]):
                    v = x[i, t]
                    {UPDATES[name]}
            out[i, 0], out[i, 1] = total, other
    """)
    for columns in 9, 128, 129, 211:
        x, w = (random.integers(-128, 128, shape, np.int8) for shape in ((19, columns), columns))
        check(device, kernel, 19, x, w, 0 * x, np.zeros((19, 2), np.int64))


@pytest.mark.parametrize("other", [np.float32, np.float64])
def test_sums_of_floats_keep_their_order(other):
    @pk.kernel(strict=True)
    def dots(x, y, out):
        i, total = pk.global_id(0), out[0] * 0
        for t in range(1, x.shape[1]):
            total += x[i, t] * y[i, t - 1]
        out[i + 1] = total

    for columns in 2, 6, 43, 256, 1100:
        x, y = (walled(random.random((1100, columns), dtype), at_end=True) for dtype in (np.float32, other))
        dots.launch(1100, x, y[::-1], out := np.zeros(1101, other))
        np.testing.assert_array_equal(out[1:], np.cumsum(x[:, 1:] * y[::-1, :-1], 1)[:, -1])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_totals_of_long_rows_of_the_largest_numbers(device, dtype):
    @pk.kernel
    def totals(x, out):
        i, count, total, highest = pk.global_id(0), 0, 0, x.dtype.type(0)
        for v in x[i]:
            count += v != 0
            total -= int(v)
            highest = max(highest, v)
        out[i, 0], out[i, 1], out[i, 2] = count, total, highest

    top = np.iinfo(dtype).max
    out = run(device, totals, 11, np.full((11, 70_001), top, dtype), np.zeros((11, 3), np.int64))[-1]
    assert (out == (70_001, -70_001 * top, top)).all()


@pytest.mark.parametrize(
    "step",
    [
        "x[i, t] = 3 * x[i, t + 1] + x[i, t] - x[i, t + 2]",
        "x[i, t] = x[i, t + 1] + total; total += x[i, t]",
        "x[i, t] = t; y[i, t] = x[i, t + 1]",
        "x[i, t] = 3 * x[i, t - 1] + y[i, t]",
        "x[i, t] = x[i, t - 1] + x[i, t - 2] + x[i, t + 1]",
        "x[i, t] = y[i, t]; y[i, t] = x[i, t - 1] + y[i, t - 1]",
        "x[i, t] = x[i, t - 1] + 1; x[i, t] += y[i, t]",
        "x[i, t + 1] = x[i, t] + y[i, x[i, t] % 4]",
    ],
)
def test_a_trip_that_reads_beside_what_it_stores(device, step):
    kernel = define(f"""
        def kernel(x, y, stop):
            i, total = pk.global_id(0), np.int32(0)
            for t in range(2, stop):
                {step}
    """)
    x, y = random.integers(0, 99, (2, 19, 150), np.int32)
    for stop in 2, 3, 148:
        check(device, kernel, 19, x, y, stop)


def test_the_element_before_is_changed_under_another_name(device):
    @pk.kernel
    def scan(x, same):
        i = pk.global_id(0)
        for t in range(1, x.shape[1]):
            x[i, t] = x[i, t - 1] + 1
            same[i, t] *= 2

    x = pk.zeros((9, 5), np.int32, device=device)
    scan.launch(9, x, x)
    assert (x.numpy() == [0, 2, 6, 14, 30]).all()


@pytest.mark.parametrize("stop", ["(i + 1) * n", "min(first + n, length)", "min(length, first + n - 2)"])
def test_pieces_of_one_array(device, stop):
    kernel = define(f"""
        def kernel(x, n, length, sums, out):
            i = pk.global_id(0)
            first, total, t = i * n, 0, -1
            for t in range(first, {stop}):
                total += int(x[t])
                sums[t] = total
            out[i] = total * 7 + t
    """)
    x = random.integers(0, 99, 2700, np.int32)
    for n, length in (9, 2700), (9, 2605), (1, 100), (0, 9):
        check(device, kernel, 300, x, n, length, 0 * x, np.zeros(300, np.int64))


def test_a_piece_whose_else_has_a_loop(device):
    def kernel(x, n, out):
        i = pk.global_id(0)
        for t in range(i * n, (i + 1) * n):
            out[i] += x[t]
        else:
            for t in range(n):
                out[i] -= x[t]

    check(device, kernel, 300, random.integers(0, 99, 2700, np.int32), 9, np.zeros(300, np.int32))


def test_a_total_of_a_negative_counter(device):
    def kernel(x, start, out):
        i, total = pk.global_id(0), 0
        for t in range(start, start + x.shape[1]):
            total += min(t, 1) + int(x[i, t - start] & 1)
        out[i] = total

    check(device, kernel, 9, random.integers(0, 99, (9, 130), np.int32), -30_000, np.zeros(9, np.int64))


FEW = {
    "independent": "for t in range(x.shape[1]): y[i, t] = 3 * x[i, t] - i",
    "totals": "for t in range(start, x.shape[1]): total += int(x[i, t]) - t",
    "dependent": "for t in range(x.shape[1]): total = total // 2 + int(x[i, t]); y[i, t] = total",
    "scattered": "for t in range(x.shape[1]): y[i, x[i, t]] += t",
    "pieces": "for t in range(i * start, (i + 1) * start): total += int(x[0, t]); y[0, t] = i",
}


@pytest.mark.parametrize("name", FEW)
def test_a_few_long_work_items(name):
    kernel = define(f"""
        def kernel(x, start, y, out):
            i, total = pk.global_id(0), 7
            {FEW[name]}
            out[i] = total
    """)
    for items, start in (1, 0), (3, 200), (3, 290), (17, 5):
        x, out = (
            random.integers(0, 99, (items, 901 if items < 17 else 301), np.int32),
            np.zeros(items, np.int64),
        )
        check(pk.device("cpu"), kernel, items, x, start, 0 * x, out)


def test_only_long_work_items_are_run_alone():
    @pk.kernel
    def sums(x, out):
        for element in x[pk.global_id(0)]:
            out[pk.global_id(0)] += element

    def lanes(rows, columns):
        x, out = np.zeros((rows, columns), np.float32), np.zeros(rows, np.float32)
        return int(sums.explain(x, out, global_size=rows, target="avx512").split("at once:")[1].split()[0])

    assert (lanes(8, 5000), lanes(100, 5000)) == (1, 16)
    assert lanes(8, 50) == lanes(1000, 5000) > 16


TRIPS = {  # and whether they run side by side
    "a store on a condition": ("if x[i, t] > 50: y[i, t] = t", True),
    "every other element": ("y[i, t] = x[i, 2 * t] - x[i, 2 * t + 1] + x[i, t]", True),
    "a checked conversion": ("y[i, t] += int(x[i, t] * 0.75)", True),
    "a window": ("y[i, t] = sum(x[i, t + s] * s for s in range(x[0, 0] % 3, 9))", True),
    "fields": ("if x[i, t] > 9: y[i, 2 * t], y[i, 2 * t + 1] = t, x[i, t]", True),
    "a store before a check": ("y[i, t] = t; x[i, t] = int(x[i, t] * 0.5)", True),
    "stores that meet": ("if x[i, t] > 50: y[i, t], y[i, t + 1] = t, -t", False),
    "one that is read next": ("if x[i, t] > 9: y[i, t + 1] = y[i, t] + 1", False),
    "one place": ("if x[i, t] > 9: y[i, 3] += t", False),
    "mirrored": ("y[i, t] = y[i, y.shape[1] // 2 - t] + x[i, 2 * t]", False),
}


@pytest.mark.parametrize("name", TRIPS)
def test_a_work_item_runs_the_trips_of_its_loop_side_by_side(name):
    step, is_parallel = TRIPS[name]
    kernel = define(f"""
        def kernel(x, y):
            i = pk.global_id(0)
            for t in range(i % 3, x.shape[1] // 2):
                {step}
    """)
    for columns in 141, 150, 299:
        x = random.integers(0, 99, (5, columns), np.int32)
        check(pk.device("cpu"), kernel, 5, x, 1 + 0 * x)
    text = pk.kernel(kernel).explain(x, 0 * x, global_size=5, target="avx512")
    assert ("at once: 1\n" in text and "zmm" in text.split("Assembly")[1]) == is_parallel


def test_a_fault_among_trips_that_run_side_by_side():
    @pk.kernel
    def look_up(places, table, out):
        i = pk.global_id(0)
        for t in range(places.shape[1]):
            out[i, t] += 2 * table[places[i, t]] * table[t] + t

    places, out = np.zeros((4, 300), np.int32), np.zeros((4, 300), np.int32)
    places[2, 150], places[2, 155] = 777, 888
    with pytest.raises(IndexError, match=r"index 777 .* table .* work-item 2"):
        look_up.launch(4, places, np.zeros(300, np.int32), out)
    assert (out[2] == np.arange(300) * (np.arange(300) < 150)).all()
