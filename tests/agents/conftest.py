import contextlib

import pytest

import trinity
from tests.support.exports import export_harness
from tests.support.plain_agents import CAREFUL, careful_model, plain, proposing, questions
from tests.support.shop_model import ShopModel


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
