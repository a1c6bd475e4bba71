"""What a call is booked at, and what it reserves. The rates are the list prices of these models."""

import json
import math

import pytest

from trinity.config.model import ModelConfig
from trinity.config.prices import bill
from trinity.core.messages import Message
from trinity.core.model import ProviderError, Request, Usage
from trinity.models.bounds import bound_of
from trinity.models.transport import reply_in
from trinity.models.wire import DIALECTS
from trinity.models.wire.dialect import write_events

SONNET, GPT = "anthropic:claude-sonnet-4-6", "openai:gpt-5"
USER = [{"role": "user", "content": "Hello."}]
PLAIN = (9000 * 1.25 + 500 * 10) / 1e6


def worst_cost(request, config):
    return bound_of(request, config, {}).max_cost().usd


def tokens(read, written, **more):
    return {"input_tokens": read, "output_tokens": written, **more}


def claude(**usage):
    return "messages", {"content": [], "stop_reason": "end_turn", "usage": tokens(200, 10) | usage}


def response(*kinds, usage=None, **fields):
    output = [{"type": kind} if isinstance(kind, str) else kind for kind in kinds]
    return "responses", {"output": output, "usage": tokens(9000, 500) | (usage or {}), **fields}


def chat(**usage):
    choice = {"message": {"content": "x"}, "finish_reason": "stop"}
    return "chat", {"choices": [choice], "usage": {"prompt_tokens": 9000, "completion_tokens": 500} | usage}


