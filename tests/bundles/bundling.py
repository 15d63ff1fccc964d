"""What the tests of bundles share."""

import json
import math
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

import polykern as pk
from polykern.runtime.bundles import container
from polykern.runtime.bundles.targets import label

Line = namedtuple("Line", "slope offset")  # not the class that the bundle was built with
PARTICLE = np.dtype([("position", np.float32, 2), ("mass", np.float64)], align=True)


def check_shipped(bundle, device):
    """Run each kernel of shipped.py, and compare it with NumPy."""
    queue = device.default_queue
    x, y = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
    bundle.saxpy.launch(100, x, y, queue=queue)
    bundle.saxpy.launch(50, x[::-2], y[:50], 0.5, queue=queue)
    np.testing.assert_array_equal(y, 1 + 2 * x + np.r_[x[::-2] / 2, [0] * 50])

    out, indices, line = np.zeros((3, 5)), np.array([1, 3, 2, 99, 7], np.int32), Line(0.25, np.float32(3))
    bundle.mixture.launch(out.shape, out, indices, line, math.sin, queue=queue)
    i, totals = np.arange(3)[:, None], np.cumsum([1, 3**4, 2**4, 0, 7**4])
    np.testing.assert_allclose(out, np.sin(0.25 * i) + 3 + totals // (i + 1), rtol=1e-6)
    indices[4] = 8
    with pytest.raises(IndexError, match=r'(?s)8.*shipped.py", line \d+, in mixture.*return table\[index\]'):
        bundle.mixture.launch(out.shape, out, indices, line, math.sin, queue=queue)

    x, out, total = np.arange(24, dtype=np.int32), np.zeros(24, np.int32), np.zeros(1, np.int32)
    bundle.reversed_sums.launch(24, x, out, total, local_size=8, queue=queue)
    np.testing.assert_array_equal(out, x.reshape(3, 8)[:, ::-1].cumsum(axis=1).ravel())
    assert total[0] == x.sum()

    particles, waves = np.array([((0, n), 0.5) for n in range(5)], PARTICLE), np.zeros(5, np.complex64)
    halves, brains = np.full(5, 1.5, np.float16), np.full(5, 0.25, ml_dtypes.bfloat16)
    bundle.rare_types.launch(5, particles, halves, brains, waves, 2j, queue=queue)
    np.testing.assert_array_equal(waves, 3.5j + np.arange(5) / 2)

    if "products" in list(bundle):
        x, w = (np.arange(rows * n, dtype=np.float32).reshape(rows, n) % 5 for rows, n in ((32, 8), (8, 16)))
        bundle.products.launch(2, out := np.zeros((32, 16), np.float32), x, w, queue=queue)
        np.testing.assert_array_equal(out, x @ w - (x @ w).max(1, keepdims=True))
    if "shifted_rows" in list(bundle):
        x = np.arange(24, dtype=np.int32).reshape(4, 6)
        expected = x[:, :-1] + 1
        bundle.shifted_rows.launch(4, x[:, 1:], x[:, :-1], queue=queue)
        np.testing.assert_array_equal(x[:, 1:], expected)


def target_of(device):
    """The name under which to build for a device."""
    return "cpu" if device.info.is_host else label(device.info.target)


def altered(path, destination, change):
    """A copy with a right checksum, after `change(index, sections)`."""
    sections = container.unpack(path.read_bytes(), "")
    index = json.loads(sections[0])
    change(index, sections)
    destination.write_bytes(container.pack([container.encoded(index), *sections[1:]]))
    return pk.load_bundle(destination)
