"""Has the actor put an invalid reply into the required format, in a fresh context."""

from typing import Any


def run(inputs: dict[str, Any], carry: None) -> tuple[Any, None]:
    if not (inputs["problem"] and inputs["reply"]):
        return None, None
    prompt = (
        f"This reply could not be used, because {inputs['problem']}:\n\n{inputs['reply']}\n\n"
        "Say the same in the required format. Change nothing else."
    )
    return inputs["ask"](prompt, inputs["action_schema"], fresh=True), None
