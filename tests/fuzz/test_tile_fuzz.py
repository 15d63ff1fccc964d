"""A short, seeded run of the fuzzer of tiles, and proof that it finds a bug that is planted."""

import pytest
from bundles.conftest import cold  # noqa: F401

import polykern as pk
from polykern.compiler.tiling.lifetimes import Lifetimes
from tests.fuzz.tile_search import TileTrial


@pytest.mark.parametrize("seed", range(8))
def test_random_kernels_agree_with_numpy(device, seed):
    trial = TileTrial(device, seed)
    assert not trial.error, trial.shrink(20).report()


def test_a_planted_bug_is_caught_and_its_script_shows_it(monkeypatch, cold):  # noqa: F811
    monkeypatch.setattr(Lifetimes, "outlives", lambda *_: False)
    trials = (TileTrial(pk.device("cpu"), seed) for seed in range(1, 20))
    script = next(trial for trial in trials if trial.error).shrink(1).report()
    with pytest.raises(AssertionError, match="not equal"):
        exec(script, {})
