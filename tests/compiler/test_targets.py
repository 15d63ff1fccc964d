import re
import subprocess

import numpy as np
import pytest
import toolkit
from compiler.examples import EXAMPLES

import polykern as pk

PROVED = [name for name in EXAMPLES if name != "sparse"]


@pytest.mark.parametrize("name", PROVED)
@pytest.mark.parametrize("target", ["avx2", "cuda"])
def test_usual_indices_need_no_check(name, target):
    assert EXAMPLES[name].explain(target)["Checks kept"].strip() == "none"


def test_only_checks_that_depend_on_data_are_kept():
    (line,) = EXAMPLES["sparse"].explain("avx2")["Checks kept"].splitlines()
    assert "x[columns[k]]" in line


@pytest.mark.parametrize("name", PROVED)
def test_a_gpu_computes_in_32_bits(name):
    body = EXAMPLES[name].explain("cuda")["IR"].split("prologue:")[0]
    assert not re.findall(r"int64 = (?!cast)\w+", body)


@pytest.mark.parametrize(
    "name", ["saxpy", "edges_by_inequality", "periodic", "softmax", "escape_time", "in_groups"]
)
@pytest.mark.parametrize(
    ("target", "register"), [("sse2", "xmm"), ("avx2", "ymm"), ("avx512", "zmm"), ("neon", ".4s")]
)
def test_every_cpu_gets_vectors_without_gathers(name, target, register):
    sections = EXAMPLES[name].explain(target)
    assert int(re.search(r"work-items at once: (\d+)", sections["Code"])[1]) >= 4
    assert "gathers and scatters: 0" in sections["Code"]
    assert register in sections["Assembly"]


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("architecture", ["sm_70", "sm_75", "sm_90"])
def test_ptx_assembles(name, architecture, tmp_path):
    (tmp_path / "kernel.ptx").write_text(EXAMPLES[name].explain(architecture)["Assembly"])
    command = [toolkit.ptxas(), f"-arch={max(architecture, 'sm_75')}", "-v", "kernel.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "0 bytes stack frame" in done.stderr


def test_ptx_avoids_what_the_assembler_gets_wrong(tmp_path):
    @pk.kernel
    def kernel(x, out):
        i = pk.global_id(0)
        out[i] = (out[i] << 31) + -x[i] * np.int64(abs(x[i]))

    text = kernel.explain(np.zeros(8, np.int16), np.zeros(8, np.int64), target="sm_90").split("Assembly:")[1]
    assert not re.search(r"(neg|abs)\.s16|shl\.b64.*, 31;", text)
    assert all(replacement in text for replacement in ("neg.s32 wide", "abs.s32 wide", "shf.l.wrap"))
    (tmp_path / "kernel.ptx").write_text(text)
    subprocess.run([toolkit.ptxas(), "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)


def test_a_gpu_thread_moves_16_bytes_at_once():
    assembly = EXAMPLES["saxpy"].explain("cuda")["Assembly"]
    assert re.search(r"ld\.global\.nc\.v4\.b32|ld\.global\.nc\.v2\.b64", assembly)
    assert ".f64" not in assembly


def test_a_sum_and_a_histogram_reach_memory_only_at_the_end():
    for target in "avx2", "cuda":
        body, epilogue = EXAMPLES["counts"].explain(target)["IR"].split("epilogue:")
        arguments = re.findall(r"(@\d+) = argument", body)
        assert not any(re.search(rf"atomic_\w+ {name} ", body) for name in arguments)
        assert "atomic_add" in epilogue


def test_an_array_that_is_written_first_is_not_zeroed():
    assert "float32(0.0)" not in EXAMPLES["in_groups"].explain("cuda")["IR"]


def test_explain_names_the_lines_that_use_float64():
    assert "np.float64(own)" in EXAMPLES["in_groups"].explain("cuda")["Lines that use float64"]
    assert EXAMPLES["softmax"].explain("cuda")["Lines that use float64"].strip() == "none"


@pytest.mark.parametrize(("target", "error"), [("vulkan", ValueError), ("sm_35", pk.CompileError)])
def test_a_bad_target_is_refused(target, error):
    with pytest.raises(error, match=target):
        EXAMPLES["saxpy"].kernel.explain(1.0, np.ones(1), np.ones(1), target=target)
