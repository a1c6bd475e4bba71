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
    #: Why nothing was found, if the cause is this query and not the back end.
    problem: str | None = None


class Document(Record):
    data: bytes
    #: The Content-Type that came with it, or the one that its name suggests.
    label: str
    #: Its URL after redirects, or its path.
    place: str


class SearchDown(Exception):
    """The back end failed, and a retry may succeed."""


class Unreadable(Exception):
    """One source cannot be used. The message says why, as the rest of a sentence that starts with its name."""


class Search(Protocol):
    async def search(self, query: str, address: str) -> Found:
        """Make one attempt. Raises SearchDown, and TrinityError for a problem that only the user can fix."""


def too_large(most: int) -> Unreadable:
    return Unreadable(f"is larger than discover.source_mb = {most / 1e6:g}")


def web_places(urls: list[object]) -> tuple[str, ...]:
    """Return the distinct URLs in a service's results, without their fragments."""
    pages = (url.partition("#")[0] for url in urls if isinstance(url, str) and len(url) <= MAX_PLACE_CHARS)
    return tuple(dict.fromkeys(filter(None, pages)))
