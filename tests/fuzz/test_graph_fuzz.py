"""A short, seeded run of the graphs' fuzzer, and proof that it finds bugs that are planted in fusion."""

import pytest

import polykern as pk
from polykern.compiler.fusion import forwarding, joining, reach, runs
from polykern.runtime.graphs import graph, schedule, steps
from polykern.runtime.graphs.commands import Keeper
from tests.fuzz.graph_search import GraphTrial
from tests.fuzz.harness import Difference


def check(device, seeds):
    trials = [GraphTrial(device, seed) for seed in seeds]
    for trial in trials:
        assert not trial.error, trial.shrink(20).report()
    fused = [outcome for trial in trials for outcome in trial.outcomes]
    assert 0.4 < sum(fused) / len(fused) < 0.95
    assert any(trial.summary.drops_stores for trial in trials)


def test_random_graphs_agree_with_eager_launches(device):
    check(device, range(40))


def test_the_same_on_an_asynchronous_device():
    check(pk.device("mock:0"), range(25, 50))


def overlook_shifts(patch):
    original = reach._may_collide
    patch.setattr(reach, "_may_collide", lambda distance, *rest: original(0, *rest))


def overlook_other_strides(patch):
    patch.setattr(
        runs, "may_collide", lambda a, b, size: a.steps == b.steps and reach.may_collide(a, b, size)
    )


def forward_past_an_alias(patch):
    patch.setattr(joining, "may_overlap", lambda first, second: first == second)


def forward_into_a_loop_that_stores(patch):
    patch.setattr(forwarding._Forwarding, "loop", forwarding.Rewriter.loop)


def forward_from_one_arm(patch):
    """A load behind a branch gets what was held before it."""
    original = forwarding._Forwarding.if_

    def if_(self, old):
        before = dict(self._held)
        original(self, old)
        self._held |= before

    patch.setattr(forwarding._Forwarding, "if_", if_)


def drop_visible_stores(patch):
    patch.setattr(Keeper, "is_private", True)


def drop_what_other_steps_read(patch):
    original = steps.Planner._fused
    patch.setattr(steps.Planner, "_fused", lambda self, *given: original(self, *given[:-1], set()))


def pass_any_step(patch):
    patch.setattr(steps, "_conflict", lambda *_: False)


def overwrite_what_is_being_read(patch):
    original = schedule.dependencies
    patch.setattr(schedule, "dependencies", lambda all: original([[s for s in own if s[2]] for own in all]))


def keep_proofs_over_other_integers(patch):
    patch.setattr(steps.Planner, "proves_alike", lambda *_: True)


def keep_proofs_over_other_arrays(patch):
    patch.setattr(graph, "overlap_alike", lambda *_: True)


# Each with a seed that shows it. After a change to the writer, a search from there finds the next.
PLANTED = {
    overlook_shifts: 20,
    overlook_other_strides: 57,
    forward_past_an_alias: 337,
    forward_into_a_loop_that_stores: 30,
    forward_from_one_arm: 67,
    drop_visible_stores: 0,
    drop_what_other_steps_read: 1,
    pass_any_step: 1,
    overwrite_what_is_being_read: 1,
    keep_proofs_over_other_integers: 69,
    keep_proofs_over_other_arrays: 70,
}


@pytest.mark.parametrize("plant", PLANTED)
def test_a_planted_bug_is_caught_and_its_script_shows_it(monkeypatch, plant):
    plant(monkeypatch)
    trials = (GraphTrial(pk.device("cpu"), seed) for seed in range(PLANTED[plant], PLANTED[plant] + 1000))
    script = next(trial for trial in trials if isinstance(trial.error, Difference)).shrink(0.3).report()
    with pytest.raises(Difference):
        exec(script, {})
    monkeypatch.undo()
    exec(script, {})
