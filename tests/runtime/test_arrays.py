import copy
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.fake import MEMORY_BYTES
from runtime.kernels import increment

import polykern as pk

RECORD = np.dtype([("a", np.int16), ("b", np.uint8, 4)])


def numbers(*shape, dtype=np.int32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("memory", ["device", "host", "shared"])
def test_creation(any_device, memory):
    place = {"device": any_device, "memory": memory}
    x = pk.empty((2, 3), np.float32, **place)
    assert (x.shape, x.strides, x.ndim, x.size, x.nbytes, len(x)) == ((2, 3), (12, 4), 2, 6, 24, 2)
    assert (x.dtype, x.device, x.memory) == (np.float32, any_device, memory)
    assert_array_equal(pk.zeros(5, **place).numpy(), np.zeros(5), strict=True)
    assert_array_equal(pk.full((2, 2), 7, **place).numpy(), np.full((2, 2), 7), strict=True)
    y = pk.asarray([1, 2, 3], np.int32, **place)
    increment.launch(3, y)
    assert_array_equal(np.asarray(y), np.int32([2, 3, 4]), strict=True)


def test_repr():
    assert repr(pk.empty((2, 3), "f4")) == "pk.Array(shape=(2, 3), dtype=float32, device='native_cpu:0')"


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (bool, True),
        ("i1", -3),
        ("f2", 1.5),
        ("f4", -0.0),
        ("u8", 2**64 - 1),
        ("c16", 1 - 2j),
        (RECORD, (-2, 5)),
    ],
)
def test_fills_and_strided_copies_of_any_dtype(any_device, dtype, value):
    x, expected = pk.zeros((3, 5), dtype, device=any_device), np.zeros((3, 5), dtype)
    x[1:, ::2].fill(value)
    expected[1:, ::2] = np.array(value, dtype)
    assert x.T[::-1].numpy().tobytes() == expected.T[::-1].tobytes()


@pytest.mark.parametrize(
    "key",
    [
        1,
        -1,
        np.s_[::-1],
        np.s_[1:, ::2],
        np.s_[..., 3],
        np.s_[:, None, -2],
        np.s_[3:1],
        (1, 2, 3),
        (),
        np.s_[9:],
    ],
    ids=str,
)
def test_views_match_numpy(any_device, key):
    expected = numbers(4, 5, 6)
    x = pk.asarray(expected, device=any_device)
    assert_array_equal(x[key].numpy(), expected[key], strict=True)
    x[key] = expected[key] = -expected[key]
    assert_array_equal(x.numpy(), expected)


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


def test_copies_between_any_layouts(any_device):
    values = numbers(2, 3, 4, 3, 2)
    x = pk.asarray(values.T, device=any_device)
    y = pk.empty(values.shape, np.int32, device=any_device)
    pk.copy(y, x.T)
    host = np.zeros((2, 3, 4, 3, 4), np.int32)
    pk.copy(host[..., ::2], y[::-1])
    assert_array_equal(host[..., ::2], values[::-1])
    assert not host[..., 1::2].any()


def test_overlapping_copies(any_device):
    x, expected = pk.asarray(numbers(9999), device=any_device), numbers(9999)
    for array in x, expected:
        array[1:] = array[:-1]
        array[:] = array[::-1]
    assert_array_equal(x.numpy(), expected)


def test_assignment_broadcasts(any_device):
    x = pk.zeros((2, 3), np.float32, device=any_device)
    x[:] = [1, 2, 3]
    x[:, 1:] = x[0, 0]
    x[1, 2] = 9
    assert x.numpy().tolist() == [[1, 1, 1], [1, 1, 9]]
    assert (float(x[1, 2]), int(x[0, 0]), [row.shape for row in x]) == (9.0, 1, [(3,), (3,)])


def test_copies_between_devices(any_device):
    x = pk.asarray(numbers(3, 4), device=any_device)
    assert_array_equal(pk.asarray(x.T, device="fake:1").numpy(), numbers(3, 4).T)
    assert_array_equal(
        pk.asarray(x, np.float64, device="cpu").numpy(), numbers(3, 4, dtype="f8"), strict=True
    )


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


def test_pickling(any_device):
    x = pk.asarray(numbers(3, 4), device=any_device, memory="host").T
    for restored in pickle.loads(pickle.dumps(x)), copy.deepcopy(x):
        assert (restored.device, restored.memory) == (any_device, "host")
        assert_array_equal(restored.numpy(), numbers(3, 4).T)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pk.empty(-1), ValueError, "negative"),
        (lambda x: pk.empty(1.5), TypeError, "shape must be an integer"),
        (lambda x: pk.empty((2**40, 2**40)), ValueError, "too large"),
        (lambda x: pk.empty(2**50, device=x.device), MemoryError, "memory"),
        (lambda x: pk.empty(1, object), TypeError, "cannot hold dtype object"),
        (lambda x: pk.empty(1, "float33"), TypeError, "not a NumPy dtype"),
        (lambda x: pk.empty(1, memory="pinned"), ValueError, "'device', 'host', 'shared'"),
        (lambda x: pk.full(1, 300, np.uint8), OverflowError, "300"),
        (lambda x: pk.asarray([[1], [1, 2]]), ValueError, "inhomogeneous"),
        (lambda x: pk.asarray(x, np.int8, copy=False), ValueError, "without a copy"),
        (lambda x: pk.Array((3,)), TypeError, "pk.empty"),
        (lambda x: x[2], IndexError, "index 2 is out of bounds"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[[0, 1]], TypeError, "integers, slices"),
        (lambda x: x[True], TypeError, "integers, slices"),
        (lambda x: x[::0], ValueError, "step"),
        (lambda x: x == 0, TypeError, "numpy"),
        (lambda x: bool(x), ValueError, "not one number"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot reshape"),
        (lambda x: x.fill([1, 2]), ValueError, "one value"),
        (lambda x: pk.copy(x, x.T), ValueError, r"shape \(3, 2\) into shape \(2, 3\)"),
        (lambda x: pk.copy(x, np.zeros((2, 3))), TypeError, "float64 into int32"),
        (lambda x: pk.copy(x, 3), TypeError, "src must be an array"),
        (lambda x: pk.copy(np.broadcast_to(np.int32(0), (2, 3)), x), ValueError, "read-only"),
    ],
)
def test_bad_input(any_device, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(pk.empty((2, 3), np.int32, device=any_device))
    assert isinstance(caught.value, pk.Error)


def test_the_pool_reuses_memory(any_device):
    assert len({pk.empty(1000, device=any_device)._address for _ in range(50)}) == 1


def test_a_view_keeps_its_memory(any_device):
    view = pk.full(100, 1, device=any_device)[50:]
    pk.full(100, 2, device=any_device)
    assert view.numpy().tolist() == [1] * 50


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
