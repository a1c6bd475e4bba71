"""The table of providers."""

import asyncio

import pytest

from trinity.config.model import PROVIDERS, ModelConfig, Provider
from trinity.core.messages import Message
from trinity.core.model import Reply, Request
from trinity.models.providers import open_model


class Echo:
    def __init__(self, config, context):
        self.said = f"{config.model} at {config.temperature} in {context.folder.name}"

    async def complete(self, request):
        return Reply.of(self.said)


def test_a_new_provider_is_a_class_and_one_row(monkeypatch, tmp_path):
    monkeypatch.setattr("trinity.models.Echo", Echo, raising=False)
    monkeypatch.setitem(PROVIDERS, "echo", Provider("trinity.models:Echo", ("temperature",), {"temperature": "0.5"}))
    model = open_model(ModelConfig(model="echo:big", temperature=1.0), tmp_path)
    reply = asyncio.run(model.complete(Request(system="", messages=(Message.user("?"),), max_tokens=1)))
    assert reply.text == f"big at 1.0 in {tmp_path.name}"
    with pytest.raises(ValueError, match=r"names no temperature; add temperature = 0\.5"):
        ModelConfig(model="echo:big")
    with pytest.raises(ValueError, match="the echo provider has no base_url"):
        ModelConfig(model="echo:big", temperature=1.0, base_url="http://127.0.0.1:1")


def test_every_setting_that_a_provider_lists_exists():
    listed = {name for provider in PROVIDERS.values() for name in (*provider.settings, *provider.required)}
    assert listed <= ModelConfig.model_fields.keys()
