"""Searches and captures, each recorded once, so that a resume and a replay read what the first run read."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import Record, digest
from trinity.core.errors import Outage
from trinity.core.model import Address, Reply, Request
from trinity.ledger.records.discovery import SearchTerms, SourceQuote
from trinity.runtime.calls import Unrecorded
from trinity.runtime.context import Context
from trinity.stages.discover.backends import (
    AnthropicSearch,
    FolderSearch,
    SearchBackend,
    SearchDown,
    SearchResults,
    SearXNG,
)
from trinity.stages.discover.documents.fetch import Fetcher
from trinity.stages.discover.documents.passages import Passage, PassageIndex, passages_of
from trinity.stages.discover.documents.reader import TextReader, Unreadable

R = TypeVar("R", bound=Record)

_ATTEMPTS, _AT_ONCE = 3, 4
WAIT = wait_chain(wait_fixed(2), wait_fixed(10))


class Capture(Record):
    """A stored copy of a document. Its place is its URL, or its path in the folder."""

    place: str
    #: The hashes of the file and of its text.
    file: str
    text: str
    kind: str
    note: str | None


class Sources:
    """All that the search has captured so far, with an index of its passages."""

    def __init__(
        self, context: Context, config: Discover, terms: SearchTerms, fetcher: Fetcher, reader: TextReader
    ) -> None:
        self._context, self._journal, self._config, self._terms = context, context.journal, config, terms
        self.fetcher, self.reader, self._slots = fetcher, reader, asyncio.Semaphore(_AT_ONCE)
        self._searches = len([*self._journal.entries("searching")])
        self._backend: SearchBackend
        self._fetch = fetcher.fetch
        #: The folder that is searched, or None for the web.
        self.folder = context.environments.folder / config.folder if config.search == "folder" else None
        if config.url is not None:
            self._backend = SearXNG(config.url, config.fetch_seconds)
        elif self.folder is None:
            self._backend = AnthropicSearch(self._ask_searcher)
        else:
            folder = FolderSearch(self.folder, config, reader, context.progress.say)
            self._backend, self._fetch = folder, folder.fetch
        self.index = PassageIndex()
        #: By the place that the search gave, before any redirect.
        self.captures: dict[str, Capture] = {}
        self._by_text: dict[str, Capture] = {}
        #: Why each source or query could not be used in full.
        self.skipped: dict[str, str] = {}

    async def gather(self, address: Address, queries: Sequence[str]) -> list[set[str]]:
        """Search, then capture and index what is new. Return the hashes of the texts that each query found.

        One more set follows, with those of a folder's READMEs if the author is strong enough to read them all.
        """
        results = await together(self._results(address.at(query=digest(query)[:12]), query) for query in queries)
        places = [found.places[: self._config.results] for found in results]
        places.append(results[0].readmes if self._context.project.author_codes else ())
        for query, found in zip(queries, results, strict=True):
            self._skip(found.skipped | ({f"The query {query!r}": f"failed: {found.problem}"} if found.problem else {}))
        new = [place for place in dict.fromkeys(itertools.chain(*places)) if place not in self.captures]
        for place, capture in zip(new, await together(self._captured(address, place) for place in new), strict=True):
            if isinstance(capture, str):
                self._skip({place: capture})
            else:
                self._keep(place, capture)
        return [{self.captures[place].text for place in own if place in self.captures} for own in places]

    def page(self, source: str) -> tuple[str, str]:
        """Return the place of a captured text, and its file with the links that the text has lost."""
        capture = self._by_text[source]
        return capture.place, self._journal.artifacts.get(capture.file).decode(errors="replace")

    def quote(self, passage: Passage, start: int, end: int) -> SourceQuote:
        """Return a span of a passage, with its position in the stored capture."""
        capture = self._by_text[passage.source]
        return SourceQuote(
            text=passage.text[start:end],
            place=capture.place,
            capture=capture.file,
            source=passage.source,
            start=passage.start + start,
            end=passage.start + end,
            page=passage.page + passage.text.count("\f", 0, start) if capture.kind == "pdf" else None,
        )

    def _skip(self, reasons: dict[str, str]) -> None:
        for place, reason in reasons.items():
            if self.skipped.get(place) != reason:
                self._context.progress.warn(f"{place} {reason}.")
        self.skipped |= reasons

    def _keep(self, place: str, capture: Capture) -> None:
        self.captures[place] = capture
        self.skipped.pop(place, None)
        if capture.note:
            self._skip({place: f"was used in part: {capture.note}"})
        if self._by_text.setdefault(capture.text, capture) is capture:
            text = self._journal.artifacts.get(capture.text).decode()
            self.index.add(passages_of(capture.text, capture.place, text, self._config.passage_chars))

    async def once(self, kind: str, address: Address, shape: type[R], work: Callable[[], Awaitable[R]]) -> R:
        """Return the recorded result, or else do the work. A replay has only what was recorded."""
        if self._journal.replaying and not self._journal.find(kind, address):
            raise Unrecorded(address)
        async with self._slots:
            return await self._journal.once(kind, address, shape, work)

    async def _results(self, address: Address, query: str) -> SearchResults:
        """Search with retries. An outage stops the run, so that no query is skipped. A resume tries again."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(SearchDown), stop=stop_after_attempt(_ATTEMPTS), wait=WAIT, reraise=True
        )
        try:
            return await self.once("search", address, SearchResults, partial(retrying, self._search, address, query))
        except SearchDown as down:
            raise self._context.budget.stop(Outage(f"The search does not work: {down}.")) from None

    async def _search(self, address: Address, query: str) -> SearchResults:
        attempts = (address.at(attempt=number) for number in itertools.count(1))
        attempt = next(each for each in attempts if not self._journal.find("search-failed", each))
        await self._count(attempt, query)
        try:
            return await self._backend.search(query, attempt)
        except SearchDown as down:
            await self._journal.record("search-failed", attempt, {"problem": str(down)})
            raise

    async def _count(self, address: Address, query: str | None) -> None:
        """Count one attempt against the budget of searches, unless an earlier run has counted it."""
        if not self._journal.find("searching", address):
            self._context.budget.require_running()
            if self._searches >= self._terms.searches:
                raise self._terms.spent("searches")
            self._searches += 1
            await self._journal.record("searching", address, {"query": query})

    async def _ask_searcher(self, request: Request, address: Address, turn: int) -> Reply:
        here = address.at(role="searcher", turn=turn)
        if turn > 1:
            await self._count(here, None)  # A paused turn that goes on may search again.
        return await self._context.models.complete(request.at(here, "searcher"))

    async def _captured(self, address: Address, place: str) -> Capture | str:
        """Return the capture of a place, or the reason why it failed. A later round tries a failed place again."""
        address = address.at(place=digest(place)[:16])
        if failed := self._journal.find("unreadable", address):
            return str(failed["problem"])
        try:
            return await self.once("capture", address, Capture, partial(self._capture, place))
        except Unreadable as problem:
            await self._journal.record("unreadable", address, {"place": place, "problem": str(problem)})
            return str(problem)

    async def _capture(self, place: str) -> Capture:
        self._context.budget.require_running()
        document, put = await self._fetch(place), self._journal.artifacts.put
        read = await self.reader.read(document)
        file, text = put(document.data), put(read.text.encode())
        return Capture(place=document.place, file=file, text=text, kind=read.kind, note=read.note)


@contextlib.asynccontextmanager
async def open_sources(context: Context, config: Discover, terms: SearchTerms) -> AsyncIterator[Sources]:
    async with (
        contextlib.aclosing(Fetcher(config)) as fetcher,
        contextlib.aclosing(TextReader(config.pdf_pages)) as reader,
    ):
        yield Sources(context, config, terms, fetcher, reader)
