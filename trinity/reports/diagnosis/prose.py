"""Sentences in which settings, and all that a user or a model wrote, stand between backticks.

Each medium sets those spans as code, so such text never becomes markup.
"""

from collections.abc import Iterator, Sequence

from trinity.core.text import clip, one_line, printable

_NAMED = 3


def code(text: object, limit: int = 1000) -> str:
    return f"`{clip(printable(one_line(str(text))), limit).replace('`', chr(39)) or ' '}`"


def spans(sentence: str) -> Iterator[tuple[str, bool]]:
    """Yield each piece of a sentence, and whether it is code."""
    return ((piece, place % 2 == 1) for place, piece in enumerate(sentence.split("`")))


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def named(names: Sequence[str]) -> str:
    """List the first few names as code, and count the others."""
    others = len(names) - _NAMED
    return listed([*(code(name, 40) for name in names[:_NAMED]), *[f"{others} more"] * (others > 0)])
