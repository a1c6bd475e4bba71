"""States the greatest common divisor or least common multiple of listed numbers, where the text speaks of one."""

import math
import re
from typing import Any

LIST = re.compile(r"\d{1,100}(?:(?:,? and |, )\d{1,100})+")
FACTS = {
    "gcd": (r"\b(gcd|hcf|(greatest|highest) common (divisor|factor))\b", math.gcd),
    "lcm": (r"\b(lcm|(least|lowest) common multiple)\b", math.lcm),
}


def run(inputs: dict[str, Any], carry: None) -> tuple[str | None, None]:
    text = inputs["observation"]["text"].lower()
    lists = LIST.findall(text)
    numbers = [int(number) for number in re.findall(r"\d+", lists[-1])][:20] if lists else []
    facts = [
        f"{name}({', '.join(map(str, numbers))}) = {function(*numbers)}"
        for name, (words, function) in FACTS.items()
        if numbers and re.search(words, text)
    ]
    return "; ".join(facts) or None, None
