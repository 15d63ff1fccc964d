"""What cannot be done with tiles is refused by its line."""

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import define

SOURCE = """
TABLE = np.ones((4, 4), np.float32)
TABLE.flags.writeable = False

def kernel(x, y, z, n):
    t = pk.tile_load(x, (0, 0), (4, 4))
    {}
"""
REFUSED = {
    "pk.tile_load(x, (0, 0), (n, 4))": "shape must be known when compiling",
    "pk.tile_load(x, (0, 0), (0, 4))": "each at least 1",
    "pk.tile_load(x, (0, 0), (4, 4, 4))": "one or two lengths",
    "pk.tile_load(x, (0, 0), (1024, 1024))": "limit is 524288 elements",
    "pk.tile_arange(1024)[:, None] + pk.tile_arange(1024)": "limit is 524288 elements",
    "pk.tile_load(x, 0, (4, 4))": "origin of 2 integers, not of 1",
    "pk.tile_load(x, (0.5, 0), (4, 4))": "origin must be an integer",
    "pk.tile_load(x, 0, 4)": "expected a 1-d array, not a 2-d array",
    "pk.tile_load(z, 0, 4)": "cannot be part of a 1-d array of complex64",
    "pk.tile_load(pk.private_array(4, np.int32), 0, 4)": "and not of pk.private_array",
    "pk.tile_load(x if n else y, (0, 0), (4, 4))": "move the tile operation into the branches",
    "pk.tile_store(TABLE, (0, 0), t)": "TABLE is compiled in and read-only",
    "pk.tile_store(x, (0, 0), 1.0)": "pk.tile_full makes one",
    "x[:4, :4] = t": "use pk.tile_store",
    "x[0, 0] = t": r"expected a number here, not a \(4, 4\) tile of float32",
    "x[t > 0] = 1": "an index must be an integer",
    "pk.atomic_add(x, (0, 0), t)": "expected a number",
    "t[0]": r"only as t\[:, None\] or t\[None, :\]",
    "t[0] = 1": "only arrays can be changed",
    "t.reshape(16)": "no attribute reshape",
    "t + pk.tile_arange(3)": r"\(4, 4\) and \(3,\) cannot be broadcast",
    "t + x": "pk.tile_load",
    "t == (1, 2, 3, 4)": "expected a number",
    "t * 1j": "cannot hold a NumPy complex64",
    "assert t > 0": "use np.where, or reduce it",
    "max(t, t)": "expected a number",
    "print(t)": "cannot be made into text",
    "(t if n else 0) + 1": "tile of float32 on one path and a Python int on another",
    "(t if n else t.astype(np.float64)) + 1": "tile of float64 on another",
    "t.sum(2)": "not distinct axes",
    "t.sum((0, -2))": "not distinct axes",
    "t.sum(0, keepdims=n)": "keepdims must be known",
    "np.sum(1.5)": "takes an array",
    "t @ x": "@ takes two 2-d tiles",
    "t @ pk.tile_full((3, 4), 1, np.float32)": "has 4 columns, and the right one 3 rows",
    "t.astype(np.int32) @ t": "takes floats, not int32 and float32",
    "pk.tile_matmul(x, y, (0, 0), 4)": "has 2 dimensions",
    "pk.tile_matmul(t, y, (n, 0), (4, 4))": "used whole",
    "pk.tile_matmul(x, t, (0, 0), (4, 8))": "used whole",
    "pk.tile_matmul(x[None], y, (0, 0), (4, 4))": "only by another stack",
}


def launch(line, local_size=None, **options):
    x, z = np.ones((4, 4), np.float32), np.ones(4, np.complex64)
    pk.kernel(**options)(define(SOURCE.format(line))).launch(1, x, x.copy(), z, 1, local_size=local_size)


@pytest.mark.parametrize("line", REFUSED)
def test_refused(line):
    with pytest.raises(pk.CompileError, match=REFUSED[line]) as raised:
        launch(line)
    assert line in str(raised.value)


@pytest.mark.parametrize("line", ["t @ t", "t.sum(0)", "t.mean()"])
def test_strict_refuses_sums_of_floats(line):
    with pytest.raises(pk.CompileError, match="strict=True forbids"):
        launch(line, strict=True)
    launch("x[0, 0] = t.max() + t.astype(np.int8).sum()", strict=True)


def test_a_kernel_has_tiles_or_groups():
    with pytest.raises(pk.CompileError, match="either tiles or groups"):
        launch("x[0, 0] = pk.group_sum(t.sum())", local_size=1)


def test_the_functions_run_only_in_kernels():
    with pytest.raises(pk.Error, match="tile_load"):
        pk.tile_load(np.ones(4), 0, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w._replace(rows=1000),
        lambda w: w._replace(columns=1000),
        lambda w: w._replace(rows=-1),
        lambda w: w._replace(blocks=w.blocks[:, :3]),
        lambda w: w._replace(blocks=w.blocks[..., :2, :]),
    ],
)
def test_a_packed_matrix_that_was_tampered_with_is_a_fault(device, change):
    @pk.kernel
    def kernel(x, w):
        pk.tile_store(x, (0, 0), pk.tile_matmul(x, w, (0, 0), (8, 8)))

    x = pk.zeros((8, 8), np.float32, device=device)
    with pytest.raises(ValueError, match=r"not as pk\.pack made it"):
        kernel.launch(1, x, change(pk.pack(x)))
        device.wait()
