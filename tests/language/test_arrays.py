"""Indexing, slices and views, arguments that alias, and arrays too large for 32-bit offsets."""

import mmap

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import TYPES, check, define, launch

LAYOUTS = {
    "contiguous": lambda a: a[:5, :37].copy(),
    "transposed": lambda a: a[:37, :5].copy().T,
    "sliced": lambda a: a[1:11:2, 3:114:3],
    "reversed": lambda a: a[4::-1, 36::-1],
    "broadcast": lambda a: np.broadcast_to(a[:5, :1], (5, 37)),
}
VIEWS = [
    *(
        "x[i]",
        "x[i, :, 1]",
        "x[..., i]",
        "x[-1, ..., -2]",
        "x.T[i]",
        "x[i].T",
        "x[i][1:][::2]",
        "x[::-1, i][1:]",
    ),
    *("x[i, None, 0]", "x[None, i, ..., None][0]", "x[()][i]", "x[i:, i, :i]", "x[9:, 0]", "x[(i, 1)]"),
    *("x[i, -(2**63) : 2**63 - 1]", "x[i, :: 2**62]", "x[i, 0, np.uint8(1) : np.int64(-1)]"),
    *("x[i] if i % 2 else y[0, ::-1, 1:]", "(x[0, 0], y[:, 1, 1], x[i, ::2, 0])[i]"),
    "x[i, :: -(2**63)]",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_honoured(device, layout):
    def kernel(x, out):
        row, column = pk.global_id()
        out[column, row] = x[row, column] + 100 * x[row][-1] + x[0, x.shape[1] - 1 - column] + x.size + len(x)

    check(device, kernel, (5, 37), LAYOUTS[layout](np.arange(40 * 120.0).reshape(40, 120)), np.zeros((37, 5)))


@pytest.mark.parametrize("type", TYPES)
def test_a_masked_store_leaves_its_neighbours(device, type):
    def kernel(x, out):
        i = pk.global_id(0)
        if i % 3:
            out[0, i], out[1, 2 * i], out[2, 70 - i], out[3, i * i % 149] = (
                x[i],
                x[3 * i],
                x[70 - i],
                x[i // 2],
            )

    check(device, kernel, 67, (np.arange(200) % 5).astype(type), np.ones((4, 150), type))


def test_a_narrow_masked_store_in_a_divergent_loop(device):
    """With these variables alive, a gang's width is no power of two."""

    def kernel(x, out, a):
        i, n = pk.global_id(0), pk.global_size(0)
        first, second, trips = a, int(x[a]), 0
        while trips < 5 and x[i]:
            trips += 1
            if i:
                if n & 1:
                    first, second = second, first
                else:
                    out[i] = second > 40

    check(device, kernel, 50, np.arange(50, dtype=np.int32) % 4 * 20, np.zeros(50, np.int16), 3)


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    source = f"""
        def digest(view):
            total = view.ndim + 10 * view.size
            for item in view:
                total = (total * 31 + (int(item) if view.ndim == 1 else digest_row(item))) % 1000003
            return total + view.shape[-1]

        def digest_row(row):
            total = 0
            for item in row:
                total = total * 3 + int(item if row.ndim == 1 else item[0])
            return total

        def kernel(x, y, out):
            i = pk.global_id(0)
            out[i] = digest({view})
    """
    x = np.arange(60).reshape(3, 4, 5)
    check(device, define(source), 3, x, -x.T, np.zeros(3, int))


def test_every_slice(device):
    def kernel(x, out):
        start, stop, step = pk.global_id()
        row, start, stop, step = out[start, stop, step], start - 7, stop - 7, (-6, -2, -1, 1, 2, 3)[step]
        for k, view in enumerate(
            (x[start:stop:step], x[start::step], x[:stop:step], x[::step], x[start:stop])
        ):
            for j in range(len(view)):
                row[k, j] = view[j]

    for length in 0, 1, 5:
        check(device, kernel, (15, 15, 6), np.arange(1, length + 1), np.zeros((15, 15, 6, 5, 5), np.int8))


def test_stores_through_merged_views(device):
    def kernel(a, b):
        i = pk.global_id(0)
        source, target = a[i], b[::-1, i]
        for _ in range(i % 4):
            for j in range(3):
                target[j] += 2 * source[j]
            source, target = target, source

    check(device, kernel, 9, np.arange(27).reshape(9, 3), np.ones((3, 9), int))


def test_rows_unpack_and_take_tuples(device):
    def kernel(points, out):
        i = pk.global_id(0)
        x, y, z = points[i]
        out[i] = z, x + y, 1
        out[i, 0], out[i, 1] = out[i, 1], out[i, 0]

    check(device, kernel, 5, np.arange(15.0).reshape(5, 3), np.zeros((5, 3)))


@pytest.mark.parametrize("constant", [2**31 - 3, 2**31, -(2**31) + 3, 2**32 + 1, -(2**62)])
def test_large_terms_of_an_index_cancel(device, constant):
    def kernel(x, keys, out, opposite):
        i = pk.global_id(0)
        out[i] = x[int(keys[i]) + constant] + 100 * x[i + opposite + constant] + x[constant - (constant - i)]

    check(device, kernel, 40, np.arange(40), np.arange(40)[::-1] - constant, np.zeros(40), -constant)


def test_narrow_indices_wrap_between_neighbours(device):
    def kernel(x, out, start):
        i = pk.global_id(0)
        out[i] = x[np.uint8(i) + start] + 1000 * x[np.uint8(i) * np.uint8(7)]
        if (k := np.int32(i) + np.int32(2**31 - 5)) < 0:
            out[i] += x[k - np.int32(-(2**31))]

    check(device, kernel, 70, np.arange(256), np.zeros(70), np.uint8(250))


def test_an_array_with_no_dimensions(device):
    def kernel(scale, out, last):
        i = pk.global_id(0)
        out[i] = scale[()] * i
        if i == 2:
            last[()] = 7

    check(device, kernel, 3, np.array(2.5), np.zeros(3), np.array(0))


def test_an_ellipsis_gives_a_view_of_one_element(device):
    def kernel(x):
        i = pk.global_id(0)
        cell = x[i, ...]
        x[i] = 5
        x[i] += cell[()]

    check(device, kernel, 3, np.zeros(3))


def test_the_target_of_an_update_is_evaluated_once_and_before_the_value(device):
    def bump(row):
        row[0] += 1
        return int(row[0])

    def kernel(x):
        row = x[pk.global_id(0)]
        row[bump(row)] += 10
        row[0] += bump(row)
        row[bump(row)] = bump(row)

    check(device, kernel, 3, np.zeros((3, 8), int))


def test_a_second_read_sees_a_write_through_another_argument(device):
    @pk.kernel
    def kernel(source, target, out, trips):
        i = pk.global_id(0)
        before = source[i]
        for _ in range(trips):
            target[i] = source[i] + 1
        out[i] = source[i] - before

    x, other, out = np.zeros(40, np.float32), np.zeros(40, np.float32), np.zeros(40, np.float32)
    for target, change in (other, 0), (x, 3), (other, 0), (x[:], 3):
        launch(device, kernel, 40, x, target, out, 3)
        assert (out == change).all()


def test_arguments_of_different_types_alias(device):
    @pk.kernel
    def kernel(reals, bits, out):
        i = pk.global_id(0)
        reals[i] = 1.0
        bits[i] += 1 << 23
        out[i] = reals[i]

    x, out = np.zeros(40, np.float32), np.zeros(40)
    launch(device, kernel, 40, x, x.view(np.int32), out)
    assert (out == 2).all()


def test_empty_and_read_only_inputs(device):
    def kernel(empty, frozen, out):
        i = pk.global_id(0)
        out[i] = frozen[i] + (empty[i, 0] if i < len(empty) else empty.size)
        for row in empty:
            out[i] += row[0]

    frozen = np.arange(9.0)
    frozen.flags.writeable = False
    check(device, kernel, 9, np.zeros((0, 3)), frozen, np.zeros(9))


@pytest.mark.parametrize("type", [np.uint8, np.float32, np.float64])
def test_idle_lanes_stay_off_the_next_page(type):
    """The array fills one page, and the pages around it may not be touched."""
    import ctypes

    def kernel(x, out):
        i = pk.global_id(0)
        n = len(x)
        if i % 5:
            if n - 9 + i < n:
                out[i] += x[n - 9 + i]
            if i < 7:
                out[i] += x[6 - i] + x[n - 19 + 3 * i]
            if i >= 3:
                out[i] += x[i - 3] + x[2 * i - 6]

    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), type).reshape(3, -1)
    pages[1] = np.arange(pages.shape[1]) % 7
    for page in pages[0], pages[2]:
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE), 0)
            == 0
        )
    check(pk.device("cpu"), kernel, 45, pages[1], np.zeros(45, type))


