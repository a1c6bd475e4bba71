"""The endpoint, as an export serves it."""

import base64
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import httpx2
import openai
import pytest
from PIL import Image
from pydantic import BaseModel

import trinity
from tests.support import shop_agents as agents
from tests.support.server import Refusal
from tests.support.shop_model import CASES, EXTRA, RULE, shopkeeper
from trinity.models.transport import read_events
from trinity.models.wire import DIALECTS

PROVIDERS = {"chat": "openai", "responses": "openai", "messages": "anthropic"}
AGENTS = {"chat": agents.with_openai, "messages": agents.with_anthropic, "responses": agents.with_agents_sdk}
CASE, CACHED = CASES[0], {"cache_control": {"type": "ephemeral"}}
Image.new("RGB", (2, 2)).save(_file := io.BytesIO(), "PNG")
PNG = base64.b64encode(_file.getvalue()).decode()
URL = f"data:image/png;base64,{PNG}"
ASKED = {"type": "text", "text": CASE["question"]}
FUNCTION = {"name": "price", "description": "A price.", "parameters": agents.ARGUMENTS}
PLAIN = {
    "chat": {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": " Sell. "}]},
            {"role": "user", "content": [ASKED, {"type": "image_url", "image_url": {"url": URL, "detail": "low"}}]},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
    },
    "responses": {
        "instructions": " Sell. ",
        "input": [
            {"role": "user", "content": [ASKED | {"type": "input_text"}, {"type": "input_image", "image_url": URL}]}
        ],
        "tools": [{"type": "function", "strict": True} | FUNCTION],
    },
    "messages": {
        "system": [{"type": "text", "text": " Sell. "} | CACHED],
        "max_tokens": 9,
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
                    ASKED,
                ],
            }
        ],
        "tools": [{"name": "price", "description": "A price.", "input_schema": agents.ARGUMENTS} | CACHED],
    },
}


def module(body, hook="advise", inputs=("observation",), kind="inference", name="helper"):
    source = f"def run(inputs, carry):\n    {body}"
    return {"id": name, "kind": kind, "hook": hook, "description": "Helps.", "inputs": inputs, "source": source}


COUNTER = module(f"return f'Step {{carry or 0}}. {RULE}', (carry or 0) + 1", kind="memory")
VETO = module("return ('Not yet.' if isinstance(inputs['proposal'], dict) else None), None", "veto", ["proposal"])


def post(llm, protocol, body, **headers):
    url = llm.base_url + DIALECTS[protocol].path
    return httpx2.post(url, json={"model": "m"} | body, headers={"x-api-key": llm.api_key} | headers, verify=False)


def play(protocol, llm, case=CASE):
    import asyncio

    output = AGENTS[protocol](case, llm)
    return output if isinstance(output, str) else asyncio.run(output)


def items(body):
    return body.get("messages") or body["input"]


def extends(later, earlier):
    rest = [
        {key: value for key, value in body.items() if key not in ("messages", "input")} for body in (later, earlier)
    ]
    return rest[0] == rest[1] and items(later)[: len(items(earlier))] == items(earlier)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("protocol", PLAIN)
def test_the_empty_harness_changes_no_request_and_no_reply(shop, serve, protocol, streamed):
    body = PLAIN[protocol] | EXTRA | {"stream": streamed, "temperature": 0.5}
    body["tools"] = [*body["tools"], {"type": "web_search"}]
    llm = serve(PROVIDERS[protocol])
    through = post(llm, protocol, body, **{"anthropic-beta": "new"})
    direct = httpx2.post(shop.url + DIALECTS[protocol].path, json={"model": "m"} | body)
    assert shop.requests == [{"model": "m"} | body] * 2 and shop.headers[0]["anthropic-beta"] == "new"
    assert through.content == direct.content if streamed else through.json() == direct.json()
    assert llm.api_key not in str(shop.headers)


@pytest.mark.parametrize("protocol", PLAIN)
def test_a_harness_changes_only_its_own_parts(shop, serve, protocol):
    llm = serve(
        PROVIDERS[protocol], system_prompt="Be kind.", modules=[COUNTER], tool_descriptions={"price.item": "Its id."}
    )
    post(llm, protocol, PLAIN[protocol] | EXTRA)
    expected = json.dumps({"model": "m"} | PLAIN[protocol] | EXTRA).replace("Sell.", "Be kind.")
    expected = expected.replace("cost?", f"cost?\\nNote: Step 0. {RULE}\\n")
    assert shop.requests == [json.loads(expected.replace('"string"}', '"string", "description": "Its id."}'))]


