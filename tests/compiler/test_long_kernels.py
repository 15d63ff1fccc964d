"""Long kernels take another way through LLVM, which keeps compile time linear and gives the same results."""

import runpy
import subprocess

import numpy as np
import pytest
import toolkit

import polykern as pk
from benchmarks.kernels import long
from polykern.compiler.targets import cpu, ptx
from polykern.native import outlining, toolchain

LINES = 16


@pytest.fixture
def define(tmp_path):
    def defined(kind, lines, salt=0):
        path = tmp_path / f"{kind}_{lines}.py"
        path.write_text(long.source(kind, lines, salt))
        return runpy.run_path(str(path))["long"]

    return defined


@pytest.fixture
def all_are_long(monkeypatch):
    monkeypatch.setattr(cpu, "LONGEST_FUNCTION", 0)
    monkeypatch.setattr(outlining, "SHORTEST_PIECE", 29)
    monkeypatch.setattr(ptx, "LONGEST_OPTIMIZED", 0)


@pytest.mark.parametrize("kind", long.KINDS)
def test_results_are_pythons(device, define, all_are_long, kind):
    kernel, (x, out) = define(kind, LINES), long.arguments(LINES)
    long.launch(kernel, kind, x, out, queue=device.default_queue)
    np.testing.assert_allclose(out, long.expected(kernel, kind, LINES), rtol=1e-5)


def test_totals_private_arrays_and_faults_pass_between_pieces(device, all_are_long):
    @pk.kernel
    def kernel(x, total):
        i, j = pk.global_id()
        counts = pk.private_array(4, np.int32)
        for k in range(x[i, j]):
            counts[k % 4] += k
        pk.atomic_add(total, 0, counts[x[i, j] // 8] + 731)

    x, total = np.arange(3 * 37, dtype=np.int32).reshape(3, 37) % 32, np.zeros(1, np.int32)
    kernel.launch(x.shape, x, total, queue=device.default_queue)
    assert total[0] == sum(sum(range(n // 8, n, 4)) + 731 for n in x.flat)
    x[2, 35] = 40
    with pytest.raises(IndexError, match=r"(?s)index 5.*\(2, 35\)"):
        kernel.launch(x.shape, x, total, queue=device.default_queue)


@pytest.mark.parametrize("kind", ["gathers", "loops", "barriers"])
def test_long_ptx_assembles(define, all_are_long, tmp_path, monkeypatch, kind):
    texts = []
    monkeypatch.setattr(ptx.ptx_errata, "avoided", lambda text: texts.append(text) or text)
    define(kind, LINES).explain(*long.arguments(LINES), target="cuda", local_size=long.GROUP)
    (tmp_path / "long.ptx").write_text(texts[-1])
    subprocess.run([toolkit.ptxas(), "-arch=sm_90", "long.ptx"], cwd=tmp_path, check=True)


def test_llvm_gets_no_long_function_for_the_cpu(define, monkeypatch):
    class EnoughError(Exception):
        pass

    def stop(module, *_):
        raise EnoughError(str(module))

    monkeypatch.setattr(toolchain, "optimized", stop)
    with pytest.raises(EnoughError) as caught:
        define("gathers", 300).explain(*long.arguments(300), target="avx2")
    lengths = [function.count("\n") for function in caught.value.args[0].split("\ndefine ")]
    assert sum(lengths) > 2 * cpu.LONGEST_FUNCTION > 4 * max(lengths)
