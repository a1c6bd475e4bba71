"""Runs the Creator's program of cases inside the sandbox. It imports nothing of Trinity's."""

import base64
import io
import json
import random
from typing import Any


def run(inputs: dict[str, Any], carry: Any) -> tuple[Any, Any]:
    """Return the cases from `start` on, as many as fit in one answer of the sandbox. None marks one too large."""
    program: dict[str, Any] = {"__name__": "generator"}
    random.seed(0)
    exec(compile(inputs["source"], "module", "exec"), program)
    if not callable(program.get("cases")):
        raise TypeError("the source defines no function cases")
    page: list[Any] = []
    bytes_left = inputs["page_bytes"]
    for place, case in zip(range(inputs["most"]), program["cases"](), strict=False):
        if place >= inputs["start"]:
            text = json.dumps(case, allow_nan=False, default=_portable)
            if len(text) > inputs["page_bytes"]:
                text = "null"
            if (bytes_left := bytes_left - len(text)) < 0:
                return {"cases": page, "more": True}, None
            page.append(json.loads(text))
    return {"cases": page, "more": False}, None


def _portable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if not hasattr(value, "save"):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    value.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
