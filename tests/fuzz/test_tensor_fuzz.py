"""A short, seeded run of the fused functions' fuzzer, and proof that it finds planted bugs."""

import pytest

import polykern as pk
from polykern.tensor import source
from tests.fuzz.harness import Difference
from tests.fuzz.tensor_search import FunctionTrial


def test_random_functions_agree_with_numpy(device):
    trials = [FunctionTrial(device, seed) for seed in range(30, 70)]
    for trial in trials:
        assert not trial.error, trial.shrink(20).report()
    assert (
        0.1
        < sum(sum(trial.outcomes) for trial in trials) / sum(len(trial.outcomes) for trial in trials)
        < 0.9
    )


def count_the_padding(patch):
    patch.setattr(source, "_identity", lambda node: "1")


def round_to_float16(patch):
    patch.setattr(
        source._Writer,
        "_as",
        lambda self, term, dtype: f"{source._type(dtype)}(np.float16({self._value(term)}))",
    )


# Each with a seed that shows it. After a change to the writer, a search from there finds the next.
PLANTED = {count_the_padding: 31, round_to_float16: 36}


@pytest.mark.parametrize("plant", PLANTED)
def test_a_planted_bug_is_caught_and_its_script_shows_it(monkeypatch, plant):
    plant(monkeypatch)
    trials = (FunctionTrial(pk.device("cpu"), seed) for seed in range(PLANTED[plant], PLANTED[plant] + 300))
    script = next(trial for trial in trials if isinstance(trial.error, Difference)).shrink(0).report()
    with pytest.raises(Difference):
        exec(script, {})
    monkeypatch.undo()
    exec(script, {})
