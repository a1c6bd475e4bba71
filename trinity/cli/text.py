"""Putting users' and models' text on a terminal, as text."""

import re
import sys
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape sequences in an observation must not drive the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never cut short, so that the output can be searched and pasted."""
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    widths = [min(max(map(len, column)), 90) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        sys.stdout.write("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() + "\n")
