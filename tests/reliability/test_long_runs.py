"""The short forms of the soak, the parsers' fuzzer and the guard pages."""

import subprocess
import sys
from pathlib import Path

import pytest
from reliability import soak

import polykern as pk


def run(*arguments):
    """In a process of its own, which may crash or be capped."""
    command = [sys.executable, "-m", "tests.reliability", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_threads_get_right_results_and_memory_stays_flat(device):
    samples = list(soak.soak(device, 64_000, samples=4))
    assert samples[-1].launches == 64_000
    # What a dropped queue holds goes when the next is made, so each sample may have one round's.
    assert min(sample.used_bytes for sample in samples[2:]) <= samples[0].used_bytes + (1 << 16)
    assert min(sample.python_objects for sample in samples[2:]) < samples[0].python_objects + 2000


def test_so_they_do_on_an_asynchronous_device():
    assert list(soak.soak(pk.device("mock"), 8000, samples=1))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_damaged_input_gives_only_errors():
    assert run("parsers", "--inputs", "40").count(" read, ") >= 10


def test_no_lane_strays_onto_a_guard_page():
    assert "launches of 4 random ones" in run("walls", "--kernels", "4")
