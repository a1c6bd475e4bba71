"""Keeps track of a range as hints of higher and lower narrow it, and names its middle."""

import re
from typing import Any

RANGE = re.compile(r"\b(?:between|from) (-?\d{1,18}) (?:and|to) (-?\d{1,18})\b")
GO_UP = re.compile(r"\b(higher|greater|larger|bigger|too (low|small))\b")
GO_DOWN = re.compile(r"\b(lower|less|smaller|too (high|big|large))\b")


def run(inputs: dict[str, Any], carry: list[int] | None) -> tuple[str | None, list[int] | None]:
    text = inputs["observation"]["text"].lower()
    up, down = bool(GO_UP.search(text)), bool(GO_DOWN.search(text))
    if carry is None:
        found = RANGE.search(text)
        # A range alone is common in any text; a search is announced by its hints, or asks for a guess.
        if not found or not ((up and down) or "guess" in text):
            return None, None
        low, high = sorted((int(found[1]), int(found[2])))
    else:
        low, high = carry
        tried = re.search(r"-?\d{1,18}", str(inputs["last_action"]))
        if tried and up != down:
            low, high = (max(low, int(tried[0]) + 1), high) if up else (low, min(high, int(tried[0]) - 1))
    return f"{low} to {high} is left, so the best answer is {(low + high) // 2}", [low, high]
