"""The micro-kernels of processors other than this one, with LLVM splitting or joining their vectors."""

import ctypes
import platform
import struct
import sys

import numpy as np
import pytest
from bundles.conftest import cold  # noqa: F401

import polykern as pk
from polykern.compiler import build
from polykern.compiler.targets import cpu, cpu_tiles
from polykern.compiler.targets.cpu_product import amx, registers
from polykern.native.builder import F32, I32, I64, PTR, VOID, Function, constant
from tests.tiles.test_products import misaligned, multiply, plain, stepped, transposed
from tests.tiles.tiling import BFLOAT16, check, numbers, packed

AVX512 = build.named_target("avx512")
PAIRS = AVX512._replace(processor="cooperlake", features=f"{AVX512.features},+avx512bf16")
AMX = PAIRS._replace(processor="sapphirerapids", features=f"{PAIRS.features},+amx-tile,+amx-bf16")
FORMS = (plain, plain), (plain, packed), (transposed, transposed), (misaligned, stepped)


class TileRegisters:
    """AMX's eight registers, as one thread has them."""

    def __init__(self):
        self.registers, self.products, self.errors = None, 0, []
        self.callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._run)
        self.names = []

    def _run(self, number, *operands):
        try:
            getattr(self, self.names[number])(*operands)
        except Exception as error:  # ctypes would only print it
            self.errors.append(error)

    def ldtilecfg(self, address, *_):
        palette, start, *sizes = struct.unpack("<BB14x16H16B", ctypes.string_at(address, 64))
        assert (palette, start) == (1, 0) and sizes == [64] * 8 + [0] * 8 + [16] * 8 + [0] * 8
        self.registers = np.zeros((8, 16, 64), np.uint8)

    def tilerelease(self, *_):
        self.registers = None

    def tilezero(self, register, *_):
        self.registers[register] = 0

    def tileloadd64(self, register, address, stride):
        for n, row in enumerate(self.registers[register]):
            ctypes.memmove(row.ctypes.data, address + n * stride, 64)

    tileloaddt164 = tileloadd64

    def tilestored64(self, register, address, stride):
        for n, row in enumerate(self.registers[register]):
            ctypes.memmove(address + n * stride, row.ctypes.data, 64)

    def tdpbf16ps(self, sums, left, right):
        assert len({sums, left, right}) == 3
        a, b = (self.registers[n].view(BFLOAT16).astype(np.float32).reshape(16, 16, 2) for n in (left, right))
        self.registers[sums].view(np.float32)[...] += np.einsum("mkp,knp->mn", a, b)
        self.products += 1


def add_pairs(f, sums, *pairs):
    words = [f.cast("bitcast", each, sums.type.of(I32)) for each in pairs]
    for op, operand in ("shl", 16), ("and", -1 << 16):
        a, b = (f.cast("bitcast", f.binary(op, word, operand), sums.type.of(F32)) for word in words)
        sums = f.intrinsic("fmuladd", a, b, sums)
    return sums


@pytest.fixture
def pose_as(monkeypatch, cold):  # noqa: F811
    """Makes the CPU multiply as a target would, and gives what stands in for its AMX."""
    emulated, real_call, real_product = TileRegisters(), Function.call, cpu_tiles.BlockProduct

    def call(f, callee, result, *arguments):
        if not (isinstance(callee, str) and callee.startswith("llvm.x86.")):
            return real_call(f, callee, result, *arguments)
        if "dpbf16ps.512" in callee:
            return add_pairs(f, *arguments)
        if not hasattr(emulated, name := callee.removeprefix("llvm.x86.")):
            return real_call(f, callee, result, *arguments)
        emulated.names.append(name)
        words = [
            f.cast("ptrtoint", a, I64) if a.type == PTR else f.resize(a, I64, signed=True) for a in arguments
        ]
        address = constant(I64, ctypes.cast(emulated.callback, ctypes.c_void_p).value)
        given = [constant(I64, len(emulated.names) - 1), *words, *[constant(I64, 0)] * 3][:4]
        return real_call(f, f.cast("inttoptr", address, PTR), VOID, *given)

    def pose_as(target, *, asks_for_amx=False):
        unit = cpu.vector_unit(target)
        monkeypatch.setattr(registers, "tied", lambda f, values, *_, **__: values)  # it names real registers
        monkeypatch.setattr(
            cpu_tiles, "BlockProduct", lambda product, *_: real_product(product, target, unit)
        )
        monkeypatch.setattr(Function, "call", call)
        if not asks_for_amx:
            monkeypatch.setattr(amx, "_request", lambda f: constant(I64, 0))
        return emulated

    yield pose_as
    assert not emulated.errors and emulated.registers is None


def check_products(dtype, forms, tile=(48, 80)):
    """One work-item runs on the launching thread."""
    for rows, depth, columns in (48, 64, 80), (37, 555, 51), (2, 33, 17), (16, 32, 32), (5, 0, 5):
        a, b = numbers((rows, depth), dtype), numbers((depth, columns), dtype, 1)
        if depth == 33:
            a[-1, -1] = b[-1, -1] = np.inf
        for origin in (0, 0), (1, 16), (0, 3):
            out = np.ones(tile, np.float32)
            check(pk.device("cpu"), multiply, (1, 1), out, forms[0](a), forms[1](b), tile, *origin)


@pytest.mark.parametrize("target", ["sse2", "avx2", "neon", "avx512"])
@pytest.mark.parametrize(("dtype", "forms"), list(zip(("f4", "f2", "f8", BFLOAT16), FORMS, strict=True)))
def test_vectors_of_every_width(pose_as, target, dtype, forms):
    pose_as(build.named_target(target))
    check_products(dtype, forms)


@pytest.mark.parametrize("target", [PAIRS, AMX], ids=lambda target: target.processor)
@pytest.mark.parametrize("forms", FORMS)
def test_pairs_of_bfloat16(pose_as, target, forms):
    emulated = pose_as(target)
    check_products(BFLOAT16, forms)
    assert bool(emulated.products) == (target is AMX)


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it asks Linux on x86-64"
)
def test_vectors_serve_where_the_system_refuses_amx(pose_as):
    emulated = pose_as(AMX, asks_for_amx=True)
    check_products(BFLOAT16, FORMS[1])
    assert amx.is_offered(build.named_target("cpu")) or not emulated.products


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (build.named_target("sse2"), np.float32, "mulps"),
        (build.named_target("sse2"), np.float16, "mulss"),
        (build.named_target("neon"), np.float16, "fmla"),
        (AVX512, np.float32, "zmm"),
        (PAIRS, BFLOAT16, "vdpbf16ps"),
        (AMX, BFLOAT16, "tdpbf16ps\t%tmm"),
    ],
    ids=lambda value: getattr(value, "processor", None),
)
def test_each_compiles_for_its_own_processor(monkeypatch, target, dtype, instruction):
    monkeypatch.setattr(build, "named_target", lambda _: target)
    x = np.ones((64, 64), dtype)
    text = pk.kernel(multiply).explain(x, x.copy(), x.copy(), (32, 64), target="", global_size=(2, 1))
    assert instruction in text.split("Assembly:")[1]
    assert "__extendhf" not in text and "__trunc" not in text
