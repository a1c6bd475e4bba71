"""Whole runs of the real stages against a coin-flipping actor, in one process and with no ledger."""

import asyncio
import contextlib
import json
import random
from pathlib import Path
from types import SimpleNamespace

from tests.support.reader import draft, move
from trinity import Axis, Observation, Receipt, Route
from trinity.adapters.environment import RepeatedCases
from trinity.adapters.playable import Case, example_of
from trinity.config.project import Project
from trinity.core.model import Reply
from trinity.core.progress import Progress
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.run import WHOLE_RUN
from trinity.ledger.scores import main_comparison
from trinity.ledger.spending import SpendHistory
from trinity.models.pool import Providers
from trinity.runtime.context import Context
from trinity.runtime.host import Host
from trinity.stages.pipeline.stages import STAGES
from trinity.stages.train.turn_practice import NoWorldToTrainIn

BASE_RATE, PLANTED = 0.5, "Planted."


class Coins:
    """Stands in for the driver workers. Every instance asks for its own seed, doubled."""

    folder = Path()

    def __init__(self, task=None):
        self.task = task

    def of(self, task):
        return Coins(task)

    def twin(self):
        return self

    @contextlib.asynccontextmanager
    async def session(self, world, instance, asker=None):
        async def step(action, turn=None):
            return Receipt(observation=Observation(), done=True, success=action == 2 * instance["seed"])

        observation = Observation(text=f"{self.task.id} {world} {instance['seed']}")
        yield SimpleNamespace(observation=observation, action_schema={"type": "integer"}, step=step)

    async def manifest(self, world, count, seed):
        chance = random.Random(seed)
        return [{"seed": chance.randrange(1, 10**9)} for _ in range(count)]

    async def case(self, world, instance):
        return Case(id=str(instance["seed"]), instance=instance)

    async def routes(self, world, instance):
        return [Route(kind="solution", actions=[2 * instance["seed"]]), Route(kind="wrong", actions=[0])]

    async def repeats(self):
        return RepeatedCases(cases={}, names=[])

    async def reference_answer(self, instance):
        return None

    async def full_instance(self, instance):
        return instance

    async def axes(self):
        # The levels make no difference, so that screening sooner or later lets a world through.
        return [Axis(name=name, levels=list(range(9))) for name in "ab"]

    async def materialize(self, design):
        return design

    async def describe(self):
        return SimpleNamespace(sources={}, shares_process=False)

    async def fingerprint(self):
        return ""

    build_contract = fingerprint

    async def objections(self, *_):
        return []

    inspect = objections

    async def aclose(self):
        pass


class Flipper:
    """As actor it wins by chance, anew in every episode. As author it proposes one prompt after another."""

    def __init__(self, seed, effect, offers):
        self._seed, self._effect, self._offers, self._proposed = seed, effect, offers, 0

    async def complete(self, request):
        chance, fields = random.Random(f"{self._seed} {request.address}"), request.reply_schema["properties"]
        if request.turn:
            wins = chance.random() < BASE_RATE + self._effect * (PLANTED in request.system)
            return Reply(text=json.dumps({"answer": 2 * int(request.turn.observation.text.split()[-1]) * wins}))
        answer, prompt = example_of(request.reply_schema, chance), request.messages[0].text
        if "looks" in fields:
            base, leader = prompt.partition("# The best one, candidate ")[2].split("\n", 1)
            answer = move(base=base, modules=[self._module(leader)], steps=["1.1"], examples=[], findings="", python="")
        answer |= {"supported": [True], "harness": "A", "notes": "Try hard.", "a": 4, "b": 4}
        return Reply(text=json.dumps({name: answer[name] for name in fields}))

    def _module(self, leader):
        self._proposed += 1
        plant = self._effect and self._proposed <= self._offers and PLANTED not in leader
        name, text = ("planted", PLANTED) if plant else ("idle", f"Idle {self._proposed}.")
        return draft("", id=f"{name}{self._proposed}", hook="prompt", prompt=text, inputs=[])


class Memory(Journal):
    """It stores nothing durably, and yet lets calls be made."""

    async def once(self, kind, address, shape, work):
        # There is no project folder to note a look in.
        return shape(training="", cases=()) if kind == "look" else await super().once(kind, address, shape, work)


def simulate(seed, protocol, effect, instances, offers=100, **training):
    """Gives the overall verdict, whether any change was kept, and whether the planted one was.

    The planted module is worth `effect` on every task, and is among the author's first `offers` proposals.
    """
    project = Project.model_validate(
        {
            "seed": seed,
            "models": {"coin": {"provider": "openai", "model": "coin"}},
            "authoring": {"behaviours": 1, "capabilities": 1, "proposers": 1, "review_rounds": 0},
            "training": {"protocol": protocol, "starters": False, "worlds": "tuned"} | training,
            "evaluation": {"instances": instances},
            "tasks": [
                {"id": name, "driver": "coins", "action_budget": 1, "cohort": cohort}
                for name, cohort in (("one", "train"), ("two", "train"), ("three", "unseen"))
            ],
        }
    )
    host = Host(project, Coins(), None, Progress(), Providers(opened={"coin": Flipper(seed, effect, offers)}))
    outputs = asyncio.run(_stages(host))
    kept = [module.id for harness in outputs["train"].harnesses.values() for module in harness.modules]
    verdict = main_comparison(outputs["route"]).overall.verdict
    return SimpleNamespace(verdict=verdict, kept_any=bool(kept), kept_planted=any("planted" in name for name in kept))


async def _stages(host):
    outputs, budget = {}, Budget(host.project.limits, SpendHistory(), Progress(), priced=False)
    for name in WHOLE_RUN:
        journal, inputs = Memory([], Artifacts()), [outputs[need] for need in STAGES[name].needs]
        try:
            outputs[name] = await STAGES[name].run(Context(name, host, journal, budget), *inputs)
        except NoWorldToTrainIn:
            outputs[name] = await STAGES[name].run(Context(name, host, journal, budget, finish=True), *inputs)
    return outputs
