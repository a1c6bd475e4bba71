"""A folder of the user's documents, searched by their words. It needs no key and no network."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from trinity.config.tables import Discover
from trinity.core.errors import BadInput
from trinity.stages.discover.search.backend import Document, Found, Unreadable, too_large
from trinity.stages.discover.search.passages import Index, passages_of
from trinity.stages.discover.search.reader import TextReader

LABELS = {
    ".pdf": "application/pdf",
    **dict.fromkeys((".html", ".htm", ".xhtml"), "text/html"),
    **dict.fromkeys((".md", ".markdown", ".rst", ".txt"), "text/plain"),
}
MAX_FILES = 20_000


def documents_in(folder: Path) -> list[str]:
    """Return the documents' relative paths. Hidden files are left out, and links to folders are not followed."""
    found: list[str] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = [Path(parent, name) for name in names if not name.startswith(".")]
        found += [file.relative_to(folder).as_posix() for file in files if file.suffix.lower() in LABELS]
        if len(found) > MAX_FILES:
            raise BadInput(f"discover.folder: {folder} holds more than {MAX_FILES:,} documents. Name a smaller one.")
    if not found:
        problem = f"holds no document ({', '.join(LABELS)})" if folder.is_dir() else "is not a folder"
        raise BadInput(f"discover.folder: {folder} {problem}. Put the documents there, or name another folder.")
    return sorted(found)


class Folder:
    def __init__(self, folder: Path, config: Discover, reader: TextReader, say: Callable[[str], None]) -> None:
        self._folder, self._config, self._reader, self._say = folder, config, reader, say
        self._index: Index | None = None
        self._skipped: dict[str, str] = {}
        self._indexing = asyncio.Lock()

    async def search(self, query: str, address: str) -> Found:
        async with self._indexing:
            self._index = self._index or await self._read_all()
        return Found(places=self._index.sources(query, self._config.results), skipped=self._skipped)

    async def fetch(self, place: str) -> Document:
        file, most = self._folder / place, self._config.source_bytes
        try:
            if not file.is_file():
                raise Unreadable("is not a plain file")
            if file.stat().st_size > most:
                raise too_large(most)
            return Document(data=file.read_bytes(), label=LABELS[file.suffix.lower()], place=place)
        except OSError as error:
            raise Unreadable(f"cannot be opened ({error.strerror})") from None

    async def _read_all(self) -> Index:
        index, places = Index(), documents_in(self._folder)
        self._say(f"Indexing {len(places)} documents")
        for place in places:
            if (name := os.fsencode(place).decode(errors="replace")) != place:
                self._skipped[name] = "has a name that is not UTF-8"
                continue
            try:
                text = await self._reader.read(await self.fetch(place))
                index.add(passages_of(place, place, text.text, self._config.passage_chars))
            except Unreadable as problem:
                self._skipped[place] = str(problem)
        return index
