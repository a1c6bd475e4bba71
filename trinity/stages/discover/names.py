"""Comparing the names of tasks, however they are spelt."""

import re


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def name_key(name: str) -> str:
    """Return a key for comparing names, which is the same for "Go To Obj", "go_to_obj" and "GoToObj"."""
    return re.sub(r"[\W_]+", "", name.casefold())
