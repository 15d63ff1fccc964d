"""CUDA programs without a GPU: the real NVRTC and ptxas, and a stand-in driver that records launches."""

import math
import struct
import subprocess
import threading

import numpy as np
import pytest
import toolkit
from programs.driver import OWN_LOCAL_BYTES
from programs.sources import KERNELS, PAIR, fatbin, ptx

import polykern as pk
from polykern.adapters import nvrtc
from polykern.adapters.compilers import Source
from polykern.compiler.plan import Target

pytestmark = pytest.mark.usefixtures("compiler")

SAXPY = [np.float32, pk.pointer(np.float32, read_only=True), pk.pointer(np.float32)]


@pytest.fixture
def program(stand_in_gpu):
    return pk.Program.from_source(KERNELS, stand_in_gpu, "cuda", names=["maths::scale<double>"])


@pytest.fixture
def builds(monkeypatch):
    calls, real = [], nvrtc.Nvrtc.build
    monkeypatch.setattr(nvrtc.Nvrtc, "build", lambda self, source: calls.append(source) or real(self, source))
    return calls


def assembled(folder, architecture):
    (folder / "k.ptx").write_bytes(
        ptx("compute_80").rstrip(b"\0").replace(b".version 9.", b".version 8.0 //")
    )
    subprocess.run(
        [toolkit.ptxas(), f"-arch={architecture}", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True
    )
    return (folder / "k.cubin").read_bytes()


def test_one_module_serves_every_kernel_natively(driver, program, python_launches):
    assert program.kernel_names == [
        "by_value", "ids", "maths::scale<double>", "nothing", "put(float*)", "put(int*)", "reverse", "saxpy",
        "tally",
    ]  # fmt: skip
    x, y = (pk.empty(1024, np.float32, device=program.device) for _ in range(2))
    saxpy = program.kernel("saxpy", SAXPY)
    for a in 0.5, 1.5, 2.5:
        saxpy.launch(1024, a, x, y)
        parameters = [struct.pack("f", a), struct.pack("Q", x.native), struct.pack("Q", y.native)]
        assert driver.launches.pop() == ("saxpy", (4, 1, 1), (256, 1, 1), 0, 0, parameters, False)
    assert python_launches == ["saxpy"]
    program.kernel("nothing", cooperative=True).launch(1)
    assert driver.launches.pop().cooperative
    assert len(driver.called("cuModuleLoadDataEx")) == 1


def test_cpp_names_tell_signatures(program):
    scale = program.kernel("maths::scale< double >")
    assert repr(scale.signature) == "(float64, pk.pointer(float64, read_only=True), pk.pointer(float64))"
    assert program.kernel("put(int *)").signature == program.kernel("_Z3putPi").signature
    for name, signature, error, message in [
        ("put", None, LookupError, r"overloaded: name one of put\(float\*\); put\(int\*\)"),
        ("maths::scale<int>", None, LookupError, r"it has by_value, ids.*names=\['maths::scale<int>'\]"),
        ("saxpy", None, TypeError, "needs a signature.*take 4, 8, 8 bytes"),
        ("saxpy", SAXPY[:2], TypeError, "has 2 parameters, and kernel saxpy has 3"),
        ("saxpy", [np.float64, *SAXPY[1:]], TypeError, "takes 4 bytes, not 8"),
        ("put(int*)", [pk.pointer(np.float32)], TypeError, r"is int\*"),
    ]:
        with pytest.raises(error, match=message):
            program.kernel(name, signature)


@pytest.mark.parametrize(
    ("size", "local_size", "block"),
    [
        ((1000,), None, (250, 1, 1)),
        ((99_991,), None, (1, 1, 1)),
        ((32 * 7 * 11,), None, (224, 1, 1)),
        ((6, 10, 7), None, (6, 10, 1)),
        ((256, 200_000), None, (64, 4, 1)),
        ((1, 1, 1024), None, (1, 1, 64)),
        ((2048, 2, 3), (512, 2, 1), (512, 2, 1)),
    ],
)
def test_blocks_divide_the_launch_and_x_is_first(driver, program, size, local_size, block):
    nothing = program.kernel("nothing")
    for _ in range(3):
        nothing.launch(tuple(local_size or [3] * len(size)), local_size=local_size)
        nothing.launch(size, local_size=local_size)
        launched = driver.launches.pop()
        assert launched.block == block
        assert tuple(map(math.prod, zip(launched.grid, block, strict=True))) == (*size, 1, 1)[:3]


def test_limits_are_named(driver, program):
    nothing = program.kernel("nothing")
    for size, local_size, message in [
        ((1, 70_000), (1, 1), "too many groups.*65535"),
        ((1, 99_991), None, "too many groups"),
        ((1, 1, 128), (1, 1, 128), r"exceeds \(1024, 1024, 64\)"),
        (10, 3, "does not divide"),
    ] * 2:
        with pytest.raises(pk.ArgumentValueError, match=message):
            nothing.launch(size, local_size=local_size)
    assert not driver.launches


def test_local_memory_structures_and_variables(driver, program):
    reverse = program.kernel("reverse", [pk.pointer(np.int32), pk.LocalMemory, np.int32])
    most = program.device.info.local_memory_bytes - OWN_LOCAL_BYTES
    for nbytes in 0, 100_000, most:
        reverse.launch(32, None, nbytes, -7)
        launched = driver.launches.pop()
        assert (launched.local_bytes, launched.parameters) == (nbytes, [bytes(8), struct.pack("i", -7)])
    for nbytes in -1, most + 1, 1 << 32:
        with pytest.raises(pk.ArgumentValueError, match="limit"):
            reverse.launch(32, None, nbytes, 0)
    by_value = program.kernel("by_value", [np.int8, pk.aligned("V128", 64), PAIR, pk.pointer(np.float64)])
    by_value.launch(1, 1, bytes(range(128)), (1.5, 2.5), None)
    _, opaque, pair, _ = driver.launches.pop().parameters
    assert (opaque, struct.unpack("fd", pair)) == (bytes(range(128)), (1.5, 2.5))
    assert program.variable("counts", np.int32).shape == (3,)
    with pytest.raises(pk.NameNotFoundError, match="no variable 'other'"):
        program.variable("other", np.int32)


def test_a_variable_in_a_namespace(stand_in_gpu):
    text = "namespace solver { __device__ float table[6]; }"
    program = pk.Program.from_source(text, stand_in_gpu, names=["&solver::table"])
    assert program.variable("&solver::table", np.float32, (2, 3)).shape == (2, 3)


def test_ptx_tells_floats_and_alignments(stand_in_gpu):
    program = pk.Program.from_binary(ptx("compute_80"), stand_in_gpu)
    with pytest.raises(pk.ArgumentTypeError, match="is a float"):
        program.kernel("saxpy", [np.int32, *SAXPY[1:]])
    with pytest.raises(pk.ArgumentTypeError, match="is aligned to 64"):
        program.kernel("by_value", [np.int8, pk.aligned("V128", 16), PAIR, np.uint64])


def test_each_format_loads_and_no_truncated_one_reaches_the_driver(driver, stand_in_gpu, tmp_path):
    cubin, text = assembled(tmp_path, "sm_90"), ptx("compute_80")
    for data in cubin, fatbin(cubin), text:
        assert "saxpy" in pk.Program.from_binary(data, stand_in_gpu).kernel_names
        driver.calls.clear()
        cuts = (
            range(data.rindex(b".entry") + 6, data.rindex(b"}")) if data is text else range(0, len(data), 61)
        )
        for length in cuts:
            with pytest.raises(pk.BinaryError):
                pk.Program.from_binary(data[:length], stand_in_gpu)
        assert not driver.calls
    with pytest.raises(pk.BinaryError, match="damaged"):
        pk.Program.from_binary(fatbin(cubin[:-100]), stand_in_gpu)
    with pytest.raises(pk.BinaryError, match="ERROR_209"):
        pk.Program.from_binary(assembled(tmp_path, "sm_80"), stand_in_gpu)
    with pytest.raises(pk.BinaryError, match="native_cpu cannot load a CUBIN"):
        pk.Program.from_binary(cubin, "cpu")


def test_builds_are_shared_and_cached(stand_in_gpu, builds, tmp_path):
    (header := tmp_path / "inner.h").write_text("#define NAME first")
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    text = '#include <outer.h>\nextern "C" __global__ void NAME() { int unused; }'
    programs, start = [], threading.Barrier(4)

    def build(*options):
        return pk.Program.from_source(text, stand_in_gpu, options=[f"-I{tmp_path}", *options])

    threads = [threading.Thread(target=lambda: (start.wait(), programs.append(build()))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with pk.forbid_compiling():
        programs.append(build())
        with pytest.raises(pk.CompileError, match="forbids"):
            build("-DNEW")
    assert [(p.kernel_names, '"unused"' in p.log) for p in programs] == [(["first"], True)] * 5
    assert len(builds) == 1
    header.write_text("#define NAME second")
    assert build().kernel_names == build("-arch=compute_80").kernel_names == ["second"]
    assert len(builds) == 3


def test_failed_builds(stand_in_gpu):
    with pytest.raises(pk.BuildError, match=r'(?s)did not build.*\(2\).*"oops" is undefined') as caught:
        pk.Program.from_source("__global__ void k() {\n oops; }", stand_in_gpu)
    assert "oops" in caught.value.log
    with pytest.raises(pk.BuildError, match=r"(?s)polykern\[cuda13\].*absent\.h"):
        pk.Program.from_source("#include <absent.h>", stand_in_gpu)
    with pytest.raises(pk.BuildError, match="--nonsense"):
        pk.Program.from_source("", stand_in_gpu, options=["--nonsense"])
    with pytest.raises(pk.ArgumentValueError, match="builds 'cuda', so not 'opencl'"):
        pk.Program.from_source("", stand_in_gpu, "opencl")
    with pytest.raises(pk.ArgumentTypeError, match="list of strings"):
        pk.Program.from_source("", stand_in_gpu, options="-O3")
    assert pk.Program.from_source("", stand_in_gpu).kernel_names == []


def test_nvidias_headers_are_found_and_a_newer_gpu_gets_ptx(compiler):
    text = "#include <cuda_fp16.h>\n#include <cooperative_groups.h>\n__global__ void k(__half*) {}"
    assert b".entry" in compiler.build(Source(text, (), (), Target("ptx", "sm_990"))).data


def test_a_missing_nvrtc_says_what_to_install(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(nvrtc, "load", nvrtc.load.__wrapped__)
    monkeypatch.setattr(nvrtc, "_roots", list)
    with pytest.raises(pk.DriverError, match=r"pip install 'polykern\[cuda13\]'"):
        pk.Program.from_source("", stand_in_gpu)
