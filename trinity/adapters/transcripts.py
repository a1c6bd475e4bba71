"""Logged conversations, in Anthropic's or OpenAI's message format, as steps of observation and action."""

import base64
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import JsonValue

from trinity.core.data import JsonObject, parse_json
from trinity.core.driver import Observation
from trinity.core.errors import BadInput
from trinity.core.files import json_lines
from trinity.core.text import explain

MAX_BYTES = 100_000_000
_OUTCOMES = dict.fromkeys(("true", "1", "1.0", "won", "success", "pass", "passed", "resolved"), True)
_OUTCOMES |= dict.fromkeys(("false", "0", "0.0", "lost", "failure", "fail", "failed", "unresolved"), False)


class Transcript(NamedTuple):
    steps: list[tuple[Observation, JsonValue]]
    last: Observation
    won: bool
    feedback: str | None
    #: Which case it was, if the log says.
    instance: JsonObject


def read_transcripts(file: Path) -> Iterator[Transcript]:
    """Yield each conversation in a log file. Raises BadInput."""
    for place, fields in json_lines(file, MAX_BYTES):
        record = {name.strip().lower(): value for name, value in fields.items()}
        if (won := _OUTCOMES.get(str(record.get("success", record.get("outcome"))).strip().lower())) is None:
            raise BadInput(f'{place}: has no outcome. Add "success": true or false.')
        try:
            steps, last = _steps(record["messages"])
            instance, feedback = dict(record.get("instance") or {}), record.get("feedback")
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise BadInput(f'{place}: needs "messages" as Anthropic or OpenAI write them ({explain(error)}).') from None
        if not steps:
            raise BadInput(f"{place}: has no message of the assistant's. Remove it.")
        yield Transcript(steps, last, won, None if feedback is None else str(feedback), instance)


def _steps(messages: list[Any]) -> tuple[list[tuple[Observation, JsonValue]], Observation]:
    steps: list[tuple[Observation, JsonValue]] = []
    seen: list[Any] = []
    for message in messages:
        if message["role"] == "assistant":
            steps.append((_observation(seen), _action(message)))
            seen = []
        elif message["role"] in ("user", "tool", "function"):
            seen += _blocks(message["content"])
        elif message["role"] not in ("system", "developer"):
            raise ValueError(f"unknown role {message['role']!r}")
    return steps, _observation(seen)


def _blocks(content: Any) -> list[Any]:
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return [
        part
        for block in content
        for part in (_blocks(block.get("content")) if block["type"] == "tool_result" else [block])
    ]


def _text(blocks: list[Any]) -> str:
    return "\n".join(block["text"] for block in blocks if block["type"] == "text")


def _observation(blocks: list[Any]) -> Observation:
    """Build an observation, leaving out images that are only linked or are neither PNG nor JPEG."""
    sources = [block["source"] for block in blocks if block["type"] == "image"]
    urls = [f"data:{each.get('media_type')};base64,{each.get('data')}" for each in sources]
    urls += [block["image_url"]["url"] for block in blocks if block["type"] == "image_url"]
    inline = filter(None, (re.fullmatch(r"data:image/(?:png|jpeg);base64,(.*)", url, re.DOTALL) for url in urls))
    return Observation(text=_text(blocks), images=[base64.b64decode(found[1]) for found in inline])


def _action(message: Any) -> JsonValue:
    """Read the action in an assistant's message. Several tool calls become one action, a list."""
    blocks = _blocks(message.get("content"))
    calls: list[JsonValue] = [
        {"tool": each["name"], "arguments": each["input"]} for each in blocks if each["type"] == "tool_use"
    ]
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        with contextlib.suppress(ValueError, TypeError):
            arguments = parse_json(arguments)
        calls.append({"tool": call["function"]["name"], "arguments": arguments})
    return calls[0] if len(calls) == 1 else calls or _text(blocks)
