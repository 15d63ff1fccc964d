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
from runtime.kernels import assign, increment, saxpy, slow_assign, trips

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
        def __init__(self, values, base=None):
            self.context, self.base = fake.open().context, base
            memory = base.data.mem if base else Foreign(fake, values).memory
            self.values = values if base else memory.values
            self.data = SimpleNamespace(mem=memory, ptr=self.values.ctypes.data, device_id=0)

        def __getitem__(self, key):
            return ndarray(self.values[key], self.base or self)

        def get(self):
            self.context.wait(current.ptr)
            return self.values.tolist()

        shape = property(lambda self: self.values.shape)
        strides = property(lambda self: self.values.strides)
        dtype = property(lambda self: self.values.dtype)

    cuda = SimpleNamespace(get_current_stream=lambda index: current)
    monkeypatch.setitem(sys.modules, "cupy", library := SimpleNamespace(ndarray=ndarray, cuda=cuda))
    library.current = current
    return library


@pytest.mark.parametrize("own_stream", [False, True])
def test_cupys_repeated_launches_are_native(fake, like_cupy, python_launches, own_stream):
    @pk.kernel
    def add(y, x):
        y[pk.global_id(0)] += x[pk.global_id(0)]

    like_cupy.current.ptr = stream = fake.open().context.make_queue() * own_stream
    x, y = like_cupy.ndarray(np.ones(8)), like_cupy.ndarray(np.zeros(4))
    for _ in range(8):
        python_launches.clear()
        add.launch(4, y, x[4:])
    assert not python_launches

    kept = weakref.ref(x.data.mem)
    del x
    gc.collect()
    assert kept() and y.get() == [8] * 4
    fake.wait()
    assert kept() is None

    x = like_cupy.ndarray(np.ones(4))
    add.launch(4, y, x, queue=fake.queue())
    assert y.get() == [9] * 4
    like_cupy.current.ptr = fake.open().context.make_queue()
    add.launch(4, y, x)
    assert y.get() == [10] * 4

    like_cupy.current.ptr, x.values = stream, x.values[:2]
    add.launch(2, y, x)
    x.values = x.values[:1]
    with pytest.raises(IndexError, match=r"shape \(1,\)"):
        add.launch(2, y, x)
        fake.wait()


def test_cupys_stream_may_be_destroyed_after_native_launches(fake, like_cupy, python_launches):
    context, y = fake.open().context, pk.zeros(4, device=fake)
    like_cupy.current.ptr = stream = context.make_queue()
    x = like_cupy.ndarray(np.ones(4))
    for _ in range(10):
        python_launches.clear()
        saxpy.launch(4, 1.0, x, y)
    assert not python_launches
    del context.queues[stream], x
    assert y.numpy().tolist() == [10] * 4


def test_slices_on_cupys_streams_do_not_wait_for_each_other(fake, like_cupy):
    context, x = fake.open().context, like_cupy.ndarray(np.zeros(4))
    streams = context.make_queue(), context.make_queue()
    for _ in range(8):
        for half, like_cupy.current.ptr in enumerate(streams):
            increment.launch(2, x[2 * half :])
    assert x.get() == [0, 0, 8, 8]
    fake.wait()


def test_native_launches_on_a_borrowed_queue_stop_at_a_fault(fake, python_launches):
    context, x = fake.open().context, pk.zeros(4, device=fake)
    queue = pk.Queue.from_native(handle := context.make_queue(), fake)
    for size in [4] * 8 + [5]:
        increment.launch(size, x, queue=queue)
    context.wait(handle)
    with pytest.raises(IndexError):
        increment.launch(4, x, queue=queue)
    x.fill(0, queue)
    python_launches.clear()
    increment.launch(4, x, queue=queue)
    del context.queues[handle]
    assert not python_launches and x.numpy().tolist() == [1] * 4


def test_recalled_launches_are_ordered_and_refused_like_any(fake):
    kernel, stream = pk.kernel(saxpy.__wrapped__), fake.open().context.make_queue()
    y, queues = pk.zeros(4, device=fake), [fake.queue(), fake.queue(), None]
    for number in range(12):
        if number == 8:
            kernel._dispatcher.checked = None
        (x := Foreign(fake, np.zeros(4), stream)).fill(number)
        kernel.launch(4, 1.0, x, y, queue=queues[number % 3])
    del kernel._dispatcher.checked
    assert y.numpy().tolist() == [sum(range(12))] * 4
    with pytest.raises(ValueError, match="'x' is on fake:0 and argument 'y' is on fake:1"):
        kernel.launch(4, 1.0, x, pk.zeros(4, device="fake:1"), queue=None)


@pytest.mark.parametrize("own_stream", [False, True])
def test_cupy_on_a_gpu(gpu, python_launches, own_stream):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
        y = cupy.zeros(64)
        for _ in range(8):
            python_launches.clear()
            increment.launch(64, y)
        assert not python_launches and y.tolist() == [8] * 64
        for number in range(8):
            slow_assign.launch(64, y, cupy.full(128, float(number))[::-2], trips(gpu))
            reuse = cupy.full(128, 9.0)
            assert y.tolist() == [number] * 64
        slow_assign.launch(64, result := pk.zeros(64, device=gpu), y, trips(gpu))
    kept = weakref.ref(y)
    del y
    assert result.numpy().tolist() == [7] * 64
    gpu.wait()
    gc.collect()
    assert kept() is None


def test_launches_are_captured_in_cupys_graphs(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = cupy.zeros(64)
        for _ in range(8):
            increment.launch(64, y)
        stream.begin_capture()
        for _ in range(3):
            increment.launch(64, y[:])
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert y.tolist() == [14] * 64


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
