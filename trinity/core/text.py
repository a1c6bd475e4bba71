"""Formatting text from users, models and errors for display."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

_EXPLAIN_CHARS = 2000
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def column_name(name: str) -> str:
    """Normalise a column header, ignoring case, underscores and extra spaces."""
    return one_line(name.replace("_", " ")).casefold()


def clip(text: str, limit: int) -> str:
    """Cut the middle out of a long text: both its start and its end tend to matter."""
    if len(text) <= limit:
        return text
    half = max(limit - 5, 2) // 2
    return f"{text[:half]} ... {text[-half:]}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """Escape control characters, so that text from an observation cannot control the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def causes(error: ValidationError) -> list[ErrorDetails]:
    """List the errors, omitting "too short" for a list that is short only because one of its items is invalid."""
    found = error.errors()
    parents = {item["loc"][:length] for item in found for length in range(len(item["loc"]))}
    return [item for item in found if item["type"] != "too_short" or item["loc"] not in parents]


def explain(error: Exception) -> str:
    """One line about an exception, without pydantic's links and echoes of the input."""
    if not isinstance(error, ValidationError):
        return clip(f"{type(error).__name__}: {error}", _EXPLAIN_CHARS)
    problems = (
        f"{'.'.join(map(str, item['loc']))}: {item['msg'].removeprefix('Value error, ')}".removeprefix(": ")
        for item in causes(error)
    )
    return clip(f"{error.title}: {'; '.join(problems)}", _EXPLAIN_CHARS)


def one_line(text: str) -> str:
    return " ".join(text.split())
