"""Native handles and `__cuda_array_interface__` with a real driver, CuPy, PyTorch and cuBLAS."""

import ctypes
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.kernels import increment, slow_assign, trips

import polykern as pk

pytestmark = pytest.mark.skipif(not pk.devices("cuda"), reason="needs a CUDA device")


@pytest.fixture
def gpu():
    yield (device := pk.device("cuda:0"))
    device.wait()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def slowly_filled(gpu, value, queue):
    x, source = (pk.full(64, v, np.int32, device=gpu) for v in (0, value))
    slow_assign.launch(64, x, source, trips(gpu), queue=queue)
    return x


def test_the_identity_is_pytorchs(gpu):
    assert gpu.info.uuid == str(pytest.importorskip("torch").cuda.get_device_properties(0).uuid)


def test_a_native_command_has_the_context_on_any_thread(gpu):
    def current(_=None):
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        return context.value

    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(lambda: (gpu.queue().native_command(current), current())).result()
    assert seen == (gpu.native, None)


def test_borrowed_handles(gpu, cupy):
    stream, theirs = cupy.cuda.Stream(non_blocking=True), cupy.zeros(64, np.int32)
    cupy.cuda.Device().synchronize()
    queue, other = pk.Queue.from_native(stream.ptr, gpu), gpu.queue()
    x = pk.Array.from_native(theirs.data.ptr, 64, np.int32, gpu, owner=theirs, queue=queue)
    slow_assign.launch(64, x, pk.full(64, 2, np.int32, device=gpu), trips(gpu), queue=queue)
    with stream:
        theirs *= 10
    event = stream.record()
    other.wait_for(pk.Event.from_native(event.ptr, gpu))
    increment.launch(64, x, queue=other)
    del stream
    assert x.numpy().tolist() == [21] * 64


def test_owned_memory_is_freed(gpu, cupy):
    address = cupy.cuda.runtime.malloc(1 << 24)
    pk.Array.from_native(address, 1 << 22, np.int32, gpu, own=True).fill(1)
    gpu.wait()
    assert gpu._adapter.locate(address) is None


def test_an_interface_comes_in(gpu, cupy):
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.zeros(128, np.int32)
        bare = SimpleNamespace(__cuda_array_interface__=theirs[::2].__cuda_array_interface__, owner=theirs)
        slow_assign.launch(64, bare, pk.full(64, 2, np.int32, device=gpu), trips(gpu), queue=gpu.queue())
        assert theirs.get().tolist() == [2, 0] * 64
    on_host = np.zeros(64)
    with pytest.raises(ValueError, match="not in the memory"):
        increment.launch(64, SimpleNamespace(__cuda_array_interface__=on_host.__array_interface__))


def test_an_interface_goes_out(gpu, cupy):
    torch = pytest.importorskip("torch")
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.asarray(slowly_filled(gpu, 3, gpu.queue())[::2]).get().tolist() == [3] * 32
    assert torch.as_tensor(slowly_filled(gpu, 4, gpu.queue()), device="cuda").tolist() == [4] * 64


def test_pytorch_follows_a_launch_behind_a_callback(gpu):
    torch = pytest.importorskip("torch")
    x = pk.zeros(64, np.int32, device=gpu)
    theirs, shared = torch.zeros(64, device="cuda"), torch.from_dlpack(x)
    for argument, tensor in (theirs, theirs), (x, shared):
        gpu.default_queue.call(time.sleep, 0.05)
        for _ in range(3000):
            increment.launch(64, argument)
        assert tensor.tolist() == [3000] * 64


def test_the_cublas_example(gpu, capsys):
    pytest.importorskip("nvidia")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/cublas.py"), run_name="__main__")
    assert "(2048, 512) outputs" in capsys.readouterr().out
