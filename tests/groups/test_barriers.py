import numpy as np
import pytest
from groups.grouping import SHAPES, by_group, run, size_for

import polykern as pk

random = np.random.default_rng(2)


def own_index():
    index = 0
    for own, length in zip(pk.local_id(), pk.local_size()):  # noqa: B905
        index = index * length + own
    return index


@pytest.mark.parametrize("shape", SHAPES)
def test_local_memory_is_shared_across_a_barrier(device, shape):
    @pk.kernel
    def reverse(x, count: pk.Const):
        tile = pk.local_array(count, x.dtype)
        tile[own_index()] = x[pk.global_id()]
        pk.barrier()
        x[pk.global_id()] = tile[count - 1 - own_index()]

    x = random.random(size_for(shape))
    (found,) = run(device, reverse, x.shape, x, int(np.prod(shape)), local_size=shape)
    np.testing.assert_array_equal(by_group(found, shape), by_group(x, shape)[:, ::-1])


@pytest.mark.parametrize("length", [1, 2, 8, 64, 512])
def test_tree_sum(device, length):
    @pk.kernel
    def tree(x, out):
        own = pk.local_id(0)
        tile = pk.local_array(pk.local_size(0), np.int32)
        tile[own] = x[pk.global_id(0)]
        pk.barrier()
        stride = pk.local_size(0) // 2
        while stride > 0:
            if own < stride:
                tile[own] += tile[own + stride]
            pk.barrier()
            stride //= 2
        if own == 0:
            out[pk.group_id(0)] = tile[0]

    x = random.integers(0, 1000, 5 * length, np.int32)
    _, out = run(device, tree, x.size, x, np.zeros(5, np.int32), local_size=length)
    np.testing.assert_array_equal(out, x.reshape(5, -1).sum(1))


@pytest.mark.parametrize("tile", [4, 16])
def test_tiled_matmul_with_ragged_edges(device, tile):
    @pk.kernel
    def matmul(a, b, c):
        (i, j), (y, x) = pk.global_id(), pk.local_id()
        n = pk.local_size(0)
        left, right = pk.local_array((n, n), a.dtype), pk.local_array((n, n + 1), a.dtype)
        total = 0
        for start in range(0, a.shape[1], n):
            left[y, x] = a[i, start + x] if i < a.shape[0] and start + x < a.shape[1] else 0
            right[y, x] = b[start + y, j] if j < b.shape[1] and start + y < b.shape[0] else 0
            pk.barrier()
            for k in range(n):
                total += left[y, k] * right[k, x]
            pk.barrier()
        if i >= c.shape[0] or j >= c.shape[1]:
            return
        c[i, j] = total

    a, b = (random.integers(0, 9, shape).astype(np.float32) for shape in ((19, 37), (37, 22)))
    c = run(device, matmul, (32, 32), a, b, np.zeros((19, 22), np.float32), local_size=(tile, tile))[2]
    np.testing.assert_array_equal(c, a @ b)


def test_arrays_start_as_zeros_every_time(device):
    @pk.kernel
    def dirty(trips, out):
        own, total = pk.local_id(0), 0
        for trip in range(trips):
            shared, long = pk.local_array(45, np.int32), pk.local_array(3000, np.int8)
            mine, big = pk.private_array(3, np.float64), pk.private_array((10, 10), np.uint8)
            if own % 2:
                shared[own] = 1
            pk.barrier()
            total += (
                int(shared[44 - own]) + int(long[own * 70]) + int(mine[own % 3]) + int(big[own % 10, trip])
            )
            pk.barrier()
            shared[own] = long[own * 70] = mine[own % 3] = 100
            for k in range(10):
                big[own % 10, k] = 100
        out[pk.global_id(0)] = total

    (out,) = run(device, dirty, 400, 3, np.zeros(400, np.int32), local_size=40)
    own = np.arange(400) % 40
    np.testing.assert_array_equal(out, 3 * ((44 - own) % 2 == 1) * (44 - own < 40))


