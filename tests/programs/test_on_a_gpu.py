"""CUDA programs on a real GPU."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from programs.sources import KERNELS, PAIR, ptx

import polykern as pk

pytestmark = pytest.mark.skipif(not pk.devices("cuda"), reason="needs an NVIDIA GPU")

SAXPY = [np.float32, pk.pointer(np.float32, read_only=True), pk.pointer(np.float32)]


@pytest.fixture(scope="module", params=["source", "ptx", "fatbin"])
def program(request, tmp_path_factory):
    gpu = pk.device("cuda")
    if request.param == "source":
        return pk.Program.from_source(KERNELS, gpu)
    if request.param == "ptx":
        return pk.Program.from_binary(ptx("compute_75"), gpu)
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("fatbin")
    (folder / "k.cu").write_text(KERNELS)
    options = ["-fatbin", f"-arch={gpu.info.target.processor}", "-Xfatbin=-compress-all"]
    subprocess.run(["nvcc", *options, "k.cu"], cwd=folder, check=True)
    return pk.Program.from_binary(folder / "k.fatbin", gpu)


def test_staged_and_device_arrays(program):
    saxpy, x, y = program.kernel("saxpy", SAXPY), np.arange(1009, dtype=np.float32), np.ones(1010, np.float32)
    saxpy.launch(x.size, 2, x, y)
    there = [pk.asarray(array, device=program.device) for array in (x, y)]
    for queue in None, None, None, program.device.queue():
        saxpy.launch(x.size, 1.0, *there, queue=queue)
    np.testing.assert_array_equal(there[1].numpy(), [*(6 * x + 1), 1])
    program.kernel("put(float*)").launch(1, y)
    assert y[0] == 2
    with pytest.raises(pk.ArgumentTypeError, match="takes 4 bytes"):
        program.kernel("saxpy", [np.float64, *SAXPY[1:]])


@pytest.mark.parametrize("local_size", [None, (5, 3, 1)])
def test_x_is_dimension_0(program, local_size):
    out = np.zeros((7, 9, 40), np.int32)
    ids = program.kernel("ids", [pk.pointer(np.int32), np.int32, np.int32])
    ids.launch((40, 9, 7), out, 40, 9, local_size=local_size)
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out, 1 + x + 100 * y + 10000 * z)


def test_structures_local_memory_and_variables(program):
    out, x = np.zeros(5), np.arange(15_000, dtype=np.int32)
    by_value = program.kernel("by_value", [np.int8, pk.aligned("V128", 64), PAIR, pk.pointer(np.float64)])
    by_value.launch(1, -3, bytes(range(1, 129)), (1.5, 2.5), out)
    assert out.tolist() == [-3, 1, 128, 1.5, 2.5]
    reverse = program.kernel("reverse", [pk.pointer(np.int32), np.int32, pk.LocalMemory])
    reverse.launch(256, x, x.size, x.nbytes, local_size=256)
    np.testing.assert_array_equal(x, np.arange(15_000)[::-1])
    program.variable("step", np.int32).fill(3)
    program.kernel("tally").launch(1 << 20, queue=program.device.queue())
    assert program.variable("counts", np.int32).numpy().tolist() == [1, 2 + (3 << 20), 3]


def test_tensors_on_their_stream(program):
    torch = pytest.importorskip("torch")
    saxpy = program.kernel("saxpy", SAXPY)
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.ones(1024, 1024, device="cuda"), torch.zeros(1024, 1024, device="cuda")
        for _ in range(5):
            saxpy.launch(x.numel(), 1.0, x, y)
        with pytest.raises(pk.ArgumentValueError, match="contiguous"):
            saxpy.launch(x.numel(), 1.0, x.T, y)
        assert (y == 5).all()


def test_a_cooperative_launch_has_a_barrier_across_groups():
    text = """
    #include <cooperative_groups.h>
    template <class T> __global__ void flip(T* x) {
        auto grid = cooperative_groups::this_grid();
        T mine = x[grid.thread_rank()];
        grid.sync();
        x[grid.size() - 1 - grid.thread_rank()] = mine;
    }"""
    flip = pk.Program.from_source(text, "cuda", names=["flip<int>"]).kernel("flip<int>", cooperative=True)
    x = np.arange(4096, dtype=np.int32)
    with pytest.raises(pk.DriverError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        flip.launch(1 << 26, x, local_size=256)
    flip.launch(x.size, x, local_size=256)
    np.testing.assert_array_equal(x, np.arange(4096)[::-1])


def test_refused_binaries_leave_the_device_usable():
    other = "sm_80" if pk.device("cuda").info.target.processor == "sm_75" else "sm_75"
    with pytest.raises(pk.BinaryError, match="NO_BINARY_FOR_GPU"):
        pk.Program.from_source(KERNELS, "cuda", options=[f"-arch={other}"])
    with pytest.raises(pk.BinaryError, match=r"(?s)INVALID_PTX.*line \d+"):
        pk.Program.from_binary(ptx("compute_75").replace(b"ret;", b"nonsense;"), "cuda")
    assert pk.full(3, 7, device="cuda").numpy().tolist() == [7] * 3


def test_the_tensor_map_example():
    pytest.importorskip("cuda.bindings")
    if int(pk.device("cuda").info.target.processor.removeprefix("sm_")) < 90:
        pytest.skip("needs Hopper or later")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tensor_map.py"), run_name="__main__")
