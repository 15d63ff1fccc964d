import math

import numpy as np
import pytest
from groups.grouping import SHAPES, by_group, by_subgroup, run, size_for

import polykern as pk

random = np.random.default_rng(1)


@pk.kernel
def in_groups(x, out):
    at = pk.global_id()
    v = x[at]
    last = math.prod(pk.local_size()) - 1
    results = (
        pk.group_sum(v),
        pk.group_min(v),
        pk.group_max(v),
        pk.group_any(v > 90),
        pk.group_all(v > 3),
        pk.group_scan(v),
        pk.group_broadcast(v, last),
        pk.subgroup_sum(v),
        pk.subgroup_min(v),
        pk.subgroup_max(v),
        pk.subgroup_any(v > 90),
        pk.subgroup_all(v > 3),
        pk.subgroup_scan(v),
        pk.subgroup_broadcast(v, 0),
        pk.subgroup_id() * pk.subgroup_size() + pk.subgroup_local_id(),
    )
    for n, result in enumerate(results):
        out[n][at] = result


OPERATIONS = [
    lambda rows: rows.sum(1, keepdims=True),
    lambda rows: rows.min(1, keepdims=True),
    lambda rows: rows.max(1, keepdims=True),
    lambda rows: (rows > 90).any(1, keepdims=True),
    lambda rows: (rows > 3).all(1, keepdims=True),
    lambda rows: rows.cumsum(1),
]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(shape, np.float32) for shape in SHAPES]
    + [((70,), t) for t in (np.uint8, np.int16, np.int64, np.float64)],
)
def test_every_work_item_gets_the_result(device, shape, dtype):
    x = random.integers(0, 100, size_for(shape)).astype(dtype)
    _, out = run(device, in_groups, x.shape, x, np.zeros((15, *x.shape)), local_size=shape)
    rows = by_group(x.astype(np.int64), shape)
    expected = [operation(rows) for operation in OPERATIONS] + [rows[:, -1:]]
    expected += [by_subgroup(rows, operation) for operation in [*OPERATIONS, lambda part: part[:, :1]]]
    for found, wanted in zip(out, [*expected, np.arange(rows.shape[1])], strict=True):
        np.testing.assert_array_equal(by_group(found, shape), np.broadcast_to(wanted, rows.shape))


@pytest.mark.parametrize("shape", [(64,), (45,), (5, 8)])
@pytest.mark.parametrize("distance", [0, 1, 5, 31, 40, -2])
def test_shuffles_keep_their_own_value_where_there_is_no_lane(device, shape, distance):
    @pk.kernel
    def shuffle(x, distance, out):
        at = pk.global_id()
        v = x[at]
        out[0][at] = pk.subgroup_shuffle_up(v, distance)
        out[1][at] = pk.subgroup_shuffle_down(v, distance)
        out[2][at] = pk.subgroup_shuffle_xor(v, distance)
        first, is_odd = pk.subgroup_shuffle((v, v % 2 == 1), pk.subgroup_local_id() // 2)
        out[3][at] = first + is_odd

    x = random.integers(-(2**62), 2**62, size_for(shape))
    _, out = run(device, shuffle, x.shape, x, distance, np.zeros((4, *x.shape), np.int64), local_size=shape)

    def moved(source):
        def move(part):
            lanes = np.arange(part.shape[1])
            return part[
                :, np.where((source(lanes) >= 0) & (source(lanes) < lanes.size), source(lanes), lanes)
            ]

        return by_subgroup(by_group(x, shape), move)

    halved = moved(lambda lane: lane // 2)
    sources = [lambda lane: lane - distance, lambda lane: lane + distance, lambda lane: lane ^ distance]
    for found, wanted in zip(out, [*map(moved, sources), halved + halved % 2], strict=True):
        np.testing.assert_array_equal(by_group(found, shape), wanted)


def tree(values):
    values = list(values)
    for distance in 16, 8, 4, 2, 1:
        values[: max(len(values) - distance, 0)] = [
            a + b for a, b in zip(values, values[distance:], strict=False)
        ]
        del values[distance:]
    return values[0]


@pytest.mark.parametrize("length", [7, 32, 100, 256, 352, 1000, 1024])
def test_strict_sums_have_one_order(device, length):
    @pk.kernel(strict=True)
    def total(x, out):
        out[pk.global_id(0)] = pk.group_sum(x[pk.global_id(0)])

    x = random.standard_normal(length).astype(np.float32)
    _, out = run(device, total, length, x, np.zeros_like(x), local_size=length)
    assert set(out) == {tree(tree(x[start : start + 32]) for start in range(0, length, 32))}


def test_nan_and_signed_zeros_in_minima_and_maxima(device):
    @pk.kernel
    def extremes(x, out):
        g, i = pk.global_id()
        out[g, 0, i], out[g, 1, i] = pk.group_min(x[g, i]), pk.group_max(x[g, i])

    x = np.zeros((2, 48), np.float32)
    x[0, 40], x[1, 7] = np.nan, -0.0
    _, out = run(device, extremes, x.shape, x, np.ones((2, 2, 48), np.float32), local_size=(1, 48))
    assert np.isnan(out[0]).all()
    assert np.signbit(out[1, 0]).all() and not np.signbit(out[1, 1]).any()


def test_results_are_uniform_and_can_steer_loops_with_barriers(device):
    @pk.kernel
    def halve(x, rounds):
        i = pk.global_id(0)
        v, count = x[i], 0
        while pk.group_any(v > 1):
            v = (v + 1) // 2 + pk.group_broadcast(v, count % 40) * 0
            count += 1
        for _ in range(pk.group_max(count)):
            v += pk.group_sum(1)
        x[i], rounds[pk.group_id(0)] = v, count

    x = np.concatenate([np.full(40, 1), np.arange(1, 41), np.full(40, 1000)])
    found, rounds = run(device, halve, 120, x, np.zeros(3, np.int32), local_size=40)
    assert rounds.tolist() == [0, 6, 10]
    np.testing.assert_array_equal(found, 1 + 40 * np.repeat(rounds, 40))


def test_a_sum_of_python_ints_is_exact_or_raises(device):
    @pk.kernel
    def total(n, out):
        out[0] = pk.group_sum(n)

    assert run(device, total, 8, 2**59, np.zeros(1, np.int64), local_size=8)[0][0] == 2**62
    with pytest.raises(OverflowError):
        run(device, total, 8, 2**61, np.zeros(1, np.int64), local_size=8)


@pytest.mark.parametrize(("index", "lane"), [(40, 0), (-1, 0), (0, 8), (0, -1)])
def test_a_missing_work_item_is_an_index_error(device, index, lane):
    @pk.kernel
    def fetch(index, lane, out):
        i = pk.global_id(0)
        out[i] = pk.group_broadcast(i, index) + pk.subgroup_shuffle(i, lane)

    with pytest.raises(IndexError, match="out of bounds for a"):
        run(device, fetch, 40, index, lane, np.zeros(40), local_size=40)
