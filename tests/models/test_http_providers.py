import asyncio
import base64
import time
from email.utils import formatdate

import pytest

from tests.support.server import Raw, Refusal, completion, events, stream
from trinity.config.model import ModelConfig
from trinity.core.messages import Message
from trinity.core.model import ProviderError, Request
from trinity.core.schemas import object_of
from trinity.models.providers import open_model
from trinity.models.transport import read_events, retry_after

PNG = b"\x89PNG\r\n\x1a\nrest"
REQUEST = Request(
    system="Be exact.",
    messages=(Message(role="user", text="Look.", images=(PNG,)),),
    reply_schema=object_of(n={"type": "integer", "minimum": 1}),
    max_tokens=9,
)
both = pytest.mark.parametrize("provider", ["anthropic", "openai"])


def call(provider, url, request=REQUEST, **settings):
    async def go():
        model = open_model(ModelConfig(provider=provider, model="m", base_url=url, **settings))
        try:
            return await model.complete(request)
        finally:
            await model.close()

    return asyncio.run(go())


def failure(provider, server, error, **settings):
    def policy(_):
        raise error

    server.policy = policy
    with pytest.raises(ProviderError) as caught:
        call(provider, server.url, **settings)
    return caught.value


@both
def test_a_request_carries_its_image_and_schema_and_the_reply_its_usage(provider, server):
    server.policy = lambda _: '{"n": 2}'
    reply = call(provider, server.url)
    assert (reply.text, reply.stop, reply.usage.input_tokens, reply.usage.output_tokens) == ('{"n": 2}', "end", 100, 10)
    sent = str(server.requests[0])
    assert base64.b64encode(PNG).decode() in sent and "Be exact." in sent and "'required': ['n']" in sent


@both
@pytest.mark.parametrize(
    ("status", "kind"), [(429, "throttled"), (500, "transient"), (529, "throttled"), (400, "rejected"), (401, "fatal")]
)
def test_a_refusal_is_sorted_and_not_retried_behind_the_ledgers_back(provider, server, status, kind):
    error = failure(provider, server, Refusal(status, retry_after="7"))
    assert (error.kind, error.maybe_billed, len(server.requests)) == (kind, False, 1)
    assert error.retry_after == (7 if status > 401 else None)


@both
def test_a_key_that_the_server_repeats_is_blanked(provider, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    error = failure(provider, server, Refusal(401, "bad key sk-very-secret"), api_key_env="MY_KEY")
    assert "sk-very-secret" in str(server.headers[0]) and "sk-very-secret" not in str(error)


@both
def test_a_garbled_reply_may_have_been_billed(provider, server):
    error = failure(provider, server, Raw("<html>"))
    assert (error.kind, error.maybe_billed) == ("transient", True)


@pytest.mark.parametrize("ending", [[], [{"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}]])
def test_a_stream_that_breaks_off_is_no_reply(server, ending):
    error = failure("anthropic", server, Raw(stream(events('{"n": 2}')[:-1] + ending)))
    assert (error.kind, error.maybe_billed) == ("transient", True)


def test_anthropic_streams_caches_and_sends_thinking_back(server):
    def policy(_):
        raise Raw(stream(events("done", thinking="hm")))

    server.policy = policy
    reply = call("anthropic", server.url, thinking=True, effort="low")
    assert (reply.usage.cache_read_tokens, reply.usage.cache_write_tokens) == (20, 10)
    turns = (*REQUEST.messages, Message(role="assistant", text=reply.text, thinking=reply.thinking), *REQUEST.messages)
    call("anthropic", server.url, REQUEST.model_copy(update={"messages": turns}))
    first, second = server.requests
    assert (first["stream"], first["thinking"], first["output_config"]["effort"]) == (True, {"type": "adaptive"}, "low")
    assert "cache_control" in first["system"][0] and "cache_control" in second["messages"][-1]["content"][-1]
    assert second["messages"][1]["content"][0] == {"type": "thinking", "thinking": "hm", "signature": "sig"}


def test_anthropic_is_not_given_a_schema_that_it_would_empty(server):
    server.policy = lambda _: "{}"
    call("anthropic", server.url, REQUEST.model_copy(update={"reply_schema": object_of(answer={"type": "object"})}))
    assert "output_config" not in server.requests[0]


@pytest.mark.parametrize(
    ("provider", "body", "stop"),
    [
        ("anthropic", stream(events("x", "max_tokens")), "max_tokens"),
        ("anthropic", stream(events("x", "refusal")), "refusal"),
        ("openai", completion("x", "length"), "max_tokens"),
        ("openai", completion(None, "content_filter"), "refusal"),
    ],
    ids=lambda value: value[:10],
)
def test_stop_reasons_are_kept(server, provider, body, stop):
    def policy(_):
        raise Raw(body)

    server.policy = policy
    assert call(provider, server.url).stop == stop


def test_retry_after_may_be_a_date_or_junk():
    assert 50 < retry_after({"retry-after": formatdate(time.time() + 60, usegmt=True)}) <= 60
    assert [retry_after({"retry-after": value}) for value in ("soon", "nan", "", "-3")] == [None, None, None, 0]


def test_events_are_read_whatever_ends_their_lines():
    sent = b': ping\r\n\r\nevent: a\r\ndata: {"a":\r\ndata: "\xe2\x80\xa8"}\r\n\r\ndata: [DONE]\r\rdata:{"b": 2}'
    assert read_events(sent) == [{"a": "\u2028"}, {"b": 2}]
