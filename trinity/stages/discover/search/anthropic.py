"""Anthropic's web search tool. Only the URLs of its results are readable, so Trinity fetches each page itself."""

from collections.abc import Awaitable, Callable
from typing import Any

from trinity.core.data import legible
from trinity.core.errors import TechnicalFailure
from trinity.core.messages import Message, ProviderBlock
from trinity.core.model import Reply, Request
from trinity.core.prompts import render
from trinity.stages.discover.search.backend import Found, SearchDown, web_places

_MAX_TOKENS, _MOST_TURNS = 2048, 4
#: The errors that are caused by the query, not by the service.
_QUERY_ERRORS = ("invalid_tool_input", "query_too_long", "request_too_large", "max_uses_exceeded")

#: Sends a request, as the given turn of the search at the given address.
Searcher = Callable[[Request, str, int], Awaitable[Reply]]


class AnthropicSearch:
    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher

    async def search(self, query: str, address: str) -> Found:
        try:
            blocks = await self._whole_turn(query, address)
        except TechnicalFailure as failure:
            # The model answers plain requests, so it is the tool that is refused.
            raise SearchDown(f"{failure}; is web search allowed for this key?") from None
        outcomes = [block.get("content") for block in blocks if block["type"] == "web_search_tool_result"]
        lists = [outcome for outcome in outcomes if isinstance(outcome, list)]
        errors = [outcome.get("error_code") for outcome in outcomes if isinstance(outcome, dict)]
        places = web_places([result.get("url") for results in lists for result in results])
        if not places and (faults := [code for code in errors if code not in _QUERY_ERRORS]):
            raise SearchDown(f"the web search tool said {faults[0]}")
        if lists:
            return Found(places=places)
        return Found(problem=f"the web search tool said {errors[0]}" if errors else "the model did not search")

    async def _whole_turn(self, query: str, address: str) -> list[Any]:
        asked = Message.user(render(__package__, "search", query=legible(query)))
        blocks: list[Any] = []
        for turn in range(1, _MOST_TURNS + 1):
            so_far = (
                [Message(role="assistant", parts=tuple(ProviderBlock(block=each) for each in blocks))] if blocks else []
            )
            request = Request(system="", messages=(asked, *so_far), max_tokens=_MAX_TOKENS, searches=1)
            reply = await self._searcher(request, address, turn)
            blocks += reply.thinking
            if reply.stop != "pause":
                break
        return blocks
