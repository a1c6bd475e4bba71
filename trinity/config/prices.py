"""What a model costs: the project's own price, or else its list price from genai-prices."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING

from trinity.config.model import ModelConfig, Price
from trinity.config.services import GENERIC, SERVICES
from trinity.core.model import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_SEARCH_USD = 0.01
#: Shares of the input rate.
_CACHE_READ, _CACHE_WRITE, _HOUR_WRITE = 0.1, 1.25, 2


def price_of(config: ModelConfig, input_tokens: int = 0) -> Price | None:
    """The rates in force now, for a prompt of this size."""
    if (price := config.usd_per_mtok) is None:
        return Price(input=0, output=0) if config.provider == "local" else _list_price(config, input_tokens)
    if config.api != "anthropic":
        return price
    standard = {"cache_read": price.input * _CACHE_READ, "cache_write": price.input * _CACHE_WRITE}
    return Price.model_validate(standard | price.model_dump(exclude_none=True))


def search_price(config: ModelConfig) -> float:
    """Dollars for one use of the provider's web search."""
    listed = _SEARCH_USD if config.api == "anthropic" else 0
    return listed if config.usd_per_search is None else config.usd_per_search


def bill(config: ModelConfig, usage: Usage) -> float | None:
    """Dollars for one call, or None if the price is unknown."""
    if (price := price_of(config, usage.input_tokens)) is None:
        return None
    if config.usd_per_mtok is None and config.provider == "openrouter" and usage.usd is not None:
        return usage.usd  # It depends on the host that the call was routed to.
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input * _CACHE_WRITE if price.cache_write is None else price.cache_write
    plain = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
    total = plain * price.input + usage.cache_read_tokens * read + usage.output_tokens * price.output
    total += usage.cache_write_tokens * write + usage.hour_write_tokens * max(_HOUR_WRITE * price.input - write, 0)
    return total / 1e6 + usage.searches * search_price(config)


def _list_price(config: ModelConfig, input_tokens: int) -> Price | None:
    service = SERVICES.get(config.provider)
    url = config.base_url if config.provider in GENERIC else None
    if not service or not service.priced_as or not (listed := _listed(service.priced_as, url, config.model)):
        return None
    prices, rates = listed.get_prices(datetime.now(UTC)), {}
    for name in Price.model_fields:
        if (rate := getattr(prices, f"{name}_mtok")) is not None:
            tiers = [tier.price for tier in getattr(rate, "tiers", ()) if input_tokens > tier.start]
            rates[name] = float(tiers[-1] if tiers else getattr(rate, "base", rate))
    return Price(**rates) if rates.keys() >= {"input", "output"} else None


@lru_cache
def _listed(provider: str, url: str | None, model: str) -> "ModelInfo | None":
    """With a `url`, that names the service. The prices ship with the library, so nothing is fetched."""
    if url and not url.startswith("https:"):
        return None  # Loading the library takes half a second.
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, None if url else provider, url)[1]
    except LookupError:
        return None
