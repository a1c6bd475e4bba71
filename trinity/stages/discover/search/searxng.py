"""Search by SearXNG's JSON API. The user chose the instance, so it may have a private address; results may not."""

import asyncio

import httpx2

from trinity.core.data import parse_json
from trinity.core.errors import TrinityError
from trinity.core.text import clip
from trinity.stages.discover.search.backend import Found, SearchDown, web_places
from trinity.stages.discover.search.fetch import read_body

_MOST_BYTES = 4_000_000


class SearXNG:
    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds = url.rstrip("/").removesuffix("/search"), seconds

    async def search(self, query: str, address: str) -> Found:
        # A leading ! or : would choose an engine or a language, and !! would redirect to another site.
        words = " ".join(word.lstrip("!:") for word in query.split())
        try:
            async with (
                asyncio.timeout(self._seconds),
                httpx2.AsyncClient(timeout=None) as client,
                client.stream("GET", f"{self._url}/search", params={"q": words, "format": "json"}) as response,
            ):
                body = await read_body(response, _MOST_BYTES)
        except (httpx2.HTTPError, TimeoutError) as error:
            raise SearchDown(f"{self._url} does not answer ({type(error).__name__})") from None
        if (status := response.status_code) == 429 or status >= 500:
            raise SearchDown(f"{self._url} answered HTTP {status}")
        if status == 400:
            return Found(problem="the instance refused the query")
        try:
            answer = parse_json(body)
            places = web_places([result.get("url") for result in answer["results"]])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TrinityError(
                f"discover.url: {self._url} answered HTTP {status} without SearXNG's JSON. Check the address, and that "
                "`json` stands under search.formats in its settings.yml."
            ) from None
        if not places and (failed := answer.get("unresponsive_engines")):
            return Found(problem=f"no results, and some engines did not answer: {clip(str(failed), 200)}")
        return Found(places=places)
