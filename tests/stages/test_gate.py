"""A gate over many tasks."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from trinity.adapters.worlds import Case
from trinity.config.tables import Training
from trinity.config.task import Task
from trinity.harness.module import Harness
from trinity.runtime.journal import Address
from trinity.stages.train.gate import Gate

CHANGED = Harness().with_skill("Changed.")


def judge(rates, seed=0):
    """The verdict and the tasks that were played. `rates` holds each task's success without the change and with it."""
    chance, played = random.Random(seed), set()

    async def play(_, match):
        played.add(match.task.id)
        won = chance.random() < rates[int(match.task.id)][match.harness == CHANGED]
        return SimpleNamespace(won=won, scored=True, speakers=set())

    context = SimpleNamespace(
        project=SimpleNamespace(seed=seed, training=Training()),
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
