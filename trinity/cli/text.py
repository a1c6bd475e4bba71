"""Printing tables of users' and models' text, with control characters escaped."""

import sys
from collections.abc import Iterable, Sequence

from trinity.core.text import printable


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print plain columns that are never cut short, so that the output can be searched and pasted."""
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    widths = [min(max(map(len, column)), 90) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        sys.stdout.write("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() + "\n")
