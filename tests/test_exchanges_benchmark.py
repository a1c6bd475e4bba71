"""benchmarks/exchanges.py on one made-up exchange: it passes, and it fails when the proxy is broken."""

import asyncio
import json

from benchmarks.exchanges import Exchange, replay
from trinity.models import openai
from trinity.models.wire import chat

TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
REQUEST = {"messages": [{"role": "user", "content": "The time?"}], "tools": [TOOL]}
RESPONSE = {
    "choices": [{"message": {"role": "assistant", "content": "Noon."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11},
}
EXCHANGE = Exchange("made up", "mistral", "chat", REQUEST, 200, "application/json", json.dumps(RESPONSE))


def kinds_found():
    return {kind for _, kind, _ in asyncio.run(replay([EXCHANGE], "repair, to a call"))}


def test_it_finds_a_request_that_breaks_a_rule_and_usage_that_is_not_booked(monkeypatch):
    assert kinds_found() == set()
    monkeypatch.setattr(openai, "_fitted", lambda items, *_, **__: items)
    monkeypatch.setattr(chat, "openai_usage", lambda _: None)
    assert kinds_found() >= {"invalid", "misbooked"}
