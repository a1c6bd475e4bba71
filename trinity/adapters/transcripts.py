"""Reading logged conversations, in Anthropic's or OpenAI's formats, as steps of observation and action."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import JsonValue

from trinity.adapters.builtin.tables import json_values
from trinity.core.data import JsonObject, legible
from trinity.core.driver import Observation
from trinity.core.errors import BadInput
from trinity.core.messages import Image, Part, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.text import explain
from trinity.core.tools import action_of_call
from trinity.models.wire.chat import CHAT
from trinity.models.wire.dialect import MISSHAPEN, THINKING_TYPES
from trinity.models.wire.messages import MESSAGES
from trinity.models.wire.responses import RESPONSES

MAX_BYTES = 100_000_000
_OUTCOMES = dict.fromkeys(("true", "1", "1.0", "won", "success", "pass", "passed", "resolved"), True)
_OUTCOMES |= dict.fromkeys(("false", "0", "0.0", "lost", "failure", "fail", "failed", "unresolved"), False)


class LoggedStep(NamedTuple):
    observation: Observation
    #: Several tool calls are one action, a list.
    action: JsonValue
    #: The text beside its tool calls.
    said: str


class Transcript(NamedTuple):
    steps: list[LoggedStep]
    last: Observation
    won: bool
    feedback: str | None
    #: Which case it was, if the log says.
    instance: JsonObject
    system: str


def read_transcripts(file: Path, names: Mapping[Any, str] | None = None) -> Iterator[Transcript]:
    """Yield each conversation in a log file. `names` gives the file's own name for a field. Raises BadInput."""
    for place, fields in json_values(file, MAX_BYTES):
        if not isinstance(fields, dict):
            raise BadInput(f"{place}: must be a JSON object.")
        record = {name.strip().lower(): value for name, value in fields.items()}
        record |= {name: record.get(own.strip().lower()) for name, own in (names or {}).items()}
        if (won := _OUTCOMES.get(str(record.get("success", record.get("outcome"))).strip().lower())) is None:
            raise BadInput(f'{place}: has no outcome. Add "success": true or false, or name that field in log_fields.')
        try:
            prompts = [each for each in record["messages"] if each.get("role") in ("system", "developer")]
            steps, last = _steps([each for each in record["messages"] if each not in prompts])
            system = _observation([part for each in prompts for part in _parts(each)], []).text
            instance, feedback = dict(record.get("instance") or {}), record.get("feedback")
        except MISSHAPEN as error:
            raise BadInput(
                f'{place}: needs "messages" as Anthropic or OpenAI write them ({explain(error)}). If they have another '
                "name, give that in log_fields."
            ) from None
        if not steps:
            raise BadInput(f"{place}: has no message of the assistant's. Remove it.")
        yield Transcript(steps, last, won, None if feedback is None else str(feedback), instance, system)


def _steps(messages: list[Any]) -> tuple[list[LoggedStep], Observation]:
    steps, seen, calls = [], Observation(text=""), list[ToolCall]()
    for role, group in itertools.groupby(messages, RESPONSES.role_of):
        parts = [part for message in group for part in _parts(message)]
        if role == "user":
            seen = _observation(parts, calls)
            continue
        calls, said = [part for part in parts if isinstance(part, ToolCall)], _observation(parts, []).text
        actions = [*map(action_of_call, calls)]
        steps.append(LoggedStep(seen, actions[0] if len(actions) == 1 else actions or said, said if calls else ""))
        seen = Observation(text="")
    return steps, seen


def _parts(message: Any) -> list[Part]:
    if "role" not in message:
        return [part for part, _ in RESPONSES.walk(message)]
    if old := message.get("function_call"):
        message = message | {"tool_calls": [{"function": old}]}
    if message["role"] in ("tool", "function"):
        message = {"tool_call_id": ""} | message | {"role": "tool"}
    blocks = message["content"] if isinstance(message.get("content"), list) else ()
    if any(block["type"] in ("tool_use", "tool_result") for block in blocks):
        named = [{"id": "", "tool_use_id": ""} | block for block in blocks]
        return [part for part, _ in MESSAGES.walk(message | {"content": named})]
    refusal = [Text(text=message["refusal"])] if message.get("refusal") else []
    return [*refusal, *(part for part, _ in CHAT.walk(message))]


def _observation(parts: list[Part], calls: list[ToolCall]) -> Observation:
    """Join parts into one observation. Tool results follow the order of `calls`, and thinking is left out."""
    order = {call.id: place for place, call in enumerate(calls)}
    results = sorted(
        (each for each in parts if isinstance(each, ToolResult)), key=lambda each: order.get(each.call_id, len(order))
    )
    texts, images = [each.text for each in results], [image for each in results for image in each.images]
    for part in parts:
        if isinstance(part, Text) and part.text:
            texts.append(part.text)
        elif isinstance(part, Image):
            images.append(part.data)
        elif isinstance(part, ProviderBlock) and (kind := str(part.block.get("type"))) not in THINKING_TYPES:
            is_media = any(word in kind for word in ("image", "audio", "file", "document"))
            texts.append(f"(A block of type {kind} is not shown.)" if is_media else legible(part.block))
    return Observation(text="\n".join(texts), images=images)
