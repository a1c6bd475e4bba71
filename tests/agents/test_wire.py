"""What a harness or a translation writes is valid at each service, and nothing is adapted in silence."""

import json
import re

import httpx2
import pytest

from tests.support import shop_agents as agents
from tests.support.server import Refusal
from tests.support.shop_model import RULE, chat, messages, responses
from trinity.models.wire import DIALECTS

ASKED = {"role": "user", "content": "What does item1 cost?"}
FUNCTION = {"name": "price", "description": "A price.", "parameters": agents.ARGUMENTS}
FIRST = {
    "chat": {"messages": [ASKED], "tools": [{"type": "function", "function": FUNCTION}]},
    "responses": {"input": [ASKED], "tools": [{"type": "function"} | FUNCTION]},
    "messages": {"messages": [ASKED], "max_tokens": 99, "tools": [{"name": "price", "input_schema": agents.ARGUMENTS}]},
}
CALL = {"tool": "price", "arguments": {"item": "item9"}}
SIGNED = {"extra_content": {"google": {"thought_signature": "signed"}}}


def module(hook, output):
    """It gives `output` until a tool has answered."""
    source = (
        f"def run(inputs, carry):\n    return (None if 'costs' in inputs['observation']['text'] else {output!r}), None"
    )
    return {"id": "m", "kind": "loop", "hook": hook, "description": "", "inputs": ["observation"], "source": source}


@pytest.fixture(scope="module")
def post():
    with httpx2.Client() as client:

        def send(llm, protocol, body):
            url, headers = llm.base_url + DIALECTS[protocol].path, {"x-api-key": llm.api_key}
            return client.post(url, json={"model": "m"} | body, headers=headers)

        yield send


def went_on(protocol, reply):
    """The agent's second request. Of a chat message it keeps only the standard fields, as many frameworks do."""
    if protocol == "chat":
        calls = [
            {key: call[key] for key in ("id", "type", "function")}
            for call in reply["choices"][0]["message"]["tool_calls"]
        ]
        result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "costs 3"}
        return FIRST["chat"] | {"messages": [ASKED, {"role": "assistant", "tool_calls": calls}, result]}
    if protocol == "messages":
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "costs 3"}
        turns = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
        return FIRST["messages"] | {"messages": [ASKED, *turns]}
    result = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": "costs 3"}
    return FIRST["responses"] | {"input": [ASKED, *reply["output"], result]}


def adapted(response):
    return json.loads(response.headers.get("x-trinity", "{}")).get("adapted", [])


def refuse(words):
    raise Refusal(400, json.dumps({"error": {"message": words}}))


def signing(*arguments):
    reply = chat(*arguments)
    for call in reply["choices"][0]["message"].get("tool_calls", ()):
        call |= SIGNED
    return reply


CALL_RULES = {
    "gemini": (lambda said: "extra_content" in said["tool_calls"][0], "Function call is missing a thought_signature"),
    "deepseek": (lambda said: "reasoning_content" in said, "The reasoning_content must be passed back to the API."),
    "mistral": (lambda said: re.fullmatch("[a-z0-9]{9}", said["tool_calls"][0]["id"]), "An id has a length of 9."),
}


@pytest.mark.parametrize("service", CALL_RULES)
def test_a_modules_call_keeps_the_rules_of_a_service_that_only_its_refusal_names(shop, serve, post, service):
    holds, words = CALL_RULES[service]
    shop.policy = lambda body: "Three." if holds(body["messages"][1]) else refuse(words)
    llm = serve(modules=[module("act", CALL)])
    second = went_on("chat", post(llm, "chat", FIRST["chat"]).json())
    assert [post(llm, "chat", second).status_code for _ in range(2)] == [200, 200] and len(shop.requests) == 3
    _, said, result = shop.requests[-1]["messages"]
    assert said["tool_calls"][0]["id"] == result["tool_call_id"]


def test_a_repaired_reply_keeps_its_ids_and_its_reasoning(shop, serve, post):
    shop.routes["/v1/chat/completions"], llm = signing, serve(modules=[module("repair", CALL)])
    said = post(llm, "chat", FIRST["chat"]).json()["choices"][0]["message"]
    function = {"name": "price", "arguments": '{"item":"item9"}'}
    assert said["tool_calls"] == [{"id": "call_0", "type": "function", "function": function} | SIGNED]
    assert said["reasoning_content"] == "Hm."
    thought, call = post(llm, "responses", FIRST["responses"]).json()["output"]
    assert (thought["id"], call["id"], call["call_id"], call["arguments"]) == (
        "rs_1",
        "fc_0",
        "call_0",
        '{"item":"item9"}',
    )