@pytest.mark.parametrize("protocol", PLAIN)
def test_a_stream_that_was_held_back_adds_up_to_the_models_reply(shop, serve, protocol):
    body = PLAIN[protocol] | {"stream_options": {"include_usage": True}}
    llm = serve(PROVIDERS[protocol], modules=[module("return None, None", "veto")])
    events = read_events(post(llm, protocol, body | {"stream": True}).content)
    assert DIALECTS[protocol].assemble(events) == httpx2.post(shop.url + DIALECTS[protocol].path, json=body).json()


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("protocol", AGENTS)
def test_with_notes_each_request_extends_the_one_before(shop, serve, protocol, provider):
    assert play(protocol, serve(provider, modules=[COUNTER])) == CASE["answer"]
    first, second = (
        json.loads(json.dumps(each).replace(f", {json.dumps(CACHED)[1:-1]}", "")) for each in shop.requests
    )
    assert extends(second, first) and [json.dumps(second).count(f"Step {n}.") for n in range(4)] == [1, 1, 1, 0]


@pytest.mark.parametrize("protocol", AGENTS)
def test_a_proxy_that_saw_no_earlier_request_sends_the_same(shop, serve, protocol):
    play(protocol, serve(PROVIDERS[protocol]))
    own, shop.requests = shop.requests, []
    warm, cold = (serve(PROVIDERS[protocol], modules=[COUNTER]) for _ in range(2))
    for llm, body in [(warm, own[0]), (warm, own[1]), (cold, own[1])]:
        post(llm, protocol, body)
    assert shop.requests[1] == shop.requests[2] != own[1]


def test_thinking_that_was_signed_after_another_history_is_dropped_if_the_model_refuses_it(shop, serve):
    def strict(body):
        if "signature" in json.dumps(body):
            raise Refusal(400, "invalid signature")
        return "Fine."

    said = [{"type": "thinking", "thinking": "Hm.", "signature": "after 3"}, {"type": "text", "text": "Which?"}]
    earlier = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": said}]
    shop.policy, body = strict, {"max_tokens": 9, "messages": [*earlier, {"role": "user", "content": "Both."}]}
    assert post(serve("anthropic", modules=[VETO]), "messages", body).json()["content"][-1]["text"] == "Fine."


@pytest.mark.parametrize("protocol", PLAIN)
def test_an_overruled_veto_is_told_to_the_caller(shop, serve, protocol, caplog):
    reply = post(serve(PROVIDERS[protocol], modules=[VETO]), protocol, PLAIN[protocol])
    told = {"overruled": [{"module": "helper", "text": "Not yet."}] * 2}
    assert (len(shop.requests), reply.json()["trinity"], json.loads(reply.headers["x-trinity"])) == (3, told, told)
    assert "stands against the veto of helper: Not yet." in caplog.text


@pytest.mark.parametrize("protocol", AGENTS)
def test_modules_as_tools_asks_and_repairs_are_hidden_from_the_agent(shop, serve, protocol):
    def policy(body):
        said = json.dumps(body)
        return (
            "A fee." if "Any fee?" in said else shopkeeper(body) if RULE in said else [("module_rules", {"query": ""})]
        )

    rules = module(f"return {RULE!r}, None", "tool", ["query"], name="rules")
    repair = "p = inputs['proposal']; return (p + ' ' + inputs['ask']('Any fee?') if type(p) is str else None), None"
    shop.policy = policy
    llm = serve(PROVIDERS[protocol], modules=[rules, module(repair, "repair", ["proposal", "ask"])])
    assert play(protocol, llm) == f"{CASE['answer']} A fee."
    # The module is called again for the second reply, since its first answer was for one request only.
    assert len(shop.requests) == 5 and extends(shop.requests[2], shop.requests[0])


@pytest.mark.parametrize("hook", ["advise", "veto"])
def test_a_failing_module_lets_the_request_through_unchanged_and_is_logged(shop, serve, hook, caplog):
    reply = post(serve(system_prompt="New.", modules=[module("1 / 0", hook)]), "chat", PLAIN["chat"])
    assert shop.requests[-1] == {"model": "m"} | PLAIN["chat"] and reply.json()["choices"][0]["message"]["tool_calls"]
    assert "ZeroDivisionError" in reply.headers["x-trinity"] and "went through unchanged" in caplog.text


