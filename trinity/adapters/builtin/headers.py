"""Finding a table's header among its first rows, below any title, and with it the delimiter.

`csv.Sniffer` guesses from how often each character occurs, so a title or commas in the text mislead it.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from trinity.core.text import column_name

#: How far down a header may stand, and how many rows are looked at to recognise it.
HEADER_ROWS, PREVIEW_ROWS = 30, 100
_USUAL_NAME = re.compile(
    r"id|question|query|prompt|input|text|message|context|answer|output|response|label|target|reference|category"
    r"|ground truth|expected( \w+)?"
)
#: Starts with a letter, is short, and is not a sentence.
_NAME = re.compile(r"[^\W\d].{0,49}(?<![?!.])")


class Preview(NamedTuple):
    """A table's first rows. A text file has one preview for each delimiter that it might use."""

    rows: Sequence[Sequence[str]]
    delimiter: str = ""


class Header(NamedTuple):
    """A row that may be the header."""

    preview: Preview
    #: The index of its row in the preview.
    position: int

    @property
    def cells(self) -> Sequence[str]:
        return self.preview.rows[self.position]

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.cells if cell.strip(",;\t| ")]

    @property
    def below(self) -> list[Sequence[str]]:
        return [row for row in self.preview.rows[self.position + 1 :] if _width(row) and row != self.cells]


def _width(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def first_row(previews: Sequence[Preview]) -> Header | None:
    return next(iter(_widest_candidates(previews)), None)


def named_header(previews: Sequence[Preview], needed: Collection[str]) -> Header | None:
    """The first row that names all the `needed` columns. With none needed, the first that has the usual names."""
    for row in _candidates(previews):
        if {*needed} <= {*row.names} if needed else _has_usual_names(row):
            return row
    return None


def guessed_header(previews: Sequence[Preview]) -> Header | None:
    """The header of a table whose columns may have any names: its first row, unless that is plainly a title."""
    rows = _widest_candidates(previews)
    fitting = (row for row in rows if _spans_the_table(row) and (row is rows[0] or _is_under_a_title(row)))
    return named_header(previews, ()) or next(fitting, None) or first_row(previews)


def _candidates(previews: Sequence[Preview]) -> list[Header]:
    rows = (Header(each, at) for at in range(HEADER_ROWS) for each in previews if at < len(each.rows))
    return [row for row in rows if row.names]


def _widest_candidates(previews: Sequence[Preview]) -> list[Header]:
    """Each row that is not blank, split by the delimiter that gives it the most cells."""
    widest: dict[int, Header] = {}
    for row in _candidates(previews):
        if len(row.cells) > len(widest.setdefault(row.position, row).cells):
            widest[row.position] = row
    return [*widest.values()]


def _has_usual_names(row: Header) -> bool:
    """Whether the row has names such as "question". A word that recurs in its column is a value, and not a name."""
    others = [other for other in row.preview.rows if other != row.cells]
    usual = {
        name
        for place, name in enumerate(map(column_name, row.cells))
        if _USUAL_NAME.fullmatch(name)
        and (row.position == 0 or all(row.cells[place] not in other[place : place + 1] for other in others))
    }
    return len(usual) > 1 or ("answer" in usual and len(row.cells) > 1)


def _spans_the_table(row: Header) -> bool:
    width, below = _width(row.cells), row.below
    is_wide_enough = len(row.names) > 1 and all(_width(other) <= width for other in below)
    return is_wide_enough and 2 * sum(len(other) >= width for other in below) > len(below)


def _is_under_a_title(row: Header) -> bool:
    above = row.preview.rows[: row.position]
    if not all(_NAME.fullmatch(name) for name in row.names):
        return False
    if not _width(above[-1]):
        return True
    # A lone word may as well be the header of a table with one column.
    is_a_word = len(above[-1]) == 1 and above[-1][0].strip().isidentifier()
    return all(_width(other) <= 1 for other in above) and not (is_a_word and row.preview.delimiter)
