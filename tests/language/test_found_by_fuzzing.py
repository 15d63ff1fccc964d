"""Random kernels that once gave wrong results, shrunk."""

import numpy as np

import polykern as pk
from tests.language.oracle import check


def test_a_row_is_stored_while_an_element_adds_it_up(device):
    def kernel(grid, plane, out):
        i = pk.global_id(0)
        for j in range(grid.shape[1] - 1):
            plane[i, j] = np.uint32(grid[i, j]) + np.uint32(3)
            out[i] += np.int32(grid[i, j])

    grid = np.arange(37 * 65).reshape(37, 65)
    check(device, kernel, 37, grid, np.zeros(grid.shape, np.uint32), np.ones(37, np.int32))


def test_abs_of_a_python_int_that_fills_32_bits(device):
    def kernel(x, out):
        i = pk.global_id(0)
        out[i] = abs((int(x[i]) * 2654435761 + i) & 0xFFFFFFFF)

    check(device, kernel, 40, np.arange(-20, 20, dtype=np.int8), np.zeros(40, np.uint64))


def test_a_numpy_float64_that_becomes_a_python_float_meets_narrower_ones(device):
    def kernel(t, following, x, half):
        i = pk.global_id(0)
        x[i] += float(t)
        half[i] += t.item()

    check(device, kernel, 4, np.float64(0.1), 7, np.ones(4, np.float32), np.ones(4, np.float16))


def test_a_counter_that_nothing_reads(device):
    def kernel(x, out):
        i, unread = pk.global_id(0), int(x[0]) % 7 - 3
        for _ in range(1, 1 - i, -1):
            j, end = i << 1, (i << 1) + 3
            while j < end:
                j += 2
                unread += i % 3
            if x[unread % 3] > 2:
                pass
            out[i] = j
            return

    check(device, kernel, 17, np.arange(3), np.zeros(17, np.int32))
