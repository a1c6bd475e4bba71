"""Names as models and documents write them."""

import re
from collections.abc import Container

NAME_CHARS = 80


def squashed(name: str) -> str:
    """Equal for "Go To Obj", "go_to_obj" and "GoToObj"."""
    return re.sub(r"[\W_]+", "", name.casefold())


def new_id(name: str, taken: Container[str]) -> str:
    """Fit to be a file's name, whatever the page said."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stem = "-".join(words)[:50].strip("-") or "task"
    candidates = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 1_000_000))
    return next(each for each in candidates if each not in taken)
