"""Streams and failures in the forms that particular services give them."""

import asyncio
import json

import pytest

from tests.support.server import Refusal
from tests.support.shop_model import ShopModel
from trinity.config.model import ModelConfig
from trinity.core.messages import Message, ToolCall, ToolResult
from trinity.core.model import ProviderError, Request
from trinity.models.providers import open_model
from trinity.models.transport import reply_in
from trinity.models.wire.chat import CHAT

USAGE = {"prompt_tokens": 9, "completion_tokens": 5}


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def read(*events, ending="data: [DONE]\n\n"):
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + ending
    return reply_in(CHAT, stream.encode(), None, streamed=True)


def test_blocks_of_thinking_and_plain_text_add_up():
    thought = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]
    pieces = ["", thought, thought, "y", "es"]
    reply, response = read(*(delta(content=piece) for piece in pieces), delta("stop", content=""))
    kinds = [block["type"] for block in response["choices"][0]["message"]["content"]]
    assert (reply.text, kinds) == ("yes", ["thinking", "text"])


def test_a_stream_without_a_finish_reason_is_whole_only_if_it_says_done():
    events = delta(content="yes"), {"choices": [], "usage": USAGE}
    assert read(*events)[0].text == "yes"
    with pytest.raises(ProviderError, match="broke off"):
        read(*events, ending="")


def test_usage_is_read_where_groq_puts_it():
    assert read(delta("stop", content="yes") | {"x_groq": {"usage": USAGE}})[0].usage.output_tokens == 5


@pytest.mark.parametrize("field", ["code", "status_code"])
def test_an_error_in_a_stream_keeps_its_status_its_body_and_its_usage(field):
    failure = {"error": {field: 400, "message": "Token limit reached"}}
    with pytest.raises(ProviderError) as raised:
        read(delta(content="x"), failure | {"usage": USAGE})
    error = raised.value
    assert (error.kind, error.status, json.loads(error.body), error.usage.input_tokens) == ("rejected", 400, failure, 9)


def complete(server, provider, *messages):
    async def main():
        model = open_model(ModelConfig(**server.table(provider)))
        try:
            return await model.complete(Request(system="", messages=messages, max_tokens=99))
        finally:
            await model.close()

    return asyncio.run(main())


def test_mistral_gets_ids_of_nine_characters_and_no_user_turn_after_a_tools():
    called = Message(role="assistant", parts=(ToolCall(id="toolu_1", name="f", arguments="{}"),))
    shown = Message(role="user", parts=(ToolResult(call_id="toolu_1", text="x", images=(b"\x89PNG\r\n\x1a\n0000",)),))
    with ShopModel(lambda _: "Seen.") as server:
        complete(server, "mistral", Message.user("Look."), called, shown)
    sent = server.requests[0]["messages"]
    assert [each["role"] for each in sent] == ["user", "assistant", "tool", "assistant", "user"]
    assert len(sent[2]["tool_call_id"]) == 9 and sent[1]["tool_calls"][0]["id"] == sent[2]["tool_call_id"]


def test_a_call_that_groq_refuses_is_the_models_reply():
    def failing(_):
        failed = {"code": "tool_use_failed", "failed_generation": '{"name": "f", "arguments": {"y": 1}}'}
        raise Refusal(400, json.dumps({"error": failed}))

    with ShopModel(failing) as server:
        [call] = complete(server, "groq", Message.user("Call f.")).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("f", {"y": 1})
