"""Dates and times as prompts write them."""

import calendar
import re

CALENDAR_NAMES = "|".join(
    filter(None, [*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr])
)
_DAY, _NAME = r"\d{1,2}(?:st|nd|rd|th)?", rf"(?:{CALENDAR_NAMES})\b"
_PART = (
    r"\d{4}-\d\d-\d\d(?:T[\d:.]*\d(?:Z|[+-]\d\d:\d\d)?)?|\d{1,4}[./]\d{1,2}[./]\d{2,4}"
    rf"|(?:{_DAY} (?:of )?)?{_NAME}(?: {_DAY}\b)?(?:,? \d{{4}}\b)?|\d{{1,2}}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?"
)
#: A weekday, a date or a time, or several of them in a row.
MOMENT = re.compile(rf"\b(?:{_PART})(?:,? (?:at )?(?:{_PART}))*")
