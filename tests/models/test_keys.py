"""A key goes only to the address that it is meant for."""

import asyncio
import contextlib

import pytest

from tests.support.server import ModelServer, Refusal
from trinity.config.model import ModelConfig
from trinity.config.variables import api_key
from trinity.core.errors import BadInput, TrinityError
from trinity.core.messages import Message
from trinity.core.model import Request
from trinity.harness.clients import UserModels
from trinity.models.providers import require_usable

VARIABLES = [
    *("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "TRINITY_API_KEY", "DEEPSEEK_API_KEY"),
    *("AZURE_OPENAI_API_KEY", "VLLM_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "MINE"),
]


@pytest.fixture(autouse=True)
def keys(monkeypatch, server):
    server.policy = lambda _: "Hello."
    for name in VARIABLES:
        monkeypatch.setenv(name, f"secret-{name}")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: secret-header\nX-Api-Key: secret-header")
    monkeypatch.setenv("AWS_REGION", "us-east-1")


def ask(model):
    async def go():
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((models := UserModels()).aclose)
            models.add("actor", model)
            await models.complete(Request(system="", messages=(Message.user("Hello?"),), max_tokens=9))

    asyncio.run(go())


def secrets_at(server):
    assert server.headers
    return {value.removeprefix("Bearer ") for sent in server.headers for value in sent.values() if "secret" in value}


@pytest.mark.parametrize("provider", ["openai", "anthropic", "deepseek", "azure", "vllm", "bedrock"])
def test_another_address_gets_only_the_key_that_is_named(server, provider):
    def refuse(_):
        raise Refusal(401)

    server.policy, table = refuse, {"model": f"{provider}:m", "base_url": server.url}
    with pytest.raises(TrinityError, match=r"no API key was sent.*api_key_env"):
        ask(table)
    assert secrets_at(server) == set()
    with pytest.raises(TrinityError, match="401"):
        ask(table | {"api_key_env": "MINE"})
    assert secrets_at(server) == {"secret-MINE"}


@pytest.mark.parametrize(
    ("provider", "variable", "sent"),
    [
        ("openai", "OPENAI_BASE_URL", set()),
        ("anthropic", "ANTHROPIC_BASE_URL", {"secret-header"}),
        ("openai", "TRINITY_BASE_URL", {"secret-TRINITY_API_KEY"}),
        ("anthropic", "TRINITY_BASE_URL", {"secret-TRINITY_API_KEY"}),
        ("vllm", "VLLM_BASE_URL", {"secret-VLLM_API_KEY"}),
        ("azure", "AZURE_OPENAI_ENDPOINT", {"secret-AZURE_OPENAI_API_KEY"}),
    ],
)
def test_an_address_in_a_variable_gets_only_what_belongs_to_that_variable(
    server, monkeypatch, provider, variable, sent
):
    monkeypatch.setenv(variable, server.url)
    ask(f"{provider}:m")
    assert secrets_at(server) == sent


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://API.openai.com:443/v1/", "secret-OPENAI_API_KEY"),
        ("https://eu.api.openai.com/v1", "secret-OPENAI_API_KEY"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com.example/v1", None),
        ("https://other.example/api.openai.com", None),
    ],
)
def test_a_services_own_host_is_told_from_one_that_looks_like_it(url, key):
    assert api_key(ModelConfig(model="openai:m", base_url=url)) == key


def test_the_key_for_a_gateway_does_not_go_to_a_service(monkeypatch):
    monkeypatch.setenv("TRINITY_BASE_URL", "https://gateway.example")
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(TrinityError, match="OPENAI_API_KEY"):
        api_key(ModelConfig(model="openai:m"))


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_key_does_not_follow_a_redirect(server, provider):
    def redirect(_):
        raise Refusal(307, location=f"{other.url}/messages")

    server.policy = redirect
    with ModelServer(lambda _: "Hello.") as other, pytest.raises(TrinityError, match="307"):
        ask({"model": f"{provider}:m", "base_url": server.url, "api_key_env": "MINE"})
    assert other.requests == []


def test_bedrock_without_a_region_is_refused_before_any_call(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    with pytest.raises(BadInput, match="AWS_REGION"):
        require_usable(ModelConfig(model="bedrock:m"), tmp_path)
