import numpy as np
import pytest
from groups.grouping import run

import polykern as pk

random = np.random.default_rng(3)
INTEGERS = [np.int32, np.uint32, np.int64, np.uint64]
UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
CASES = [(name, dtype) for name in UFUNCS for dtype in (*INTEGERS, np.float32, np.float64)]
CASES += [(name, dtype) for name in BITWISE for dtype in (np.int32, np.uint64)]


@pk.kernel
def update(atomic: pk.Const, x, where, fixed, few, many, rows):
    i, j = pk.global_id()
    if where[i, j] % 7:
        atomic(fixed, 1, x[i, j])
        atomic(few, where[i, j] % few.size, x[i, j])
    atomic(many, where[i, j], x[i, j])
    atomic(rows, (i, -1), x[i, j])


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_updates_whose_results_are_unused(device, name, dtype):
    ufunc = (UFUNCS | BITWISE)[name]
    x = random.integers(-1000, 1000, (13, 301)).astype(dtype)
    where = random.integers(0, 5000, x.shape)
    targets = [random.integers(-1000, 1000, shape).astype(dtype) for shape in (3, 50, 5000, (13, 2))]
    found = run(device, update, x.shape, getattr(pk, f"atomic_{name}"), x, where, *targets)[2:]
    some = where % 7 != 0
    ufunc.at(targets[0], np.ones(some.sum(), int), x[some])
    ufunc.at(targets[1], where[some] % 50, x[some])
    ufunc.at(targets[2], where, x)
    ufunc.at(targets[3], (np.arange(13)[:, None].repeat(301, 1), -1), x)
    for mine, expected in zip(found, targets, strict=True):
        np.testing.assert_array_equal(mine, expected)


@pytest.mark.parametrize("size", [1, 1000, pytest.param(300_000, marks=pytest.mark.compiled_only("large"))])
def test_sums_and_histograms_of_any_size(device, size):
    @pk.kernel
    def count(x, total, bins):
        pk.atomic_add(total, (), x[pk.global_id(0)])
        pk.atomic_add(bins, x[pk.global_id(0)], 1)

    x = random.integers(0, 256, size, np.uint8)
    _, total, bins = run(device, count, size, x, np.array(5), np.zeros(256, np.int32))
    assert total == x.sum() + 5
    np.testing.assert_array_equal(bins, np.bincount(x, minlength=256))


def test_combined_updates_honour_views_and_aliases(device):
    @pk.kernel
    def count(first, second):
        i = pk.global_id(0)
        pk.atomic_add(first, i % first.size, 1)
        pk.atomic_add(second, i % second.size, 10)

    whole = pk.zeros(12, np.int32, device=device)
    for views in (whole[::3], pk.zeros(1, np.int32, device=device)), (whole[::-2], whole[:4]):
        count.launch(120, *views)
    assert whole.numpy().tolist() == [330, 320, 300, 350, 0, 20, 30, 20, 0, 50, 0, 20]


def test_an_update_that_never_happens_touches_nothing(device):
    @pk.kernel
    def maybe(x, out):
        if x[pk.global_id(0)] > 0:
            pk.atomic_add(out, 1 << 28, 1)

    assert run(device, maybe, 100, np.zeros(100), np.zeros(1, np.int32))[1] == 0
    with pytest.raises(IndexError):
        run(device, maybe, 100, np.arange(100.0) % 2, np.zeros(1, np.int32))


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32])
def test_old_values_hand_out_every_slot_once(device, dtype):
    @pk.kernel
    def compact(x, counters, out):
        i = pk.global_id(0)
        if x[i] % 3:
            out[0, int(pk.atomic_add(counters, 0, 1))] = i
        out[1 + i % 2, int(pk.atomic_add(counters, 1 + i % 2, 1))] = i

    x = random.integers(0, 100, 3001)
    _, counters, out = run(device, compact, x.size, x, np.zeros(3, dtype), np.zeros((3, x.size), np.int32))
    wanted = [np.flatnonzero(x % 3), np.arange(0, 3001, 2), np.arange(1, 3001, 2)]
    assert counters.tolist() == [len(indices) for indices in wanted]
    for row, indices in zip(out, wanted, strict=True):
        np.testing.assert_array_equal(np.sort(row[: len(indices)]), indices)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("keeps_result", [False, True])