@pytest.mark.parametrize("hook", ["act", "repair"])
def test_another_replica_goes_on_from_the_id_of_a_response_that_a_module_wrote(shop, serve, post, hook):
    first = FIRST["responses"] | {"previous_response_id": "resp_stored"}
    reply = post(serve(modules=[module(hook, CALL)]), "responses", first).json()
    *_, result = went_on("responses", reply)["input"]
    post(
        serve(modules=[module(hook, CALL)]),
        "responses",
        first | {"input": [result], "previous_response_id": reply["id"]},
    )
    asked, *_, call, last = shop.requests[-1]["input"]
    assert (shop.requests[-1]["previous_response_id"], asked, last) == ("resp_stored", ASKED, result)
    assert (call["call_id"], call["arguments"]) == (result["call_id"], '{"item":"item9"}')


def test_a_modules_calls_in_one_stored_history_have_different_ids(serve, post):
    llm = serve(modules=[module("act", CALL)])
    replies = [post(llm, "responses", FIRST["responses"] | {"previous_response_id": name}).json() for name in "ab"]
    assert len({reply["output"][0]["call_id"] for reply in replies}) == 2


def test_claude_with_a_budget_for_thinking_goes_on_after_a_modules_call(shop, serve, post):
    shop.policy = lambda body: refuse("Expected `thinking` or `redacted_thinking`") if "thinking" in body else "Three."
    llm, thinking = serve("anthropic", modules=[module("act", CALL)]), {"type": "enabled", "budget_tokens": 50}
    second = went_on("messages", post(llm, "messages", FIRST["messages"]).json()) | {"thinking": thinking}
    assert adapted(post(llm, "messages", second)) == ["left out the field thinking, as a module changed this turn"]


def test_a_note_goes_beside_content_that_takes_no_text(shop, serve, post):
    advising = [module("advise", "Look.")]
    result = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "price"}]}
    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "find", "input": {}}]}
    turns = [ASKED, called, {"role": "user", "content": [result]}]
    post(serve("anthropic", modules=advising), "messages", FIRST["messages"] | {"messages": turns})
    assert shop.requests[0]["messages"][-1]["content"] == [result, {"type": "text", "text": "Note: Look."}]
    more = {"type": "additional_tools", "role": "developer", "tools": []}
    llm = serve(
        modules=[*advising, {"id": "p", "kind": "loop", "hook": "prompt", "description": "", "prompt": "Be kind."}]
    )
    post(llm, "responses", {"input": [more, ASKED, {"role": "assistant", "content": "Loading."}, more]})
    assert shop.requests[1]["input"][-2:] == [more, {"role": "user", "content": "Note: Look."}]
    assert shop.requests[1]["input"][0] == more and "Be kind." in json.dumps(shop.requests[1])


def test_the_request_after_a_veto_holds_only_what_the_service_takes(shop, serve, post):
    def unstored(*arguments):
        reply = responses(*arguments) | {"store": False}
        del reply["output"][0]["encrypted_content"]
        reply["output"].append({"type": "custom_tool_call", "call_id": "c", "name": "sh", "input": "ls"})
        return reply

    llm = serve(modules=[module("veto", "No.")])
    post(llm, "chat", FIRST["chat"])
    said = shop.requests[1]["messages"][1]
    assert "x_vendor" not in json.dumps(said) and said["reasoning_content"] == "Hm."
    post(llm, "responses", FIRST["responses"] | {"conversation": "conv_1"})
    assert [item["type"] for item in shop.requests[-2]["input"]] == ["function_call_output"]
    shop.routes["/v1/responses"] = unstored
    post(llm, "responses", FIRST["responses"])
    _, call, result = shop.requests[-2]["input"]
    assert "id" not in call and call["call_id"] == result["call_id"]


def test_what_modules_cannot_handle_passes_unchanged_and_is_marked(shop, serve, post):
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "sh", "input": "ls"}
    shop.routes["/v1/responses"] = lambda *given: responses(*given) | {"output": [custom]}
    shop.routes["/v1/messages"] = lambda *given: messages(*given) | {"stop_reason": "pause_turn"}
    vetoing, acting = [module("veto", "No.")], [module("act", CALL)]
    replies = [
        post(serve("anthropic", modules=vetoing), "messages", FIRST["messages"]),
        post(serve(modules=vetoing), "responses", FIRST["responses"]),
        post(serve(modules=acting), "responses", FIRST["responses"] | {"conversation": "conv_1"}),
    ]
    reasons = [json.loads(reply.headers["x-trinity"])["unchanged"] for reply in replies]
    assert all(map(re.search, ["paused", "custom_tool_call", "stores this conversation"], reasons))
    assert len(shop.requests) == 3 and replies[2].json()["output"] == [custom]


def test_a_tool_module_reaches_a_model_that_takes_tools_only_in_the_responses_api(shop, serve, post):
    shop.policy = lambda body: refuse("Use /v1/responses for function tools.") if "messages" in body else "Hello."
    reply = post(serve(modules=[module("tool", RULE)]), "chat", {"messages": [ASKED]})
    assert reply.json()["choices"][0]["message"]["content"] == "Hello." and "Responses API" in adapted(reply)[0]


