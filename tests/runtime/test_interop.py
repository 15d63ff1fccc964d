"""DLPack and PyTorch."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime.fake import Foreign
from runtime.kernels import assign, gather, increment, saxpy, slow_assign, store, trips

import polykern as pk
from polykern.interop import dlpack


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def on_torch(device):
    return "cpu" if device.info.is_host else f"cuda:{device.index}"


@pytest.fixture
def gpu(device):
    if device.info.dlpack_type != dlpack.CUDA:
        pytest.skip("needs a device with CUDA streams")
    return device


class Producer:
    """Offers a NumPy array through DLPack alone, with part of its address as a byte offset."""

    def __init__(self, array, versioned=True):
        self.array, self.versioned = array, versioned

    def __dlpack_device__(self):
        return dlpack.CPU, 0

    def __dlpack__(self, **keywords):
        if keywords and not self.versioned:
            raise TypeError("unexpected keyword")
        capsule = self.array.__dlpack__(**keywords)
        tensor, _ = dlpack._open(capsule)
        tensor.data, tensor.byte_offset = tensor.data - 24, 24
        if tensor.strides:
            tensor.strides[0] = self.array.strides[0] % 2**64 // self.array.itemsize  # as CuPy does
        return capsule


@pytest.mark.parametrize("versioned", [True, False])
def test_any_dlpack_producer_on_the_host(any_device, versioned):
    x = np.arange(8.0)
    increment.launch(4, Producer(x[::-2], versioned), queue=any_device.default_queue)
    assert x.tolist() == [0, 2, 2, 4, 4, 6, 6, 8]
    assert pk.asarray(Producer(x[1:4], versioned)).numpy().tolist() == [2, 2, 4]


def test_a_read_only_producer_is_not_written():
    x = Producer(np.broadcast_to(1.0, 4))
    for target in x, pk.asarray(x):
        with pytest.raises(ValueError, match="'x' is read-only"):
            increment.launch(4, target)


def test_refused_exports(fake):
    for call in (
        lambda: pk.zeros(2, device=fake).__dlpack__(dl_device=(1, 0), copy=False),
        lambda: pk.zeros(2).__dlpack__(dl_device=(2, 0)),
        lambda: pk.zeros(2, "i4,i4").__dlpack__(),
        lambda: pk.zeros(2)[::-1].__dlpack__(),
    ):
        with pytest.raises(BufferError) as caught:
            call()
        assert isinstance(caught.value, pk.Error)


@pytest.mark.parametrize("default", [True, False])
def test_an_export_orders_the_consumers_stream(fake, default):
    context = fake.open().context
    stream, x = 0 if default else context.make_queue(), pk.zeros(4, device=fake)
    store.launch(4, x, 5.0, queue=fake.queue())
    capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    tensor, _ = dlpack._open(capsule)
    context.wait(stream)
    assert (tensor.device_type, ctypes.c_double.from_address(tensor.data).value) == (dlpack.ROCM, 5.0)


@pytest.mark.parametrize("own_queue", [False, True])
def test_foreign_arrays_are_ordered_with_their_stream_and_kept(fake, own_queue):
    context = fake.open().context
    stream = context.make_queue()
    x, y = Foreign(fake, np.zeros(4), stream), Foreign(fake, np.zeros(4), stream)
    x.fill(3)
    copied, kept = context.copied_bytes, weakref.ref(x.memory)
    saxpy.launch(4, 2.0, x, y, queue=fake.queue() if own_queue else None)
    del x
    assert y.get().tolist() == [6] * 4 and context.copied_bytes == copied
    fake.wait()
    assert kept() is None


def test_a_foreign_stream_may_be_destroyed(fake):
    context = fake.open().context
    stream, x, y = context.make_queue(), pk.full(4, 1.0, device=fake), pk.zeros(4, device=fake)
    source = Foreign(fake, np.full(4, 2.0), stream)
    saxpy.launch(4, 1.0, source, x)
    gather.launch(4, y, source, 4)
    del context.queues[stream]
    with pytest.raises(IndexError):
        y.numpy()
    increment.launch(4, x)
    assert x.numpy().tolist() == [4] * 4


def test_a_library_that_names_no_stream_finds_its_array_finished(fake):
    x = Foreign(fake, np.zeros(4))
    increment.launch(4, x)
    assert x.get().tolist() == [1] * 4


def test_few_foreign_arrays_are_kept_however_many_launches_are_queued(fake):
    alive, y = weakref.WeakSet(), pk.zeros(1, device=fake)
    for _ in range(600):
        x = Foreign(fake, [1.0], 0)
        alive.add(x.memory)
        saxpy.launch(1, 1.0, x, y)
    assert len(alive) < 300 and y.item() == 600


def test_an_imported_array_is_ordered_and_kept(fake):
    x, y = Foreign(fake, np.zeros(4), fake.open().context.make_queue()), pk.zeros(4, device=fake)
    x.fill(3)
    assign.launch(4, y, pk.asarray(x), queue=fake.queue())
    del x
    gc.collect()
    assert y.numpy().tolist() == [3] * 4


def test_tensors_are_used_in_place_and_their_versions_bumped(device, torch, python_launches):
    x, y = torch.ones(3, 8, device=on_torch(device)), torch.zeros(8, 3, device=on_torch(device))
    for _ in range(3):
        versions = x._version, y._version
        python_launches.clear()
        saxpy.launch(8, 2.0, x[1], y[:, 1])
        assert x._version == versions[0] and y._version > versions[1]
    assert not python_launches
    assert y.tolist() == [[0, 6, 0]] * 8


def test_autograd_notices_a_write(device, torch):
    for write in (lambda y: increment.launch(4, y), lambda y: pk.copy(y, np.ones(4, np.float32))):
        y = torch.ones(4, requires_grad=True, device=on_torch(device)).exp()
        write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_inference_tensors(device, torch):
    with torch.inference_mode():
        x = torch.zeros(4, device=on_torch(device))
    for _ in range(3):
        increment.launch(4, x)
    assert x.tolist() == [3] * 4


def test_cpu_tensors_are_staged(async_device, torch):
    x = torch.zeros(8)
    increment.launch(4, x[::2], queue=async_device.default_queue)
    assert x.tolist() == [1, 0] * 4 and x._version


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_do_not_hold_their_values(device, torch, python_launches):
    x = torch.ones(4, device=on_torch(device))
    emptied = x.clone()
    increment.launch(4, emptied)
    emptied.untyped_storage().resize_(0)
    refused = {
        "negated": x.cfloat().conj().imag,
        "conjugate": x.cfloat().conj(),
        "sparse": x.to_sparse(),
        "nested": torch.nested.nested_tensor([x, x]),
        "'meta' device": x.to("meta"),
        "no memory": emptied,
        "MaskedTensor": torch.masked.masked_tensor(x, x > 0),
    }
    for reason, tensor in refused.items():
        with pytest.raises(pk.Error, match=f"argument 'x' is .*{reason}"):
            increment.launch(4, tensor)
    with pytest.raises(pk.Error, match="no memory"):
        torch.vmap(lambda row: increment.launch(2, row))(x.reshape(2, 2))


def test_a_tensor_is_not_kept_and_may_change(device, torch, python_launches):
    x = torch.zeros(4, device=on_torch(device))
    for size in 4, 4, 4000:
        x.resize_(size).zero_()
        increment.launch(size, x)
        assert x.sum() == size
    kept = weakref.ref(x)
    del x
    assert kept() is None


def test_sharing_with_pytorch_both_ways(device, torch):
    x = pk.zeros((2, 4), np.float32, device=device)
    tensor = torch.from_dlpack(x.T)
    tensor += 1
    increment.launch(2, pk.asarray(tensor)[1])
    assert tensor.device == torch.device(on_torch(device))
    assert_array_equal(x.numpy(), [[1, 2, 1, 1]] * 2)


@pytest.mark.parametrize("own_queue", [False, True])
def test_pytorchs_current_stream(gpu, torch, own_queue):
    side, queue = torch.cuda.Stream(), gpu.queue() if own_queue else None
    for value in 1, 2, 3:
        x = torch.zeros(64, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            y = torch.zeros(64, device="cuda")
            torch.cuda._sleep(20_000_000)
            x += value
            slow_assign.launch(64, y, x, trips(gpu), queue=queue)
            doubled = y * 2
        del x
        reuse = [torch.full((64,), 9.0, device="cuda") for _ in range(4)]
        side.synchronize()
        assert doubled.tolist() == [2 * value] * 64


def test_a_slow_kernels_output_on_another_stream(gpu, torch):
    x, y = pk.full(64, 5.0, device=gpu), pk.zeros(64, device=gpu)
    slow_assign.launch(64, y, x, trips(gpu), queue=gpu.queue())
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(y).tolist() == [5] * 64


def test_launches_are_captured_in_pytorchs_graphs(gpu, torch):
    x, graph = torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    increment.launch(64, x)
    with torch.cuda.graph(graph):
        for _ in range(3):
            increment.launch(64, x)
    graph.replay()
    graph.replay()
    assert x.tolist() == [7] * 64


def test_cupy(gpu):
    cupy = pytest.importorskip("cupy")
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True):
        with stream:
            y = cupy.zeros(64)
            slow_assign.launch(64, y, cupy.arange(64.0)[::-1], trips(gpu))
            reuse = cupy.full(64, 9.0)
            assert y.tolist() == list(range(63, -1, -1))
            assert cupy.from_dlpack(pk.asarray(y)[1::2]).tolist() == list(range(62, -1, -2))
