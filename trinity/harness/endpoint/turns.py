"""Reading an agent's conversation as the steps that modules know: observations, and the actions between them."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import JsonValue

from trinity.core.driver import MAX_TEXT_CHARS, Observation
from trinity.core.messages import Content, Image, Message, Text, ToolResult
from trinity.core.model import PastStep, Request, Turn
from trinity.core.schemas import read_object
from trinity.core.text import clip
from trinity.core.tools import action_of_call, schema_of_calls


def turn_of(request: Request) -> Turn | None:
    """Each tool result is one step, and so is a user's message without any. None if there is no step yet.

    Of several calls in one reply, the first is that step's action, and each further one follows the result before it.
    """
    schema = schema_of_calls(request.reply_schema or {"type": "string"}, request.tools)
    seen: list[Observation] = []
    taken: dict[int, JsonValue] = {}
    for message in request.messages:
        if message.role == "user":
            seen += _observations(message)
        else:
            taken |= dict(enumerate(actions_in(message, request), len(seen) - 1))
    if not seen:
        return None
    # All of this is valid already, and validating would copy the schema for each step.
    earlier = tuple(
        PastStep.model_construct(observation=each, action_schema=schema, action=taken.get(step))
        for step, each in enumerate(seen[:-1])
    )
    return Turn.model_construct(step=len(seen), observation=seen[-1], action_schema=schema, earlier=earlier)


def actions_in(reply: Content, request: Request) -> list[JsonValue]:
    """Its tool calls, or else its text, which is read as JSON if the agent asks for that."""
    if reply.tool_calls:
        return [*map(action_of_call, reply.tool_calls)]
    if request.reply_schema is not None:
        with suppress(ValueError):
            return [read_object(reply.text, {})]
    return [reply.text.strip()]


def _observations(message: Message) -> Iterator[Observation]:
    """What a message holds besides its results belongs to the last of them."""
    parts = [([result.text], [*result.images]) for result in message.only(ToolResult)]
    parts = parts or [([], []) for _ in message.only(Text)[:1]]
    for texts, images in parts[-1:]:
        texts += [part.text for part in message.only(Text)]
        images += [part.data for part in message.only(Image)]
    for texts, images in parts:
        yield Observation(text=clip("\n\n".join(texts), MAX_TEXT_CHARS), images=images)
