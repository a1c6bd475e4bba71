"""Has the actor reason about the step in words, before it acts."""

from typing import Any

PROMPT = "Do not answer yet. Think it through step by step, briefly, in plain words."


def run(inputs: dict[str, Any], carry: None) -> tuple[str | None, None]:
    thought = inputs["ask"](PROMPT, max_tokens=inputs["parameters"]["tokens"])
    return f"Your reasoning so far: {thought}" if thought else None, None
