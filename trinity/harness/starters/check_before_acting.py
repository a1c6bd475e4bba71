"""Has the actor check each action against its instructions, and refuses one that it finds wrong."""

import json
from typing import Any

VERDICT = {
    "type": "object",
    "properties": {"reason": {"type": "string", "maxLength": 400}, "correct": {"type": "boolean"}},
    "required": ["reason", "correct"],
    "additionalProperties": False,
}


def run(inputs: dict[str, Any], carry: None) -> tuple[str | None, None]:
    action = json.dumps(inputs["proposal"], ensure_ascii=False)
    prompt = f"You are about to take this action: {action}\nIs it correct, and allowed by your instructions?"
    verdict = inputs["ask"](prompt, VERDICT, max_tokens=256)
    return f"You found a mistake in it: {verdict['reason']}" if verdict and not verdict["correct"] else None, None
