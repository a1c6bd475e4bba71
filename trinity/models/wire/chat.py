"""OpenAI's chat completions, and what its Responses API shares with them."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trinity.core.data import JsonObject, legible
from trinity.core.messages import Content, Message, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.model import Reply, Request, Usage
from trinity.core.tools import Tool
from trinity.models.wire.content import Body, DataUrl, Located, TextField, parts_in, result_in
from trinity.models.wire.dialect import EMPTY, STANDARD_TIERS, Dialect, FailedReply, without_nulls, write_events

#: The fields that a stream repeats, where it sends all others in pieces.
_REPEATED = ("role", "id", "type", "name", "finish_reason", "native_finish_reason", "format", "channel")
_OPAQUE = ("function_call", "audio")
_FAILED = ("error", "insufficient_system_resource")
#: The fields of a message that hold reasoning, which its service wants back.
_SENT_BACK = ("reasoning_content", "reasoning_details", "extra_content")
_FINISH_REASONS = {"max_tokens": "length", "refusal": "content_filter"}
#: Models that search the web unasked, and report no count of their searches.
SEARCHING_MODELS = re.compile(r"-search-(preview|api)|:online$|^groq/compound")
_UNPRICED_CALLS = ("code_interpreter_call", "image_generation_call")
_TICKS_PER_DOLLAR = 10**10


class ChatCompletions(Dialect):
    name, path, reply_name = "chat", "/chat/completions", "a chat completion"
    limit_keys = ("max_completion_tokens", "max_tokens")
    translatable, effort_key = ("response_format", "stop"), "reasoning_effort"

    def metered(self, envelope: Body) -> Body:
        options = (envelope.get("stream_options") or {}) | {"include_usage": True}
        return envelope | {"stream_options": options} if envelope.get("stream") else envelope

    def why_opaque(self, response: Body) -> str | None:
        first, *others = response["choices"]
        if others:
            return "the reply has several choices"
        return next((f"the reply has the field {key}" for key in _OPAQUE if first["message"].get(key)), None)

    def walk(self, item: Body) -> Iterator[Located]:
        field = TextField(item, "content")
        if item["role"] == "tool":
            yield from result_in(field, item["tool_call_id"])
            return
        yield from parts_in(field, even_if_empty=item["role"] != "assistant")
        yield from ((_tool_call(number, call), None) for number, call in enumerate(item.get("tool_calls") or (), 1))

    def write_message(self, message: Message) -> list[Body]:
        if message.is_plain:
            return [{"role": message.role, "content": message.text}]
        images = [{"type": "image_url", "image_url": {"url": DataUrl(image)}} for image in message.images]
        if results := message.only(ToolResult):
            # A tool's result can hold no image.
            turns = [{"role": "tool", "tool_call_id": result.call_id, "content": result.text} for result in results]
            rest = images + [{"type": "text", "text": part.text} for part in message.only(Text)]
            return [*turns, {"role": "user", "content": rest}] if rest else [*turns]
        content = [*images, {"type": "text", "text": message.text}] if images else message.text
        return [{"role": message.role, "content": content} | _calls_and_reasoning(message)]

    def system_fields(self, envelope: Body) -> list[TextField]:
        return [TextField(item, "content") for item in envelope["messages"]]

    def replace_system(self, envelope: Body, text: str) -> None:
        envelope["messages"] = (envelope["messages"][:1] or [{"role": "system"}]) if text else []
        for field in self.system_fields(envelope):
            field.write(text)

    def read_tool(self, tool: Body) -> Tool | None:
        return read_function(tool["function"]) if tool.get("type", "function") == "function" else None

    def write_tool(self, tool: Tool, earlier: Body) -> Body:
        return earlier | {"type": "function", "function": earlier.get("function", {}) | write_function(tool)}

    def read_schema(self, body: Body) -> JsonObject | None:
        wanted = body.get("response_format") or {}
        return schema_in(wanted.get("json_schema", {}) | {"type": wanted.get("type")})

    def write_schema(self, body: Body, schema: JsonObject | None, *, strict: bool = False) -> None:
        body.pop("response_format", None)
        if schema is not None:
            wanted = without_nulls({"name": "reply", "schema": schema, "strict": strict or None})
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}

    def write_settings(self, request: Request, effort: str | None) -> Body:
        fields: Body = {"reasoning_effort": effort}
        if sampling := request.sampling:
            fields |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "stop": [*sampling.stop] or None}
            if request.tools and sampling.tool_choice != "auto":
                forced = {"type": "function", "function": {"name": sampling.tool}}
                fields["tool_choice"] = forced if sampling.tool else sampling.tool_choice
            if request.tools and not sampling.parallel_calls:
                fields["parallel_tool_calls"] = False
        return without_nulls(fields)

    def read_reply(self, response: Body) -> Reply:
        usage = openai_usage(response)
        if response.get("error"):
            raise FailedReply(response["error"], usage)
        choice = response["choices"][0]
        if (reason := choice.get("finish_reason")) in _FAILED:
            raise FailedReply(choice.get("error") or f"its finish_reason is {reason}", usage)
        message = choice["message"]
        refused = reason == "content_filter" or message.get("refusal")
        text = TextField(message, "content").text or message.get("refusal")
        calls = [_tool_call(number, call) for number, call in enumerate(message.get("tool_calls") or (), 1)]
        return Reply(
            parts=(*_reasoning(message, calls), *([Text(text=text)] if text else ()), *calls),
            stop="refusal" if refused else "max_tokens" if reason in ("length", "model_length") else "end",
            usage=usage,
        )

    def write_reply(self, reply: Reply, model: str, name: str) -> Body:
        calls = reply.tool_calls
        message = {"role": "assistant", "content": reply.text or (None if calls else "")} | _calls_and_reasoning(reply)
        reason = _FINISH_REASONS.get(reply.stop, "tool_calls" if calls else "stop")
        response = {"id": f"chatcmpl-{name}", "object": "chat.completion", "created": int(time.time()), "model": model}
        response["choices"] = [{"index": 0, "message": message, "finish_reason": reason}]
        if usage := reply.usage:
            response["usage"] = {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.input_tokens + usage.output_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cache_read_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
            }
        return response

    def items_in(self, response: Body) -> list[Body]:
        message = response["choices"][0]["message"]
        calls = [
            _call(_tool_call(number, call)) | without_nulls({"extra_content": call.get("extra_content")})
            if call.get("function")
            else call
            for number, call in enumerate(message.get("tool_calls") or (), 1)
        ]
        item = {"role": "assistant", "content": message.get("content") or ("" if calls else EMPTY)}
        # Some services refuse fields of their own replies, so only those that are known to be wanted go back.
        item |= {key: message.get(key) for key in (*_SENT_BACK, "reasoning")}
        return [without_nulls(item | {"tool_calls": calls or None})]

    def assemble(self, events: list[Body], *, is_done: bool = False) -> Body:
        response: Body = {"choices": []}
        for event in events:
            response |= {key: value for key, value in event.items() if key != "choices" and value is not None}
            _merge(response, {"choices": [{"index": 0} | choice for choice in event.get("choices") or ()]})
        if "error" in response:
            raise FailedReply(response["error"], openai_usage(response))
        if not response["choices"][0].get("finish_reason") and not is_done:
            raise FailedReply("the stream broke off: it has no finish_reason", openai_usage(response))
        for choice in response["choices"]:
            choice["message"] = {"role": "assistant", "content": None} | choice.pop("delta", {})
            for call in choice["message"].get("tool_calls") or ():
                call.pop("index", None)
            if not choice.get("finish_reason"):
                choice["finish_reason"] = "tool_calls" if choice["message"].get("tool_calls") else "stop"
        return response | {"object": "chat.completion"}

    def stream(self, response: Body, envelope: Body) -> bytes:
        chunk = {key: value for key, value in response.items() if key != "usage"} | {"object": "chat.completion.chunk"}
        events = []
        for index, choice in enumerate(response["choices"]):
            delta = {"role": "assistant"} | choice["message"]
            if delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(delta["tool_calls"])]
            ending = {key: value for key, value in choice.items() if key != "message"} | {"index": index, "delta": {}}
            events += [chunk | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}]
            events += [chunk | {"choices": [ending]}]
        if (envelope.get("stream_options") or {}).get("include_usage"):
            events.append(chunk | {"choices": [], "usage": response.get("usage")})
        return write_events(events) + b"data: [DONE]\n\n"


def read_function(fields: Body) -> Tool:
    schema = fields.get("parameters") or {"type": "object", "properties": {}}
    return Tool(name=fields["name"], description=fields.get("description") or "", input_schema=schema)


def write_function(tool: Tool) -> Body:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}


def schema_in(wanted: Body) -> JsonObject | None:
    is_json = wanted.get("type") in ("json_schema", "json_object")
    return (wanted.get("schema") or {"type": "object"}) if is_json else None


def _merge(whole: Body, piece: Body) -> None:
    """Add one chunk of a stream to those before it."""
    for key, value in piece.items():
        old = whole.get(key)
        if key == "content" and old and list in (type(old), type(value)):
            whole[key] = _joined_blocks(old, value)
        elif isinstance(value, dict) and isinstance(old, dict):
            _merge(old, value)
        elif isinstance(value, list):
            whole[key] = old = old or []
            for entry in value:
                same = [each for each in old if _index(entry) is not None and _index(each) == _index(entry)]
                _merge(same[0], entry) if same else old.append(entry)
        elif isinstance(value, str) and old:
            whole[key] = (value or old) if key in _REPEATED else old + value
        elif value is not None or old is None:
            whole[key] = value


def _joined_blocks(*contents: Any) -> list[Body]:
    """Join contents of which some are lists of blocks and some plain text, as Mistral streams them."""
    joined: list[Body] = []
    for content in filter(None, contents):
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if joined and joined[-1]["type"] == block["type"] in ("text", "thinking"):
                _merge(joined[-1], block)
            else:
                joined.append(block)
    return joined


def _index(entry: Any) -> Any:
    return entry.get("index") if isinstance(entry, dict) else None


def _call(call: ToolCall) -> Body:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _calls_and_reasoning(said: Content) -> Body:
    kept: Any = next((block for block in said.thinking if "chat" in block), {})
    calls = [_call(call) | kept.get("calls", {}).get(call.id, {}) for call in said.tool_calls]
    return {**kept.get("chat", {}), **({"tool_calls": calls} if calls else {})}


def _tool_call(number: int, call: Body) -> ToolCall:
    """Parse a tool call. Some servers give no id, or give the arguments as an object."""
    function = call.get("function") or call["custom"]
    arguments = function.get("arguments") or function.get("input") or "{}"
    return ToolCall(
        id=call.get("id") or f"call{number if number > 1 else ''}",
        name=function["name"],
        arguments=arguments if isinstance(arguments, str) else legible(arguments),
    )


def _reasoning(message: Body, calls: list[ToolCall]) -> list[ProviderBlock]:
    """Return what a service needs back to go on reasoning. The block is empty if it reasoned and needs nothing back."""
    fields = {key: message[key] for key in _SENT_BACK if message.get(key) is not None}
    own = zip(calls, message.get("tool_calls") or (), strict=True)
    signed = {call.id: {"extra_content": sent["extra_content"]} for call, sent in own if sent.get("extra_content")}
    thought = any(fields.values()) or message.get("reasoning") or [*TextField(message, "content").attachments()]
    block = ProviderBlock(block={"chat": fields, "calls": {**signed}})
    return [block] if thought or signed or (fields and calls) else []


def openai_usage(response: Body) -> Usage | None:
    """Read the usage in either of OpenAI's protocols. Return None if the response counts no tokens."""
    usage = response.get("usage") or (response.get("x_groq") or {}).get("usage") or {}
    sent, made = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    read, written = usage.get(f"{sent}_tokens"), usage.get(f"{made}_tokens")
    if read is None or written is None:
        return None
    of_input, of_output = (usage.get(f"{side}_tokens_details") or {} for side in (sent, made))
    # Some services bill reasoning that shows only in the total or the details.
    thinking = of_output.get("reasoning_tokens") or 0
    usd, tier = _stated_cost(usage), response.get("service_tier") or None
    apart = thinking if thinking > written and usd is None else 0
    uncounted = max((usage.get("total_tokens") or 0) - read - written, apart)
    calls = Counter(map(_kind_of, response.get("output") or ()))
    stated_searches = ((response.get("tool_usage") or {}).get("web_search") or {}).get("num_requests")
    searches = stated_searches or (usage.get("server_tool_use_details") or {}).get("web_search_requests")
    return Usage(
        input_tokens=read,
        output_tokens=written + uncounted,
        cache_read_tokens=of_input.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        cache_write_tokens=of_input.get("cache_write_tokens") or 0,
        hour_write_tokens=(of_input.get("cache_write_tokens_details") or {}).get("ttl_12h_tokens") or 0,
        thinking_tokens=max(thinking, uncounted),
        audio_input_tokens=of_input.get("audio_tokens") or 0,
        audio_output_tokens=of_output.get("audio_tokens") or 0,
        searches=searches or calls["web_search_call"],
        file_searches=calls["file_search_call"],
        usd=usd,
        tier=None if tier in STANDARD_TIERS else tier,
        unpriced=() if usd is not None else _unpriced(response, calls),
    )


