"""Strict mocks of the hosted services. Each refuses what its service is known to refuse, thinks, and keeps a bill.

None was checked against its service, so each rule names where it was read. "pydantic-ai" is the source of
pydantic-ai-slim 2.84, and "the SDK" that of anthropic 2.x or openai.
"""

import base64
import hashlib
import json
import re
import struct
import threading
import zlib
from dataclasses import dataclass

from genai_prices import Usage, calc_price

from tests.support.loopback import LoopbackServer, QuietHandler
from tests.support.server import Refusal, stream
from trinity.config.model import SERVICES as KNOWN

THOUGHT, SAID, KEY = 1500, 8, "key-of-the-mock"


@dataclass
class Asked:
    """A request, in no protocol's form."""

    texts: list
    tools: list
    schema: dict | None
    images: int
    limit: int | None

    @property
    def tokens(self):
        return 40 + sum(map(len, self.texts)) // 4 + 100 * self.images


def _require(condition, message):
    if not condition:
        raise Refusal(400, json.dumps({"error": {"type": "invalid_request_error", "message": message}}))


def _nodes(value):
    below = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [node for each in below for node in _nodes(each)]


def _texts(value):
    fields = ("instructions", "text", "content", "output")
    return [node[key] for node in _nodes(value) for key in fields if isinstance(node.get(key), str) and node[key]]


def _images(value):
    return sum(node.get("type") in ("image", "image_url", "input_image") for node in _nodes(value))


def _stated(texts):
    """The schema that a prompt states, for a reply that the service does not hold to one."""
    found = re.search(r"which fits this schema: (\{.*)", "\n".join(texts))
    return found and json.loads(found[1])


class _Handler(QuietHandler):
    def do_POST(self):
        body, service = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        with service.lock:
            service.requests.append(body)
            try:
                if not service.admits(self.headers):
                    raise Refusal(401, "{}")
                status, (kind, data) = 200, service.answer(self.path, body)
            except Refusal as refusal:
                service.refusals.append(refusal.text)
                status, kind, data = refusal.status, "application/json", refusal.text.encode()
        self.begin(status, {"content-type": kind})
        self.wfile.write(data)


class Service(LoopbackServer):
    """`policy` takes an `Asked`, and gives a text, or a tool's name and its arguments."""

    #: Without an id in genai-prices, a million tokens cost $1 in, $0.10 from the cache, and $3 out.
    writes_cache, listed_as = False, None

    def __init__(self, policy):
        super().__init__(_Handler)
        self.policy, self.lock = policy, threading.Lock()
        self.bill, self.requests, self.refusals = 0.0, [], []
        #: How the next replies fail, after they were worked out and billed.
        self.failures = []
        self.thought = THOUGHT

    def admits(self, headers):
        return headers.get("authorization") == f"Bearer {KEY}"

    def work(self, asked):
        """Return the answer, or None if thinking used up the limit, and the tokens read, cached, written and made."""
        fits = asked.limit is None or asked.limit >= self.thought + SAID
        cached, written = asked.tokens // 2, asked.tokens // 4 * self.writes_cache
        made = self.thought + SAID if fits else asked.limit
        usage = Usage(
            input_tokens=asked.tokens, cache_read_tokens=cached, cache_write_tokens=written, output_tokens=made
        )
        if self.listed_as:
            self.last = float(calc_price(usage, self.model.partition(":")[2], provider_id=self.listed_as).total_price)
        else:
            self.last = (asked.tokens - cached + 0.1 * cached + 3 * made) / 1e6
        self.bill += self.last
        return self.policy(asked) if fits else None, (asked.tokens, cached, written, made)


class Chat(Service):
    def answer(self, path, body):
        if path != f"{self.path}/chat/completions":
            raise Refusal(404, "{}")
        texts, tools = _texts(body["messages"]), [tool["function"]["name"] for tool in body.get("tools", ())]
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema") or _stated(texts)
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        asked = Asked(texts, tools, schema, _images(body["messages"]), limit)
        self.check(body, asked, [each for each in body["messages"] if each.get("tool_calls")])
        answer, (read, cached, written, made) = self.work(asked)
        message = {"role": "assistant", "content": answer if isinstance(answer, str) else None}
        if isinstance(answer, tuple):
            function = {"name": answer[0], "arguments": json.dumps(answer[1])}
            message["tool_calls"] = [{"id": f"call{len(texts):05}", "type": "function", "function": function}]
        usage = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        usage["prompt_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": written}
        choice = {"message": message, "finish_reason": "length" if answer is None else "stop"}
        self.dress(response := {"choices": [choice], "usage": usage}, message, min(made, self.thought))
        return "application/json", json.dumps(response).encode()

    def check(self, body, asked, calling):
        """Refuse what this service refuses. `calling` holds the earlier messages with tool calls."""

    def dress(self, response, message, thought):
        response["usage"]["completion_tokens_details"] = {"reasoning_tokens": thought}


