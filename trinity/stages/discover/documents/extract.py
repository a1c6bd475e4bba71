"""The child process that turns a PDF, a web page, a text file or a data file into text."""

import codecs
import contextlib
import json
import os
import re
import resource
import sys
from collections import Counter
from email.message import Message
from pathlib import Path

import pypdf
from pypdf.errors import DependencyError

from trinity.core import lifeline
from trinity.core.data import compact
from trinity.core.text import clip, one_line
from trinity.stages.discover.documents.reader import ROWS_LABEL, DocumentText, Unreadable
from trinity.stages.discover.documents.rows import rows_as_text

MEMORY_BYTES, MAX_CHARS = 1 << 30, 5_000_000
_HTML = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*<(!doctype\s+html|html|head|body)\b", re.I | re.S)
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x1f\x7f\ud800-\udfff]")
#: The space between two columns.
_GAP = re.compile(r"(?<=\S) {3,}(?=\S)")
#: A second column needs so many rows of so many words, and its left edge may vary by `_DRIFT` characters.
_LEAST_ROWS, _LEAST_WORDS, _DRIFT = 4, 3, 4
#: A page with fewer characters holds only a page number or a stamp.
_LEAST_PAGE_CHARS = 40


def extract(file: Path, label: str, pdf_pages: int) -> DocumentText:
    """Return a file's text, or raise Unreadable. Its bytes tell its format, and the Content-Type is only a hint."""
    if label.startswith(ROWS_LABEL):
        return DocumentText(text=rows_as_text(file, label.removeprefix(ROWS_LABEL)), kind="rows")
    with file.open("rb") as stream:
        start = stream.read(1024)
    note = None
    if re.search(rb"(\A|[\r\n]|\xef\xbb\xbf)\s*%PDF-\d", start):
        kind, (text, note) = "pdf", read_pdf(file, pdf_pages, MAX_CHARS)
    else:
        kind, text = _read_markup(file.read_bytes(), label)
    if len(text) > MAX_CHARS:
        text, note = text[:MAX_CHARS], f"only its first {MAX_CHARS:,} characters were read"
    if not text.strip():
        raise Unreadable("holds no text")
    return DocumentText(
        text=_CONTROL.sub("\ufffd", text.replace("\r\n", "\n").replace("\r", "\n")), kind=kind, note=note
    )


def _read_markup(data: bytes, label: str) -> tuple[str, str]:
    header = Message()
    header["content-type"] = label
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if b"\0" in data[:4096] and not wide:
        raise Unreadable(f"is not PDF, HTML or text (it is labelled {clip(header.get_content_type(), 60)})")
    text = _decode(data, "utf-16" if wide else header.get_content_charset() or "utf-8-sig")
    if _HTML.match(text[:4096]) or "html" in header.get_content_type():
        return "html", _main_text(text)
    return "text", text.replace("\f", "\n")


def _decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except (UnicodeDecodeError, LookupError):
        from trafilatura.utils import decode_file

        return str(decode_file(data))


def _main_text(page: str) -> str:
    """Return a page's main text with Markdown headings, and without menus, scripts and comments."""
    import trafilatura

    main = trafilatura.extract(page, output_format="markdown", favor_recall=True, include_comments=False)
    # With no tag at all it is plain text under a wrong label.
    return main or (trafilatura.html2txt(page) if "<" in page else page)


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
    """Return a line's left and right part, or None if it runs across the page as a title does."""
    if len(line) - len(line.lstrip()) >= gutter - _DRIFT:
        return "", line.strip()
    if len(line.rstrip()) < gutter:
        return line.strip(), ""
    gap = next((gap for gap in _GAP.finditer(line) if gap.end() >= gutter - _DRIFT >= gap.start() - 2 * _DRIFT), None)
    return (line[: gap.start()].strip(), line[gap.end() :].strip()) if gap else None


def main(host: str) -> None:
    """Answer requests, one JSON line each, until the process `host` ends. What a parser prints is discarded."""
    lifeline.follow(int(host))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    replies = os.fdopen(os.dup(1), "w")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    for line in sys.stdin:
        file, label, pdf_pages = json.loads(line)
        try:
            answer = extract(Path(file), label, pdf_pages).as_json()
        except Unreadable as problem:
            answer = {"problem": str(problem)}
        except MemoryError:
            answer = {"problem": f"needs more than {MEMORY_BYTES >> 20} MB of memory to be read"}
        except Exception as error:
            answer = {"problem": f"is damaged or cut short ({type(error).__name__}: {clip(ascii(str(error)), 120)})"}
        print(compact(answer), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
