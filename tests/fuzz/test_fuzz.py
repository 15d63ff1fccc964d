"""A short, seeded run of the fuzzer, and proof that it finds bugs that are planted in the compiler."""

import pytest

import polykern as pk
from polykern.compiler.analysis.prover import Prover
from polykern.compiler.targets.llvm.gang import GangEmitter
from tests.fuzz.harness import Difference, Search


def test_random_kernels_agree_with_python(device):
    search = Search(device, 60, shrink_seconds=20).run(seed=1)
    assert not search.error, search.report()
    assert len(search.sources) == 60
    assert 0 < sum(search.outcomes) < len(search.outcomes) / 2  # launches that fault, and more that do not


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
    search = Search(pk.device("cpu"), 200, shrink_seconds=1).run(seed=2)
    assert isinstance(search.error, Difference)
    with pytest.raises(Difference):
        exec(search.report(), {})
    monkeypatch.undo()
    exec(search.report(), {})
