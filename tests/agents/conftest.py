import contextlib

import pytest

import trinity
from tests.support.shop_model import ShopModel
from trinity.config.task import AgentConfig
from trinity.harness.export import Export, KnownTask, write_export
from trinity.harness.router import Routing, named_candidates


@pytest.fixture
def shop():
    with ShopModel() as model:
        yield model


@pytest.fixture
def exporting(tmp_path_factory):
    def export(**harness):
        harness, folder = trinity.Harness.model_validate(harness), tmp_path_factory.mktemp("export")
        task = KnownTask(description="", agent=AgentConfig(), harness=harness.id)
        fields = {"release": "0", "actor": {"model": "m"}, "agent": AgentConfig(), "trained_on": {}, "tested_on": ()}
        routing = Routing(candidates=named_candidates([harness]), records=())
        write_export(Export(routing=routing, tasks={"shop": task}, **fields), folder)
        return folder

    return export


@pytest.fixture
def serve(shop, exporting):
    """Serves a harness with these fields, in front of the shop's model."""
    with contextlib.ExitStack() as stack:

        def start(model="openai", **harness):
            model = shop.table(model) if isinstance(model, str) else model
            return stack.enter_context(trinity.load(exporting(**harness), model)).serve()

        kept = []
        yield lambda *model, **harness: kept.append(start(*model, **harness)) or kept[-1]
