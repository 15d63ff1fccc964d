"""Graphs on a real NVIDIA GPU: with cuBLAS, with PyTorch's own graphs, and over other libraries' arrays."""

import ctypes
import gc
import runpy
import signal
from pathlib import Path

import numpy as np
import pytest

import polykern as pk

LENGTH = 1000


@pk.kernel
def saxpy(a, x, y):
    i = pk.global_id(0)
    y[i] += a * x[i]


@pk.kernel
def mirror(target, source):
    i = pk.global_id(0)
    target[i] = source[len(source) - 1 - i]


@pytest.fixture
def gpu():
    return (pk.devices("cuda") or pytest.skip("there is no CUDA device"))[0]


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    return torch if torch.cuda.is_available() else pytest.skip("this PyTorch has no CUDA")


def step(x, y, z, queue=None):
    """`z` becomes `y`, which grows by `2 * x`, through two kernels that do not fuse."""
    saxpy.launch(LENGTH, 2, x, y, queue=queue)
    mirror.launch(LENGTH, z, y, queue=queue)


def arrays(gpu):
    return [pk.full(LENGTH, value, np.float32, device=gpu) for value in (1, 0, 0)]


def current_queue(torch, gpu):
    return pk.Queue.from_native(torch.cuda.current_stream().cuda_stream, gpu)


def test_cublas_replays_between_kernels(gpu):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/cublas.py"))
    random = np.random.default_rng(0)
    blas, queue = example["Blas"](), gpu.queue()
    for rows, inner in (256, 128), (4, 1 << 16):  # The second takes a workspace.
        a, b = (random.normal(size=shape).astype(np.float32) for shape in ((rows, inner), (inner, 8)))
        x, w, bias = (pk.asarray(array, device=gpu) for array in (a, b, np.ones(8, np.float32)))
        with queue.capture() as graph:
            example["standardize"].launch(x.shape, x, 0.0, 2.0)
            y = blas.multiply(queue, x, w)
            example["add_bias_and_clip"].launch(y.shape, y, bias)
        for replays in 1, 2:
            graph.replay()
            expected = np.maximum(a.astype(np.float64) / 2**replays @ b + 1, 0)
            np.testing.assert_allclose(y.numpy(), expected, atol=1e-2)
    blas.close(queue)


def test_a_native_command_that_allocates_in_stream_order(gpu):
    driver, (x, y, z), queue = ctypes.CDLL("libcuda.so.1"), arrays(gpu), gpu.queue()

    def through_scratch(handle):
        stream, scratch, nbytes = ctypes.c_void_p(handle), ctypes.c_void_p(), ctypes.c_size_t(x.nbytes)
        assert not driver.cuMemAllocAsync(ctypes.byref(scratch), nbytes, stream)
        assert not driver.cuMemcpyAsync(scratch, ctypes.c_void_p(z.native), nbytes, stream)
        assert not driver.cuMemcpyAsync(ctypes.c_void_p(x.native), scratch, nbytes, stream)
        assert not driver.cuMemFreeAsync(scratch, stream)

    with queue.capture() as graph:
        step(x, y, z)
        queue.native_command(through_scratch, reads=[z], writes=[x])
    graph.replay(2)
    assert (x.numpy() == 6).all()


def test_a_native_command_that_waits_is_refused(gpu):
    driver, (x, y, z), queue = ctypes.CDLL("libcuda.so.1"), arrays(gpu), gpu.queue()
    with queue.capture() as graph:
        with pytest.raises(pk.CaptureError, match="native command cannot be part of a graph"):
            queue.native_command(lambda handle: driver.cuStreamSynchronize(ctypes.c_void_p(handle)))
        with pytest.raises(ZeroDivisionError):
            queue.native_command(lambda handle: 1 / 0)
        queue.native_command(lambda handle: None)
        step(x, y, z)
    graph.replay(2)
    assert (z.numpy() == 4).all()


def test_updates_do_not_reach_queued_replays(gpu):
    x, y, z = arrays(gpu)
    with gpu.queue().capture() as graph:
        for _ in range(20):
            step(x, y, z)
    for a in range(300):
        graph.update(a=a)
        graph.replay()
    assert (z.numpy() == 20 * sum(range(300))).all()


