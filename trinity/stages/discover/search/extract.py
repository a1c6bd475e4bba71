"""The process that turns a file into text. The format is detected from the bytes; the label is only a hint."""

import codecs
import contextlib
import json
import os
import re
import resource
import sys
from email.message import Message
from pathlib import Path

from trinity.core import lifeline
from trinity.core.data import compact
from trinity.core.text import clip
from trinity.stages.discover.search.backend import Unreadable
from trinity.stages.discover.search.reader import DocumentText

MEMORY_BYTES, MAX_CHARS = 1 << 30, 5_000_000
_HTML = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*<(!doctype\s+html|html|head|body)\b", re.I | re.S)
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x1f\x7f\ud800-\udfff]")


def extract(file: Path, label: str, pdf_pages: int) -> DocumentText:
    with file.open("rb") as stream:
        start = stream.read(1024)
    note = None
    if re.search(rb"(\A|[\r\n]|\xef\xbb\xbf)\s*%PDF-\d", start):
        from trinity.stages.discover.search.pdf import read_pdf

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


def main(host: str) -> None:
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
