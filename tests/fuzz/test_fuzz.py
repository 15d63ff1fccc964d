"""A short, seeded run of the fuzzer, and proof that it finds bugs that are planted in the compiler."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import polykern as pk
from polykern.compiler.analysis.prover import Prover
from polykern.compiler.targets.llvm.gang import GangEmitter
from tests.fuzz.harness import Difference
from tests.fuzz.search import Trial

KERNELS = 65


def test_random_kernels_agree_with_python(device):
    outcomes = []
    for seed in range(KERNELS):
        trial = Trial(device, seed)
        assert not trial.error, trial.shrink(20).report()
        outcomes += trial.outcomes
    assert 0 < sum(outcomes) < len(outcomes) / 2  # launches that fault, and more that do not


def overwrite_waiting_lanes(monkeypatch):
    """Lanes that reach the end of a branch or a loop hand over their variables without a mask."""
    original = GangEmitter.jump

    def jump(self, jump):
        if waiting := self._waiting.get(jump.scope):
            waiting.is_empty = True
        original(self, jump)

    monkeypatch.setattr(GangEmitter, "jump", jump)


def prove_one_too_many(monkeypatch):
    original = Prover.at_least_zero
    monkeypatch.setattr(Prover, "at_least_zero", lambda self, claim, where: original(self, claim + 1, where))


@pytest.mark.parametrize("plant", [overwrite_waiting_lanes, prove_one_too_many])
def test_a_planted_bug_is_caught_and_its_script_shows_it(monkeypatch, plant):
    plant(monkeypatch)
    trials = (Trial(pk.device("cpu"), seed) for seed in range(KERNELS))
    script = next(trial for trial in trials if trial.error).shrink(1).report()
    with pytest.raises(Difference):
        exec(script, {})
    monkeypatch.undo()
    exec(script, {})


_BROKEN_RUN = """
import os, sys
from polykern.compiler import build
from tests.fuzz.__main__ import main

def broken(*_):
    {}

build.build = broken
sys.exit(main("--seed 0 --kernels 3 --jobs 2 --shrink 0.3".split()))
"""


@pytest.mark.parametrize(
    ("fault", "summary"), [("raise KeyError", "3 failed, 0 crashed"), ("os._exit(9)", "0 failed, 3 crashed")]
)
def test_a_long_run_goes_on_after_failures_and_prints_their_scripts(fault, summary):
    command, root = [sys.executable, "-c", _BROKEN_RUN.format(fault)], Path(__file__).parents[2]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert run.returncode == 1
    assert run.stdout.endswith(f"{summary}\n"), run.stdout + run.stderr
    assert sorted(re.findall(r"^# seed (\d+)", run.stdout, re.MULTILINE)) == ["0", "1", "2"]
    exec(run.stdout, {})  # the whole printout is one script, and passes with the real compiler
