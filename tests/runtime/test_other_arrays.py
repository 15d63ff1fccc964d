"""Buffers, and the arrays of JAX, CuPy, Numba and libraries of tables, as arguments."""

import array
import ctypes
import gc
import mmap
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import toolkit
from runtime.fake import Foreign
from runtime.kernels import assign, increment, slow_assign, trips

import polykern as pk

BUFFERS = {
    "array": lambda: array.array("d", bytes(32)),
    "bytearray": lambda: bytearray(4),
    "reversed memoryview": lambda: memoryview(bytearray(8))[::-2],
    "memoryview of halves": lambda: memoryview(np.zeros(4, np.float16)),
    "memoryview of sizes": lambda: memoryview(bytearray(32)).cast("n"),
    "mmap": lambda: mmap.mmap(-1, 4),
    "ctypes": lambda: (ctypes.c_long * 4)(),
    "ctypes chars": lambda: ctypes.create_string_buffer(4),
}


@pytest.fixture
def jnp():
    try:
        import jax.numpy
    except ImportError:
        toolkit.missing("jax is not installed: pip install -e '.[test]'")
    return jax.numpy


@pytest.fixture
def gpu():
    if not pk.devices("cuda"):
        pytest.skip("needs a CUDA device")
    yield (device := pk.device("cuda:0"))
    device.wait()


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_buffer_is_written_in_place(any_device, kind):
    x = BUFFERS[kind]()
    for _ in range(4):
        increment.launch(4, x, queue=any_device.default_queue)
    assert list(bytes(x) if isinstance(x, mmap.mmap) or kind == "ctypes chars" else np.asarray(x)) == [4] * 4


def test_repeated_launches_with_buffers_are_native_and_as_careful(python_launches):
    @pk.kernel
    def add(x):
        x[pk.global_id(0)] += 1

    x = bytearray(4)
    for _ in range(4):
        python_launches.clear()
        add.launch(4, memoryview(x))
    assert not python_launches
    x += bytes(4)  # Nothing holds its buffer.
    add.launch(8, memoryview(x))
    add.launch(2, memoryview(x).cast("i"))
    assert list(x) == [6, 5, 5, 5, 2, 1, 1, 1]
    (released := memoryview(x)).release()
    for value, said in [
        (memoryview(x).toreadonly(), "'x' is read-only.*pass a writable array"),
        (memoryview(x).cast("P"), "'x' is a buffer of format 'P'.*np.frombuffer"),
        (memoryview(x)[1:5].cast("i"), "'x' is misaligned"),
        (memoryview(np.zeros(1, ">f4")), "'x' is byte-swapped"),
        (memoryview(x)[:0], "out of bounds"),
        (released, "'x' is a memoryview with no buffer"),
    ]:
        with pytest.raises(pk.Error, match=said):
            add.launch(1, value)
    assert list(x) == [6, 5, 5, 5, 2, 1, 1, 1]


def test_so_are_those_with_dlpack_on_the_host(python_launches):
    class Shared:
        def __init__(self, values):
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    x = np.zeros(4)
    for _ in range(4):
        python_launches.clear()
        increment.launch(2, Shared(x[::-2]))
    assert not python_launches
    with pytest.raises(ValueError, match="'x' is read-only"):
        increment.launch(2, Shared(np.broadcast_to(x, 4)))
    assert x.tolist() == [0, 4, 0, 4]


