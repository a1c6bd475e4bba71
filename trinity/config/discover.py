"""The [discover] table: where tasks are searched for, and at what price."""

import os
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from trinity.config.section import Count, Seconds, Section, plain_url
from trinity.core.data import JsonObject

Allowed = Annotated[int, Field(strict=True, ge=0, le=1_000_000)]
Fraction = Annotated[float, Field(strict=True, gt=0, lt=1)]
_VARIABLE = "TRINITY_WEB_SEARCH"


class Discover(Section):
    topic: str = Field(max_length=1000, pattern=r"\S")
    search: Literal["folder", "searxng", "anthropic"]
    folder: str = Field(default="documents", pattern=r"^[^\x00]+$")
    url: str | None = None
    #: None: the built-in drivers that are installed, and every entry point.
    drivers: tuple[str, ...] | None = None
    unseen_fraction: Fraction = 18 / 46
    accept_gaps: StrictBool = False
    action_budget: Count | None = None

    turns: Allowed = 500
    searches: Allowed = 60
    rounds: int = Field(default=3, strict=True, ge=1, le=100)

    areas: int = Field(default=6, strict=True, ge=1, le=30)
    queries: int = Field(default=2, strict=True, ge=1, le=10)
    results: int = Field(default=5, strict=True, ge=1, le=20)
    passages: int = Field(default=6, strict=True, ge=1, le=30)
    passage_chars: int = Field(default=2500, strict=True, ge=200, le=50_000)
    tasks_per_round: int = Field(default=40, strict=True, ge=1, le=200)
    revisions: int = Field(default=1, strict=True, ge=0, le=5)

    allow_private: tuple[str, ...] = ()
    fetch_seconds: Seconds = 30
    fetch_delay: float = Field(default=1, strict=True, ge=0, le=600)
    redirects: int = Field(default=5, strict=True, ge=0, le=20)
    source_mb: float = Field(default=30, strict=True, gt=0, le=200)
    pdf_pages: Count = 1000

    @model_validator(mode="before")
    @classmethod
    def _choose_search(cls, table: object) -> object:
        if not isinstance(table, dict) or "search" in table:
            return table
        if "url" in table or "folder" in table:
            return table | {"search": "searxng" if "url" in table else "folder"}
        wish = os.environ.get(_VARIABLE, "").strip()
        if wish.lower().startswith(("http://", "https://")):
            return table | {"search": "searxng", "url": wish}
        if wish.lower() in ("anthropic", "1", "true", "on"):
            return table | {"search": "anthropic"}
        if wish.lower() in ("", "folder", "0", "false", "off"):
            return table | {"search": "folder"}
        raise ValueError(f'the variable {_VARIABLE} must be "anthropic", "folder" or the URL of a SearXNG instance')

    _plain_url = field_validator("url")(plain_url)

    @field_validator("allow_private")
    @classmethod
    def _hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if any("/" in host or "*" in host or not host.strip() for host in hosts):
            raise ValueError('must list hosts as they stand in a URL, such as ["wiki.example", "127.0.0.1:8000"]')
        return tuple(host.strip().lower() for host in hosts)

    @model_validator(mode="after")
    def _has_its_address(self) -> Self:
        if (self.url is None) == (self.search == "searxng"):
            raise ValueError('url and search = "searxng" go together, as in url = "http://127.0.0.1:8888"')
        return self

    @property
    def source_bytes(self) -> int:
        return int(self.source_mb * 1_000_000)

    def identity(self) -> JsonObject:
        """What decides the requests. The budget, the drivers and the rules of fetching may change on resume."""
        deciding = {"topic", "search", "unseen_fraction", "action_budget", "areas", "queries", "results", "passages"}
        return self.model_dump(mode="json", include=deciding | {"passage_chars", "tasks_per_round", "revisions"})
