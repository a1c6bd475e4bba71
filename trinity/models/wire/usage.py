"""What a response says was used, in each protocol."""

import re
from collections import Counter
from typing import Any

from trinity.core.model import Usage
from trinity.models.wire.content import Body

#: The names of the ordinary tier of service.
STANDARD_TIERS = (None, "auto", "default", "standard", "standard_only", "on_demand", "scale")
#: Models that search the web unasked, and report no count of their searches.
SEARCHING_MODELS = re.compile(r"-search-(preview|api)|:online$|^groq/compound")
_UNPRICED_CALLS = ("code_interpreter_call", "image_generation_call")
_TICKS_A_DOLLAR = 10**10


def openai_usage(response: Body) -> Usage | None:
    """Read a chat completion or a response of the Responses API. None if it counts no tokens."""
    usage = response.get("usage") or {}
    sent, made = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    read, written = usage.get(f"{sent}_tokens"), usage.get(f"{made}_tokens")
    if read is None or written is None:
        return None
    of_input, of_output = (usage.get(f"{side}_tokens_details") or {} for side in (sent, made))
    # Some services bill reasoning that shows only in the total or the details.
    thinking = of_output.get("reasoning_tokens") or 0
    besides = max((usage.get("total_tokens") or 0) - read - written, thinking if thinking > written else 0)
    calls = Counter(map(_kind_of, response.get("output") or ()))
    stated_searches = ((response.get("tool_usage") or {}).get("web_search") or {}).get("num_requests")
    searches = stated_searches or (usage.get("server_tool_use_details") or {}).get("web_search_requests")
    usd, tier = _stated_cost(usage), response.get("service_tier")
    return Usage(
        input_tokens=read,
        output_tokens=written + besides,
        cache_read_tokens=of_input.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        cache_write_tokens=of_input.get("cache_write_tokens") or 0,
        hour_write_tokens=(of_input.get("cache_write_tokens_details") or {}).get("ttl_12h_tokens") or 0,
        thinking_tokens=max(thinking, besides),
        audio_input_tokens=of_input.get("audio_tokens") or 0,
        audio_output_tokens=of_output.get("audio_tokens") or 0,
        searches=searches or calls["web_search_call"],
        file_searches=calls["file_search_call"],
        usd=usd,
        tier=None if tier in STANDARD_TIERS else tier,
        unpriced=() if usd is not None else _unpriced(response, calls),
    )


def _kind_of(item: Body) -> Any:
    """The type of an output item. Opening a page that a search found has no fee, so that is no search."""
    browses = item.get("type") == "web_search_call" and (item.get("action") or {}).get("type", "search") != "search"
    return None if browses else item.get("type")


def _stated_cost(usage: Body) -> Any:
    if (ticks := usage.get("cost_in_usd_ticks")) is not None:
        return ticks / _TICKS_A_DOLLAR
    cost = usage.get("cost")
    cost = cost.get("total_cost") if isinstance(cost, dict) else cost
    if type(cost) not in (int, float):
        return None
    if not usage.get("is_byok"):
        return cost
    # With the user's own key at OpenRouter, `cost` is only its fee, and the model's host bills the rest.
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
    return None if upstream is None else cost + upstream


def _unpriced(response: Body, calls: Counter[str]) -> tuple[str, ...]:
    found = [kind.removesuffix("_call") for kind in _UNPRICED_CALLS if calls[kind]]
    tools = [str(tool.get("type")) for tool in response.get("tools") or ()]
    found += [kind for kind in tools if kind.startswith("web_search_preview") and calls["web_search_call"]]
    return (*found, *["web search"] * bool(SEARCHING_MODELS.search(str(response.get("model")))))


def anthropic_usage(response: Body) -> Usage | None:
    """The top-level counts leave out compaction, an advisor and declined attempts, which `iterations` has."""
    if not (usage := response.get("usage")):
        return None
    whole, iterations = _pass_of(usage), usage.get("iterations") or []
    kinds = {each["type"] for each in iterations}
    if kinds - {"message"}:
        mixed = bool(kinds - {"message", "compaction"})
        steps = [_pass_of(each, each.get("model") if mixed else None) for each in iterations]
        steps += [whole] * kinds.isdisjoint({"message", "fallback_message"})
        whole = Usage.total(steps).model_copy(update={"steps": tuple(steps)})
    tools = usage.get("server_tool_use") or {}
    return Usage.model_validate(
        dict(whole)
        | {
            "thinking_tokens": (usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
            "searches": tools.get("web_search_requests") or 0,
            "tier": None if usage.get("speed") in STANDARD_TIERS else usage["speed"],
            "us_only": usage.get("inference_geo") == "us",
            # It is billed by the hour.
            "unpriced": ("code_execution",) if response.get("container") else (),
        }
    )


def _pass_of(counts: Body, model: str | None = None) -> Usage:
    read, written = counts.get("cache_read_input_tokens") or 0, counts.get("cache_creation_input_tokens") or 0
    return Usage(
        input_tokens=counts["input_tokens"] + read + written,
        output_tokens=counts["output_tokens"],
        cache_read_tokens=read,
        cache_write_tokens=written,
        hour_write_tokens=(counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
        model=model,
    )
