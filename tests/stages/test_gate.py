"""A gate over many tasks."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from trinity.adapters.playable import Case
from trinity.config.tables import TrainingConfig
from trinity.config.task import Task
from trinity.core.model import Address
from trinity.harness.module import Harness
from trinity.stages.train.gate import Gate

CHANGED = Harness().with_skill("Changed.")


def judge(rates, seed=0):
    """The verdict and the tasks that were played. `rates` holds each task's success without the change and with it.

    A function in its place draws a graded score.
    """
    chance, played = random.Random(seed), set()

    async def play(_, harness, spec):
        played.add(spec.task.id)
        rate = rates[int(spec.task.id)][harness == CHANGED]
        value = rate(chance) if callable(rate) else chance.random() < rate
        return SimpleNamespace(value=value, score=None, scored=True, speakers=set())

    context = SimpleNamespace(
        project=SimpleNamespace(seed=seed, training=TrainingConfig()),
        player=SimpleNamespace(play=play),
        journal=SimpleNamespace(find=lambda *_: None),
    )
    tasks = [Task(id=str(number), driver="unused") for number in range(len(rates))]
    cases = [Case(id=str(number), instance={}) for number in range(40)]
    gate = Gate(context, {task.id: cases for task in tasks})
    return asyncio.run(gate.judge(Address("train"), tasks, Harness(), CHANGED)), played


@pytest.mark.parametrize("ruined", [16, 60])
def test_a_change_that_helps_the_first_tasks_and_ruins_the_rest_is_dropped_after_playing_all(ruined):
    verdict, played = judge([(0, 1)] * 6 + [(1, 0)] * ruined)
    assert not verdict.kept and len(played) == 6 + ruined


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
