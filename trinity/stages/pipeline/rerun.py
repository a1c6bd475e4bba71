"""Playing a recorded episode again on its recorded replies, and telling an edit from what varies anyway."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import combinations, count, pairwise
from typing import Any, NamedTuple

from trinity.core.errors import Rejected
from trinity.core.model import Reply, Request
from trinity.core.text import CALENDAR_NAMES
from trinity.ledger.journal import Artifacts, episode_of
from trinity.ledger.reader import Reader
from trinity.ledger.replies import RequestShapes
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

        self._artifact = cache(ledger.artifact)
        #: By the addresses of the episode and of the call.
        self.calls: dict[str | None, dict[str, RecordedCall]] = defaultdict(dict)
        shapes = read("call", "request")
        for address, answer in (read("rejected", "problem") | read("reply", "reply")).items():
            if "/probe=" not in address:
                self.calls[episode_of(address)][address] = RecordedCall(shapes[address], answer)

    def parts_of(self, call: RecordedCall) -> dict[str, str]:
        return _parts_of(call.shape, self._artifact)


def _parts_of(shape: Any, artifact: Callable[[str], bytes]) -> dict[str, str]:
    """The texts of a request, each under the name that a message to the user gives it."""
    turns = [json.loads(artifact(name)) for name in shape["messages"]]
    parts = {
        "system prompt": turns.pop(0)["text"] if turns and turns[0]["role"] == "system" else "",
        "list of tools": artifact(shape["tools"]).decode() if "tools" in shape else "[]",
        "reply format": artifact(shape["schema"]).decode(),
    }
    for number, turn in enumerate(turns, 1):
        name = TOOL_RESULT if "result_of" in turn else "message"
        parts[f"{name} {number}"] = " ".join([turn["text"], *turn["images"]])
    return parts


@dataclass
class Rerun:
    """Answers one episode's calls. A request that is not on record gets the reply to the most similar one that is."""

    recording: Recording
    episode: str
    #: By the address of a recorded call and the name of a part: the text as it was, and as it is now.
    differences: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)
    _used: set[str] = field(default_factory=set)

    async def complete(self, request: Request) -> Reply:
        """Raises Unrecorded if every recorded reply is used up, and Rejected as the model did."""
        calls, address, artifacts = self.recording.calls[self.episode], request.address, Artifacts()
        now = _parts_of(RequestShapes(artifacts.put).of(request, {}), artifacts.get)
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