class OpenAI(Chat):
    model, variable, listed_as, writes_cache = "openai:gpt-5.6", "OPENAI_API_KEY", "openai", True

    def check(self, body, asked, calling):
        # The SDK, on `max_tokens` in completion_create_params.py: reasoning models do not take it.
        _require("max_tokens" not in body, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        # github.com/BerriAI/litellm/pull/34569
        _require(not asked.tools, "Function tools are not supported in /v1/chat/completions. Use /v1/responses.")
        self.check_schema(body.get("response_format", {}).get("json_schema", {}))
        # github.com/weave-os/router/pull/589: a limit that leaves no visible token is a 400.
        _require(asked.limit > self.thought, "Could not finish the message because max_tokens was reached.")

    def check_schema(self, wanted):
        # pydantic-ai, OpenAIJsonSchemaTransformer: strict objects are closed and require all, and some words are out.
        for node in _nodes(wanted.get("schema")) if wanted.get("strict") else ():
            closed = node.get("additionalProperties") is False and {*node["required"]} == {*node["properties"]}
            _require(closed or node.get("type") != "object", "Invalid schema for response_format 'reply'.")
            _require("uniqueItems" not in node and "oneOf" not in node, "Invalid schema for response_format 'reply'.")

    def answer(self, path, body):
        if path != f"{self.path}/responses":
            return super().answer(path, body)
        items, wanted = body["input"], body.get("text", {}).get("format", {})
        self.check_schema(wanted)
        # The SDK, on `include` in response_create_params.py: unstored reasoning goes back only encrypted.
        for before, item in zip([{}, *items], items, strict=False):
            _require(
                item.get("type") != "function_call" or before.get("encrypted_content"), "The reasoning is missing."
            )
        texts, tools = _texts([{"instructions": body.get("instructions")}, items]), body.get("tools", ())
        schema = wanted.get("schema") or _stated(texts)
        asked = Asked(texts, [tool["name"] for tool in tools], schema, _images(items), body.get("max_output_tokens"))
        answer, (read, cached, written, made) = self.work(asked)
        sealed = "sealed" if "reasoning.encrypted_content" in body.get("include", ()) else None
        output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": sealed}]
        if isinstance(answer, tuple):
            call = {"call_id": f"call{len(items)}", "name": answer[0], "arguments": json.dumps(answer[1])}
            output.append({"type": "function_call"} | call)
        elif answer:
            output.append(
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer}]}
            )
        usage = {"input_tokens": read, "output_tokens": made}
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": written}
        usage["output_tokens_details"] = {"reasoning_tokens": min(made, self.thought)}
        cut = {"reason": "max_output_tokens"} if answer is None else None
        return "application/json", json.dumps({"output": output, "incomplete_details": cut, "usage": usage}).encode()


