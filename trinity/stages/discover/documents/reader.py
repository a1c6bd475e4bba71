"""Extracting a document's text in a child process with limits, so that a bad file cannot harm the run."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from trinity.core.data import Record, digest, sha256
from trinity.core.pipe import Pipe, PipeBroken

SECONDS = 300
_MAX_LINE = 64 << 20
#: A document whose label is this and then a suffix is read as a data file, of which so many bytes are used.
ROWS_LABEL, ROWS_BYTES = "rows\n", 24_000_000
#: The formats of data that cannot be read in part.
WHOLE_FORMATS = (".parquet", ".xlsx")


class Document(Record):
    """A file as it was fetched."""

    data: bytes
    #: The Content-Type that came with it, or the one that its name suggests.
    label: str
    #: Its URL after redirects, or its path.
    place: str


class Unreadable(Exception):
    """One source cannot be used. The message says why, as the rest of a sentence that starts with its name."""


class DocumentText(Record):
    #: A PDF's pages are separated by form feeds.
    text: str
    kind: str
    #: What was left out.
    note: str | None = None


class TextReader:
    def __init__(self, pdf_pages: int) -> None:
        self._pdf_pages = pdf_pages
        self._scratch = tempfile.TemporaryDirectory(prefix="trinity-reader-")
        self._child: Pipe | None = None
        self._lock = asyncio.Lock()

    async def read(self, document: Document) -> DocumentText:
        """Return the text, or raise Unreadable. It is cached on disk, since indexing and capture both read it."""
        cached = Path(self._scratch.name, digest([sha256(document.data), document.label]))
        async with self._lock:
            if not cached.exists():
                cached.write_text((await self._extract(document)).model_dump_json(), "utf-8")
        return DocumentText.model_validate_json(cached.read_bytes())

    async def aclose(self) -> None:
        if self._child is not None:
            await self._child.close()
        self._scratch.cleanup()

    async def _extract(self, document: Document) -> DocumentText:
        if self._child is None:
            command = [sys.executable, "-P", "-B", "-m", "trinity.stages.discover.documents.extract", str(os.getpid())]
            # The parsers read untrusted files, so the user's keys are kept out of their environment.
            needed = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_", "HOME"))}
            self._child = await Pipe.start(command, needed, _MAX_LINE)
        (file := Path(self._scratch.name, "document")).write_bytes(document.data)
        try:
            answer = await self._child.exchange([str(file), document.label, self._pdf_pages], SECONDS)
        except PipeBroken as error:
            await self._child.close()
            self._child = None
            raise Unreadable(f"could not be read: its reader {error}") from None
        if "problem" in answer:
            raise Unreadable(answer["problem"])
        return DocumentText.model_validate(answer)
