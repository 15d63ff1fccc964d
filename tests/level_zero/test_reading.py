"""What is read from foreign SPIR-V, with no device."""

import random
import struct

import numpy as np
import pytest
import toolkit
from headers import Headers
from level_zero import offline, sources

import polykern as pk
from polykern.conformance import spirv_program
from polykern.runtime.programs import formats, signatures, spirv
from polykern.spec import ImageFormat

SHADER = """
OpCapability Shader
OpMemoryModel Logical GLSL450
OpEntryPoint GLCompute %main "main"
%void = OpTypeVoid
%type = OpTypeFunction %void
%main = OpFunction %void None %type
%start = OpLabel
OpReturn
OpFunctionEnd
"""


def told(data, name):
    binary = formats.recognised(data, None)
    return signatures.settled(name, None, binary.kernels[name], None, binary.format)


def test_the_numbers_are_khronoss():
    toolkit.system_header("spirv/unified1/spirv.h", "spirv-headers")
    numbers = {f"Spv{name}": value for name, value in spirv.Spv.__members__.items()}
    numbers["SpvMagicNumber"] = int.from_bytes(spirv.MAGIC, "little")
    assert not Headers("#include <spirv/unified1/spirv.h>").differences(constants=numbers)


def test_kernels_variables_and_group_sizes():
    binary = formats.recognised(sources.module(), None)
    assert binary.format is ImageFormat.SPIRV
    assert set(binary.kernels) == {"saxpy", "by_value", "reverse", "fixed", "step_by", "is_null", "nothing"}
    assert [slot.nbytes for slot in binary.kernels["by_value"]] == [8, sources.MIXED.itemsize, 1, 16, 9]
    assert binary.variables == {"launches": (4, True), "steps": (6, False)}
    assert binary.local_sizes == {"fixed": (4, 2, 1)}


def test_signatures_are_told():
    real = pk.pointer(np.float32)
    assert told(sources.module(), "saxpy")[1:] == (real._replace(read_only=True), real)
    assert told(sources.module(), "reverse") == (pk.LocalMemory, pk.pointer(np.int32), pk.LocalMemory)
    assert told(sources.module(), "fixed") == (pk.pointer(np.uint32),)
    assert told(sources.module(), "nothing") == ()
    for data, name in (sources.module(), "by_value"), (spirv_program.binary(), "add"):  # a struct; no sign
        with pytest.raises(TypeError, match="needs a signature"):
            told(data, name)


def test_every_truncation_is_refused():
    for whole in spirv_program.binary(), sources.module():
        for length in (*range(4, len(whole), 4), len(whole) - 1):
            with pytest.raises(pk.BinaryError, match="truncated"):
                formats.recognised(whole[:length], None)


def test_damage_is_read_or_refused():
    whole, chance, refused = sources.module(), random.Random(1), 0
    for _ in range(1500):
        damaged = bytearray(whole)
        value = chance.choice((0, chance.randrange(200), chance.getrandbits(32), chance.randrange(1 << 19)))
        struct.pack_into("<I", damaged, 4 * chance.randrange(1, len(whole) // 4), value)
        try:
            formats.recognised(bytes(damaged), None)
        except pk.BinaryError:
            refused += 1
    assert refused


def test_a_shader_is_refused():
    with pytest.raises(pk.BinaryError, match="for shaders"):
        formats.recognised(offline.assembled(SHADER), None)


def test_the_cpu_refuses_it():
    with pytest.raises(pk.BinaryError, match="SPIRV"):
        pk.Program.from_binary(spirv_program.binary(), "cpu")