class Azure(Chat):
    # pydantic-ai, providers/azure.py: the root of the v1 API.
    model, variable, listed_as, path = "azure:gpt-5", "AZURE_OPENAI_API_KEY", "azure", "/openai/v1"

    def check(self, body, asked, calling):
        # As for OpenAI.
        _require("max_tokens" not in body, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")


class Gemini(Chat):
    model, variable, listed_as = "gemini:gemini-3-pro-preview", "GEMINI_API_KEY", "google"

    def check(self, body, asked, calling):
        # github.com/lbjlaq/Antigravity-Manager/issues/139
        for message in calling:
            signed = message["tool_calls"][0].get("extra_content") == {"google": {"thought_signature": "signed"}}
            _require(signed, "Function call is missing a thought_signature in functionCall parts.")

    def dress(self, response, message, thought):
        response["usage"]["completion_tokens"] -= thought
        for call in message.get("tool_calls", ()):
            call["extra_content"] = {"google": {"thought_signature": "signed"}}


class DeepSeek(Chat):
    # Its list prices change with the hour, so the project gives them.
    model, variable = "deepseek:deepseek-v4-pro", "DEEPSEEK_API_KEY"

    def check(self, body, asked, calling):
        # pydantic-ai, providers/deepseek.py: chat completions take json_object, and not json_schema.
        kind = body.get("response_format", {}).get("type")
        _require(kind != "json_schema", "This response_format type is unavailable now")
        _require(not kind or "json" in " ".join(asked.texts).lower(), "The prompt must contain the word 'json'.")
        # github.com/borawong/AiMaMi/issues/8
        kept = all(each.get("reasoning_content") == "Hm." for each in calling)
        _require(kept, "The reasoning_content in the thinking mode must be passed back to the API.")

    def dress(self, response, message, thought):
        message["reasoning_content"] = "Hm."


class XAI(Chat):
    model, variable, listed_as = "xai:grok-4", "XAI_API_KEY", "x-ai"

    def dress(self, response, message, thought):
        # pydantic-ai, models/xai.py: reasoning tokens are counted apart from the completion's.
        response["usage"]["completion_tokens"] -= thought


class OpenRouter(Chat):
    # Its bill is not at the listed rates, but at those of the host which a call went to.
    model, variable = "openrouter:openai/gpt-5", "OPENROUTER_API_KEY"
    DETAILS = ({"type": "reasoning.encrypted", "data": "sealed"},)

    def check(self, body, asked, calling):
        # pydantic-ai, models/openrouter.py, for this rule, for `cost`, and for the two kinds of failure.
        _require(all(each.get("reasoning_details") == [*self.DETAILS] for each in calling), "Details are missing.")

    def dress(self, response, message, thought):
        message |= {"reasoning": "Hm.", "reasoning_details": self.DETAILS}
        response["usage"]["cost"] = self.last
        if (failure := self.failures and self.failures.pop()) == "finish":
            response["choices"][0]["finish_reason"] = "error"
        elif failure:
            self.bill -= self.last
            response.clear()
            response["error"] = {"code": failure, "message": "The host failed."}


class VLLM(Chat):
    model, variable, context = "vllm:thinker", "VLLM_API_KEY", 16_384

    def check(self, body, asked, calling):
        # github.com/vllm-project/vllm/issues/42474
        said = f"The maximum context length is {self.context} tokens. You requested {asked.limit} output tokens."
        _require(asked.tokens + (asked.limit or 1) <= self.context, said)

    def dress(self, response, message, thought):
        # pydantic-ai, `thinking_tags` in its profiles: with no parser the thinking stays in the text.
        ended = response["choices"][0]["finish_reason"] == "stop"
        opening = "" if ended and len(self.requests) % 2 else "<think>"
        message["content"] = opening + 'Is it {"answer": 0}?' + f"</think>{message['content'] or ''}" * ended


class Mistral(Chat):
    model, variable, listed_as = "mistral:magistral-medium-latest", "MISTRAL_API_KEY", "mistral"

    def dress(self, response, message, thought):
        # pydantic-ai, models/mistral.py: content is a list of thinking and text chunks.
        said = [{"type": "text", "text": message["content"]}] if message["content"] else []
        message["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, *said]


def _signature(body, messages):
    kept = re.sub(r', "cache_control": \{[^}]*\}', "", json.dumps([body.get("system"), body.get("tools"), messages]))
    return hashlib.sha256(kept.encode()).hexdigest()


class Claude(Service):
    model, variable, listed_as = "anthropic:claude-opus-5-6", "ANTHROPIC_API_KEY", "anthropic"
    writes_cache, path = True, ""

    def admits(self, headers):
        return headers.get("x-api-key") == KEY or super().admits(headers)

    def answer(self, path, body):
        _require(path == "/v1/messages", "No such path.")
        return "text/event-stream", stream(self.events(body)).encode()

    def check(self, body, schema):
        # pydantic-ai, profiles/anthropic.py: `thinking_always_enabled`, the most tokens, and recursive schemas.
        _require(body.get("thinking", {}).get("type") != "disabled", "thinking.type.disabled is not supported.")
        _require(body["max_tokens"] <= 128_000, f"max_tokens: {body['max_tokens']} > 128000, which is the maximum.")
        named = (schema or {}).get("$defs", {})
        for node in _nodes(schema):
            name = node.get("$ref", "").rpartition("/")[2]
            _require(not name or name in named, "output_config.format.schema: a reference leads nowhere.")
            _require(not name or f'/{name}"' not in json.dumps(named[name]), "Recursive schemas are not supported.")
            # The SDK's transform_schema, which is to give what the service takes, never writes these two side by side.
            _require(not node.keys() >= {"anyOf", "properties"}, "output_config.format.schema: anyOf has siblings.")
        # github.com/anomalyco/opencode/issues/48637
        for place, message in enumerate(body["messages"]):
            for block in (each for each in _nodes(message) if each.get("type") == "thinking"):
                bound = block["signature"] == _signature(body, body["messages"][:place])
                _require(bound, f"messages.{place}.content.0: Invalid `signature` in `thinking` block.")

    def events(self, body):
        self.check(body, schema := body.get("output_config", {}).get("format", {}).get("schema"))
        texts, tools = _texts([body.get("system"), body["messages"]]), [tool["name"] for tool in body.get("tools", ())]
        asked = Asked(texts, tools, schema or _stated(texts), _images(body["messages"]), body["max_tokens"])
        answer, (read, cached, written, made) = self.work(asked)
        signed = {"type": "signature_delta", "signature": _signature(body, body["messages"])}
        blocks = [({"type": "thinking", "thinking": "Hm.", "signature": ""}, signed)]
        if isinstance(answer, tuple):
            call = {"type": "tool_use", "id": f"call{len(texts)}", "name": answer[0], "input": {}}
            blocks.append((call, {"type": "input_json_delta", "partial_json": json.dumps(answer[1])}))
        elif answer:
            blocks.append(({"type": "text", "text": ""}, {"type": "text_delta", "text": answer}))
        usage = {"input_tokens": read - cached - written, "output_tokens": 1}
        usage |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": written}
        message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
        found = [{"type": "message_start", "message": message}]
        for index, (block, delta) in enumerate(blocks):
            found.append({"type": "content_block_start", "index": index, "content_block": block})
            found.append({"type": "content_block_delta", "index": index, "delta": delta})
            found.append({"type": "content_block_stop", "index": index})
        # The SDK, types/message.py: a reply that stops with schema_enforcement_failed is to be discarded.
        stop = self.failures.pop() if self.failures else "max_tokens" if answer is None else "end_turn"
        ending = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": made}}
        return [*found, ending, {"type": "message_stop"}]


class Bedrock(Claude):
    # The SDK's client for Bedrock, for the path, the signature and the frames.
    model, variable = "bedrock:us.anthropic.claude-opus-5-5", "AWS_SECRET_ACCESS_KEY"
    listed_as = "aws"

    def admits(self, headers):
        return headers.get("authorization", "").startswith("AWS4-HMAC-SHA256 Credential=mock/")

    def answer(self, path, body):
        _require(path == "/model/us.anthropic.claude-opus-5-5/invoke-with-response-stream", "No such path.")
        return "application/vnd.amazon.eventstream", b"".join(map(_frame, self.events(body)))


def _frame(event):
    fields = ((b":message-type", b"event"), (b":event-type", b"chunk"))
    head = b"".join(struct.pack(f">B{len(name)}sBH", len(name), name, 7, len(value)) + value for name, value in fields)
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    sizes = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    frame = sizes + struct.pack(">I", zlib.crc32(sizes)) + head + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


class Vertex(Claude):
    # The SDK's client for Vertex, for the path.
    model, variable, listed_as, path = "vertex:claude-opus-5-5", "MOCK_ACCESS_TOKEN", "google", "/v1"

    def answer(self, path, body):
        own = "/v1/projects/mock/locations/global/publishers/anthropic/models/claude-opus-5-5:streamRawPredict"
        return super().answer("/v1/messages" if path == own else path, body)


SERVICES = [Claude, Bedrock, Vertex, OpenAI, Azure, Gemini, DeepSeek, XAI, OpenRouter, VLLM, Mistral]


def table_for(service, monkeypatch):
    """The model's table, with its key in the usual variable. Both clouds get credentials, so that none are sought."""
    variables = {"AWS_ACCESS_KEY_ID": "mock", "AWS_REGION": "us-east-1", "ANTHROPIC_VERTEX_PROJECT_ID": "mock"}
    for name, value in (variables | {service.variable: KEY}).items():
        monkeypatch.setenv(name, value)
    table, provider = {"model": service.model}, service.model.partition(":")[0]
    # The mock stands for the service's own host, which alone gets its credentials.
    monkeypatch.setitem(
        KNOWN, provider, KNOWN[provider]._replace(origins=rf"http://127\.0\.0\.1:{service.server_port}")
    )
    if generic := {Claude: "ANTHROPIC_BASE_URL", OpenAI: "OPENAI_BASE_URL"}.get(type(service)):
        monkeypatch.setenv(generic, service.url)
        return table
    table |= {"api_key_env": service.variable} if isinstance(service, Vertex) else {}
    priced = isinstance(service, DeepSeek | VLLM)
    return (
        table
        | {"base_url": service.url}
        | ({"usd_per_mtok": {"input": 1, "cache_read": 0.1, "output": 3}} if priced else {})
    )
