"""Runs a model-written converter inside the sandbox. Trinity is not installed there."""

import hashlib
import json
import random
import sys
from typing import Any

#: The sandbox limits each answer, so the result is given out in pieces of this length.
_PIECE_CHARS = 400_000


def run(inputs: dict[str, Any], start: int) -> tuple[str, int]:
    # Each call has a new namespace, so the result is kept on a module.
    if start == 0:
        vars(sys)["converted"] = json.dumps(_convert(**inputs), default=str)
    return vars(sys)["converted"][start : start + _PIECE_CHARS], start + _PIECE_CHARS


def _convert(source: str, files: list[list[Any]], part: str, most: int) -> dict[str, list[Any]]:
    """Convert the first file's rows in a random order, until there are `most` cases. Each comes with its origin."""
    names: dict[str, Any] = {"FILES": [*map(dict, files)], "PART": part}
    exec(compile(source, "converter", "exec"), names)
    convert, rows = names["convert"], files[0]
    cases, errors = list[Any](), []
    random.Random(0).shuffle(rows)
    for key, row in rows:
        origin = hashlib.sha256(json.dumps([key, row]).encode()).hexdigest()[:12]
        try:
            made = convert(key, row) or []
            cases += [(f"{origin}-{n}", case) for n, case in enumerate([made] if isinstance(made, dict) else made)]
        except Exception as error:
            errors.append(f"convert raised {type(error).__name__}: {str(error)[:60]}")
        if len(cases) >= most:
            break
    return {"cases": cases[:most], "errors": errors[:most]}
