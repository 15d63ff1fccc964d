"""HIP programs without a GPU: the real hipRTC and comgr, and a stand-in driver that records launches."""

import ctypes
import functools
import struct

import numpy as np
import pytest
from adapters.stand_in import HipStandIn
from amdgpu.emulator import object_of
from programs.driver import Driver, cubin_at
from programs.sources import KERNELS, PAIR

import polykern as pk
from polykern.adapters.compilers import Source
from polykern.adapters.hip import comgr, hiprtc
from polykern.compiler.plan import Target
from polykern.runtime.programs import amdgpu, elf

SAXPY = [np.float32, pk.pointer(np.float32, read_only=True), pk.pointer(np.float32)]
SMALL = "define amdgpu_kernel void @on_{0}(i32 %n) {1} {{\nret void\n}}\n!0 = !{{i32 8, i32 4, i32 1}}"


class HipDriver(HipStandIn, Driver):
    def __init__(self):
        super().__init__()
        self.version = 60_342_134

    def _hipModuleLoadDataEx(self, result, image, count, options, values):
        self._make("module", result)
        if ctypes.string_at(image, 4) == elf.MAGIC:
            module, file = ctypes.c_uint64.from_address(result).value, cubin_at(image)
            for name, slots in amdgpu.read(file.data, self.target).kernels.items():
                self.functions[next(self._handles)] = module, name, [slot.nbytes for slot in slots]
            self.variables |= {(module, v.name): ctypes.create_string_buffer(v.size) for v in file.symbols}
            self.allowed |= dict.fromkeys(self.functions, 64 << 10)


@pytest.fixture
def driver(monkeypatch, linker):
    return HipDriver().install(monkeypatch)


@pytest.fixture
def program(stand_in_gpu):
    return pk.Program.from_source(KERNELS, stand_in_gpu, "hip", names=["maths::scale<double>"])


@functools.cache
def code_object(processor, attributes=""):
    relocatable = object_of(SMALL.format(processor, attributes), processor)
    return comgr.load().link(relocatable, processor, "")


def bundle(*processors):
    members = {"host-x86_64-unknown-linux-gnu-": b""}
    members |= {f"hipv4-amdgcn-amd-amdhsa--{name}": code_object(name) for name in processors}
    header, content = amdgpu.BUNDLE_MAGIC + struct.pack("<Q", len(members)), b""
    for name, member in members.items():
        header += struct.pack("<QQQ", 4096 + len(content), len(member), len(name)) + name.encode()
        content += member
    return header.ljust(4096, b"\0") + content


def test_source_builds_and_launches(driver, program):
    assert program.kernel_names == [
        "by_value", "ids", "maths::scale<double>", "nothing", "put(float*)", "put(int*)", "reverse", "saxpy",
        "tally",
    ]  # fmt: skip
    x, y = (pk.empty(1024, np.float32, device=program.device) for _ in range(2))
    program.kernel("saxpy", SAXPY).launch(1024, 0.5, x, y)
    parameters = [struct.pack("f", 0.5), struct.pack("Q", x.native), struct.pack("Q", y.native)]
    assert driver.launches.pop() == ("saxpy", (4, 1, 1), (256, 1, 1), 0, 0, parameters, False)
    program.kernel("nothing", cooperative=True).launch(1)
    assert driver.launches.pop().cooperative
    program.kernel("reverse", [pk.pointer(np.int32), pk.LocalMemory, np.int32]).launch(32, None, 60_000, 1)
    assert driver.launches.pop().local_bytes == 60_000
    by_value = program.kernel("by_value", [np.int8, pk.aligned("V128", 64), PAIR, pk.pointer(np.float64)])
    by_value.launch(1, 1, bytes(range(128)), (1.5, 2.5), None)
    assert driver.launches.pop().parameters[1] == bytes(range(128))
    assert program.variable("counts", np.int32).shape == (3,)


def test_signatures_and_limits(driver, program):
    scale = program.kernel("maths::scale<double>")
    assert repr(scale.signature) == "(float64, pk.pointer(float64, read_only=True), pk.pointer(float64))"
    with pytest.raises(TypeError, match=r"needs a signature.*take 4, 8, 8 bytes"):
        program.kernel("saxpy")
    program.kernel("nothing").launch(2**32 - 256)
    with pytest.raises(pk.ArgumentValueError, match="4294967295 work-items along each dimension"):
        program.kernel("nothing").launch(2**32)
    assert len(driver.launches) == 1


