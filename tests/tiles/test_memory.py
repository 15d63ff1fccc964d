"""Loads and stores."""

import numpy as np
import pytest

import polykern as pk
from tests.language.test_arrays import large
from tests.tiles.tiling import BFLOAT16, Part, check, grid, numbers

DTYPES = [np.dtype(code) for code in "?bBhHiIqQefd"] + [BFLOAT16]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "misaligned": lambda x: x[1:, 3:],
    "stepped": lambda x: x[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "empty": lambda x: x[:, :0],
}


def copy(out, x, shape: pk.Const):
    i, j = pk.global_id()
    origin = i * shape[0], j * shape[1]
    pk.tile_store(out, origin, pk.tile_load(x, origin, shape))


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 1), (3, 5), (16, 32), (33, 70)], ids=str)
def test_a_load_pads_with_zeros_and_a_store_is_cut(device, shape):
    for source, target in ((19, 37), (23, 43)), ((23, 43), (19, 37)), ((32, 64), (32, 64)):
        rows, columns = grid((23, 43), shape)
        check(device, copy, (rows + 1, columns + 1), np.full(target, 9, np.float32), numbers(source), shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype):
    check(device, copy, (2, 2), np.ones((15, 48), dtype), numbers((13, 40), dtype), (8, 32))


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(device, view):
    out, x = np.full((24, 40), 9, np.float32), numbers((24, 40))
    check(device, copy, (5, 3), out, Part(x, VIEWS[view]), (8, 16))
    check(device, copy, (5, 3), Part(out, VIEWS[view]), x, (8, 16))


def test_views_made_in_the_kernel(device):
    def kernel(out, x):
        n = pk.global_id(0)
        pk.tile_store(out[n, 1:, ::2], (0, 1), pk.tile_load(x[:, n].T, (1, 0), (4, 8)))
        pk.tile_store(out[n, 0], n, pk.tile_load(x[::-1, n, 2], 1, 16))

    check(device, kernel, 3, np.full((3, 6, 20), 9, np.int32), numbers((11, 3, 5), np.int32))


def test_any_origin(device):
    def kernel(out, x, row, column):
        pk.tile_store(out, (0, 0), pk.tile_load(x, (row, column), (8, 16)))
        pk.tile_store(out[8:], (row, column), pk.tile_full((8, 16), 5, x.dtype))

    for origin in (0, 0), (3, 1), (15, 31), (16, 0), (0, 33), (2**31, 2), (1, 2**32 + 1), (2**62, 2**63 - 20):
        check(device, kernel, 1, np.full((24, 32), 9, np.float32), numbers((16, 32)), *origin)


@pytest.mark.parametrize("origin", [(-1, 0), (0, -(2**40))])
def test_a_negative_origin_is_a_fault(device, origin):
    @pk.kernel
    def kernel(x, row, column, stores):
        if stores:
            pk.tile_store(x, (row, column), pk.tile_full((4, 4), 1, x.dtype))
        else:
            x[0, 0] = pk.tile_load(x, (row, column), (4, 4)).max() + 1

    x = pk.zeros((8, 8), np.float32, device=device)
    for stores in False, True:
        with pytest.raises(IndexError, match=f"negative index {min(origin)}"):
            kernel.launch(1, x, *origin, stores)
            device.wait()
    assert not x.numpy().any()


def test_a_tile_is_what_memory_held_when_it_was_loaded(device):
    def kernel(x, y):
        first = pk.tile_load(x, (0, 0), (16, 16))
        pk.tile_store(y, (1, 1), first.T + 1)
        second = pk.tile_load(x, (0, 0), (16, 16))
        x[2, 3] = 50
        pk.tile_store(y, (0, 2), first * 10 + second + pk.tile_load(x, (0, 0), (16, 16)))

    x = numbers((20, 20))
    check(device, kernel, 1, x, x)
    check(device, kernel, 1, x, x.copy())
    check(device, kernel, 1, Part(x, lambda x: x[2:]), Part(x, lambda x: x.T))


def test_a_shift_in_place(device):
    def kernel(x):
        row = x[pk.global_id(0)]
        for _ in range(3):
            pk.tile_store(row, 1, pk.tile_load(row, 0, 300))

    check(device, kernel, 2, numbers((2, 290), np.int16))


def test_a_store_converts_as_a_scalar_does(device):
    @pk.kernel
    def kernel(out, x):
        pk.tile_store(out, 0, pk.tile_load(x, 0, 8))

    out = pk.zeros(5, np.int8, device=device)
    kernel.launch(1, out, pk.asarray(np.float32([1.9, -1.9, 300, -np.inf, np.nan]), device=device))
    assert out.numpy().tolist() == [1, -1, 127, -128, 0]


def test_a_compiled_in_array(device):
    table = numbers((5, 12))
    table.flags.writeable = False

    def kernel(out):
        pk.tile_store(out, (0, 0), pk.tile_load(table, (1, 2), (8, 16)) + pk.tile_load(table[2], 0, 16))
        pk.tile_store(out, (8, 0), pk.tile_matmul(table, table.T, (0, 0), (8, 8)))

    check(device, kernel, 1, np.ones((16, 16), np.float32))


def test_a_field_of_records(device):
    def kernel(out, x):
        pk.tile_store(out["b"], 1, pk.tile_load(x["a"], 0, 16))

    x = np.zeros(9, np.dtype([("a", "i2"), ("b", "f4")], align=True))
    x["a"] = range(9)
    check(device, kernel, 1, np.zeros_like(x), x)


def test_a_store_wraps_integers_as_an_array_does(device):
    def kernel(out):
        pk.tile_store(out, 0, pk.tile_arange(16) * 50)

    check(device, kernel, 1, np.zeros(5, np.int8))


def test_host_arrays_come_back_and_read_only_ones_are_refused(device):
    x, out = numbers((5, 9)), np.full((6, 20), 9, np.float32)
    x.flags.writeable = False
    pk.kernel(copy).launch((1, 1), out[:5, :18:2], x, (8, 16), queue=device.default_queue)
    assert (out[:5, :18:2] == x).all() and (out[:, 1::2] == 9).all()
    with pytest.raises(ValueError, match=r"out.*read-only"):
        pk.kernel(copy).launch((1, 1), x, out, (8, 16), queue=device.default_queue)


@pytest.mark.compiled_only("it takes too long")
def test_a_large_tile(device):
    check(device, copy, (1, 1), np.zeros((260, 500), np.int16), numbers((250, 520), np.int16), (256, 512))


@pytest.mark.compiled_only("it takes too long")
def test_the_corner_of_a_matrix_of_over_two_gibibytes(device):
    @pk.kernel
    def kernel(out, x):
        last = len(x) - 8
        pk.tile_store(x, (last + 4, last + 3), pk.tile_full((8, 8), 2, x.dtype))
        product = pk.tile_matmul(x[:, last:], x.T[last:], (last, last), (8, 8))
        pk.tile_store(out, (0, 0), pk.tile_load(x.T, (last, last), (8, 8)) + product)

    corner = np.pad(np.full((4, 5), 2), ((4, 0), (3, 0)))
    for length in 100, 47_000 if device.info.is_host else 33_000:
        x = large(device, (length, length), np.float16)
        kernel.launch(1, out := pk.zeros((8, 8), np.float32, device=device), x)
        assert (out.numpy() == corner.T + corner @ corner.T).all()
