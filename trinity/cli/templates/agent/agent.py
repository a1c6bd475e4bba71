"""Your agent, with its own loop and tools, and how its output is scored."""

import re
from typing import Any

from anthropic import Anthropic  # or the OpenAI SDK, or any framework that takes a base URL


def agent(case: dict[str, Any], llm: Any) -> str:
    with Anthropic(base_url=llm.base_url, api_key=llm.api_key) as client:
        reply = client.messages.create(
            model=llm.model,
            max_tokens=64 if "SmolLM2" in llm.model else 8192,  # The embedded model rambles; others may think first.
            system="You work at the till. Reply with the total.",
            messages=[{"role": "user", "content": case["question"]}],
        )
    return "".join(block.text for block in reply.content if block.type == "text")


def score(case: dict[str, Any], output: str) -> tuple[bool, str]:
    """A bool or a number from 0 to 1. The feedback is for the author of the harness, and may be left out."""
    numbers = re.findall(r"\d+", output.replace(",", ""))
    return numbers[-1:] == [case["answer"]], f"The total is {case['answer']}."