def large(device, shape, type):
    """Memory that the host does not touch until a kernel does."""
    return np.zeros(shape, type) if device.info.is_host else pk.zeros(shape, type, device=device)


def test_a_transposed_matrix_of_over_two_gibibytes(device):
    @pk.kernel
    def kernel(x, out):
        i = pk.global_id(0)
        rows, columns = x.shape
        x[rows - 1, columns - 1 - i] = i + 1
        out[i] = x.T[columns - 1 - i, -1]

    out = np.zeros(40)
    for x in large(device, (50, 50), np.float32), large(device, (23171, 23171), np.float32):
        launch(device, kernel, 40, x.T, out)
        assert out.tolist() == pk.asarray(x[-40:, -1]).numpy()[::-1].tolist() == list(range(1, 41))


@pytest.mark.parametrize("length", [2**31 - 2**24 - 1, 2**31 + 5, 2**32 + 5])
def test_bytes_past_the_reach_of_32_bits(device, length):
    @pk.kernel
    def kernel(x, stride, index):
        i = pk.global_id(0)
        x[len(x) - 1 - i] = i + 1
        x[i * stride] = 50 + i
        if i == 0:
            x[index[0]] = 99

    x, stride = large(device, length, np.uint8), (length - 100) // 39
    launch(device, kernel, 40, large(device, 200, np.uint8), 2, np.uint64([150]))
    launch(device, kernel, 40, x, stride, np.uint64([length - 41]))
    assert pk.asarray(x[-41:]).numpy().tolist() == [99, *range(40, 0, -1)]
    assert pk.asarray(x[: 40 * stride : stride][:40]).numpy().tolist() == list(range(50, 90))
    with pytest.raises(IndexError, match=f"index {length} is out of bounds"):
        launch(device, kernel, 40, x, stride, np.uint64([length]))


@pytest.mark.compiled_only("billions of work-items")
def test_more_than_two_to_the_31_work_items(device):
    @pk.kernel
    def kernel(out):
        i = pk.global_id(0)
        if i >= 2**31 - 2:
            out[i - (2**31 - 2)] = i

    out = np.zeros(5, np.int64)
    launch(device, kernel, 2**31 + 3, out)
    assert out.tolist() == list(range(2**31 - 2, 2**31 + 3))


@pytest.mark.compiled_only("too many work-items")
@pytest.mark.parametrize("size", [(70_000, 1, 1), (1, 70_000, 1), (1, 1, 70_000)], ids=str)
def test_seventy_thousand_groups_along_a_dimension(device, size):
    @pk.kernel
    def kernel(out):
        out[pk.global_id()] = sum(pk.group_id())

    out = np.zeros(size, np.int32)
    launch(device, kernel, size, out, local_size=(1, 1, 1))
    assert (out.ravel() == np.arange(70_000)).all()
