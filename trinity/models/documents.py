"""Requests and replies as documents: JSON for a program, and plain text for a person or a coding agent."""

import base64
import json
from collections.abc import Callable
from typing import Literal, Self

from pydantic import JsonValue, model_validator

from trinity.core.data import JsonObject, Record, compact, sha256
from trinity.core.driver import media_type
from trinity.core.messages import ProviderBlock, Text
from trinity.core.model import Reply, Request, Usage
from trinity.core.prompts import render

VERSION = 1
MAX_REPLY_BYTES = 4_000_000


class ProgramReply(Record):
    """What a program replies."""

    version: Literal[1] = 1
    text: str | None = None
    action: JsonValue = None
    state: JsonValue = None
    stop: Literal["end", "max_tokens", "refusal"] = "end"
    usage: Usage | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.text is None) != ("action" in self.model_fields_set):
            raise ValueError('must hold either "text" or "action"')
        return self

    def reply(self) -> Reply:
        text = compact({"answer": self.action}) if self.text is None else self.text
        # The state is handled like thinking: recorded with the reply, and sent back with the next request.
        state = [] if self.state is None else [ProviderBlock(block={"state": self.state})]
        return Reply(parts=(*state, Text(text=text)), stop=self.stop, usage=self.usage)


def as_json(request: Request) -> JsonObject:
    document: JsonObject = {
        "version": VERSION,
        "id": request.address,
        "system": request.system,
        "messages": [
            {"role": message.role, "text": message.text, "images": [*map(_inline, message.images)]}
            for message in request.messages
        ],
        "schema": request.reply_schema,
        "max_tokens": request.max_tokens,
    }
    if turn := request.turn:
        seen = turn.observation
        observation: JsonObject = {"text": seen.text, "data": seen.data, "images": [*map(_inline, seen.images)]}
        said = [message for message in request.messages if message.role == "assistant"]
        state = said[-1].thinking[0].get("state") if said and said[-1].thinking else None
        document["turn"] = turn.as_json() | {"observation": observation, "state": state}
    return document


def as_text(request: Request, place: Callable[[bytes], str]) -> str:
    """Render a request as plain text. `place` saves an image, and returns the name that the reader finds it by."""
    turns = [(message, [*map(place, message.images)]) for message in request.messages]
    schema = None if request.reply_schema is None else json.dumps(request.reply_schema)
    return render(__package__, "request", system=request.system, turns=turns, schema=schema) + "\n"


def file_name(image: bytes) -> str:
    return f"{sha256(image)[:16]}.{media_type(image).removeprefix('image/')}"


def _inline(image: bytes) -> JsonValue:
    return {"media_type": media_type(image), "base64": base64.b64encode(image).decode()}