def test_a_mapped_file(tmp_path):
    (path := tmp_path / "values").write_bytes(bytes(4))
    increment.launch(4, np.memmap(path, mode="r+"))
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        for fixed in mapped, np.memmap(path, mode="r"):
            with pytest.raises(ValueError, match="read-only"):
                increment.launch(4, fixed)
            assign.launch(4, out := np.zeros(4), fixed)
            assert out.tolist() == [1] * 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_jax_array_is_read_and_never_written(jnp, dtype):
    x, out = jnp.arange(4, dtype=dtype), np.zeros(4)
    for _ in range(3):
        assign.launch(4, out, x)
    with pytest.raises(ValueError, match=r"'x' is read-only.*pk\.jax_function"):
        increment.launch(4, x)
    for write in (
        lambda: increment.launch(4, pk.asarray(x)),
        lambda: pk.copy(x, np.ones(4, x.dtype)),
        lambda: pk.asarray(x).fill(1),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert x.tolist() == out.tolist() == [0, 1, 2, 3]


def test_jax_values_that_are_no_arrays_of_numbers(jnp):
    import jax

    (deleted := jnp.zeros(4)).delete()
    for value, said in [
        (jnp.zeros(4, jnp.float8_e4m3fn), "does not support: convert it"),
        (jax.random.key(0), "key_data"),
        (deleted, "'x'"),
    ]:
        with pytest.raises(pk.Error, match=said):
            increment.launch(4, value)
    with pytest.raises(TypeError, match=r"traced by JAX.*pk\.jax_function"):
        jax.jit(lambda x: increment.launch(4, x))(jnp.zeros(4))


def test_what_only_resembles_an_array_gets_advice():
    def refuse(self, **keywords):
        raise NotImplementedError("it has nulls")

    def made(module, **members):
        return type("Thing", (), {"__module__": module, "shape": (4,), **members})()

    for value, said in [
        (made("pandas.core", __array__=refuse), r"\.to_numpy\(\)"),
        (made("dask.array", __array__=refuse), r"pk\.dask_function"),
        (made("other", __array__=refuse), r"np\.asarray"),
        (made("other", __dlpack__=refuse, __dlpack_device__=refuse), "DLPack: it has nulls"),
        (np.ma.zeros(4), r"np\.asarray"),
    ]:
        with pytest.raises(pk.Error, match=f"argument 'x' .*{said}"):
            increment.launch(4, value)


@pytest.fixture
def like_cupy(fake, monkeypatch):
    """A library on the fake device with what polykern uses of CuPy. `current.ptr` is its stream."""
    current = SimpleNamespace(ptr=0)

    class ndarray(Foreign):
        def __init__(self, values):
            self.context = fake.open().context
            self.data = self.memory = Foreign(fake, values).memory
            self.data.device_id = 0

        stream = property(lambda self: current.ptr)
        __cuda_array_interface__ = property(lambda self: {"stream": current.ptr})
        shape = property(lambda self: self.data.values.shape)
        strides = property(lambda self: self.data.values.strides)
        dtype = property(lambda self: self.data.values.dtype)

    cuda = SimpleNamespace(get_current_stream=lambda index: current)
    monkeypatch.setitem(sys.modules, "cupy", library := SimpleNamespace(ndarray=ndarray, cuda=cuda))
    library.current = current
    return library


def test_cupys_repeated_launches_are_native(fake, like_cupy, python_launches):
    @pk.kernel
    def add(y, x):
        y[pk.global_id(0)] += x[pk.global_id(0)]

    x, y = like_cupy.ndarray(np.ones(4)), like_cupy.ndarray(np.zeros(4))
    for _ in range(5):
        python_launches.clear()
        add.launch(4, y, x)
    assert not python_launches

    kept = weakref.ref(x.data)
    del x
    gc.collect()
    assert kept() and y.get().tolist() == [5] * 4
    fake.wait()
    assert kept() is None

    x = like_cupy.ndarray(np.ones(4))
    add.launch(4, y, x, queue=fake.queue())
    assert y.get().tolist() == [6] * 4
    like_cupy.current.ptr = fake.open().context.make_queue()
    add.launch(4, y, x)
    assert y.get().tolist() == [7] * 4

    like_cupy.current.ptr, x.data.values = 0, x.data.values[:2]
    add.launch(2, y, x)
    x.data.values = x.data.values[:1]
    with pytest.raises(IndexError, match=r"shape \(1,\)"):
        add.launch(2, y, x)
        fake.wait()


def test_cupy_on_a_gpu(gpu, python_launches):
    cupy = pytest.importorskip("cupy")
    y = cupy.zeros(64)
    for _ in range(5):
        python_launches.clear()
        increment.launch(64, y)
    assert not python_launches and y.tolist() == [5] * 64
    for number in range(5):
        slow_assign.launch(64, y, cupy.full(128, float(number))[::-2], trips(gpu))
        reuse = cupy.full(128, 9.0)
        assert y.tolist() == [number] * 64
    with cupy.cuda.Stream(non_blocking=True):
        slow_assign.launch(64, y, cupy.full(64, 7.0), trips(gpu))
        assert y.tolist() == [7] * 64
    kept = weakref.ref(y)
    del y
    gpu.wait()
    gc.collect()
    assert kept() is None


def test_numba_on_a_gpu(gpu):
    cuda = pytest.importorskip("numba.cuda")
    x = cuda.to_device(np.zeros(128))
    for _ in range(3):
        increment.launch(64, x[::2])
    assert x.copy_to_host().tolist() == [3, 0] * 64

    stream = cuda.stream()
    y = cuda.to_device(np.zeros(64), stream=stream)
    slow_assign.launch(64, y, pk.full(64, 2.0, device=gpu), trips(gpu))
    values = y.copy_to_host(stream=stream)
    stream.synchronize()
    assert values.tolist() == [2] * 64
    assert cuda.as_cuda_array(pk.full(4, 3.0, device=gpu)).copy_to_host().tolist() == [3] * 4
