"""Telling an edit of a text from what changes in it anyway: the clock, a random id, a live tool's result."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import combinations, count, pairwise

from trinity.core.text import CALENDAR_NAMES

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
