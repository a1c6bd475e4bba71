"""Counts how often a short quoted string occurs in a longer quoted one."""

import re
from typing import Any

QUOTED = re.compile(r'"([^"\n]+)"|(?<!\w)\'([^\'\n]+)\'(?!\w)')


def run(inputs: dict[str, Any], carry: None) -> tuple[str | None, None]:
    text = inputs["observation"]["text"]
    quoted = sorted((double or single for double, single in QUOTED.findall(text)), key=len)
    if len(quoted) < 2 or not re.search(r"\b(how (many|often)|count|number of)\b", text, re.IGNORECASE):
        return None, None
    short, long = quoted[0], quoted[-1]
    count = long.lower().count(short.lower()) if inputs["parameters"]["ignore_case"] else long.count(short)
    return f'"{short}" appears {count} times', None
