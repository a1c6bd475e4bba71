import contextlib

import pytest

import trinity
from tests.support.exports import export_harness
from tests.support.one_stage import in_stage
from tests.support.plain_agents import CAREFUL, careful_model, plain, proposing, questions
from tests.support.projects import write_project
from tests.support.shop_model import ShopModel
from trinity.adapters.builtin.agent import OwnAgent
from trinity.adapters.playable import Case
from trinity.harness.module import Harness
from trinity.runtime.evaluate import run_batch
from trinity.runtime.player import EpisodeSpec


@pytest.fixture
def shop():
    with ShopModel() as model:
        yield model


@pytest.fixture
def exporting(tmp_path_factory):
    return lambda **harness: export_harness(tmp_path_factory.mktemp("export"), **harness)


@pytest.fixture
def serve(shop, exporting):
    """Serves a harness with these fields, in front of the shop's model."""
    with contextlib.ExitStack() as stack:

        def start(model="openai", **harness):
            model = shop.table(model) if isinstance(model, str) else model
            return stack.enter_context(trinity.load(exporting(**harness), model)).serve()

        kept = []
        yield lambda *model, **harness: kept.append(start(*model, **harness)) or kept[-1]


@pytest.fixture
def train(shop, tmp_path, monkeypatch):
    """`trinity.optimize` in the test's folder, for a model that is right only when it is told to be careful."""
    monkeypatch.chdir(tmp_path)
    shop.policy = careful_model

    def call(agent=plain, cases=None, **arguments):
        usual = {"model": shop.table(), "max_episodes": 16, "propose": proposing(system_prompt=CAREFUL)}
        return trinity.optimize(agent, cases or questions(), **usual | arguments)

    return call


@pytest.fixture
def batch(shop, tmp_path):
    """Plays an agent on some cases as exploration does, and returns the last harness's episodes.

    Each reply is the model's name, and each episode's feedback is the agent's output.
    """
    shop.policy = lambda body: body["model"]

    def play(agent, count=4, harnesses=None, **tables):
        cases, harnesses = questions(count), harnesses or [Harness()]

        async def work(context):
            [task], play.heard = context.project.tasks, context.progress
            context.environments.adopt(task, OwnAgent(agent, cases, lambda case, output: (0, output), None))
            specs = [EpisodeSpec(task, "practice", Case(id=each["q"], instance=each)) for each in cases]
            return (await run_batch(context, "explore", harnesses, specs))[harnesses[-1]]

        tables = {"models": {"own": shop.table()}, "roles": {"actor": "own"}} | tables
        return in_stage(
            write_project(
                tmp_path / "project", shop.url, tasks=[{"id": "t", "driver": "agent", "action_budget": 3}], **tables
            ),
            work,
        )

    return play
