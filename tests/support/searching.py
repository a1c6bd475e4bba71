"""The real stages, from the split to the end of training, on a simulated landscape. Only the episodes are made up."""

import asyncio

from tests.support.simulation import Coins, Memory
from trinity.adapters.playable import Case
from trinity.config.project import Project
from trinity.core.progress import Progress
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts
from trinity.ledger.spending import SpendHistory
from trinity.runtime.context import Context
from trinity.runtime.host import Host
from trinity.stages.pipeline.stages import STAGES

STEP = {"observation": {"text": "", "images": [], "data": None}, "action_schema": {}, "decision": {}}


class Cases(Coins):
    """The landscape's cases to train on, and one to test on, which is never played."""

    def __init__(self, count, task=None):
        self.count, self.task = count, task

    def of(self, task):
        return Cases(self.count, task)

    async def manifest(self, world, count, seed):
        return [{"seed": case, "split": "train" if case < self.count else "test"} for case in range(self.count + 1)][
            :count
        ]

    async def case(self, world, instance):
        return Case(id=str(instance["seed"]), instance=instance)


def run_search(landscape, seed, episodes, **training):
    """Return the candidate that a search delivers. A candidate's number is its harness's system prompt."""

    def propose(harness, episodes):
        lost = [each["instance"]["seed"] for each in episodes if each["score"] < 1]
        return harness.model_copy(update={"system_prompt": str(landscape.propose(_number(harness), lost))})

    def play(harness, case):
        return landscape.play(_number(harness), case), 1

    return _number(simulate_search(propose, play, landscape.cases, seed, max_episodes=episodes, **training))


def simulate_search(propose, play, cases, seed, progress=None, **training):
    """`play(harness, case)` says if it won, and in how many calls. Returns the delivered harness."""

    async def play_here(setup, environment, link):
        won, calls = play(setup.harness, setup.case.instance["seed"])
        return {"outcome": "won" if won else "lost", "reason": "", "steps": [STEP], "calls": calls}

    project = Project.model_validate(
        {
            "seed": seed,
            "models": {"none": {"provider": "openai", "model": "none"}},
            "training": {"proposer": "simulated"} | training,
            "tasks": [{"id": "task", "driver": "cases", "action_budget": 1, "split": "split"}],
        }
    )
    host = Host(project, Cases(cases), None, progress or Progress(), propose=propose)
    host.play_here = play_here
    return asyncio.run(train(host)).harnesses["root"]


def _number(harness):
    return int(harness.system_prompt or 0)


async def train(host):
    outputs, budget = {}, Budget(host.project.limits, SpendHistory(), Progress(), priced=False)
    for name in ("discover", "explore", "analyse", "train"):
        context = Context(name, host, Memory([], Artifacts()), budget)
        outputs[name] = await STAGES[name].run(context, *(outputs[need] for need in STAGES[name].needs))
    return outputs["train"]
