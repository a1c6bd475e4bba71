"""Server-sent events."""

import re
from collections.abc import Iterable

from trinity.core.data import compact, parse_json
from trinity.models.wire.content import Body

DONE = b"data: [DONE]\n\n"


def read_events(stream: bytes) -> list[Body]:
    """The JSON objects in a whole stream. Raises ValueError."""
    found = []
    for event in re.sub(rb"\r\n?", b"\n", stream).split(b"\n\n"):
        data = b"\n".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:")).strip()
        found += [parse_json(data)] if data and data != b"[DONE]" else []
    return found


def write_events(events: Iterable[Body]) -> bytes:
    """An event that has a `type` is named by it."""
    return "".join(map(_event, events)).encode()


def _event(event: Body) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {compact(event)}\n\n"
