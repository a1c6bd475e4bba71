"""Shows the practice cases that are most like this one, with their answers."""

import json
from typing import Any

CHARS = 600


def run(inputs: dict[str, Any], carry: None) -> tuple[str | None, None]:
    if inputs["history"]:
        return None, None
    text = inputs["observation"]["text"]
    found = inputs["examples"](text, inputs["parameters"]["most"])
    # Lines that all cases share, such as instructions, are already in the observation.
    shared = {line for line in text.splitlines() if all(line in each["text"].splitlines() for each in found)}
    lines = []
    for each in reversed(found):
        own = " ".join(line for line in each["text"].splitlines() if line not in shared) or each["text"]
        actions = [*each["before"], each["answer"]]
        lines.append(
            f"{own[:CHARS]} -> " + ", then ".join(json.dumps(action, ensure_ascii=False) for action in actions)
        )
    return "Similar cases with their right answers, the most similar last:\n" + "\n".join(
        lines
    ) if lines else None, None
