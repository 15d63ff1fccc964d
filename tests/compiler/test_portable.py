"""The targets that a driver builds: OpenCL C and SPIR-V. The adapters' tests run their code."""

import json
import math
import re

import numpy as np
import pytest
import toolkit
from compiler.examples import EXAMPLES

import polykern as pk
from polykern.compiler import build
from polykern.compiler.plan import Ability, Target
from polykern.compiler.targets import spirv_module


def grammar(name):
    return json.loads(
        toolkit.system_header(f"spirv/unified1/{name}.grammar.json", "spirv-headers").read_text()
    )


def test_the_numbers_of_spirv_are_the_grammars():
    core = grammar("spirv.core")
    opcodes = {each["opname"].removeprefix("Op"): each["opcode"] for each in core["instructions"]}
    assert spirv_module.OPCODES.items() <= opcodes.items()
    library = {each["opname"]: each["opcode"] for each in grammar("extinst.opencl.std.100")["instructions"]}
    assert spirv_module.LIBRARY.items() <= library.items()
    kinds = {kind["kind"]: kind.get("enumerants") for kind in core["operand_kinds"]}
    for kind, own in spirv_module.OPERANDS.items():
        assert own.items() <= {each["enumerant"]: int(str(each["value"]), 0) for each in kinds[kind]}.items()


@pytest.fixture(params=["opencl_c", "spirv"])
def lacking(request, monkeypatch):
    """Explains a kernel for a GPU that has all but some abilities."""

    def explain(abilities, kernel, *arguments, **sizes):
        target = Target.portable(request.param, False, set(Ability) - {Ability.FLOAT_ATOMICS, *abilities})
        monkeypatch.setattr(build, "named_target", lambda name: target)
        return kernel.explain(*arguments, target="", **sizes).split("Assembly:")[1]

    return explain


def halve(x):
    i = pk.global_id(0)
    x[i] += 1
    x[i] = x[i] / (i / 2)


def test_float64_is_refused_by_its_line(lacking):
    with pytest.raises(pk.CompileError, match=r"(?s)uses float64, which this device lacks.*i / 2"):
        lacking([Ability.FLOAT64], pk.kernel(halve), np.ones(4, np.float32))
    with pytest.raises(pk.CompileError, match=r"(?s)uses float64.*x\[i\] \+= 1"):
        lacking([Ability.FLOAT64], pk.kernel(halve, float_type=np.float32), np.ones(4))
    assert lacking([Ability.FLOAT64], pk.kernel(halve, float_type=np.float32), np.ones(4, np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, "bfloat16", np.complex64])
def test_python_floats_that_meet_narrow_ones_need_no_float64(lacking, dtype):
    @pk.kernel
    def kernel(a, x):
        i = pk.global_id(0)
        real = x[i].real
        wave = math.sin(real) * math.exp(real) + math.lgamma(real) + math.erf(real) + math.atan2(real, a)
        x[i] = a * x[i] + 0.1 * wave + real**a + real % 1.5 + pk.random_normal(1, i) + abs(x[i])

    assert not re.search("double|Float64", lacking([Ability.FLOAT64], kernel, 0.3, pk.zeros(4, dtype)))


def test_wide_atomics_are_refused_by_their_line(lacking):
    @pk.kernel
    def count(x):
        pk.atomic_add(x, 0, 1)

    with pytest.raises(pk.CompileError, match=r"(?s)on 64 bits.*pk.atomic_add\(x, 0, 1\)"):
        lacking([Ability.WIDE_ATOMICS], count, np.zeros(1, np.int64))
    assert lacking([Ability.WIDE_ATOMICS], count, np.zeros(1, np.int32))


def test_a_device_that_cannot_be_strict_raises(lacking):
    x, options = np.ones(4, np.float32), {"float_type": np.float32}
    for missing, problem in (
        ([Ability.SUBNORMALS], "subnormal"),
        ([Ability.EXACT_DIVISION, Ability.FLOAT64], "round"),
    ):
        with pytest.raises(pk.CompileError, match=f"is strict.*{problem}"):
            lacking(missing, pk.kernel(halve, strict=True, **options), x)
        assert lacking(missing, pk.kernel(halve, **options), x)
    assert re.search("double|Float64", lacking([Ability.EXACT_DIVISION], pk.kernel(halve, **options), x))


def test_a_kernel_takes_only_the_words_that_it_uses():
    (head,) = re.findall(r"kernel void.*", EXAMPLES["saxpy"].explain("opencl")["Assembly"])
    assert [head.count(part) for part in ("restrict", "ulong offset", "ulong integer")] == [2, 0, 3]


def test_no_name_of_the_users_reaches_the_source():
    @pk.kernel
    def ωmega(ξ):
        typedef = ξ[pk.global_id(0)]
        assert typedef, "*/ \n#error"

    source = ωmega.explain(np.ones(3), target="opencl").split("Assembly:")[1]
    assert source.isascii()
    assert "error" not in source
