"""Records of several fields, which a gang moves in rows, against CPython."""

import numpy as np
import pytest
from groups.grouping import run
from language.oracle import check, define

import polykern as pk

random = np.random.default_rng(9)


@pytest.mark.parametrize(("fields", "dtype"), [(5, np.float32), (7, np.int64), (19, np.int32), (6, np.uint8)])
@pytest.mark.parametrize("place", ["i", "order[i]"])
def test_fields_in_any_order(device, fields, dtype, place):
    kernel = define(f"""
        def kernel(x, order, skip, out):
            i = pk.global_id(0)
            j = {place}
            if i != skip:
                for field in range({fields}):
                    out[j, {fields} - 1 - field] = x[j, field] + x[j, (field + 3) % {fields}] * out[j, 0]
    """)
    for length, spare, skip in (70, 0, -1), (70, 0, 20), (37, 9, -1):
        x, out = random.integers(0, 9, (2, length, fields + spare)).astype(dtype)
        check(device, kernel, length, x, random.permutation(length).astype(np.int32), skip, out)


@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (4, 3), (5, 3)])
def test_small_matrices_that_may_be_one_array(device, shape):
    @pk.kernel
    def mix(a, b, out):
        i = pk.global_id(0)
        for row in range(a.shape[1]):
            for column in range(a.shape[2]):
                out[i, row, column] = a[i, row, column] * b[i, 0, column] + a[i, 0, 0]

    a, b = random.integers(0, 4, (2, 45, *shape)).astype(np.float64)
    np.testing.assert_array_equal(run(device, mix, 45, a, b, 0 * a)[-1], a * b[:, :1] + a[:, :1, :1])
    shared = pk.asarray(a, device=device)
    mix.launch(45, shared, pk.asarray(b, device=device), shared)
    for row, column in np.ndindex(shape):
        a[:, row, column] = a[:, row, column] * b[:, 0, column] + a[:, 0, 0]
    np.testing.assert_array_equal(shared.numpy(), a)
