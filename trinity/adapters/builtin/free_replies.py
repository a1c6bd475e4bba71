"""Taking the answer from a reply in the actor's own words."""

import re
from collections.abc import Sequence
from fractions import Fraction
from string import ascii_uppercase

from trinity.adapters.builtin.scorers import is_same, mentions, numbers_in
from trinity.core.schemas import objects_in

_MARKER = re.compile(
    r"(?:\banswer(?:\s+is\b|[*_\s]*[:\uff1a])|^####|\u7b54\u6848[\u662f\u4e3a:\uff1a])[*_\s:\uff1a]*?(?=\S)",
    re.I | re.M,
)
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_LEAD_IN = re.compile(r".*(?:\b(?:is|are|was|were|be|it's)\s|[:=])\s*", re.I)
_CODE = re.compile(r"```[^\n`]*\n(.*?)```", re.S)
_DEFINES = re.compile(r"^\s*(?:def|async def|class) \w", re.M)
#: The end of a long reply is where its answer is.
_READ_CHARS = 4000


def marked(reply: str) -> str | None:
    """The last answer that a reply marks as one: after "Answer:" or the like, in a box, or as JSON."""
    reply = reply[-_READ_CHARS:]
    found = [(box.end(), box[1]) for box in _BOX.finditer(reply)]
    found += [(mark.end(), reply[mark.end() :].strip("*_ \n").partition("\n")[0]) for mark in _MARKER.finditer(reply)]
    found += [(end, str(value["answer"])) for _, end, value in objects_in(reply) if "answer" in value]
    return max(found)[1].strip("*_ ") if found else None


def final_text(reply: str) -> str:
    """The marked answer, or else the last line."""
    return marked(reply) or reply[-_READ_CHARS:].strip().rpartition("\n")[2]


def readings(reply: str) -> list[str]:
    """What the reply may mean as a short answer: all of it, its final text, or what follows "is" there."""
    final = final_text(reply)
    return [reply, final, _LEAD_IN.sub("", final, count=1)]


def final_number(reply: str, decimal: str | None) -> Fraction | None:
    """The first number of the marked answer, after any sum that leads to it. Without a mark, the last number."""
    if (text := marked(reply)) is not None:
        return next(numbers_in(text.rpartition("=")[2], decimal), None)
    return next(reversed([*numbers_in(reply[-_READ_CHARS:], decimal)]), None)


def final_choice(reply: str, choices: Sequence[str], *, lettered: bool) -> str | None:
    """The one choice that the reply's final text names, by its letter or in words. None if it names several."""
    final = final_text(reply)
    letters = dict(zip(ascii_uppercase, choices, strict=False)) if lettered else {}
    if by_letter := {letters[each] for each in letters if re.match(rf"\W*{each}(?:[).:,*]|$)", final)}:
        return by_letter.pop()
    if whole := [each for each in choices if is_same(final, each)]:
        return whole[0]
    spaced = final.replace("_", " ")
    spans = [(found.span(), each) for each in choices for found in mentions(spaced, each.replace("_", " "))]
    spans += [(found.span(), letters[each]) for each in letters for found in mentions(spaced, each)]
    named = {
        choice
        for (start, end), choice in spans
        if not any(left <= start and end <= right and right - left > end - start for (left, right), _ in spans)
    }
    return named.pop() if len(named) == 1 else None


def final_code(reply: str) -> str:
    """The last fenced block, or else the whole reply. A block that only shows the code in use is passed over."""
    blocks = _CODE.findall(reply)
    return next(reversed([block for block in blocks if _DEFINES.search(block)] or blocks), reply)
