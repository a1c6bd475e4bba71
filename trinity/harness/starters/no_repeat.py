"""Refuses an action that was already taken in the same situation."""

from typing import Any


def run(inputs: dict[str, Any], carry: None) -> tuple[str | None, None]:
    repeated = {"text": inputs["observation"]["text"], "action": inputs["proposal"]} in inputs["history"]
    return "You already did that here, and it did not help." if repeated else None, None