@pytest.mark.parametrize(
    ("start", "values", "least", "greatest"),
    [
        (-np.inf, [-3.0, -1.5, -2.0], -np.inf, -1.5),
        (np.inf, [-3.0, -1.5, 2.0], -3.0, np.inf),
        (-1.0, [-0.0, -5.0], -5.0, -0.0),
        (0.0, [-0.0], -0.0, 0.0),
        (-0.0, [0.0], -0.0, 0.0),
        (1.0, [2.0, np.nan, -7.0, 9.0], np.nan, np.nan),
        (1.0, [2.0, -np.nan, -7.0, 9.0], np.nan, np.nan),
        (np.nan, [2.0, -7.0], np.nan, np.nan),
        (-np.nan, [2.0, -7.0], np.nan, np.nan),
    ],
)
def test_float_minima_and_maxima(device, dtype, keeps_result, start, values, least, greatest):
    @pk.kernel
    def extremes(x, low, high, keeps: pk.Const):
        i = pk.global_id(0)
        old = pk.atomic_min(low, 0, x[i]) + pk.atomic_max(high, 0, x[i])
        if keeps:
            x[i] = old

    x, ends = np.array(values, dtype), np.full(1, start, dtype)
    _, low, high = run(device, extremes, x.size, x, ends, ends, keeps_result)
    assert [repr(float(low[0])), repr(float(high[0]))] == [repr(least), repr(greatest)]


def test_subnormal_sums_are_not_flushed(device):
    @pk.kernel
    def add(x, total, each):
        i = pk.global_id(0)
        pk.atomic_add(total, 0, x[i])
        x[i] = pk.atomic_add(each, i % 2, x[i])

    x = np.tile(np.float32([2.0**-149, 0]), 100)
    _, total, each = run(device, add, x.size, x, np.zeros(1, np.float32), np.float32([0, 2.0**-140]))
    assert [*total.tolist(), *each.tolist()] == [100 * 2.0**-149, 100 * 2.0**-149, 2.0**-140]


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32, np.float64])
def test_compare_and_swap_exchange_load_and_store(device, dtype):
    @pk.kernel
    def swap(cells, seen):
        i = pk.global_id(0)
        while True:
            old = pk.atomic_load(cells, 0)
            if pk.atomic_cas(cells, 0, old, old + 2) == old:
                break
        seen[i] = pk.atomic_exchange(cells, 1, i + 1)
        pk.atomic_store(cells, 2, 7)

    cells, seen = run(device, swap, 500, np.zeros(3, dtype), np.zeros(500, dtype))
    assert (cells[0], cells[2]) == (1000, 7)
    assert sorted([*seen, cells[1]]) == list(range(501))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_atomics_in_local_memory(device, dtype):
    @pk.kernel
    def count(x, out, top):
        bins, highest = pk.local_array(16, out.dtype), pk.local_array(1, out.dtype)
        pk.atomic_add(bins, x[pk.global_id(0)], 1)
        pk.atomic_max(highest, 0, x[pk.global_id(0)])
        pk.barrier()
        if pk.local_id(0) < 16:
            pk.atomic_add(out, pk.local_id(0), bins[pk.local_id(0)])
        top[pk.group_id(0)] = highest[0]

    x = random.integers(0, 16, 2000, np.int32) // np.repeat(np.arange(1, 41, dtype=np.int32), 50)
    _, out, top = run(device, count, x.size, x, np.zeros(16, dtype), np.zeros(40), local_size=50)
    np.testing.assert_array_equal(out, np.bincount(x, minlength=16))
    np.testing.assert_array_equal(top, x.reshape(40, 50).max(1))


def test_an_update_under_a_lock_is_no_race(device):
    @pk.kernel
    def locked(lock, out):
        while pk.atomic_cas(lock, 0, 0, 1):
            pass
        pk.fence()
        out[0] += pk.global_id(0)
        pk.fence()
        pk.atomic_store(lock, 0, 0)

    assert run(device, locked, 100, np.zeros(1, np.int32), np.zeros(1, np.int64))[1] == 4950


def test_the_last_group_sees_what_the_others_stored_before_their_fences(device):
    @pk.kernel
    def total(x, partial, done, out):
        own = pk.group_sum(x[pk.global_id(0)])
        if pk.local_id(0) == 0:
            partial[pk.group_id(0)] = own
            pk.fence()
            if pk.atomic_add(done, 0, 1) == pk.group_count(0) - 1:
                pk.fence()
                result = 0
                for value in partial:
                    result += value
                out[0] = result

    x = random.integers(0, 1000, 64 * 200)
    out = run(
        device, total, x.size, x, np.zeros(200, np.int64), np.zeros(1, np.int32), np.zeros(1), local_size=64
    )[3]
    assert out[0] == x.sum()


def test_only_a_negative_index_counts_from_the_end_however_the_call_is_written(device):
    @pk.kernel
    def kernel(x):
        place = x, pk.global_id(0)
        pk.atomic_add(*place, -1)
        pk.atomic_add(x, index=-1, value=10)

    assert run(device, kernel, 2, np.zeros(3, np.int32))[0].tolist() == [-1, -1, 20]


def test_a_negative_constant_beside_a_negative_literal_is_out_of_bounds(device):
    @pk.kernel
    def kernel(x, row: pk.Const):
        rows = (row,)
        pk.atomic_add(x, (*rows, -1), -1)

    assert run(device, kernel, 1, np.zeros((2, 2), np.int32), 0)[0].tolist() == [[0, -1], [0, 0]]
    with pytest.raises(IndexError):
        run(device, kernel, 1, np.zeros((2, 2), np.int32), -1)
