"""Playing a recorded episode again, on its recorded replies, to see what is now done differently."""

import json
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from trinity.core.data import compact, sha256
from trinity.core.errors import Rejected
from trinity.core.messages import ToolResult
from trinity.core.model import Reply, Request, Role
from trinity.core.secrets import without_keys
from trinity.ledger.reader import Reader
from trinity.runtime.calls import Unrecorded
from trinity.runtime.journal import Address, episode_of

#: How a part's name begins if it is a message with a tool's result.
TOOL_RESULT = "tool result"


class RecordedCall(NamedTuple):
    #: The request, by the hashes of its parts.
    shape: Any
    #: The reply, or why the model rejected the request.
    answer: Any


class Recording:
    """The answered calls of some episodes of one stage."""

    def __init__(self, ledger: Reader, episodes: Set[str]) -> None:
        """`episodes` are their addresses. A stage may hold far more than would fit in memory."""

        def read(kind: str, key: str) -> dict[str, Any]:
            payloads = ledger.payloads(kind) if episodes else ()
            return {each["address"]: each[key] for each in payloads if episode_of(each["address"]) in episodes}

        self._text = cache(lambda name: ledger.artifact(name).decode())
        #: By the addresses of the episode and of the call.
        self.calls: dict[str | None, dict[str, RecordedCall]] = defaultdict(dict)
        shapes = read("call", "request")
        for address, answer in (read("rejected", "problem") | read("reply", "reply")).items():
            if "/probe=" not in address:
                self.calls[episode_of(address)][address] = RecordedCall(shapes[address], answer)

    def parts_of(self, call: RecordedCall) -> dict[str, str]:
        """A recorded request's parts, named as `parts_of` names those of a new one."""
        shape, turns = call.shape, [json.loads(self._text(name)) for name in call.shape["messages"]]
        system = turns.pop(0)["text"] if turns and turns[0]["role"] == "system" else ""
        messages = [("result_of" in each, each["text"], each["images"]) for each in turns]
        tools = self._text(shape["tools"]) if "tools" in shape else "[]"
        return _parts(system, messages, tools, self._text(shape["schema"]))


def parts_of(request: Request) -> dict[str, str]:
    messages = [(bool(each.only(ToolResult)), each.text, [*map(sha256, each.images)]) for each in request.messages]
    tools = compact([tool.as_json() for tool in request.tools])
    parts = _parts(request.system, messages, tools, compact(request.reply_schema))
    return {name: without_keys(text.encode()).decode() for name, text in parts.items()}


def _parts(system: str, messages: list[tuple[bool, str, list[str]]], tools: str, schema: str) -> dict[str, str]:
    parts = {"system prompt": system, "list of tools": tools, "reply format": schema}
    for number, (is_result, text, images) in enumerate(messages, 1):
        parts[f"{TOOL_RESULT if is_result else 'message'} {number}"] = " ".join([text, *images])
    return parts


@dataclass
class Rerun:
    """Answers one episode's calls. A request that is not on record gets the reply to the most similar one that is."""

    recording: Recording
    episode: str
    #: By the address of a recorded call and the name of a part: the text as it was, and as it is now.
    differences: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    async def call(self, address: Address, role: Role, request: Request) -> Reply:
        """Raises Unrecorded if every recorded reply is used up, and Rejected as the model did."""
        calls, now = self.recording.calls[self.episode], parts_of(request)
        served = str(address) if address in calls else self._most_similar(calls, now)
        then = self.recording.parts_of(calls[served])
        if then == now:  # Any other field of an own agent's request is on record only in its address, as a hash.
            then, now = ({"request": each.removeprefix(self.episode)} for each in (served, address))
        for name in (name for name in then | now if then.get(name) != now.get(name)):
            self.differences[served, name] = then.get(name, ""), now.get(name, "")
        self._used.add(served)
        if isinstance(answer := calls[served].answer, str):
            raise Rejected(answer)
        return Reply.model_validate(answer)

    def _most_similar(self, calls: Mapping[str, RecordedCall], now: dict[str, str]) -> str:
        unused = {
            address: self.recording.parts_of(call) for address, call in calls.items() if address not in self._used
        }
        if not unused:
            raise Unrecorded(self.episode)

        def distance(address: str) -> tuple[int, int]:
            then = unused[address]
            words = (set(then.get(name, "").split()) ^ set(text.split()) for name, text in now.items())
            return len(then.keys() ^ now.keys()), sum(map(len, words))

        # Of equal ones the latest, since the others may be from an attempt that was interrupted.
        return min(reversed(unused), key=distance)
