"""An upper bound on a call's cost, before it is sent."""

from trinity.config.model import ModelConfig
from trinity.config.prices import price_of, search_price
from trinity.core.data import compact
from trinity.core.model import Request

# A token is never less than a byte. The rest is what a server adds: its chat template, and the largest image.
_HIDDEN_TOKENS, _MESSAGE_TOKENS, _IMAGE_TOKENS = 1024, 16, 5000
# The results of a search are billed as input. No bound is published, so this one is a guess on the high side.
_SEARCH_TOKENS = 100_000


def worst_cost(request: Request, config: ModelConfig) -> float | None:
    """None if the price is unknown."""
    tokens = _HIDDEN_TOKENS + len(request.system.encode()) + len(compact(request.reply_schema))
    tokens += _SEARCH_TOKENS * request.searches + sum(len(tool.model_dump_json().encode()) for tool in request.tools)
    for message in request.messages:
        tokens += (
            _MESSAGE_TOKENS * len(message.parts) + len(message.text.encode()) + _IMAGE_TOKENS * len(message.images)
        )
        if not message.is_plain:
            tokens += len(compact([message.thinking, [call.as_json() for call in message.tool_calls]]))
    if (price := price_of(config, tokens)) is None:
        return None
    dearest = max(price.input, price.cache_read or 0, price.cache_write or 0)
    return (tokens * dearest + request.max_tokens * price.output) / 1e6 + request.searches * search_price(config)
