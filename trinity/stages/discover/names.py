"""Comparing the task names that models and documents write, and making ids from them."""

import re
from collections.abc import Container

NAME_CHARS = 80


def name_key(name: str) -> str:
    """Return a key for comparing names, which is the same for "Go To Obj", "go_to_obj" and "GoToObj"."""
    return re.sub(r"[\W_]+", "", name.casefold())


def new_id(name: str, taken: Container[str]) -> str:
    """Return an unused id that is safe as a file name, whatever characters `name` holds."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stem = "-".join(words)[:50].strip("-") or "task"
    candidates = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 1_000_000))
    return next(each for each in candidates if each not in taken)
