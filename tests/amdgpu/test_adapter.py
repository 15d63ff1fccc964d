"""What sets the hip adapter apart from cuda's. tests/adapters/test_cuda_like.py runs over both."""

import os
import subprocess
import sys
import types

import numpy as np
import pytest
import toolkit
from adapters.images import SUBMIT
from adapters.stand_in import HipStandIn
from adapters.test_cuda_like import PLAN
from amdgpu.emulator import object_of

import polykern as pk
from polykern.adapters import BACKENDS, libraries
from polykern.adapters.hip import comgr, rocm
from polykern.adapters.interface import Image, Place
from polykern.compiler.plan import Target
from polykern.interop import dlpack
from polykern.spec import ImageFormat, MemoryKind, Word

SEARCH = """
import polykern as pk
from polykern.adapters.hip import rocm
assert pk.devices("cpu")
try:
    print(pk.device("hip"))
except pk.DeviceNotFoundError as error:
    print(error)
print(*rocm.loaded(rocm.RUNTIME))
"""


@pytest.fixture
def driver(monkeypatch):
    return HipStandIn().install(monkeypatch)


@pytest.fixture
def context(driver):
    return BACKENDS["hip"]().open(0)


def launch(context, size, local_size=None):
    program = context.load(Image(HipStandIn.format, HipStandIn.image, "k"))
    submitter = context.prepare(program, PLAN._replace(local_size=local_size))
    words = np.array([0, 0, 0, size, 1, 1, 0, 0, 0, 0, 0], np.int64)
    return SUBMIT(submitter.function)(submitter.state, 0, words.ctypes.data)


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has an AMD GPU")
def test_the_real_runtime_reports_no_device():
    # conda-forge's build needs its own libstdc++, as a Python from there has.
    environment = os.environ | {
        "ROCM_PATH": str(toolkit.rocm()),
        "LD_PRELOAD": f"{toolkit.rocm()}/lib/libstdc++.so.6",
    }
    done = subprocess.run([sys.executable, "-c", SEARCH], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "the HIP driver finds no device" in done.stdout
    assert str(toolkit.rocm().resolve()) in done.stdout


def test_pytorchs_rocm_comes_before_the_systems(monkeypatch, tmp_path):
    bundled, named = tmp_path / "torch/lib/libamd_comgr.so", tmp_path / "rocm/lib/libamd_comgr.so.2"
    beside = tmp_path / "loaded/libamd_comgr.so.3"
    for path in bundled, named, beside:
        path.parent.mkdir(parents=True)
        path.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setattr(rocm, "loaded", lambda name: [beside.with_name(name)] * (name == rocm.RUNTIME))
    expected = [*map(str, (beside, bundled, named)), "libamd_comgr.so.3", "libamd_comgr.so.2"]
    assert list(rocm.files(comgr.LIBRARY, [3, 2]))[:5] == expected


@pytest.mark.parametrize("absent", [set(), {"hipGetDevicePropertiesR0600"}], ids=["HIP 6", "HIP 5"])
def test_the_processor_is_read_from_either_layout(driver, absent):
    driver.absent, driver.architecture = absent, b"gfx90a:sramecc+:xnack-"
    info = BACKENDS["hip"]().devices()[0]
    assert (info.target, info.dlpack_type) == (Target("amdgpu", "gfx90a"), dlpack.ROCM)
    assert bool(driver.called("hipGetDeviceProperties")) == bool(absent)


@pytest.mark.parametrize(("local_size", "threads"), [(None, 256), ((1024,), 1024), ((3,), 3)])
def test_a_grid_is_split_below_2_to_the_32_threads(driver, context, local_size, threads):
    blocks = 2**32 // threads + 5
    assert launch(context, blocks * threads, local_size) == 0
    first = (2**32 - 1) // threads
    parts = [(part.words[Word.GROUP_ORIGIN], part.grid[0]) for part in driver.launches]
    assert parts == [(0, first), (first, blocks - first)]


def test_no_failure_is_left_for_another_library_to_find(driver, context):
    with pytest.raises(MemoryError):
        context.allocate(1 << 50, MemoryKind.DEVICE)
    assert not driver.last_error
    assert BACKENDS["hip"]().locate(64) is None and not driver.last_error
    driver.failures = {"hipModuleLaunchKernel": 701}
    assert "ERROR_701" in str(context.error(launch(context, 1))) and not driver.last_error


def test_host_memory_is_coherent_and_no_copy_blocks_in_the_driver(driver, context):
    memory, source = context.allocate(8, MemoryKind.HOST), np.zeros(1)
    assert driver.called("hipHostMalloc")[0][2] & driver.numbers.memhostalloc_coherent
    driver.calls.clear()
    context.copy(0, Place(memory, 0), Place(None, source.ctypes.data), 8)
    assert [name for name, *_ in driver.calls if name.startswith(("hipStream", "hipMem"))] == [
        "hipStreamQuery",
        "hipMemcpyAsync",
    ]


def test_failed_links_say_why(linker):
    text = "declare void @absent()\ndefine amdgpu_kernel void @k() {\ncall void @absent()\nret void\n}"
    image = object_of(text, "gfx942")
    with pytest.raises(pk.BinaryError, match=r"(?s)cannot link blur.*undefined symbol: absent"):
        linker.link(image, "gfx942", "blur")
    with pytest.raises(pk.DriverError, match="does not know gfx9999: update ROCm"):
        linker.link(image, "gfx9999", "blur")


def test_a_missing_or_unknown_comgr(monkeypatch, context, tmp_path):
    monkeypatch.setattr(comgr, "load", comgr.load.__wrapped__)
    monkeypatch.setattr(rocm, "files", lambda name, _: [str(tmp_path / name)])
    with pytest.raises(pk.DriverError, match="comgr is not installed"):
        context.load(Image(ImageFormat.AMDGPU_OBJECT, b"", "k"))
    library = libraries.Library("libc", ["libc.so.6"], {})
    library.functions["amd_comgr_get_version"] = lambda major, _: setattr(major._obj, "value", 4)
    with pytest.raises(pk.DriverError, match="version 4 of comgr"):
        comgr.Linker(library)


@pytest.mark.parametrize("has_interface", [False, True])
@pytest.mark.parametrize(("handle", "number"), [(0, 0), (2, -1), (1 << 40, 1 << 40)])
def test_cupys_stream_is_found_and_named_as_it_demands(monkeypatch, has_interface, handle, number):
    """On ROCm, CuPy refuses the numbers 1 and 2, although its interface calls the default stream 1."""
    ndarray = type(
        "ndarray", (), {"__cuda_array_interface__": {"stream": handle or 1}} if has_interface else {}
    )
    cuda = types.SimpleNamespace(get_current_stream=lambda index: types.SimpleNamespace(ptr=handle))
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=ndarray, cuda=cuda))
    assert dlpack.current_stream(ndarray(), dlpack.ROCM, 0) == handle
    assert dlpack.stream_number(dlpack.ROCM, handle) == number