@pytest.mark.parametrize("length", [5, 37, pytest.param(600, marks=pytest.mark.compiled_only("large"))])
def test_private_arrays_sort_without_groups(device, length):
    @pk.kernel
    def sort(x, n: pk.Const):
        i = pk.global_id(0)
        own = pk.private_array(n, x.dtype)
        for j in range(n):
            k = j
            while k > 0 and own[k - 1] > x[i, j]:
                own[k] = own[k - 1]
                k -= 1
            own[k] = x[i, j]
        for j, value in enumerate(own):
            x[i, j] = value

    x = random.random((3 if length > 100 else 70, length), np.float32)
    np.testing.assert_array_equal(run(device, sort, len(x), x, length)[0], np.sort(x))


def test_variables_and_private_arrays_live_across_barriers(device):
    @pk.kernel
    def juggle(x, trips):
        i = pk.global_id(0)
        a, b, flag = x[i], x[i] * 2, x[i] > 50
        own = pk.private_array(4, np.int64)
        for trip in range(trips[pk.group_id(0)]):
            own[(i + trip) % 4] += a
            pk.barrier()
            if trip == 4:
                break
            a, b = b, a + b
            if flag:
                continue
            flag = a % 3 == 0
            a += 1
        x[i] = a + 7 * b + own[0] - own[3]

    x, trips = random.integers(0, 100, 90), np.array([0, 3, 9])
    expected = []
    for i, a in enumerate(x.tolist()):
        b, flag, own = a * 2, a > 50, [0] * 4
        for trip in range(trips[i // 30]):
            own[(i + trip) % 4] += a
            if trip == 4:
                break
            a, b = b, a + b
            if not flag:
                flag, a = a % 3 == 0, a + 1
        expected.append(a + 7 * b + own[0] - own[3])
    assert run(device, juggle, 90, x, trips, local_size=30)[0].tolist() == expected


def pick(v, mode):
    if mode > 0:
        pk.barrier()
        if v % 2:
            return -v
        v += 1000
    if v % 3 == 0:
        return 0
    return v


@pytest.mark.parametrize("mode", [0, 1])
def test_only_some_return_behind_a_barrier(device, mode):
    @pk.kernel
    def leave(mode, out):
        i = pk.global_id(0)
        if pk.group_id(0) == 1:
            return
        out[i] = pick(i, mode)
        pk.barrier()
        if mode:
            out[i] += pk.group_sum(1)
            if i % 5 == 0:
                return
        out[i] += 1

    def expected(i):
        v = i + 1000 * mode
        picked = -i if mode and i % 2 else v * (v % 3 != 0)
        return 0 if i // 20 == 1 else picked + 20 * mode + (not mode or i % 5 != 0)

    (out,) = run(device, leave, 60, mode, np.zeros(60, np.int32), local_size=20)
    assert out.tolist() == [expected(i) for i in range(60)]


def test_a_barrier_orders_global_memory_too(device):
    @pk.kernel
    def rotate(x, trips):
        i, start = pk.global_id(0), pk.group_id(0) * pk.local_size(0)
        for _ in range(trips):
            neighbour = x[start + (pk.local_id(0) + 1) % pk.local_size(0)]
            pk.barrier()
            x[i] = neighbour
            pk.barrier()

    (found,) = run(device, rotate, 300, np.arange(300), 7, local_size=100)
    np.testing.assert_array_equal(found.reshape(3, 100), np.roll(np.arange(300).reshape(3, 100), -7, 1))


def test_a_fault_in_an_endless_loop_with_barriers_raises(device):
    @pk.kernel
    def spin(x, where):
        flag = pk.local_array(1, np.int32)
        while flag[0] == 0:
            pk.barrier()
            if pk.local_id(0) == 37:
                flag[0] = x[where[0]]
            pk.barrier()
            x[1 + pk.global_id(0)] = pk.group_sum(1)

    x = np.ones(300, np.int32)
    with pytest.raises(IndexError, match=r"index 999 .* work-item (37|165)"):
        run(device, spin, 256, x, np.array([999]), local_size=128)
    assert (run(device, spin, 256, x, np.array([0]), local_size=128)[0][1:257] == 128).all()


def test_local_and_private_indices_are_checked(device):
    @pk.kernel
    def stray(n, m, out):
        out[0] = pk.local_array(8, np.int32)[n] + pk.private_array((2, 3), np.int32)[1, m]

    for n, m, message in (8, 0, r"local_array.*shape \(8,\)"), (0, 3, r"private_array.*shape \(2, 3\)"):
        with pytest.raises(IndexError, match=message):
            run(device, stray, 4, n, m, np.zeros(1), local_size=4)


@pytest.mark.parametrize("kibibytes", [60, 900, 2000])
def test_much_local_memory_works_or_names_the_limit(device, kibibytes):
    @pk.kernel
    def large(out, length: pk.Const):
        tile = pk.local_array(length, np.int32)
        tile[length - 1 - pk.local_id(0)] = 5
        pk.barrier()
        out[pk.global_id(0)] = tile[length - 32 + pk.local_id(0)] + tile[0]

    arguments = device, large, 64, np.zeros(64, np.int32), kibibytes * 256
    if kibibytes * 1024 <= device.info.local_memory_bytes:
        assert (run(*arguments, local_size=32)[0] == 5).all()
    else:
        with pytest.raises(pk.CompileError, match=r"limit of .* is \d+"):
            run(*arguments, local_size=32)


def test_a_count_made_ahead_of_a_divergent_continue_stays_uniform(device):
    @pk.kernel
    def skipping(x, trips):
        i, trip = pk.global_id(0), 0
        while trip < trips:
            trip += 1
            total = pk.group_sum(trip)
            if i % 3 == trip:
                continue
            x[i] += total

    [x] = run(device, skipping, 16, np.zeros(16, np.int64), 3, local_size=8)
    assert x.tolist() == [8 * (6 - i % 3) for i in range(16)]


def test_a_uniform_break_ahead_of_a_divergent_continue(device):
    @pk.kernel
    def skipping(x, trips):
        i = pk.global_id(0)
        pk.barrier()
        for _ in range(trips):
            if pk.group_id(0) % 2 == 0:
                break
            if i & 4:
                x[i] += 10
                if i % 3:
                    continue
            x[i] += 1

    [x] = run(device, skipping, 32, np.zeros(32, np.int64), 2, local_size=16)
    assert x.tolist() == [0] * 16 + [2 * ((10 if i % 3 else 11) if i & 4 else 1) for i in range(16, 32)]


@pytest.mark.parametrize("shape", [(1, 8, 8), (2, 6, 5), (1, 4, 40), (3, 3, 16), (2, 16, 3)])
def test_long_sums_of_products_keep_their_rows_apart(device, shape):
    @pk.kernel
    def mix(x, out):
        (p, r, c), (_, height, width) = pk.local_id(), pk.local_size()
        rows, columns = pk.local_array((height, 12), np.float32), pk.local_array((12, width), np.float32)
        total = x[pk.global_id()]
        for trip in range(out.shape[0]):
            for k in range(12):
                if p == 0 and c == 0:
                    rows[r, k] = r + k + trip
                if p == 0 and r == 0:
                    columns[k, c] = c * k
            pk.barrier()
            for k in range(12):
                total += rows[r, k] * columns[k, c]
            pk.barrier()
        out[pk.global_id()] = total

    size = size_for(shape)
    x = np.arange(np.prod(size), dtype=np.float32).reshape(size)
    _, r, c = np.indices(size) % np.reshape(shape, (3, 1, 1, 1))
    expected = x + sum((r + k + trip) * c * k for k in range(12) for trip in range(size[0]))
    assert np.array_equal(run(device, mix, size, x, np.zeros_like(x), local_size=shape)[1], expected)