OWN = tokens(200, 10, type="message")
HOUR = {"cache_creation_input_tokens": 50_000, "cache_creation": {"ephemeral_1h_input_tokens": 50_000}}
LONG = {"cache_write_tokens": 9000, "cache_write_tokens_details": {"ttl_12h_tokens": 9000}}
BILLS = {
    "compaction": (SONNET, claude(iterations=[tokens(55_000, 100, type="compaction"), OWN]), 0.1665 + 0.00075),
    "its cache": (SONNET, claude(iterations=[tokens(0, 0, type="compaction", **HOUR), OWN]), 0.3 + 0.00075),
    "advisor": (
        SONNET,
        claude(iterations=[OWN, tokens(2000, 20, type="advisor_message", model="claude-opus-4-8")]),
        0.0105 + 0.00075,
    ),
    "fast": ("anthropic:claude-opus-5-6", claude(speed="fast"), (200 * 8 + 10 * 40) / 1e6),
    "in the US": (SONNET, claude(inference_geo="us"), 1.1 * 0.00075),
    "searches": (
        GPT,
        response(*["web_search_call"] * 4, {"type": "web_search_call", "action": {"type": "open_page"}}),
        PLAIN + 0.04,
    ),
    "file searches": (GPT, response("file_search_call", "file_search_call"), PLAIN + 0.005),
    "priority": (GPT, response(service_tier="priority"), 2 * PLAIN),
    "flex": (GPT, response(service_tier="flex"), PLAIN / 2),
    "long cache": (GPT, response(usage={"input_tokens_details": LONG}), PLAIN + 9000 * 1.25 / 1e6),
    "audio": (
        "openai:gpt-audio",
        chat(prompt_tokens_details={"audio_tokens": 9000}, completion_tokens_details={"audio_tokens": 500}),
        (9000 * 32 + 500 * 64) / 1e6,
    ),
    "stated": ("openrouter:not/listed", chat(cost=2), 2),
    "stated in a response": ("openrouter:openai/gpt-5", response(usage={"cost": 0.5}), 0.5),
    "own key": (
        "openrouter:openai/gpt-5",
        chat(cost=0.1, is_byok=True, cost_details={"upstream_inference_cost": 2}),
        2.1,
    ),
    "ticks": ("xai:grok-4", chat(cost_in_usd_ticks=5 * 10**9), 0.5),
    "a gateway that states nothing": (GPT, chat(cost=0.0), PLAIN),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", BILLS)
def test_all_that_a_reply_was_billed_for_is_booked(name, streamed):
    model, (protocol, body), usd = BILLS[name]
    dialect = DIALECTS[protocol]
    data = dialect.stream(body, {"stream_options": {"include_usage": True}}) if streamed else json.dumps(body).encode()
    reply, _ = reply_in(dialect, data, None, streamed=streamed)
    assert bill(ModelConfig(model=model), Usage.model_validate(reply.usage.as_json())) == pytest.approx(usd)


@pytest.mark.parametrize(
    ("protocol", "event"),
    [
        ("chat", {"error": {"message": "No."}, "usage": chat()[1]["usage"]}),
        ("responses", {"type": "response.failed", "response": response(status="failed")[1]}),
    ],
)
def test_a_stream_that_fails_is_booked_by_the_tokens_that_it_counted(protocol, event):
    with pytest.raises(ProviderError) as failed:
        reply_in(DIALECTS[protocol], write_events([event]), None, streamed=True)
    assert failed.value.usage.input_tokens == 9000


def reserved(model, protocol, **fields):
    dialect = DIALECTS[protocol]
    body = {dialect.items_key: USER, dialect.limit_keys[0]: 1000} | fields
    return worst_cost(dialect.read(body, {}), ModelConfig(**model if isinstance(model, dict) else {"model": model}))


def showing(*blocks):
    return [{"role": "user", "content": [*blocks]}]


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PDF = {"type": "document", "source": {"type": "url", "url": "https://docs.example/a.pdf"}}
PACKED = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
PHOTO = {"type": "image_url", "image_url": {"url": "https://docs.example/a.jpg"}}
CACHED = [{"type": "text", "text": "x" * 100_000, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [PDF]}
COMPACT = {"edits": [{"type": "compact_20260112"}]}
STORED = tokens(390_000, 1000)


@pytest.mark.parametrize(
    ("model", "protocol", "fields", "usage"),
    [
        (GPT, "chat", {"n": 8}, tokens(9, 8000)),
        (GPT, "chat", {"max_tokens": 50_000}, tokens(9, 50_000)),
        (GPT, "chat", {"service_tier": "priority"}, tokens(9, 1000, tier="priority")),
        (GPT, "chat", {}, tokens(9, 1000, tier="priority")),
        (GPT, "chat", {"prediction": {"type": "content", "content": "x" * 9000}}, tokens(9, 10_000)),
        (GPT, "chat", {"functions": [{"name": "f", "description": "x" * 90_000}]}, tokens(90_000, 1000)),
        (GPT, "chat", {"messages": showing({"type": "file", "file": {"file_id": "f"}})}, STORED),
        ("openai:gpt-4o-mini", "chat", {"messages": showing(PHOTO)}, tokens(48_169, 1000)),
        ("openai:gpt-audio", "chat", {"modalities": ["audio"]}, tokens(9, 1000, audio_output_tokens=1000)),
        ("xai:grok-4", "chat", {}, tokens(9, 100_000)),
        (GPT, "responses", {"previous_response_id": "resp_1"}, STORED),
        (GPT, "responses", {"conversation": "conv_1"}, STORED),
        (GPT, "responses", {"input": [{"type": "item_reference", "id": "msg_1"}]}, STORED),
        (GPT, "responses", {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}, STORED),
        (GPT, "responses", {"tools": [{"type": "web_search"}], "max_tool_calls": 2}, tokens(780_000, 1000, searches=2)),
        (SONNET, "messages", {"messages": showing(PDF)}, STORED),
        (SONNET, "messages", {"messages": showing(PACKED)}, STORED),
        (SONNET, "messages", {"messages": showing(RESULT)}, STORED),
        (
            SONNET,
            "messages",
            {"system": CACHED},
            tokens(10**5, 1000, cache_write_tokens=10**5, hour_write_tokens=10**5),
        ),
        (SONNET, "messages", {"system": "x" * 10**5, "context_management": COMPACT}, tokens(200_000, 2000)),
        (SONNET, "messages", {"tools": [SEARCH | {"max_uses": 10}]}, tokens(401_468, 792, searches=10)),
        ("anthropic:claude-opus-5-6", "messages", {"speed": "fast"}, tokens(9, 1000, tier="fast", us_only=True)),
    ],
)
def test_a_reservation_covers_the_most_that_the_request_can_be_billed(model, protocol, fields, usage):
    assert bill(ModelConfig(model=model), Usage(**usage)) <= reserved(model, protocol, **fields) < math.inf


def test_trinitys_own_search_reserves_a_full_context():
    request, config = (
        Request(system="", messages=(Message.user("Find."),), max_tokens=9, searches=1),
        ModelConfig(model=SONNET),
    )
    assert worst_cost(request, config) >= bill(config, Usage(**tokens(999_000, 9, searches=1)))


@pytest.mark.parametrize(
    ("model", "protocol", "fields"),
    [
        (SONNET, "messages", {"tools": [SEARCH]}),
        (SONNET, "messages", {"tools": [{"type": "web_search_20260209", "max_uses": 1}]}),
        (SONNET, "messages", {"tools": [{"type": "advisor_20260301", "max_uses": 1}]}),
        (SONNET, "messages", {"fallbacks": "default"}),
        (SONNET, "messages", {"speed": "fast"}),
        (GPT, "responses", {"tools": [{"type": "web_search"}]}),
        (GPT, "responses", {"tools": [{"type": "code_interpreter"}], "max_tool_calls": 1}),
        (GPT, "responses", {"input": [{"type": "additional_tools", "role": "user", "tools": [{"type": "mcp"}]}]}),
        (GPT, "responses", {"prompt": {"id": "pmpt_1"}}),
        (GPT, "chat", {"web_search_options": {}}),
        ("openai:gpt-4o-search-preview", "chat", {}),
        ({"model": "anthropic:m", "usd_per_mtok": {"input": 1, "output": 1}}, "messages", {"messages": showing(PDF)}),
    ],
)
def test_work_that_nothing_limits_has_no_bound(model, protocol, fields):
    assert reserved(model, protocol, **fields) == math.inf


def test_what_only_looks_open_ended_reserves_little():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"type": "file", "content": [PDF]}}
    text = {"type": "document", "source": {"type": "text", "data": "Short."}}
    messages = [{"role": "assistant", "content": [call]}, *showing(text)]
    assert reserved(SONNET, "messages", messages=messages, tools=[{"type": "bash_20250124", "name": "bash"}]) < 0.1
    free = {"model": "vllm:m", "usd_per_mtok": {"input": 0, "output": 0}}
    assert reserved(free, "responses", tools=[{"type": "code_interpreter"}]) == 0