def test_a_new_system_prompt_spares_sub_agents_and_keeps_lines_that_vary(shop, serve):
    own = "You sell things, and you are polite to all who come.\nToday is Monday."
    llm = serve(own_prompt=own, system_prompt=f"{own}\n{RULE}")
    for prompt in [own, own.replace("Monday", "Friday") + "\nThe customer is 7.", "Summarise this."]:
        post(llm, "chat", {"messages": [{"role": "system", "content": prompt}, {"role": "user", "content": "Hi."}]})
    assert [body["messages"][0]["content"].splitlines()[-3:] for body in shop.requests] == [
        [*own.splitlines(), RULE],
        ["Today is Friday.", RULE, "The customer is 7."],
        ["Summarise this."],
    ]


@pytest.mark.parametrize(
    ("protocol", "provider"), [("chat", "anthropic"), ("responses", "anthropic"), ("messages", "openai")]
)
def test_another_protocol_carries_images_and_settings_and_names_what_it_cannot(shop, serve, protocol, provider):
    llm, forced = serve(provider), {"type": "any"} if protocol == "messages" else "required"
    assert post(llm, protocol, PLAIN[protocol] | {"temperature": 0.5, "tool_choice": forced}).status_code == 200
    [sent] = shop.requests
    assert (
        PNG in json.dumps(sent) and sent["temperature"] == 0.5 and sent["tool_choice"] in ("required", {"type": "any"})
    )
    linked = json.loads(json.dumps(PLAIN[protocol]).replace(PNG, ""))
    refused = post(llm, protocol, linked | EXTRA)
    assert refused.status_code == 400 and len(shop.requests) == 1
    assert "the field x_vendor, an image that is not an inline PNG" in refused.json()["error"]["message"]


def test_a_server_without_the_responses_api_gets_chat_completions(shop, serve):
    del shop.routes["/v1/responses"]
    assert play("responses", serve(modules=[COUNTER])) == CASE["answer"]


class Total(BaseModel):
    total: int


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_structured_output_and_usage_reach_each_sdk(shop, serve, provider):
    shop.policy = lambda body: '{"total": 5}' if '"total"' in json.dumps(body) else "No schema came."
    llm, asked = serve(provider, modules=[COUNTER]), [{"role": "user", "content": "Sum."}]
    chat = agents.openai_client(llm).chat.completions.parse(model="m", messages=asked, response_format=Total)
    response = agents.openai_client(llm).responses.parse(model="m", input="Sum.", text_format=Total)
    message = agents.anthropic_client(llm).messages.parse(model="m", max_tokens=9, messages=asked, output_format=Total)
    assert [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output] == [Total(total=5)] * 3
    assert [chat.usage.prompt_tokens, response.usage.input_tokens, message.usage.input_tokens] == [100] * 3


def test_the_sdks_stream_helpers_read_streams_from_another_protocol(serve):
    client, asked = agents.openai_client(serve("anthropic")), [{"role": "user", "content": "Hi."}]
    with client.responses.stream(model="m", input=asked) as stream:
        assert [each.delta for each in stream if each.type == "response.output_text.delta"] == ["Hello."]
    with client.chat.completions.stream(model="m", messages=asked, stream_options={"include_usage": True}) as stream:
        whole = stream.get_final_completion()
    assert (whole.choices[0].message.content, whole.usage.total_tokens) == ("Hello.", 110)


@pytest.mark.parametrize("protocol", AGENTS)
def test_a_model_without_tool_calls_plays_an_agent_that_has_tools(serve, protocol):
    def model(request):
        answer = shopkeeper({"messages": request["messages"], "tools": True})
        return {"action": answer if isinstance(answer, str) else {"tool": "price", "arguments": answer[0][1]}}

    assert play(protocol, serve(model), CASES[5]) == "15"


def test_a_stream_is_passed_on_as_it_comes_and_its_break_is_an_error(shop, serve):
    heard = threading.Event()
    shop.midway = lambda: heard.wait(60) and False
    client = agents.openai_client(serve(modules=[COUNTER]))
    chunks = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi."}], stream=True)
    assert next(chunks).choices[0].delta.role == "assistant"
    heard.set()
    with pytest.raises(openai.APIError, match="the stream broke off"):
        next(chunks)


