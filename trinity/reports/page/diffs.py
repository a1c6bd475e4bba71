"""Diffs by line, in which the words that changed within a line are marked."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from trinity.core.data import compact
from trinity.harness.module import Module
from trinity.harness.patches import text_of_part

_CONTEXT_LINES = 3
#: Lines that share less than this are shown as wholly replaced.
_ALIKE = 0.5


class DiffLine(NamedTuple):
    kind: Literal["same", "removed", "added", "gap"]
    #: Each with whether it is marked.
    pieces: list[tuple[str, bool]]


def written(part: str | Module | None) -> str:
    """A part of a harness as the text that is compared."""
    parameters = f"parameters: {compact(part.parameters)}\n" if isinstance(part, Module) and part.parameters else ""
    return parameters + text_of_part(part)


def diff_of(before: str, after: str) -> list[DiffLine]:
    old, new, lines = before.splitlines(), after.splitlines(), list[DiffLine]()
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES) if old != new else ():
        lines += [DiffLine("gap", [])] * (group[0][1] > 0)
        for tag, start, end, new_start, new_end in group:
            if tag == "equal":
                lines += [DiffLine("same", [(line, False)]) for line in old[start:end]]
            else:
                lines += _replaced(old[start:end], new[new_start:new_end])
    return lines


def _replaced(old: list[str], new: list[str]) -> Iterator[DiffLine]:
    removed, added = ([[(line, False)] for line in lines] for lines in (old, new))
    for place, pair in enumerate(zip(old, new, strict=False)):
        was, now = (re.findall(r"\w+|\W", line) for line in pair)
        if (matcher := SequenceMatcher(None, was, now)).ratio() >= _ALIKE:
            edits = matcher.get_opcodes()
            removed[place] = [("".join(was[start:end]), tag != "equal") for tag, start, end, _, _ in edits]
            added[place] = [("".join(now[start:end]), tag != "equal") for tag, _, _, start, end in edits]
    yield from (DiffLine("removed", pieces) for pieces in removed)
    yield from (DiffLine("added", pieces) for pieces in added)
