import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.fake import MEMORY_BYTES

import polykern as pk


def numbers(*shape, dtype=np.int32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def test_repr():
    assert repr(pk.empty((2, 3), "f4")) == "pk.Array(shape=(2, 3), dtype=float32, device='native_cpu:0')"


def test_reshape_gives_a_view_exactly_where_numpy_can():
    values = numbers(4, 6, 2)
    for take in (lambda a: a, lambda a: a.T, lambda a: a[::2], lambda a: a[:, :3], lambda a: a[::-1, :, 0]):
        for shape in (-1,), (2, -1), (-1, 2), (2, 2, -1), (1, -1, 3, 1), (2, 1, 2, 3, -1):
            x = take(pk.asarray(values))
            try:
                expected = take(values).reshape(shape, copy=False)
            except ValueError:
                with pytest.raises(ValueError, match=r"copy\(\) it first"):
                    x.reshape(shape)
            else:
                assert_array_equal(x.reshape(*shape).numpy(), expected)


def test_when_asarray_shares(any_device):
    host = numbers(4)
    assert np.shares_memory(np.asarray(pk.asarray(host)), host)
    assert np.shares_memory(np.asarray(pk.asarray(host, device="cpu", copy=False)), host)
    x = pk.asarray(host, device=any_device)
    assert pk.asarray(x) is x is pk.asarray(x, np.int32, device=any_device)
    other = pk.asarray(x, copy=True)
    x.fill(9)
    x.numpy()[:] = 5
    assert (host.tolist(), other.numpy().tolist(), x.numpy().tolist()) == (
        [0, 1, 2, 3],
        [0, 1, 2, 3],
        [9] * 4,
    )
    assert pk.asarray(host.astype(">i4"), device=any_device).numpy().tolist() == [0, 1, 2, 3]


def test_the_pool_reuses_memory(any_device):
    assert len({pk.empty(1000, device=any_device)._address for _ in range(50)}) == 1


def test_the_pool_gives_memory_back_before_it_fails(fake):
    sizes = fake.open().context.sizes
    cycle = [pk.empty(MEMORY_BYTES // 2, np.uint8, device=fake)]
    cycle.append(cycle)
    pk.empty(MEMORY_BYTES // 5, np.uint8, device=fake, memory="host")
    del cycle
    pk.empty(MEMORY_BYTES * 7 // 8, np.uint8, device=fake)
    for megabytes in range(1, 12):
        pk.empty(megabytes << 20, np.uint8, device=fake)
        assert sum(sizes.values()) < MEMORY_BYTES // 4 + (1 << 20)
    gc.collect()
    fake.release_memory()
    assert sum(sizes.values()) < 1 << 20
