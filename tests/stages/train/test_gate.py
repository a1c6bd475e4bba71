"""A gate over many tasks."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.reader import draft
from trinity.adapters.playable import Case
from trinity.config.tables import TrainingConfig
from trinity.config.task import Task
from trinity.harness.module import Harness
from trinity.stages.train.archive import Archive, TrainingCandidate
from trinity.stages.train.gate import Gate

CASES = [Case(id=str(number), instance={}) for number in range(40)]
BARE = Archive().bare
CHANGED = TrainingCandidate(1, Harness().with_skill("Changed."), "proposal", "", BARE)


def judge(rates, seed=0, candidate=CHANGED, used=None, pairs=None):
    """The verdict and the cases that were played. `rates` holds each task's success without the change and with it.

    A function in its place draws a graded score, and None is a technical failure.
    """
    chance, played = random.Random(seed), []

    def episode(by, spec):
        played.append(spec)
        rate = rates[int(spec.task.id)][by is candidate]
        value = rate(chance) if callable(rate) else chance.random() < (rate or 0)
        return SimpleNamespace(value=value, score=None, scored=rate is not None, speakers=set())

    async def play(matches):
        return [episode(*match) for match in matches]

    tasks = [Task(id=str(number), driver="unused") for number in range(len(rates))]
    project = SimpleNamespace(seed=seed, training=TrainingConfig())
    gate = Gate(project, {task.id: CASES for task in tasks}, Counter(used), play)
    test = gate.fixed_test(candidate, tasks, pairs) if pairs else gate.sequential_test(candidate, tasks)
    return asyncio.run(test), played


@pytest.mark.parametrize("ruined", [16, 60])
def test_a_change_that_helps_the_first_tasks_and_ruins_the_rest_is_dropped_after_playing_all(ruined):
    verdict, played = judge([(0, 1)] * 6 + [(1, 0)] * ruined)
    assert not verdict.kept and len({spec.task.id for spec in played}) == 6 + ruined


def test_a_change_that_harms_the_first_tasks_and_helps_many_more_is_kept():
    assert judge([(1, 0)] * 3 + [(0, 1)] * 19)[0].kept


@pytest.mark.parametrize("order", [1, -1])
def test_a_change_that_helps_as_much_as_it_harms_is_rarely_kept_in_any_order(order):
    rates = ([(0.3, 0.7)] * 11 + [(0.7, 0.3)] * 11)[::order]
    assert sum(judge(rates, seed)[0].kept for seed in range(200)) <= 20


def test_a_small_steady_rise_in_a_graded_score_is_kept():
    assert judge([(lambda chance: chance.uniform(0.5, 0.52), lambda chance: chance.uniform(0.53, 0.55))])[0].kept


def test_noise_in_a_graded_score_is_rarely_kept():
    assert sum(judge([(random.Random.random,) * 2], seed)[0].kept for seed in range(300)) <= 30


def test_a_module_that_was_silent_is_not_kept_even_if_luck_wins_it_every_pair():
    verdict, _ = judge([(0, 1)], candidate=TrainingCandidate(1, Harness(modules=[draft()]), "proposal", "", BARE))
    assert (verdict.wins, verdict.losses, verdict.unheard, verdict.kept) == (6, 0, True, False)


def test_a_pool_that_runs_out_starts_again_in_a_new_trial():
    verdict, played = judge([(0, 1)], used={"0": 38})
    assert [(spec.case.id, spec.trial) for spec in played[:8:2]] == [("38", 1), ("39", 1), ("0", 2), ("1", 2)]
    assert verdict.reused == 4


@pytest.mark.parametrize(
    ("rates", "kept"), [([(0, 1)], True), ([(1, 1)], False), ([(1, 0)], False), ([(0, 1), (None, 1)], False)]
)
def test_the_published_comparison_takes_more_wins_and_no_technical_failure(rates, kept):
    verdict, _ = judge(rates, pairs=5)
    assert (verdict.kept, verdict.pairs) == (kept, 5 * len(rates))