def _kind_of(item: Body) -> Any:
    """The type of an output item. Opening a page that a search found has no fee, so that is no search."""
    browses = item.get("type") == "web_search_call" and (item.get("action") or {}).get("type", "search") != "search"
    return None if browses else item.get("type")


def _stated_cost(usage: Body) -> Any:
    if (ticks := usage.get("cost_in_usd_ticks")) is not None:
        return ticks / _TICKS_PER_DOLLAR
    cost = usage.get("cost")
    cost = cost.get("total_cost") if isinstance(cost, dict) else cost
    if type(cost) not in (int, float):
        return None
    if not usage.get("is_byok"):
        return cost
    # With the user's own key at OpenRouter, `cost` is only its fee, and the model's host bills the rest.
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
    return None if upstream is None else cost + upstream


def _unpriced(response: Body, calls: Counter[str]) -> tuple[str, ...]:
    found = [kind.removesuffix("_call") for kind in _UNPRICED_CALLS if calls[kind]]
    tools = [str(tool.get("type")) for tool in response.get("tools") or ()]
    found += [kind for kind in tools if kind.startswith("web_search_preview") and calls["web_search_call"]]
    return (*found, *["web search"] * bool(SEARCHING_MODELS.search(str(response.get("model")))))


CHAT = ChatCompletions()
