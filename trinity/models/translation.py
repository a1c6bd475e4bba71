"""Adapting a request to a model that speaks another protocol, or lacks tool calls or structured output."""

from collections.abc import Collection
from typing import Any

from trinity.core.data import JsonObject, compact, digest, legible
from trinity.core.messages import Message, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.model import Complete, ProviderError, Reply, Request, Sampling
from trinity.core.prompts import render
from trinity.core.schemas import definitions_of, object_of
from trinity.core.tools import schema_of_calls


async def complete_for_agent(
    model: Complete, request: Request, protocols: Collection[str], native_tools: bool
) -> Reply:
    """Answer an agent's request with a model that speaks `protocols`. Raises ProviderError, and what `model` raises."""
    assert request.wire is not None
    if request.wire.protocol in protocols and (native_tools or not request.tools):
        return await model(request)
    plain = without_wire(request)
    if native_tools:
        return await model(plain)
    sampling = plain.sampling or Sampling()
    plain = plain.model_copy(update={"messages": tuple(map(_with_tools_as_text, plain.messages))})
    if plain.tools and sampling.tool_choice != "none":
        return await _complete_with_tools_in_schema(model, plain, sampling)
    reply = await model(plain.model_copy(update={"tools": ()}))
    cuts = [at for stop in sampling.stop if stop and (at := reply.text.find(stop)) >= 0]
    return Reply(parts=(Text(text=reply.text[: min(cuts)]),), usage=reply.usage) if cuts else reply


def without_wire(request: Request) -> Request:
    """Strip a request of its protocol. Raises ProviderError if that would lose anything but earlier thinking."""
    assert request.wire is not None
    if uncarried := request.wire.uncarried:
        problem = f"The model speaks another protocol than this request, and cannot be sent {', '.join(uncarried)}."
        raise ProviderError("rejected", f"{problem} Leave that out, or use a model of the same protocol.", status=400)
    messages = [
        Message(role=each.role, parts=tuple(part for part in each.parts if not isinstance(part, ProviderBlock)))
        for each in request.messages
    ]
    return request.model_copy(update={"wire": None, "messages": tuple(map(_with_texts_apart, messages))})


def _with_texts_apart(message: Message) -> Message:
    """Put a blank line between texts that were separate messages, since providers join them."""
    last = next(reversed(message.only(Text)), None)
    return message.with_parts(
        Text(text=f"{part.text}\n\n") if isinstance(part, Text) and part is not last else part for part in message.parts
    )


def _with_tools_as_text(message: Message) -> Message:
    """Write a message's tool calls as the JSON that the model is asked for, and its tool results as text."""
    calls = [
        f'{{"answer":{{"tool":{legible(each.name)},"arguments":{each.arguments}}}}}' for each in message.tool_calls
    ]
    if not calls and not message.only(ToolResult):
        return message
    text = "\n".join([message.text, *calls]).strip()
    return Message(role=message.role, parts=Message.user(text, message.images).parts)


async def _complete_with_tools_in_schema(model: Complete, request: Request, sampling: Sampling) -> Reply:
    """Offer the tools as alternatives in the reply's schema, and turn the model's choice into a tool call."""
    tools = [tool for tool in request.tools if sampling.tool in (None, tool.name)]
    other: JsonObject | None = (
        None if sampling.tool_choice == "required" else request.reply_schema or {"type": "string"}
    )
    action = schema_of_calls(other, tools)
    schema = object_of(answer={"anyOf": action.get("anyOf", [action])}) | definitions_of(action)
    system = render(__package__, "tools", system=request.system, tools=tools, other=other)
    reply = await model(request.model_copy(update={"system": system, "tools": (), "reply_schema": schema}))
    try:
        answer: Any = reply.read(schema)["answer"]
    except ValueError:
        return reply
    if isinstance(answer, dict) and answer.get("tool") in [tool.name for tool in tools] and "arguments" in answer:
        name = f"call_{digest([len(request.messages), answer])[:20]}"
        call = ToolCall(id=name, name=answer["tool"], arguments=compact(answer["arguments"]))
        return Reply(parts=(call,), usage=reply.usage)
    return Reply(parts=(Text(text=legible(answer) if request.reply_schema else str(answer)),), usage=reply.usage)


def with_schema_in_prompt(request: Request) -> Request:
    """Move the schema into the system prompt, for a server that cannot hold a reply to it.

    With tools it is only dropped, since a prompt that demands JSON would keep the model from calling them.
    """
    system = request.system
    if request.reply_schema is not None and not request.tools:
        system = render(__package__, "schema", system=system, schema=compact(request.reply_schema))
    return request.model_copy(update={"system": system, "reply_schema": None})
