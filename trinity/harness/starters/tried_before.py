"""Remembers which actions were already taken in the very situation that the agent is in again."""

import hashlib
import json
from typing import Any


def run(inputs: dict[str, Any], carry: dict[str, Any] | None) -> tuple[str | None, dict[str, Any]]:
    here = hashlib.sha256(json.dumps(inputs["observation"], sort_keys=True).encode()).hexdigest()[:12]
    tried: dict[str, list[str]] = carry["tried"] if carry else {}
    if carry:
        action = json.dumps(inputs["last_action"])[:100]
        earlier = [each for each in tried.get(carry["at"], []) if each != action]
        tried[carry["at"]] = [*earlier, action][-inputs["parameters"]["most"] :]
    note = f"You were here before and tried {', '.join(tried[here])}. Try something else." if here in tried else None
    return note, {"at": here, "tried": tried}