@pytest.mark.parametrize("length", [1, 1000, 1 << 16, 1 << 17, 1 << 22])
def test_a_kernel_that_starts_early_sees_all_earlier_stores(gpu, length):
    @pk.kernel
    def mix(target, source, other):
        i = pk.global_id(0)
        target[i] = source[len(source) - 1 - i] * 3 + other[(i + len(other) // 3) % len(other)] + 1

    host = [np.arange(length, dtype=np.uint32) * n for n in (1, 2, 3)]
    own, repeats = [pk.asarray(array, device=gpu) for array in host], min((1 << 23) // length, 300)
    with gpu.queue().capture() as graph:
        for n in range(9):
            mix.launch(length, own[n % 3], own[n % 3 - 1], own[n % 3 - 2])
    graph.replay(repeats)
    for n in range(9 * repeats):
        host[n % 3] = host[n % 3 - 1][::-1] * 3 + np.roll(host[n % 3 - 2], -(length // 3)) + 1
    np.testing.assert_array_equal(own[2].numpy(), host[2])


def test_ctrl_c_ends_endless_replays(gpu):
    x, y, z = arrays(gpu)
    with gpu.queue().capture() as graph:
        step(x, y, z)
    graph.finalize()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        graph.replay(2**60)
    signal.signal(signal.SIGALRM, previous)
    assert z.numpy()[0] > 0 and (z.numpy() == y.numpy()).all()


def test_foreign_kernels_take_updates(gpu):
    source = (
        'extern "C" __global__ void add(short a, float* y) { y[blockIdx.x * blockDim.x + threadIdx.x] += a; }'
    )
    program, (_, y, z) = pk.Program.from_source(source, gpu), arrays(gpu)
    plain, together = (
        program.kernel("add", [np.int16, pk.pointer(np.float32)], cooperative=c) for c in (False, True)
    )
    with gpu.queue().capture() as graph:
        plain.launch(LENGTH, 1, y)
        together.launch(LENGTH, 10, y, local_size=100)
    graph.replay()
    graph[0].update({0: 2})
    graph[1].update({0: 20})
    graph.replay()
    graph.replace(y, z)
    graph.replay(2)
    assert (y.numpy() == 33).all() and (z.numpy() == 44).all()


def test_launches_in_a_pytorch_graph(gpu, torch):
    @pk.kernel
    def first_met_in_the_capture(x):
        x[pk.global_id(0)] += 100

    x, y, z = (torch.full([LENGTH], value, device="cuda") for value in (1.0, 0.0, 0.0))
    own = pk.full(LENGTH, 3, np.float32, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(3):
            step(x * 2, y, z)
        first_met_in_the_capture.launch(LENGTH, z)
        mirror.launch(LENGTH, scratch := pk.empty(LENGTH << 10, np.float32, device=gpu)[:LENGTH], z)
        saxpy.launch(LENGTH, 1, own, z)
        saxpy.launch(LENGTH, 1, scratch, z)
        gc.collect()
    assert not z.any()
    graph.replay()
    graph.replay()
    assert (z == 2 * (24 + 100) + 3).all()
    assert (scratch.numpy() == 124).all()


@pytest.mark.parametrize("kind", ["tensors", "arrays"])
def test_a_replay_in_a_pytorch_graph(gpu, torch, kind):
    x, y, z = arrays(gpu)
    if kind == "tensors":
        x, y, z = (torch.as_tensor(array.numpy(), device="cuda") for array in (x, y, z))
    with gpu.default_queue.capture() as inner:
        step(x, y, z)
        step(x, y, z)
    inner.replay()
    with torch.cuda.graph(outer := torch.cuda.CUDAGraph()):
        inner.replay(queue=current_queue(torch, gpu))
        inner.update(a=10)
        inner.replay(100, queue=current_queue(torch, gpu))
    outer.replay()
    outer.replay()
    inner.replay()
    torch.cuda.synchronize()
    assert (torch.from_dlpack(z) == 4 + 2 * 2004 + 20).all()


def test_pytorch_captures_work_on_our_own_arrays_given_its_stream(gpu, torch):
    x, y, z = (pk.zeros(LENGTH, np.float32, device=gpu) for _ in range(3))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.fill(1, queue=(queue := current_queue(torch, gpu)))
        saxpy.launch(LENGTH, 2, x, y, queue=queue)
        pk.copy(z, y, queue=queue)
    assert not z.numpy().any()
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    assert (z.numpy() == 4).all()


def test_work_that_a_pytorch_graph_would_miss_is_refused(gpu, torch):
    x, y, z = (pk.full(LENGTH, value, np.float32, device=gpu) for value in (1, 0, 0))
    tensor = torch.zeros(LENGTH, device="cuda")
    for _ in range(3):
        saxpy.launch(LENGTH, 2, x, y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for work in lambda: saxpy.launch(LENGTH, 2, x, y), lambda: pk.copy(z, y), lambda: z.fill(1):
            with pytest.raises(pk.CaptureError, match="missing from it"):
                work()
        saxpy.launch(LENGTH, 1, y, tensor)
    graph.replay()
    assert (tensor == 6).all() and not z.numpy().any()


def test_what_a_pytorch_graph_cannot_hold_is_refused(gpu, torch):
    x, y, z = (torch.full([LENGTH], value, device="cuda") for value in (1.0, 0.0, 0.0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(pk.CaptureError, match="being captured"):
            saxpy.launch(LENGTH, 1, np.ones(LENGTH, np.float32), y)
        step(x, y, z)
    torch.cuda.synchronize()
    assert not z.any()
    graph.replay()
    assert (z == 2).all()


def test_a_replay_on_another_queue_than_pytorch_captures_is_refused(gpu, torch):
    x, y, z = (torch.full([LENGTH], value, device="cuda") for value in (1.0, 0.0, 0.0))
    with gpu.default_queue.capture() as graph:
        step(x, y, z)
    with torch.cuda.stream(torch.cuda.Stream()):
        driver, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert not driver.cuStreamBeginCapture_v2(stream, 0)
        with pytest.raises(pk.CaptureError, match="give it the capturing stream"):
            graph.replay()
        driver.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
    graph.replay()
    assert (z == 2).all()


def test_a_graph_follows_pytorchs_current_stream(gpu, torch):
    x, y, z = (torch.zeros(LENGTH, device="cuda") for _ in range(3))
    with gpu.default_queue.capture() as graph:
        step(x, y, z)
    for number, stream in enumerate([torch.cuda.current_stream()] * 3 + [torch.cuda.Stream()], 1):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            x.fill_(number)
            version = z._version
            graph.replay()
            assert (z == number * (number + 1)).all() and z._version > version
    z.resize_(LENGTH << 10)
    with pytest.raises(ValueError, match="other memory"):
        graph.replay()


def test_a_graph_follows_cupys_current_stream(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y, z = (cupy.zeros(LENGTH, np.float32) for _ in range(3))
        with gpu.queue().capture() as graph:
            step(x, y, z)
        stream.synchronize()
    large = cupy.ones(1 << 27, np.float32)
    for number in 1, 2, 3:
        cupy.cuda.runtime.deviceSynchronize()
        with (stream := cupy.cuda.Stream(non_blocking=True)):
            x[:] = large.max() * number
            graph.replay()
            assert (z == number * (number + 1)).all()
