"""Anthropic's Messages API."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from trinity.core.data import JsonObject, legible, parse_json
from trinity.core.driver import media_type
from trinity.core.messages import Content, Image, Message, Part, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.model import Reply, Request, Sampling, Usage
from trinity.core.tools import Tool
from trinity.models.wire.content import Body, Located, TextField, result_in
from trinity.models.wire.dialect import (
    EMPTY,
    STANDARD_TIERS,
    Dialect,
    FailedReply,
    blocks_of_type,
    without_nulls,
    write_events,
)

_THINKING = ("thinking", "redacted_thinking")
_STOPS: Body = {"max_tokens": "max_tokens", "model_context_window_exceeded": "max_tokens", "refusal": "refusal"}
_ERRORS = {404: "not_found_error", 413: "request_too_large", 529: "overloaded_error"}
_CHOICES: Body = {"any": "required", "tool": "required", "none": "none"}


class AnthropicMessages(Dialect):
    name, path, reply_name = "messages", "/messages", "a message"
    limit_keys = ("max_tokens",)
    translatable = ("system", "stop_sequences", "output_config.format", "output_format")
    effort_key, thinking_types = "output_config.effort", _THINKING

    def read_sampling(self, body: Body) -> Sampling:
        choice = body.get("tool_choice") or {}
        return Sampling(
            temperature=body.get("temperature"),
            top_p=body.get("top_p"),
            stop=body.get("stop_sequences") or (),
            tool_choice=_CHOICES.get(choice.get("type", ""), "auto"),
            tool=choice.get("name"),
            parallel_calls=not choice.get("disable_parallel_tool_use"),
        )

    def write_settings(self, request: Request, effort: str | None) -> Body:
        fields: Body = {"output_config": effort and {"effort": effort}}
        if sampling := request.sampling:
            fields |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
            fields["stop_sequences"] = [*sampling.stop] or None
            choice: Body = {"type": "any" if sampling.tool_choice == "required" else sampling.tool_choice}
            choice |= {"type": "tool", "name": sampling.tool} if sampling.tool else {}
            choice |= {} if sampling.parallel_calls or choice["type"] == "none" else {"disable_parallel_tool_use": True}
            fields |= {"tool_choice": choice} if request.tools and choice != {"type": "auto"} else {}
        return without_nulls(fields)

    def error(self, status: int, message: str) -> Body:
        kind = _ERRORS.get(status, super().error(status, message)["error"]["type"])
        return {"type": "error", "error": {"type": kind, "message": message}}

    def add_text(self, items: list[Body], text: str) -> None:
        if isinstance(content := items[-1]["content"], list):
            content.append({"type": "text", "text": text})
        else:
            items[-1]["content"] += f"\n{text}"

    def why_opaque(self, response: Body) -> str | None:
        return "the service paused the turn" if response.get("stop_reason") in ("pause_turn", "compaction") else None

    def without_thinking(self, items: list[Body]) -> list[Body]:
        for item in (item for item in items if isinstance(item["content"], list)):
            item["content"] = [block for block in item["content"] if block["type"] not in _THINKING] or item["content"]
        return items

    def walk(self, item: Body) -> Iterator[Located]:
        field, blocks = TextField(item, "content"), [] if isinstance(item["content"], str) else item["content"]
        results = [block for block in blocks if block["type"] == "tool_result"]
        for block in results:
            yield from result_in(TextField(block, "content"), block["tool_use_id"])
        others = {"content": [block for block in blocks if block["type"] not in ("tool_result", "tool_use")]}
        yield from ((each, None) for each in TextField(others, "content").attachments())
        if field.text or (item["role"] != "assistant" and not results):
            yield Text(text=field.text), field
        yield from ((_tool_call(block), None) for block in blocks if block["type"] == "tool_use")

    def write_message(self, message: Message) -> list[Body]:
        own = _own_blocks(message)
        is_paused = not (message.text or message.tool_calls) and any(each["type"] not in _THINKING for each in own)
        if is_paused or blocks_of_type(message, "text", "tool_use"):
            return [{"role": message.role, "content": own}]  # A turn with searches, as it came.
        # The API refuses a blank text block, and a turn that says nothing.
        parts = [part for part in message.parts if not isinstance(part, Text) or part.text.strip()]
        parts = [part for part in parts if not isinstance(part, ProviderBlock) or part.block in own]
        silent = all(isinstance(part, ProviderBlock | Image) for part in parts)
        return [{"role": message.role, "content": [*map(_block, parts + [Text(text="")] * silent)]}]

    def system_fields(self, envelope: Body) -> list[TextField]:
        own = [TextField(envelope, "system")] * bool(envelope.get("system"))
        return own + [TextField(item, "content") for item in envelope["messages"]]

    def replace_system(self, envelope: Body, text: str) -> None:
        envelope["messages"] = []
        if text:
            TextField(envelope, "system").write(text)
        else:
            envelope.pop("system", None)

    def read_tool(self, tool: Body) -> Tool | None:
        if "input_schema" not in tool:
            return None
        return Tool(name=tool["name"], description=tool.get("description") or "", input_schema=tool["input_schema"])

    def write_tool(self, tool: Tool, earlier: Body) -> Body:
        return earlier | tool.as_json()

    def read_schema(self, body: Body) -> JsonObject | None:
        wanted = (body.get("output_config") or {}).get("format") or body.get("output_format") or {}
        schema: JsonObject | None = wanted.get("schema")
        return schema

    def write_schema(self, body: Body, schema: JsonObject | None, *, strict: bool = False) -> None:
        body.pop("output_format", None)
        config = {key: value for key, value in (body.pop("output_config", None) or {}).items() if key != "format"}
        config |= {"format": {"type": "json_schema", "schema": kept}} if (kept := supported_schema(schema)) else {}
        body |= {"output_config": config} if config else {}

    def read_reply(self, response: Body) -> Reply:
        reason, usage = response.get("stop_reason"), _usage_in(response)
        if reason == "schema_enforcement_failed":
            raise FailedReply(f"it stopped with {reason}", usage)
        parts = tuple(part for part, _ in self.walk({"role": "assistant", "content": response["content"]}))
        return Reply(parts=parts, stop=_STOPS.get(reason or "", "end"), usage=usage)

    def write_reply(self, reply: Reply, model: str, name: str) -> Body:
        said: list[Body] = [{"type": "text", "text": reply.text}] if reply.text or not reply.tool_calls else []
        usage = reply.usage or Usage(input_tokens=0, output_tokens=0)
        ended = "tool_use" if reply.tool_calls else "end_turn"
        return {
            "id": f"msg_{name}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [*_own_blocks(reply), *said, *map(_block, reply.tool_calls)],
            "stop_reason": ended if reply.stop == "end" else reply.stop,
            "stop_sequence": None,
            "usage": {
                "input_tokens": max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0),
                "output_tokens": usage.output_tokens,
                "cache_read_input_tokens": usage.cache_read_tokens,
                "cache_creation_input_tokens": usage.cache_write_tokens,
            },
        }

    def items_in(self, response: Body) -> list[Body]:
        content = [block for block in response["content"] if block.get("text", EMPTY).strip()]
        is_silent = all(block["type"] in _THINKING for block in content)
        return [{"role": "assistant", "content": content + [{"type": "text", "text": EMPTY}] * is_silent}]

    def assemble(self, events: list[Body], *, is_done: bool = False) -> Body:
        if not any(event["type"] == "message_stop" for event in events):
            raise ValueError("the stream ended before message_stop")
        response: Body = {}
        blocks: dict[int, Body] = {}
        inputs: dict[int, str] = defaultdict(str)
        for event in events:
            if event["type"] == "message_start":
                response = event["message"]
            elif event["type"] == "content_block_start":
                blocks[event["index"]] = event["content_block"]
            elif event["type"] == "content_block_delta":
                inputs[event["index"]] += event["delta"].pop("partial_json", "")
                _apply_delta(blocks[event["index"]], event["delta"])
            elif event["type"] == "message_delta":
                counts = {key: count for key, count in (event.pop("usage", None) or {}).items() if count is not None}
                response |= event.pop("delta") | {"usage": response.get("usage", {}) | counts}
                response |= {key: value for key, value in event.items() if key != "type"}
        for index in (index for index, text in inputs.items() if text):
            blocks[index]["input"] = _arguments(inputs[index])
        return response | {"content": [*blocks.values()]}

    def stream(self, response: Body, envelope: Body) -> bytes:
        ending = {key: value for key, value in response.items() if key.startswith("stop_")}
        events: list[Body] = [{"type": "message_start", "message": response | dict.fromkeys(ending) | {"content": []}}]
        for index, block in enumerate(response["content"]):
            begun, deltas = _as_deltas(block)
            events.append({"type": "content_block_start", "index": index, "content_block": begun})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": ending, "usage": response.get("usage")})
        return write_events([*events, {"type": "message_stop"}])


def supported_schema(schema: JsonObject | None) -> Body | None:
    """Return the schema in the subset that structured output takes, or None if it has no such form."""
    if schema is None or _has_open_object(schema):
        return None
    import anthropic

    try:
        return anthropic.transform_schema(schema)
    except (ValueError, TypeError, AssertionError, LookupError):
        return None


def _has_open_object(schema: object) -> bool:
    """Structured output allows only listed properties, so it would force a map to be empty."""
    if isinstance(schema, list):
        return any(map(_has_open_object, schema))
    if not isinstance(schema, dict):
        return False
    kinds = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    is_map = not schema.get("properties") or schema.get("additionalProperties") or schema.get("patternProperties")
    return bool("object" in kinds and is_map and schema.get("additionalProperties") is not False) or _has_open_object(
        [*schema.values()]
    )


def _own_blocks(said: Content) -> list[Body]:
    """Return its thinking and its uses of server tools, without the reasoning of other protocols."""
    return [block for block in said.thinking if block.get("type") not in ("reasoning", None)]


def _block(part: Part) -> Body:
    match part:
        case Text():
            return {"type": "text", "text": part.text if part.text.strip() else EMPTY}
        case Image():
            data = base64.b64encode(part.data).decode()
            return {"type": "image", "source": {"type": "base64", "media_type": media_type(part.data), "data": data}}
        case ToolCall():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": _arguments(part.arguments)}
        case ToolResult():
            content = [*map(_block, Message.user(part.text, part.images).parts)]
            return {"type": "tool_result", "tool_use_id": part.call_id, "content": content}
        case ProviderBlock():
            return part.block


def _tool_call(block: Body) -> ToolCall:
    return ToolCall(id=block["id"], name=block["name"], arguments=legible(block["input"]))


def _arguments(text: str) -> Any:
    """This protocol has no form for arguments that were cut off or are not JSON, so those become none."""
    try:
        return parse_json(text)
    except ValueError:
        return {}


def _apply_delta(block: Body, delta: Body) -> None:
    for key, piece in delta.items():
        if key == "citation":
            block["citations"] = [*(block.get("citations") or ()), piece]
        elif key != "type":
            block[key] = (block.get(key) or "") + piece if isinstance(piece, str) else piece


def _as_deltas(block: Body) -> tuple[Body, list[Body]]:
    """Return the block as a stream begins it, and the deltas that complete it."""
    if "input" in block:
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": legible(block["input"])}]
    keys = [key for key in ("text", "thinking", "signature") if key in block and block["type"] in ("text", "thinking")]
    return block | dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]


def _usage_in(response: Body) -> Usage | None:
    """Read the usage. Only its `iterations` count compaction, an advisor and declined attempts."""
    if not (usage := response.get("usage")):
        return None
    whole, iterations = _usage_of_pass(usage), usage.get("iterations") or []
    kinds = {each["type"] for each in iterations}
    if kinds - {"message"}:
        mixed = bool(kinds - {"message", "compaction"})
        steps = [_usage_of_pass(each, each.get("model") if mixed else None) for each in iterations]
        steps += [whole] * kinds.isdisjoint({"message", "fallback_message"})
        whole = Usage.total(steps).model_copy(update={"steps": tuple(steps)})
    tools = usage.get("server_tool_use") or {}
    return Usage.model_validate(
        dict(whole)
        | {
            "thinking_tokens": (usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
            "searches": tools.get("web_search_requests") or 0,
            "tier": None if usage.get("speed") in STANDARD_TIERS else usage["speed"],
            "us_only": usage.get("inference_geo") == "us",
            # It is billed by the hour.
            "unpriced": ("code_execution",) if response.get("container") else (),
        }
    )


def _usage_of_pass(counts: Body, model: str | None = None) -> Usage:
    read, written = counts.get("cache_read_input_tokens") or 0, counts.get("cache_creation_input_tokens") or 0
    return Usage(
        input_tokens=counts["input_tokens"] + read + written,
        output_tokens=counts["output_tokens"],
        cache_read_tokens=read,
        cache_write_tokens=written,
        hour_write_tokens=(counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
        model=model,
    )


MESSAGES = AnthropicMessages()
