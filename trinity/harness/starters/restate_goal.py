"""Repeats the opening sentence that states the goal, at every later step."""

import re
from typing import Any

GOAL = re.compile(r"\b(goal|mission|objective|task|must|have to|need to)\b", re.IGNORECASE)


def run(inputs: dict[str, Any], carry: str | None) -> tuple[str | None, str]:
    if carry is not None:
        return f"Remember: {carry}" if carry else None, carry
    sentences = re.split(r"(?<=[.!?])\s+|\n", inputs["observation"]["text"].strip())
    return None, next((sentence for sentence in sentences if GOAL.search(sentence)), sentences[0])[:300]
