"""Playing a recorded episode again, on its recorded replies, to see what is now done differently."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import combinations, count, pairwise
from typing import Any, NamedTuple

from trinity.core.data import compact, sha256
from trinity.core.errors import Rejected
from trinity.core.messages import ToolResult
from trinity.core.model import Reply, Request, Role
from trinity.core.secrets import without_keys
from trinity.core.text import CALENDAR_NAMES
from trinity.ledger.journal import Address, episode_of
from trinity.ledger.reader import Reader
from trinity.runtime.calls import Unrecorded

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


#: A recorded text may be this much further from the new ones than they are from each other, once those differ widely.
_WIDE, _MARGIN = 40, 1.5
_CALENDAR_WORD = rf"(?:[^\s\d]{{0,20}}\d\S*|(?:{CALENDAR_NAMES}|AM|PM|UTC|GMT)\b[.,]?)"
#: Words in a row that could be a date or a time.
_CALENDAR = re.compile(rf"(?<!\S){_CALENDAR_WORD}(?: +(?:at |of )?{_CALENDAR_WORD})*")
_RECENT_MINUTES = 3


def is_noise(recorded: str, fresh: Sequence[str]) -> bool:
    """Whether the recorded text differs from fresh samples only by the clock, or as they differ from each other."""
    if recorded in fresh:
        return True
    now = datetime.now(UTC)
    clocks = {place for text in fresh for place, run in enumerate(_CALENDAR.findall(text)) if _tells_time(run, now)}
    old, *new = (_word_pairs(text, clocks) for text in [recorded, *fresh])
    spread = max((_distance(*pair) for pair in combinations(new, 2)), default=0)
    return min(_distance(old, each) for each in new) <= spread * (_MARGIN if spread > _WIDE else 1)


def _tells_time(run: str, now: datetime) -> bool:
    """Whether it names today or this minute, in any time zone's calendar. A fixed date in a prompt does neither."""
    numbers = {int(each) for each in re.findall(r"\d{1,8}", run)}
    for day in (now + timedelta(days=offset) for offset in (-1, 0, 1)):
        names_month = day.month in numbers or f"{day:%b}" in run
        if (names_month and numbers & {day.day, day.year} and _has_only(day, run)) or f"{day:%Y%m%d}" in run:
            return True
        if run.strip(".,") in (f"{day:%A}", f"{day:%a}"):
            return True
    minutes = (each - timedelta(minutes=ago) for each in (now, now.astimezone()) for ago in range(_RECENT_MINUTES))
    return str(int(now.timestamp()))[:6] in run or any(re.search(rf"\d:{each:%M}", run) for each in minutes)


def _has_only(day: datetime, run: str) -> bool:
    """Whether all the numbers of a date, up to any time of day, are this day's."""
    date = re.split(r"\d{1,2}:\d\d", run)[0]
    numbers = [int(each) for each in re.findall(r"\d{1,8}", date)]
    is_whole = len(numbers) >= 3 - (f"{day:%b}" in date) - (f"{day:%B}" in date)
    return is_whole and {*numbers} <= {day.day, day.month, day.year, day.year % 100}


def _word_pairs(text: str, clocks: set[int]) -> Counter[tuple[str, str]]:
    """Count each word with the next, so that a change of order shows. The runs at the places `clocks` are blanked."""
    places = count()
    steady = _CALENDAR.sub(lambda run: "(now)" if next(places) in clocks else run[0], text)
    return Counter(pairwise(["", *re.findall(r"\s*\S+", steady), ""]))


def _distance(one: Counter[tuple[str, str]], other: Counter[tuple[str, str]]) -> int:
    return (one - other).total() + (other - one).total()