@pytest.mark.parametrize("protocol", ["messages", "responses", "chat"])
def test_reasoning_comes_back_through_another_protocol_on_any_replica(shop, serve, post, protocol):
    shop.routes["/v1/chat/completions"], provider = signing, "openai" if protocol == "messages" else "anthropic"
    reply = post(serve(provider), protocol, FIRST[protocol]).json()
    post(serve(provider), protocol, went_on(protocol, reply))
    _, said, result = shop.requests[-1]["messages"]
    if provider == "openai":
        assert said["reasoning_content"] == "Hm." and said["tool_calls"][0].items() >= SIGNED.items()
        assert said["tool_calls"][0]["id"] == result["tool_call_id"] == "call_0"
    else:
        thought, call = said["content"]
        assert (thought["signature"], call["id"], result["content"][0]["tool_use_id"]) == ("after 1", *["toolu_0"] * 2)


def test_stored_history_works_before_a_model_that_stores_nothing(shop, serve, post):
    llm = serve("anthropic")
    reply = post(llm, "responses", FIRST["responses"]).json()
    *_, result = (whole := went_on("responses", reply))["input"]
    reference = {"type": "item_reference", "id": reply["output"][0]["id"]}
    for changes in [
        {},
        {"input": [result], "previous_response_id": reply["id"]},
        {"input": [ASKED, reference, result]},
    ]:
        assert post(llm, "responses", whole | changes).status_code == 200
    assert shop.requests[1] == shop.requests[2] == shop.requests[3]


def test_claude_codes_own_fields_are_carried_or_named_once_in_the_log(shop, serve, post, caplog):
    own = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "context_management": {"edits": []}}
    llm, named = serve(), ["left out the field thinking", "left out the field context_management"]
    assert [adapted(post(llm, "messages", FIRST["messages"] | own)) for _ in range(2)] == [named] * 2
    assert shop.requests[0]["reasoning_effort"] == "high" and caplog.text.count("context_management") == 1
    assert adapted(post(llm, "messages", FIRST["messages"])) == []


def test_codexs_own_tools_are_offered_as_functions_and_called_in_their_own_form(shop, serve, post):
    shop.policy = lambda body: [("patch", {"input": "+a"}), ("price", {"item": "item1"})]
    shelf = {"type": "namespace", "name": "shop", "tools": [{"type": "function", "strict": True} | FUNCTION]}
    tools = [{"type": "custom", "name": "patch"}, shelf, {"type": "web_search"}]
    body = {
        "input": [ASKED],
        "tools": tools,
        "max_output_tokens": 99,
        "reasoning": {"summary": "auto", "effort": "none"},
    }
    reply = post(llm := serve("anthropic"), "responses", body)
    patch, price = reply.json()["output"]
    assert (patch["type"], patch["input"], price["namespace"]) == ("custom_tool_call", "+a", "shop")
    assert all(map(re.search, ["reasoning.summary", "web_search", "effort to low"], adapted(reply)))
    result = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done."}
    post(llm, "responses", body | {"input": [ASKED, patch, result]})
    _, said, answered = (sent := shop.requests[1])["messages"]
    assert said["content"][-1]["input"] == {"input": "+a"} and answered["content"][0]["tool_use_id"] == "toolu_0"
    assert [tool.get("strict") for tool in sent["tools"]] == [None, True] and sent["output_config"] == {"effort": "low"}


def test_a_setting_that_the_model_refuses_is_adapted_and_not_tried_again(shop, serve, post):
    def strict(body):
        named = [name for name in ("temperature", "tool_choice") if name in body]
        return refuse(f"`{named[0]}` is not supported for this model.") if named else "Hello."

    shop.policy, llm = strict, serve("anthropic")
    body = FIRST["chat"] | {"temperature": 0, "tool_choice": "required", "max_tokens": 99}
    first, second = (adapted(post(llm, "chat", body)) for _ in range(2))
    assert first == second and "temperature" in first[0] and "tool_choice" in first[1] and len(shop.requests) == 4
    assert shop.requests[-1]["system"][0]["text"] == "Reply by calling a tool."


def test_an_agent_that_sets_no_limit_gets_the_most_that_the_model_takes(shop, serve, post):
    shop.policy = lambda body: refuse("max_tokens: too many") if body.get("max_tokens", 0) > 64_000 else "Hello."
    [said] = adapted(post(serve("anthropic"), "chat", {"messages": [ASKED]}))
    assert shop.requests[-1]["max_tokens"] == 64_000 and "max_tokens to 64,000" in said
    del shop.routes["/v1/responses"]
    assert not adapted(post(serve(), "responses", {"input": "Hi."})) and "max_tokens" not in shop.requests[-1]


def test_under_a_cap_a_translated_reply_that_outgrows_the_added_limit_is_asked_for_again(shop, train):
    def long(answer, streamed, body):
        cut = messages(answer, streamed, body).replace("end_turn", "max_tokens").replace(": 10}", ": 8192}")
        return cut if body["max_tokens"] < 9000 else messages(answer, streamed, body)

    shop.routes["/v1/messages"] = long
    result = train(model=shop.table("anthropic"), max_usd=50)
    limits = {body["max_tokens"] for body in shop.requests}
    assert result.gain == 1 and min(limits) == 8192 and max(limits) > 9000