@pytest.mark.parametrize("option", ["-I", "-isystem"])
def test_builds_are_cached_by_their_headers(stand_in_gpu, tmp_path, option):
    def build():
        text = '#include <name.h>\nextern "C" __global__ void NAME() { int unused; }'
        return pk.Program.from_source(text, stand_in_gpu, options=[f"{option}{tmp_path}", "-Wall"])

    for name in "first", "second":
        (tmp_path / "name.h").write_text(f"#define NAME {name}")
        assert build().kernel_names == [name]
    with pk.forbid_compiling():
        assert build().log.startswith("program.hip:2:")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("__global__ void k() {\n oops; }", [], r"did not build.*\nprogram\.hip:2:2: error.*'oops'"),
        ("", ["--nonsense"], "unknown argument: '--nonsense'"),
        ("", ["--offload-arch=gfx9999"], "does not know the architecture 'gfx9999'"),
        ("", ["--offload-arch=gfx942:oops+"], "does not know the architecture"),
        ("", ["-fgpu-rdc"], "gave no code object"),
    ],
)
def test_failed_builds(stand_in_gpu, text, options, message):
    with pytest.raises(pk.BuildError, match=message):
        pk.Program.from_source(text, stand_in_gpu, options=options)


def test_an_empty_source_and_a_required_shape(stand_in_gpu):
    assert pk.Program.from_source("", stand_in_gpu).kernel_names == []
    data = code_object("gfx942", '"amdgpu-flat-work-group-size"="32,32" !reqd_work_group_size !0')
    with pytest.raises(ValueError, match=r"\(8, 4"):
        pk.Program.from_binary(data, stand_in_gpu).kernel("on_gfx942", [np.int32]).launch(
            (8, 8), 1, local_size=(4, 8)
        )


def test_comgr_reads_the_tests_bundles_as_polykern_does(linker):
    class Found(ctypes.Structure):
        _fields_ = (("isa", ctypes.c_char_p), ("size", ctypes.c_size_t), ("offset", ctypes.c_uint64))

    data, found = bundle("gfx90a", "gfx942"), Found(b"amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-")
    library, handle = ctypes.CDLL(str(*hiprtc.rocm.loaded(comgr.LIBRARY))), comgr.Handle()
    assert not library.amd_comgr_create_data(0x10, ctypes.byref(handle))  # a fat binary
    assert not library.amd_comgr_set_data(handle, ctypes.c_size_t(len(data)), data)
    assert not library.amd_comgr_lookup_code_object(handle, ctypes.byref(found), ctypes.c_size_t(1))
    assert data[found.offset : found.offset + found.size] == list(amdgpu._members(data))[1]


def test_each_format_loads_and_no_bad_one_reaches_the_driver(driver, stand_in_gpu):
    stripped = (
        hiprtc.load(6).build(Source('extern "C" __global__ void on_gfx942() {}', (), (), driver.target)).data
    )
    table = next(s for s in elf.File(stripped).sections if s.type == elf.SYMBOLS)
    stripped = stripped.replace(struct.pack("<II", *table[:2]) + bytes(16), bytes(24))
    assert elf.SYMBOLS not in [section.type for section in elf.File(stripped).sections]
    for data in code_object("gfx942"), stripped, bundle("gfx90a", "gfx942"):
        assert pk.Program.from_binary(data, stand_in_gpu).kernel_names == ["on_gfx942"]
        driver.calls.clear()
        for length in *range(0, len(data), 29), len(data) - 1:
            with pytest.raises(pk.BinaryError):
                pk.Program.from_binary(data[:length], stand_in_gpu)
        assert not driver.calls
    for data, message in [
        (code_object("gfx90a"), "has code for gfx90a, and the device is gfx942"),
        (bundle("gfx90a", "gfx1100"), "has code for gfx90a and gfx1100, and"),
        (object_of(SMALL.format("gfx942", ""), "gfx942"), "has not been linked"),
        (bundle(), "has code for no AMD GPU"),
        (b"CCOB" + bytes(99), "--no-offload-compress"),
        (code_object("gfx942").replace(b".value_kind", b".other_kind"), "metadata cannot be read"),
        (code_object("gfx942").replace(b"AMDGPU\0", b"OTHERS\0"), "no metadata"),
    ]:
        with pytest.raises(pk.BinaryError, match=message):
            pk.Program.from_binary(data, stand_in_gpu)
    assert not driver.calls
    with pytest.raises(pk.BinaryError, match="has code for gfx942, and the device is"):
        pk.Program.from_binary(code_object("gfx942"), "cpu")


def test_damaged_metadata_gives_only_binary_errors(linker):
    data, device = code_object("gfx942"), Target("amdgpu", "gfx942")
    start, refused = data.index(b"AMDGPU\0") - 12, 0
    for place in range(start, start + 700):
        for byte in 0x00, 0x91, 0xC1, 0xCB, 0xDF:
            try:
                amdgpu.read(data[:place] + bytes([byte]) + data[place + 1 :], device)
            except pk.BinaryError:
                refused += 1
    assert refused > 500
