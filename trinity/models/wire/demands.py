"""The most work that an agent's request can demand of a service, from which its cost is bounded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from trinity.core.model import Request
from trinity.models.wire import DIALECTS
from trinity.models.wire.content import Body
from trinity.models.wire.dialect import STANDARD_TIERS

#: Tools that the agent runs itself. The service adds its own description of those that have no schema.
_CLIENT_TOOLS = re.compile(
    r"function|custom|namespace|local_shell|apply_patch|bash_|text_editor_|computer|memory_|browser_"
)
_DESCRIPTION_TOKENS = 10_000
#: Tools that the service runs, and whose only costs are tokens and a listed fee for each search.
_COUNTED_TOOLS = re.compile(r"web_search(?!_preview)|web_fetch|file_search|mcp$|tool_search")
_FILTERING_TOOLS = re.compile(r"web_(search|fetch)_(?!2025)\d{8}")
#: Fields that start work which nothing in the request limits.
_OPEN_ENDED = (
    "mcp_servers",
    "fallbacks",
    "prompt",
    "web_search_options",
    "search_parameters",
    "plugins",
    "models",
    "data_sources",
)
#: Blocks that have no more tokens than bytes, unlike a PDF or a file's id. A document is judged by its source.
_PLAIN_BLOCKS = re.compile(
    r"(in|out)put_text|text|message|refusal|(redacted_)?thinking|compaction|content|search_result|tool_reference|document|reasoning(_text)?|\w*(_call|_use|_result|_output)"
)
_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_LONG_CACHE = re.compile(rb'"ttl":"\d+h"')


@dataclass
class Demands:
    """Everything in a request that decides how much it can cost."""

    #: The most tokens in the prompt's text. A token is never less than a byte.
    tokens: int = 0
    images: int = 0
    #: The most tokens in one reply. None if the request sets no limit.
    limit: int | None = None
    choices: int = 1
    #: The tokens of a predicted reply, which are billed as output if they are wrong.
    predicted: int = 0
    #: How often the service may run tools of its own, and how many of those runs may be searches.
    tool_uses: int = 0
    searches: int = 0
    compacts: bool = False
    #: "auto" if the account's settings choose it.
    tier: str | None = "auto"
    us_only: bool = True
    long_cache: bool = False
    audio: bool = False
    #: Names input whose size the request does not show.
    unseen: str | None = None
    #: Names work that has no limit, and says how to give it one.
    unlimited: str | None = None


def demands_of(request: Request, stored: Mapping[str, int]) -> Demands:
    """Read an agent's request. `stored` has the tokens of the responses and items that the service keeps, by id."""
    assert request.wire is not None
    dialect = DIALECTS[request.wire.protocol]
    body = dialect.write(request, "")
    limits = [body[key] for key in dialect.limit_keys if type(body.get(key)) is int]
    tier = body.get("speed") or body.get("service_tier") or "auto"
    demands = Demands(
        limit=max(limits, default=None),
        choices=max(_count(body.get("n")), _count(body.get("best_of")), 1),
        predicted=len(_json(body["prediction"])) if body.get("prediction") else 0,
        compacts=bool(body.get("compaction")) or b'"compact' in _json(body.get("context_management")),
        tier=None if tier in STANDARD_TIERS and tier != "auto" else str(tier),
        us_only=body.get("inference_geo") != "global",
        audio=b'"audio"' in _json(body.get("modalities")),
    )
    for key, value in body.items():
        if key in (dialect.items_key, "system"):
            _add_content(demands, value, body, stored)
        else:
            _add_text(demands, {key: value})
    _add_tools(demands, body.get("tools"), body)
    if previous := body.get("previous_response_id"):
        _add_stored(demands, stored, previous, "the history of previous_response_id")
    if (
        body.get("conversation")
        or b'"continue"' in _json(body.get("thread"))
        or b"cached_content" in _json(body.get("extra_body"))
    ):
        demands.unseen = "history that the service stores"
    if field := next((key for key in _OPEN_ENDED if body.get(key) not in (None, [])), None):
        demands.unlimited = f"the field {field}. Leave that out"
    return demands


