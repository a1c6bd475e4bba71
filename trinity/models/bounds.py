"""An upper bound on a call's cost, before it is sent."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from trinity.config.model import ModelConfig
from trinity.config.prices import context_of, is_paid, rates_of
from trinity.core.data import compact
from trinity.core.model import Request
from trinity.models.wire.chat import SEARCHING_MODELS
from trinity.models.wire.demands import Demands, demands_of

#: What a server adds to a prompt, as its chat template.
_HIDDEN_TOKENS, _PART_TOKENS = 1024, 16
#: Claude scales an image down to at most the first. Others may take it whole, and gpt-4o-mini counts tiles many times.
_IMAGE_TOKENS, _LARGEST_IMAGE_TOKENS, _PIXELS_A_TOKEN = 5000, 50_000, 750
#: For the limit that is added to a request with none: the usual one, the least, and its share of the remaining cap.
_USUAL_LIMIT, _LEAST_LIMIT, _LIMIT_SHARE = 8192, 256, 1 / 4


class MaxCost(NamedTuple):
    """What a call has to reserve."""

    #: Infinite if its cost has no bound.
    usd: float
    #: Why that is so much, as the end of a sentence.
    why: str = ""
    #: The limit on tokens that has to be added to the request for this to hold.
    added_limit: int | None = None


@dataclass(frozen=True)
class Bound:
    usd: float
    why: str = ""
    #: If the request sets no limit on its reply, `usd` leaves the reply out, and each of its tokens costs this.
    usd_a_token: float = 0
    context: int | None = None

    def max_cost(self, left: float | None = None, at_once: int = 1, longest: int = 0, cut_at: int = 0) -> MaxCost:
        """Under a cap with `left` dollars, a request with no limit gets one, unless the cap can easily do without.

        `longest` is the model's longest reply so far, and `cut_at` the added limit that this reply outgrew, or 0.
        """
        if not self.usd_a_token:
            return MaxCost(self.usd, self.why)
        if left is None:
            return MaxCost(math.inf)
        affordable = int(_LIMIT_SHARE * left / self.usd_a_token)
        limit = max(min(max(_USUAL_LIMIT, 4 * longest), affordable), _LEAST_LIMIT, 2 * cut_at)
        why = f"the agent sets no limit on tokens, and its reply needs more than {cut_at:,}" if cut_at else self.why
        if self.context and self.context <= max(limit, affordable // at_once):
            return MaxCost(self.usd + self.usd_a_token * self.context, why)  # No reply is longer than the context.
        return MaxCost(self.usd + self.usd_a_token * limit, why, limit)


def bound_of(request: Request, config: ModelConfig, stored: Mapping[str, int]) -> Bound:
    """`stored` has the tokens of what the service keeps from earlier calls, by its ids."""
    if not is_paid(config):
        return Bound(request.searches * (config.usd_per_search or 0))
    demands = demands_of(request, stored) if request.wire else _own_demands(request)
    if SEARCHING_MODELS.search(config.model):
        return Bound(math.inf, "the model searches the web as often as it likes. Choose another")
    if demands.unlimited:
        return Bound(math.inf, f"the request has {demands.unlimited}")
    filling = _what_fills_the_context(demands, config)
    context = context_of(config) if filling or demands.limit is None else None
    if filling and context is None:
        return Bound(math.inf, f"{filling} may fill the model's context, whose size is unknown. Set its context_tokens")
    full = context or 0
    prompt = _HIDDEN_TOKENS + demands.tokens + _image_tokens(request, demands.images, config)
    prompt = max(prompt, full) if demands.unseen else prompt
    # The service reads the context again after each use of its own tools, and may compact it before each reply.
    passes = demands.choices * (1 + demands.compacts)
    read, replies = passes * (prompt + demands.tool_uses * full), passes * (1 + demands.tool_uses)
    if (rates := _highest_rates(demands, config, read)) is None:
        return Bound(math.inf, f"the price of the tier {demands.tier} is unknown. Give it as the model's usd_per_mtok")
    a_read, a_written, a_search = rates
    usd = read * a_read + demands.choices * (demands.predicted * a_written + demands.searches * a_search)
    usd_a_token, why = (
        replies * (a_written + a_read * demands.compacts),
        filling and f"{filling} may fill the model's context",
    )
    limit = full if _reasons_past_the_limit(config) else demands.limit
    return Bound(usd, why, usd_a_token, context) if limit is None else Bound(usd + limit * usd_a_token, why)


def _own_demands(request: Request) -> Demands:
    """For a request that is not relayed as an agent wrote it."""
    tokens = len(request.system.encode()) + len(compact(request.reply_schema))
    tokens += sum(len(tool.model_dump_json().encode()) for tool in request.tools)
    for message in request.messages:
        tokens += _PART_TOKENS * len(message.parts) + len(message.text.encode())
        if not message.is_plain:
            tokens += len(compact([message.thinking, [call.as_json() for call in message.tool_calls]]))
    limit: int | None = request.max_tokens
    if translation := request.translation:
        tokens, limit = (
            tokens + len(translation.model_dump_json().encode()),
            None if translation.is_unlimited else limit,
        )
    return Demands(tokens=tokens, limit=limit, tool_uses=request.searches, searches=request.searches)


def _what_fills_the_context(demands: Demands, config: ModelConfig) -> str:
    if demands.tool_uses:
        return "each use of a server tool"
    return "its reasoning, which no limit holds," if _reasons_past_the_limit(config) else demands.unseen or ""


def _reasons_past_the_limit(config: ModelConfig) -> bool:
    """xAI applies a limit only to the visible answer."""
    return config.provider == "xai" and "non-reasoning" not in config.model


def _image_tokens(request: Request, count: int, config: ModelConfig) -> int:
    """`count` includes the images that are given by URL or id, whose size is unknown."""
    inline = [image for message in request.messages for image in message.images]
    count = max(count, len(inline))
    if config.api == "anthropic":
        return count * _IMAGE_TOKENS
    sizes = [] if "gpt-4o-mini" in config.model else [*map(_tokens_of, inline)]
    return sum(sizes) + (count - len(sizes)) * _LARGEST_IMAGE_TOKENS


def _tokens_of(image: bytes) -> int:
    try:
        width, height = Image.open(io.BytesIO(image)).size
    except (OSError, Image.DecompressionBombError):
        return _LARGEST_IMAGE_TOKENS
    return max(width * height // _PIXELS_A_TOKEN, _IMAGE_TOKENS)


def _highest_rates(demands: Demands, config: ModelConfig, read: int) -> tuple[float, float, float] | None:
    """Dollars for one token read, one token written and one search. The account may default to a costlier tier."""
    tiers = [demands.tier] if demands.tier != "auto" else [None, *["priority"] * (config.provider == "openai")]
    us_only = demands.us_only and config.provider == "anthropic"
    possible = [rates for tier in tiers if (rates := rates_of(config, read, tier, us_only=us_only))]
    if not possible:
        return None
    reading = [
        rate
        for each in possible
        for rate in (
            each.input,
            each.cache_read,
            each.cache_write,
            each.hour_write * demands.long_cache,
            each.audio_input * demands.audio,
        )
    ]
    writing = [rate for each in possible for rate in (each.output, each.audio_output * demands.audio)]
    return max(reading) / 1e6, max(writing) / 1e6, max(max(each.search, each.file_search) for each in possible)
