"""The search back ends: a folder of documents, a SearXNG instance, and Anthropic's web search tool."""

import asyncio
import itertools
import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import httpx2
from pydantic import Field

from trinity.config.tables import Discover
from trinity.core.data import Record, legible, parse_json
from trinity.core.errors import BadInput, TechnicalFailure, TrinityError
from trinity.core.messages import Message, ProviderBlock
from trinity.core.model import Address, Reply, Request
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.stages.discover.documents.fetch import read_body, too_large
from trinity.stages.discover.documents.passages import PassageIndex, passages_of
from trinity.stages.discover.documents.reader import Document, TextReader, Unreadable

MAX_PLACE_CHARS = 2000
#: The Content-Type for each suffix that the folder search reads.
LABELS = {
    ".pdf": "application/pdf",
    **dict.fromkeys((".html", ".htm", ".xhtml"), "text/html"),
    **dict.fromkeys((".md", ".markdown", ".rst", ".txt"), "text/plain"),
}
MAX_FILES, _MOST_READMES = 20_000, 60
_SEARXNG_BYTES = 4_000_000
_MAX_TOKENS, _MOST_TURNS = 2048, 4
#: The errors that are caused by the query, not by the service.
_QUERY_ERRORS = ("invalid_tool_input", "query_too_long", "request_too_large", "max_uses_exceeded")

#: Sends a request, as the given turn of the search at the given address.
Searcher = Callable[[Request, Address, int], Awaitable[Reply]]


class SearchResults(Record):
    #: URLs, or paths from the folder, best first.
    places: tuple[str, ...] = ()
    #: A folder's READMEs, the shallowest first. Data files in plain text can push them out of the best results.
    readmes: tuple[str, ...] = ()
    #: Places that could not be searched, each with the reason.
    skipped: dict[str, str] = Field(default_factory=dict)
    #: Why nothing was found, if the cause is this query and not the back end.
    problem: str | None = None


class SearchDown(Exception):
    """The back end failed, and a retry may succeed."""


class SearchBackend(Protocol):
    async def search(self, query: str, address: Address) -> SearchResults:
        """Make one attempt. Raises SearchDown, and TrinityError for a problem that only the user can fix."""


def _web_places(urls: list[object]) -> tuple[str, ...]:
    """Return the distinct URLs in a service's results, without their fragments."""
    pages = (url.partition("#")[0] for url in urls if isinstance(url, str) and len(url) <= MAX_PLACE_CHARS)
    return tuple(dict.fromkeys(filter(None, pages)))


def files_in(folder: Path) -> Iterator[str]:
    """Yield the files' relative paths. Hidden files are left out, and links to folders are not followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in sorted(names) if name[0] != ".")


def documents_in(folder: Path) -> list[str]:
    documents = (file for file in files_in(folder) if Path(file).suffix.lower() in LABELS)
    if len(found := [*itertools.islice(documents, MAX_FILES + 1)]) > MAX_FILES:
        raise BadInput(f"discover.folder: {folder} holds more than {MAX_FILES:,} documents. Name a smaller one.")
    if not found:
        problem = f"holds no document ({', '.join(LABELS)})" if folder.is_dir() else "is not a folder"
        raise BadInput(f"discover.folder: {folder} {problem}. Put the documents there, or name another folder.")
    return sorted(found)


class FolderSearch:
    """Searches the user's documents by their words. It needs no key and no network."""

    def __init__(self, folder: Path, config: Discover, reader: TextReader, say: Callable[[str], None]) -> None:
        self._folder, self._config, self._reader, self._say = folder, config, reader, say
        self._index: PassageIndex | None = None
        self._skipped: dict[str, str] = {}
        self._readmes: tuple[str, ...] = ()
        self._indexing = asyncio.Lock()

    async def search(self, query: str, address: Address) -> SearchResults:
        async with self._indexing:
            self._index = self._index or await self._read_all()
        places = self._index.sources(query, self._config.results)
        return SearchResults(places=places, readmes=self._readmes, skipped=self._skipped)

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

    async def _read_all(self) -> PassageIndex:
        index, places = PassageIndex(), documents_in(self._folder)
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
        readmes = (place for place in places if Path(place).stem.lower() == "readme" and place.isprintable())
        self._readmes = (*sorted(readmes, key=lambda place: place.count("/"))[:_MOST_READMES],)
        return index


class SearXNG:
    """Uses SearXNG's JSON API. The user chose the instance, so it may have a private address. Results may not."""

    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds = url.rstrip("/").removesuffix("/search"), seconds

    async def search(self, query: str, address: Address) -> SearchResults:
        # A leading ! or : would choose an engine or a language, and !! would redirect to another site.
        words = " ".join(word.lstrip("!:") for word in query.split())
        try:
            async with (
                asyncio.timeout(self._seconds),
                httpx2.AsyncClient(timeout=None) as client,
                client.stream("GET", f"{self._url}/search", params={"q": words, "format": "json"}) as response,
            ):
                body = await read_body(response, _SEARXNG_BYTES)
        except (httpx2.HTTPError, TimeoutError) as error:
            raise SearchDown(f"{self._url} does not answer ({type(error).__name__})") from None
        if (status := response.status_code) == 429 or status >= 500:
            raise SearchDown(f"{self._url} answered HTTP {status}")
        if status == 400:
            return SearchResults(problem="the instance refused the query")
        try:
            answer = parse_json(body)
            places = _web_places([result.get("url") for result in answer["results"]])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TrinityError(
                f"discover.url: {self._url} answered HTTP {status} without SearXNG's JSON. Check the address, and that "
                "`json` stands under search.formats in its settings.yml."
            ) from None
        if not places and (failed := answer.get("unresponsive_engines")):
            return SearchResults(problem=f"no results, and some engines did not answer: {clip(str(failed), 200)}")
        return SearchResults(places=places)


class AnthropicSearch:
    """Uses Anthropic's web search tool. Only the URLs of its results are readable, so the pages are fetched later."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher

    async def search(self, query: str, address: Address) -> SearchResults:
        try:
            blocks = await self._whole_turn(query, address)
        except TechnicalFailure as failure:
            # The model answers plain requests, so it is the tool that is refused.
            raise SearchDown(f"{failure}; is web search allowed for this key?") from None
        outcomes = [block.get("content") for block in blocks if block["type"] == "web_search_tool_result"]
        lists = [outcome for outcome in outcomes if isinstance(outcome, list)]
        errors = [outcome.get("error_code") for outcome in outcomes if isinstance(outcome, dict)]
        places = _web_places([result.get("url") for results in lists for result in results])
        if not places and (faults := [code for code in errors if code not in _QUERY_ERRORS]):
            raise SearchDown(f"the web search tool said {faults[0]}")
        if lists:
            return SearchResults(places=places)
        return SearchResults(problem=f"the web search tool said {errors[0]}" if errors else "the model did not search")

    async def _whole_turn(self, query: str, address: Address) -> list[Any]:
        """Return the blocks of the model's turn, sending it back each time that the service pauses it."""
        asked = Message.user(render(__package__, "search", query=legible(query)))
        blocks: list[Any] = []
        for turn in range(1, _MOST_TURNS + 1):
            so_far = Message(role="assistant", parts=tuple(ProviderBlock(block=each) for each in blocks))
            messages = (asked, so_far) if blocks else (asked,)
            request = Request(system="", messages=messages, max_tokens=_MAX_TOKENS, searches=1)
            reply = await self._searcher(request, address, turn)
            blocks += reply.thinking
            if reply.stop != "pause":
                break
        return blocks