def stored_in(response: Any, input_tokens: int, output_tokens: int) -> dict[str, int]:
    """Return the most tokens that a later request adds by naming this response, or one of its items, by its id."""
    if not isinstance(response, dict) or "output" not in response:
        return {}
    items = {
        str(item["id"]): output_tokens
        for item in response["output"]
        if item.get("type") in ("reasoning", "message", "function_call") and "id" in item
    }
    return items | {str(response.get("id")): input_tokens + output_tokens}


def _add_content(demands: Demands, content: Any, body: Body, stored: Mapping[str, int]) -> None:
    """Add a text, a block or a message, or a list of them."""
    if isinstance(content, list):
        for each in content:
            _add_content(demands, each, body, stored)
        return
    if not isinstance(content, dict):
        _add_text(demands, content)
        return
    kind = str(content.get("type") or ("item_reference" if content.keys() <= {"id", "type"} else "message"))
    if kind in _IMAGES:
        demands.images += 1
        _add_text(demands, content.get("cache_control"))
        return
    inner = [key for key in ("content", "output", "source") if isinstance(content.get(key), list | dict)]
    _add_text(demands, {key: value for key, value in content.items() if key not in inner})
    for key in inner:
        _add_content(demands, content[key], body, stored)
    if kind == "item_reference" or (kind == "reasoning" and not content.get("encrypted_content")):
        _add_stored(demands, stored, content.get("id"), "an item that the service stores")
    elif kind == "input_audio":
        demands.audio = True
    elif content.get("audio"):
        demands.audio, demands.unseen = True, "audio that the service stores"
    elif kind in ("web_search_call", "file_search_call"):
        demands.unseen = "the results of an earlier search"
    elif kind == "additional_tools":
        _add_tools(demands, content.get("tools"), body)
    elif not _PLAIN_BLOCKS.fullmatch(kind):
        demands.unseen = "a document or a file"


def _add_text(demands: Demands, value: object) -> None:
    demands.tokens += len(text := _json(value))
    demands.long_cache |= bool(_LONG_CACHE.search(text))


def _add_stored(demands: Demands, stored: Mapping[str, int], name: object, what: str) -> None:
    if (tokens := stored.get(str(name))) is None:
        demands.unseen = what
    else:
        demands.tokens += tokens


def _add_tools(demands: Demands, tools: Any, body: Body) -> None:
    shared = _count(body.get("max_tool_calls"))
    for tool in tools or ():
        kind = str(tool.get("type") or "function")
        local_shell = kind == "shell" and b'"container' not in _json(tool.get("environment"))
        if _CLIENT_TOOLS.match(kind) or local_shell or tool.get("execution") == "client":
            demands.tokens += _DESCRIPTION_TOKENS * (kind not in ("function", "custom"))
        elif _FILTERING_TOOLS.match(kind) and tool.get("allowed_callers") != ["direct"]:
            demands.unlimited = f'the server tool {kind}, which also runs code. Set its allowed_callers to ["direct"]'
        elif not _COUNTED_TOOLS.match(kind):
            demands.unlimited = f"the server tool {kind}. Leave that out"
        elif uses := _count(tool.get("max_uses")) or shared:
            demands.tokens += _DESCRIPTION_TOKENS
            demands.tool_uses = shared or demands.tool_uses + uses
            demands.searches = min(demands.searches + uses * ("search" in kind), demands.tool_uses)
        else:
            setting = "its max_uses" if "messages" in body else "max_tool_calls"
            demands.unlimited = f"the server tool {kind}, with no limit on its uses. Set {setting}"


def _count(value: object) -> int:
    return max(value, 0) if type(value) is int else 0


def _json(value: object) -> bytes:
    return to_json(value, fallback=lambda _: "")
