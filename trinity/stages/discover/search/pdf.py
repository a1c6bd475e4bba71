"""A PDF's text, one page at a time, in the order in which a person reads it."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import pypdf
from pypdf.errors import DependencyError

from trinity.core.text import one_line
from trinity.stages.discover.search.backend import Unreadable

_GAP = re.compile(r"(?<=\S) {3,}(?=\S)")
_LEAST_ROWS, _LEAST_WORDS, _DRIFT = 4, 3, 4
#: A page with fewer characters holds only a page number or a stamp.
_LEAST_PAGE_CHARS = 40


def read_pdf(file: Path, most_pages: int, most_chars: int) -> tuple[str, str | None]:
    """Return a PDF's text, and a note on what was left out."""
    pages: list[str] = []
    scanned = damaged = chars = 0
    with file.open("rb") as stream:
        reader = _open(stream)
        total = len(reader.pages)
        for page in reader.pages[:most_pages]:
            try:
                text = _page_text(page)
                if len(text.strip()) < _LEAST_PAGE_CHARS and page.images:
                    scanned += 1
            except MemoryError:
                raise
            except Exception:
                text, damaged = "", damaged + 1
            pages.append(text.replace("\f", "\n"))
            # pypdf would keep every page's content and pictures.
            reader.resolved_objects.clear()
            if (chars := chars + len(text)) > most_chars:
                break
    if all(len(text.strip()) < _LEAST_PAGE_CHARS for text in pages) and (scanned or damaged):
        raise Unreadable("is a scanned PDF, with no text to quote" if scanned else "is a damaged PDF")
    notes = [f"only the first {len(pages)} of its {total} pages were read"] if len(pages) < total else []
    notes += [
        f"{count} of its pages are {why}" for count, why in ((scanned, "pictures"), (damaged, "damaged")) if count
    ]
    return "\f".join(pages), "; ".join(notes) or None


def _open(stream: object) -> pypdf.PdfReader:
    # Many public PDFs are encrypted with an empty password, only to restrict editing.
    with contextlib.suppress(DependencyError, NotImplementedError):
        reader = pypdf.PdfReader(stream)  # type: ignore[arg-type]
        if not reader.is_encrypted or reader.decrypt(""):
            return reader
    raise Unreadable("is an encrypted PDF")


def _page_text(page: pypdf.PageObject) -> str:
    """Return a page's text. If two columns were drawn row by row, put the left one before the right one."""
    drawn = page.extract_text()
    if drawn.count(" ") < 2 * _LEAST_ROWS * _LEAST_WORDS:
        return drawn
    try:
        lines = page.extract_text(extraction_mode="layout", layout_mode_space_vertically=False).split("\n")
    except (ArithmeticError, LookupError, ValueError, TypeError):
        return drawn
    if (gutter := _gutter(lines)) is None:
        return drawn
    rows = [_halves(line, gutter) for line in lines]
    both, squeezed = ["".join("".join(row).split()) for row in rows if row and all(row)], "".join(drawn.split())
    if 2 * sum(row in squeezed for row in both) <= len(both):
        return drawn
    ordered: list[str] = []
    right: list[str] = []
    for line, row in zip(lines, rows, strict=True):
        if row is None:
            ordered += [*right, line]
            right = []
        else:
            ordered.append(row[0])
            right.append(row[1])
    return "\n".join(one_line(line) for line in [*ordered, *right] if line.strip())


def _gutter(lines: list[str]) -> int | None:
    """Return the offset of a second column of prose, or None. Tables have more gaps or fewer words a line."""
    starts: Counter[int] = Counter()
    for line in lines:
        gaps = [*_GAP.finditer(line)]
        if gaps and len(widest := [gap for gap in gaps if 2 * len(gap[0]) >= max(len(each[0]) for each in gaps)]) == 1:
            at = widest[0].end()
            starts[at] += min(len(line[:at].split()), len(line[at:].split())) >= _LEAST_WORDS
    near = {at: sum(count for other, count in starts.items() if abs(other - at) <= _DRIFT) for at in starts}
    best = max(near, key=lambda at: (near[at], starts[at]), default=None)
    return best if best is not None and near[best] >= max(_LEAST_ROWS, len(lines) // 4) else None


def _halves(line: str, gutter: int) -> tuple[str, str] | None:
    """A line's left and right part. None for one that runs across the page, such as a title."""
    if len(line) - len(line.lstrip()) >= gutter - _DRIFT:
        return "", line.strip()
    if len(line.rstrip()) < gutter:
        return line.strip(), ""
    gap = next((gap for gap in _GAP.finditer(line) if gap.end() >= gutter - _DRIFT >= gap.start() - 2 * _DRIFT), None)
    return (line[: gap.start()].strip(), line[gap.end() :].strip()) if gap else None
