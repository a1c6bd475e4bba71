"""OpenAI's Responses API."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any

from trinity.core.data import JsonObject, compact, digest, legible, parse_json
from trinity.core.messages import Message, Part, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.model import Reply, Request
from trinity.core.schemas import object_of
from trinity.core.tools import Tool
from trinity.models.wire.chat import CHAT, openai_usage, read_function, schema_in, write_function
from trinity.models.wire.content import Body, DataUrl, Located, TextField, parts_in, result_in
from trinity.models.wire.dialect import MISSHAPEN, Dialect, FailedReply, blocks_of_type, without_nulls, write_events
from trinity.models.wire.ids import split_state, with_state

_CUT_SHORT = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}
_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
#: Items that the agent has to answer, beside calls of functions.
_OTHER_CALLS = re.compile(r"(custom_tool|computer|local_shell|shell|apply_patch|tool_search)_call|mcp_approval_request")
#: An agent that resends a history of more characters than this is taken not to use `previous_response_id`.
_RESENT_CHARS = 16_000


class Responses(Dialect):
    name, path, reply_name, items_key = "responses", "/responses", "a response", "input"
    limit_keys = ("max_output_tokens",)
    translatable = ("instructions", "text.format")
    effort_key, thinking_types = "reasoning.effort", ("reasoning",)

    def split(self, body: Body) -> tuple[Body, list[Body]]:
        """Put back what the ids of `response_for` carry.

        An `input` that is plain text leaves None in the envelope, so that `join` can write it as it came.
        """
        if unstored := split_state(body.get("previous_response_id"))[1]:
            own = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
            body = {key: value for key, value in body.items() if key != "previous_response_id"}
            body |= without_nulls({"previous_response_id": unstored["previous"], "input": [*unstored["items"], *own]})
        if isinstance(body.get("input"), list):
            body = body | {"input": [*map(_restored, body["input"])]}
        if isinstance(body.get("input"), str):
            return body | {"input": None}, [{"role": "user", "content": body["input"]}]
        return super().split(body)

    def join(self, envelope: Body, items: list[Body]) -> Body:
        if envelope["input"] is None and len(items) == 1 and isinstance(items[0].get("content"), str):
            return envelope | {"input": items[0]["content"]}
        return envelope | {"input": [*(envelope["input"] or ()), *items]}

    def response_for(self, reply: Reply, model: str, request: Request) -> Body:
        """No service stores a response that is written here. So its id carries its turn, and an item's id the item."""
        response = super().response_for(reply, model, request)
        if reply.origin or request.wire is None:
            return response
        envelope, tools = request.wire.envelope, {tool.get("name"): tool for tool in _tools_in(request)}
        output = [_as_defined(item, tools) for item in response["output"]]
        previous, items = envelope.get("previous_response_id"), _all_items(request)
        resends = not request.wire.is_chained and any(each.role == "assistant" for each in request.messages)
        if envelope.get("store") is not False and not (resends and len(compact(items)) > _RESENT_CHARS):
            response["id"] = with_state(response["id"], {"previous": previous, "items": [*items, *output]})
        name = digest([response["id"], len(items)])[:16]
        response["output"] = [
            item
            if "id" in item
            else item | {"id": with_state(f"{_PREFIXES.get(item['type'], 'item')}_{name}{place}", item)}
            for place, item in enumerate(output)
        ]
        return response

    def write(self, request: Request, model: str) -> Body:
        """In a `conversation` the service has stored a reply that was then vetoed, and all the input before it."""
        body = super().write(request, model)
        replies = [place for place, each in enumerate(request.messages) if isinstance(each.origin, dict)]
        if not (replies and body.get("conversation")):
            return body
        return body | {"input": [item for each in request.messages[replies[-1] + 1 :] for item in self.items_of(each)]}

    def state_of(self, reply: Reply) -> list[ProviderBlock]:
        """The service takes its reasoning back only before the item that followed it, so that item's id is kept."""
        output = reply.origin["output"] if reply.origin else []
        after = {each["type"]: each.get("id") for before, each in pairwise(output) if before["type"] == "reasoning"}
        kept = [part for part in reply.only(ProviderBlock) if part.block.get("type") != "refusal"]
        return [*kept, *[ProviderBlock(block={"after_reasoning": {**after}})] * bool(after)]

    def why_opaque(self, response: Body) -> str | None:
        if any(item["type"] == "function_call" for item in response["output"]):
            return None
        return next((f"the reply is a {item['type']}" for item in _unanswered(response["output"])), None)

    def with_functions(self, request: Request) -> tuple[Request, list[Body]]:
        """A custom tool takes free text, which becomes a function's one argument."""
        offered, known = _tools_in(request), {tool.name for tool in request.tools}
        defined = [_as_function(tool) if tool["type"] == "custom" else tool for tool in offered]
        more = [tool for tool in map(self.read_tool, defined) if tool and tool.name not in known]
        messages = tuple(each.with_parts(map(_as_function_part, each.parts)) for each in request.messages)
        return request.model_copy(update={"tools": (*request.tools, *more), "messages": messages}), defined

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
        tools = envelope["input"] and [item for item in envelope["input"] if "tools" in item]
        envelope |= {"instructions": text, "input": tools}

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
        """The items that are written here get no id, since the service does not know them."""
        said: list[Body] = [*map(_call, reply.tool_calls)]
        if reply.text or not reply.tool_calls:
            content = [{"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}]
            said.insert(0, {"type": "message", "role": "assistant", "content": content})
        kept: list[Body] = [block for block in reply.thinking if "type" in block]
        ids: Any = next((block["after_reasoning"] for block in reply.thinking if "after_reasoning" in block), {})
        said = [item | {"status": "completed"} for item in said]
        said[0] |= without_nulls({"id": ids.get(said[0]["type"])})
        while kept and kept[-1]["type"] == "reasoning" and not (kept[-1].get("encrypted_content") or "id" in said[0]):
            kept.pop()
        reason, usage = _CUT_SHORT.get(reply.stop), reply.usage
        return {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "error": None,
            "output": [*kept, *said],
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
        """Only calls of functions are answered by a harness, so any other that waits for the agent is left out."""
        waiting, is_stored = _unanswered(response["output"]), response.get("store") is not False
        items: list[Body] = []
        is_kept = False
        for item in reversed(response["output"]):
            if item["type"] != "reasoning":
                is_kept = item not in waiting
            else:  # Reasoning goes back only with the item after it.
                is_kept &= is_stored or bool(item.get("encrypted_content"))
            items += [item] * is_kept
        return [item if is_stored or item["type"] == "reasoning" else _without_id(item) for item in reversed(items)]

    def assemble(self, events: list[Body], *, is_done: bool = False) -> Body:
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


def _without_id(item: Body) -> Body:
    return {key: value for key, value in item.items() if key != "id"} if item["type"] in _PREFIXES else item


def _restored(item: Body) -> Body:
    """Return an item that `response_for` wrote, or a reference to one, as the service can take it."""
    if not (carried := split_state(item.get("id"))[1]):
        return item
    is_reference = item.get("type") in ("item_reference", None) and "role" not in item
    return {**carried} if is_reference else {key: value for key, value in item.items() if key != "id"}


def _unanswered(output: list[Body]) -> list[Body]:
    answered = {item.get("call_id") for item in output if item["type"].endswith("_output")}
    calls = (item for item in output if _OTHER_CALLS.fullmatch(item["type"]))
    return [item for item in calls if item.get("call_id", "") not in answered]


def _all_items(request: Request) -> list[Body]:
    """Return the agent's own `input`."""
    assert request.wire is not None
    sent = (each.origin for each in request.messages if isinstance(each.origin, list))
    return [*chain(request.wire.envelope["input"] or (), *sent)]


def _tools_in(request: Request) -> list[Body]:
    """Return every tool that a request defines, also inside its input or a namespace."""
    assert request.wire is not None
    holders = [request.wire.envelope, *(item for item in _all_items(request) if item.get("type") == "additional_tools")]
    return [
        inner | {"namespace": tool["name"]} if inner is not tool else tool
        for holder in holders
        for tool in holder.get("tools") or ()
        for inner in (tool["tools"] if tool["type"] == "namespace" else [tool])
    ]


def _as_function(custom: Body) -> Body:
    grammar = (custom.get("format") or {}).get("definition")
    text = without_nulls({"type": "string", "description": grammar and f"It fits this grammar:\n{grammar}"})
    fields = {"name": custom["name"], "description": custom.get("description"), "parameters": object_of(input=text)}
    return {"type": "function"} | fields


def _as_function_part(part: Part) -> Part:
    item: Body = part.block if isinstance(part, ProviderBlock) else {}
    if item.get("type") == "custom_tool_call":
        return ToolCall(id=item["call_id"], name=item["name"], arguments=legible({"input": item["input"]}))
    if item.get("type") == "custom_tool_call_output":
        return next(result_in(TextField(item, "output"), item["call_id"]))[0]
    return part


def _as_defined(item: Body, tools: Mapping[Any, Body]) -> Body:
    """Undo `with_functions` for a call of a function."""
    if item["type"] != "function_call" or not (tool := tools.get(item["name"])):
        return item
    item = item | without_nulls({"namespace": tool.get("namespace")})
    if tool["type"] != "custom":
        return item
    text = item.pop("arguments")
    with suppress(*MISSHAPEN):
        text = str(parse_json(text)["input"])
    return item | {"type": "custom_tool_call", "input": text}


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