def test_the_models_errors_come_in_the_agents_protocol_without_the_key(shop, serve, monkeypatch):
    def limited(_):
        raise Refusal(
            429, json.dumps({"error": {"message": "Slow down, sk-real-key-123.", "code": "own"}}), retry_after="3"
        )

    monkeypatch.setenv("OPENAI_API_KEY", "sk-real-key-123")
    shop.policy, llm, asked = limited, serve(), [{"role": "user", "content": "Hi."}]
    with pytest.raises(openai.RateLimitError) as same:
        agents.openai_client(llm, max_retries=0).chat.completions.create(model="m", messages=asked)
    with pytest.raises(anthropic.RateLimitError) as other:
        agents.anthropic_client(llm, max_retries=0).messages.create(model="m", max_tokens=9, messages=asked)
    assert (same.value.code, same.value.response.headers["retry-after"], len(shop.requests)) == ("own", "3", 2)
    assert other.value.body["error"]["type"] == "rate_limit_error" and "sk-real" not in f"{same.value} {other.value}"


def test_conversations_at_once_do_not_mix(serve):
    llm = serve(modules=[COUNTER])
    with ThreadPoolExecutor(15) as threads:
        assert [*threads.map(lambda case: play("chat", llm, case), CASES)] == [case["answer"] for case in CASES]


@pytest.mark.parametrize("protocol", PLAIN)
def test_a_misshapen_request_is_refused_and_reaches_no_model(shop, serve, protocol):
    llm, key = serve(PROVIDERS[protocol], modules=[COUNTER]), DIALECTS[protocol].items_key
    wrong = [[], 7, [7], [{"role": "user", "content": 7}], [{"role": "user", "content": [{}]}], [{"role": "cat"}]]
    bodies = [json.dumps({key: each}) for each in wrong] + ["", "[]", "{", "[" * 9999, '{"input": "\\ud800"}']
    bodies += [json.dumps(PLAIN[protocol] | each) for each in [{"tools": [7]}, {DIALECTS[protocol].limit_keys[0]: "9"}]]
    with httpx2.Client(headers={"x-api-key": llm.api_key}) as client:
        replies = [client.post(llm.base_url + DIALECTS[protocol].path, content=body) for body in bodies]
    assert {(each.status_code, each.json()["error"]["type"]) for each in replies} == {(400, "invalid_request_error")}
    assert post(llm, protocol, {key: [{"role": "user", "content": ""}] * 10_001}).status_code == 413
    assert shop.requests == []


def test_an_oversized_request_is_refused_before_its_body_is_sent(serve):
    llm = serve()
    with socket.create_connection(("127.0.0.1", urlsplit(llm.base_url).port), timeout=30) as line:
        head = f"POST /v1/messages HTTP/1.1\r\nhost: x\r\nx-api-key: {llm.api_key}\r\ncontent-length: 40000000\r\n\r\n"
        line.sendall(head.encode())
        assert line.recv(12) == b"HTTP/1.1 413"
        line.sendall(bytes(40_000_000))  # Or else the server waits ten seconds for it.


def test_the_key_is_needed_except_for_the_health_check(shop, serve, exporting):
    llm = serve()
    assert httpx2.get(llm.base_url.replace("/v1", "/health")).json() == {"status": "ok"}
    assert post(llm, "chat", PLAIN["chat"], **{"x-api-key": "other"}).status_code == 401
    assert [each.id for each in agents.openai_client(llm).models.list()] == ["m"]
    with trinity.load(exporting(), shop.table()) as trained:
        with pytest.raises(trinity.TrinityError, match="needs a key"):
            trained.serve(host="0.0.0.0", api_key="")
        with trained.serve(api_key="") as keyless:
            assert post(keyless, "chat", PLAIN["chat"], origin="http://page.example").status_code == 403
            assert post(keyless, "chat", PLAIN["chat"]).status_code == 200
    assert len(shop.requests) == 1


@pytest.mark.parametrize("protocol", AGENTS)
def test_an_act_module_can_call_the_agents_tools_and_answer_with_no_model(shop, serve, protocol):
    call = {"tool": "price", "arguments": {"item": "item2"}}
    body = f"return {call} if len(inputs['history']) < 2 else 'Twice ' + inputs['observation']['text'], None"
    llm = serve(PROVIDERS[protocol], modules=[module(body, "act", ["observation", "history"])])
    assert play(protocol, llm) == "Twice costs 6" and not shop.requests
