"""The interface between Trinity and a search back end."""

from typing import Protocol

from pydantic import Field

from trinity.core.data import Record

MAX_PLACE_CHARS = 2000


class Found(Record):
    #: URLs, or paths from the folder, best first.
    places: tuple[str, ...] = ()
    #: Places that could not be searched, each with the reason.
    skipped: dict[str, str] = Field(default_factory=dict)
    #: Why this query found nothing, where the query is to blame.
    problem: str | None = None


class Document(Record):
    data: bytes
    #: The Content-Type that came with it, or the one that its name suggests.
    label: str
    #: Where it lies, after redirects.
    place: str


class SearchDown(Exception):
    """The back end failed in a way that a later try may not."""


class Unreadable(Exception):
    """One source cannot be used. The message says why, and reads on from the source's name."""


class Search(Protocol):
    async def search(self, query: str, address: str) -> Found:
        """Make one attempt. Raises SearchDown, and TrinityError for what only the user can mend."""

    async def fetch(self, place: str) -> Document:
        """Raises Unreadable."""


def too_large(most: int) -> Unreadable:
    return Unreadable(f"is larger than discover.source_mb = {most / 1e6:g}")


def web_places(urls: list[object]) -> tuple[str, ...]:
    """The distinct pages among what a service returned."""
    pages = (url.partition("#")[0] for url in urls if isinstance(url, str) and len(url) <= MAX_PLACE_CHARS)
    return tuple(dict.fromkeys(filter(None, pages)))
