"""OpenAI's Responses API."""

import time
from collections.abc import Iterator
from typing import Any

from trinity.core.data import JsonObject
from trinity.core.messages import Message, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.model import Reply, Request
from trinity.core.tools import Tool
from trinity.models.wire.chat import CHAT, openai_usage, read_function, schema_in, write_function
from trinity.models.wire.content import Body, DataUrl, Located, TextField, parts_in, result_in
from trinity.models.wire.dialect import Dialect, FailedReply, blocks_of_type, write_events

_CUT_SHORT = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}


class Responses(Dialect):
    name, path, reply_name, items_key = "responses", "/responses", "a response", "input"
    limit_keys = ("max_output_tokens",)
    translatable = ("instructions", "text", "include", "truncation")

    def split(self, body: Body) -> tuple[Body, list[Body]]:
        """An `input` that is plain text leaves None in the envelope, so that `join` can write it as it came."""
        if isinstance(body.get("input"), str):
            return body | {"input": None}, [{"role": "user", "content": body["input"]}]
        return super().split(body)

    def join(self, envelope: Body, items: list[Body]) -> Body:
        if envelope["input"] is None and len(items) == 1 and isinstance(items[0].get("content"), str):
            return envelope | {"input": items[0]["content"]}
        return envelope | {"input": [*(envelope["input"] or ()), *items]}

    def role_of(self, item: Body) -> Any:
        if "role" in item:
            return super().role_of(item)
        return "user" if item.get("type", "").endswith(("_output", "_response")) else "assistant"

    def error_event(self, status: int, message: str) -> Body:
        error = self.error(status, message)
        return {**error, **error["error"], "type": "error", "sequence_number": 0}

    def walk(self, item: Body) -> Iterator[Located]:
        if "role" in item:
            spoken = item["role"] == "assistant"
            field = TextField(item, "content", "output_text" if spoken else "input_text")
            yield from parts_in(field, even_if_empty=not spoken)
        elif item.get("type") == "function_call":
            yield ToolCall(id=item["call_id"], name=item["name"], arguments=item["arguments"] or "{}"), None
        elif item.get("type") == "function_call_output":
            yield from result_in(TextField(item, "output", "input_text"), item["call_id"])
        else:
            yield ProviderBlock(block=item), None

    def write_message(self, message: Message) -> list[Body]:
        results = [
            {"type": "function_call_output", "call_id": result.call_id, "output": result.text}
            for result in message.only(ToolResult)
        ]
        images = [{"type": "input_image", "image_url": DataUrl(image)} for image in message.images]
        text = "".join(part.text for part in message.only(Text))
        content = [*images, {"type": "input_text", "text": text}] if images else text
        said = [{"role": message.role, "content": content}] if content else []
        # Reasoning that is not stored can be sent back only encrypted, and only with what followed it.
        thought = [each for each in blocks_of_type(message, "reasoning") if each.get("encrypted_content")]
        own = [*said, *map(_call, message.tool_calls)]
        return [*results, *(thought if own else ()), *own]

    def system_fields(self, envelope: Body) -> list[TextField]:
        items = [TextField(item, "content", "input_text") for item in envelope["input"] or ()]
        return [TextField(envelope, "instructions")] * bool(envelope.get("instructions")) + items

    def replace_system(self, envelope: Body, text: str) -> None:
        envelope |= {"instructions": text, "input": envelope["input"] and []}

    def read_tool(self, tool: Body) -> Tool | None:
        return read_function(tool) if tool["type"] == "function" else None

    def write_tool(self, tool: Tool, earlier: Body) -> Body:
        # Unless told otherwise, this API makes a tool's schema strict, and so makes optional arguments required.
        return (earlier or {"strict": False}) | {"type": "function"} | write_function(tool)

    def read_schema(self, body: Body) -> JsonObject | None:
        return schema_in((body.get("text") or {}).get("format") or {})

    def write_schema(self, body: Body, schema: JsonObject | None, *, strict: bool = False) -> None:
        wanted = {"type": "json_schema", "name": "reply", "schema": schema, "strict": strict}
        body["text"] = (body.get("text") or {}) | {"format": {"type": "text"} if schema is None else wanted}

    def write_settings(self, request: Request, effort: str | None) -> Body:
        fields = CHAT.write_settings(request, None)
        if request.tools and request.sampling and request.sampling.tool:
            fields["tool_choice"] = {"type": "function", "name": request.sampling.tool}
        return fields | ({"reasoning": {"effort": effort}} if effort else {})

    def read_reply(self, response: Body) -> Reply:
        usage = openai_usage(response)
        if response.get("error") or response.get("status") == "failed":
            raise FailedReply(response.get("error") or "it failed", usage)
        parts = tuple(part for item in response["output"] for part, _ in self.walk(item))
        reason = (response.get("incomplete_details") or {}).get("reason")
        refused = reason == "content_filter" or any(
            isinstance(part, ProviderBlock) and part.block.get("type") == "refusal" for part in parts
        )
        return Reply(parts=parts, stop="refusal" if refused else "max_tokens" if reason else "end", usage=usage)

    def write_reply(self, reply: Reply, model: str, name: str) -> Body:
        output = blocks_of_type(reply, "reasoning")
        if reply.text or not reply.tool_calls:
            content = [{"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}]
            output.append({"type": "message", "id": f"msg_{name}", "role": "assistant", "content": content})
        output += [_call(call) | {"id": f"fc_{name}{place}"} for place, call in enumerate(reply.tool_calls)]
        reason, usage = _CUT_SHORT.get(reply.stop), reply.usage
        return {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": [item if item["type"] == "reasoning" else item | {"status": "completed"} for item in output],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": usage
            and {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.output_tokens,
                "total_tokens": usage.input_tokens + usage.output_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cache_read_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                },
                "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
            },
        }

    def items_in(self, response: Body) -> list[Body]:
        return [*response["output"]]

    def assemble(self, events: list[Body]) -> Body:
        for event in reversed(events):
            if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
                return {**event["response"]}
        raise ValueError("the stream broke off before response.completed")

    def stream(self, response: Body, envelope: Body) -> bytes:
        begun: Body = response | {"status": "in_progress", "output": [], "usage": None}
        events: list[Body] = [{"type": kind, "response": begun} for kind in ("created", "in_progress")]
        for index, item in enumerate(response["output"]):
            events += [event | {"output_index": index} for event in _item_events(item)]
        events.append({"type": "incomplete" if response.get("status") == "incomplete" else "completed"})
        events[-1]["response"] = response
        return write_events(
            event | {"type": f"response.{event['type']}", "sequence_number": number}
            for number, event in enumerate(events)
        )


def _item_events(item: Body) -> Iterator[Body]:
    emptied: Body = {"message": {"content": []}, "function_call": {"arguments": ""}}
    of_item = {"item_id": item.get("id")}
    yield {"type": "output_item.added", "item": item | emptied.get(item["type"], {})}
    if item["type"] == "function_call":
        yield of_item | {"type": "function_call_arguments.delta", "delta": item["arguments"]}
        yield of_item | {"type": "function_call_arguments.done", "name": item["name"], "arguments": item["arguments"]}
    for index, part in enumerate(item["content"] if item["type"] == "message" else ()):
        of_part, is_text = of_item | {"content_index": index}, part["type"] == "output_text"
        yield of_part | {"type": "content_part.added", "part": part | {"text": ""} if is_text else part}
        if is_text:
            yield of_part | {"type": "output_text.delta", "delta": part["text"], "logprobs": []}
            yield of_part | {"type": "output_text.done", "text": part["text"], "logprobs": []}
        yield of_part | {"type": "content_part.done", "part": part}
    yield {"type": "output_item.done", "item": item}


def _call(call: ToolCall) -> Body:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


RESPONSES = Responses()
