"""The benchmarks run, notice wrong results and dead peers, and judge targets rightly."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import toolkit
from opencl import drivers

import polykern as pk
from benchmarks import report
from benchmarks.harness import Address, Failure, Harness
from benchmarks.kernels import CASES, wide
from benchmarks.rows import Row, Target, WrongResultError, faster, within
from benchmarks.suites import SUITES
from polykern.adapters import nvrtc
from polykern.adapters.compilers import Source
from polykern.compiler.build import named_target


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_quick_mode_runs_and_checks_every_case():
    result = benchmarks("--quick", "--peers", "polykern", "--suites", *(s for s in SUITES if s != "pocl"))
    lines = [line for line in result.stdout.splitlines() if line.startswith("| c")]
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    expected = {(suite, row.case) for suite in SUITES if "cpu" in suite for row in SUITES[suite]("quick")}
    assert {(line[0], line[1]) for line in table} >= expected, result.stdout + result.stderr
    assert "FAILED" not in result.stdout and result.returncode == 0, result.stdout


def test_so_it_does_some_on_pocl_which_takes_seconds_to_build_each():
    drivers.find("pocl")
    result = benchmarks(
        "--quick", "--peers", "polykern", "--suites", "pocl", "--cases", "stencil", "tree_sum"
    )
    assert "FAILED" not in result.stdout and result.returncode == 0, result.stdout + result.stderr


def test_an_unknown_name_lists_the_known_ones():
    result = benchmarks("--cases", "sapxy")
    assert result.returncode == 2 and "nothing matches 'sapxy'; choose from saxpy" in result.stderr


@pytest.mark.parametrize("case", CASES + wide.CASES, ids=lambda case: case.name)
def test_the_check_refuses_an_untouched_or_slightly_wrong_output(case):
    problem = case.problem(np.random.default_rng(0), *case.sizes["quick"])
    output = problem.arguments[-1]
    with pytest.raises(WrongResultError):
        problem.check(output)
    output[...] = 0
    output[problem.where] = problem.expected.reshape(output[problem.where].shape)
    problem.check(output)
    with pytest.raises(WrongResultError):
        problem.check(output * 1.001)


def test_the_wide_cuda_twins_compile_and_use_float64_only_where_their_arrays_do():
    try:
        compiler = nvrtc.load(13)
    except pk.DriverError as error:
        toolkit.missing(str(error))
    for code in (twin.code for case in wide.CASES for twin in case.twins if twin.language == "cuda"):
        source = Source(f'extern "C" {{{code}}}', ("-arch=compute_90",), (), named_target("sm_90"))
        ptx = compiler.build(source).data
        assert b".entry run" in ptx and b".local" not in ptx
        assert (b".f64" in ptx) == ("double*" in code)


def test_the_mean_is_of_the_best_rivals_in_rows_that_have_one():
    rows = [{"polykern": 1.0, "intel": 9.0, "numba": 8.0}, {"polykern": 2.0, "pocl": 1.0}, {"polykern": 1.0}]
    [line] = report.mean("cpu-wide", "large", faster(3, "*"), rows)
    assert (line[1], *line[-3:]) == ("geometric mean of 2", "2.00x", "3x or more", "MISSED")


def test_a_dead_peer_fails_one_row_only(tmp_path):
    address, row = Address("cpu", "quick", 0), SUITES["cpu"]("quick")[0]
    with closing(Harness(["polykern"], str(tmp_path))) as harness:
        harness.workers["polykern"].stop()
        assert harness.measure(address, row, 1) == {"polykern": Failure("its process ended with status -9")}
        assert harness.measure(address, row, 1)["polykern"] > 0


@pytest.mark.parametrize(
    "target, rival, verdict",
    [
        (faster(2, "intel"), "intel", "met"),
        (faster(3, "intel"), "intel", "MISSED"),
        (faster(1, "numba*"), "numba fastmath", "MISSED"),
        (within(5, "*"), "numba fastmath", "met"),
        (within(2, "*"), "numba fastmath", "MISSED"),
        (Target("near", "numba fastmath", slack=0.05), "numba fastmath", "met"),
        (Target("under", "", slack=0.9), "", "MISSED"),
        (faster(1, "pocl"), "", "no rival ran"),
    ],
)
def test_verdicts(target, rival, verdict):
    results = {"polykern": 1.0, "polykern, tensors": 0.5, "intel": 2.5, "numba": 3.0, "numba fastmath": 0.96}
    [line] = report.verdicts("cpu", Row("case", "1", [], [target]), results | {"pocl": Failure("wrong")})
    assert (line[4], line[-1]) == (rival, verdict)
