"""What a model costs: the project's own price, or else its list price from genai-prices."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from trinity.config.model import SERVICES, ModelConfig, Price
from trinity.core.model import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_SEARCH_USD, _FILE_SEARCH_USD = 0.01, 0.0025
#: The cache's rates where none are given, as multiples of the input rate.
_CACHE_READ, _CACHE_WRITE, _HOUR_WRITE = 0.1, 1.25, 2
#: Anthropic's factor on the rates of all tokens, for inference that stays in the US.
_US_ONLY = 1.1
#: A tier that is not listed for a model has no known price, unless it is one of these, which cost no more.
_CHEAPER_TIERS = ("flex", "batch")


class Rates(NamedTuple):
    """Dollars for a million tokens of each kind, and for one search of each kind."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    hour_write: float
    audio_input: float
    audio_output: float
    search: float
    file_search: float


def price_of(config: ModelConfig) -> Price | None:
    """Return the standard rates in force now for a short prompt, or None if they are unknown."""
    if (price := config.usd_per_mtok) is not None:
        caching = {"cache_read": price.input * _CACHE_READ, "cache_write": price.input * _CACHE_WRITE}
        return Price(**caching | price.model_dump(exclude_none=True)) if config.api == "anthropic" else price
    if config.provider == "local":
        return Price(input=0, output=0)
    listed = _list_prices(config, 0, None)
    return Price.model_validate({name: listed.get(f"{name}_mtok") for name in Price.model_fields}) if listed else None


def is_paid(config: ModelConfig) -> bool:
    """Whether it has a known price above 0."""
    return (price := price_of(config)) is not None and any(price.model_dump().values())


def rates_of(config: ModelConfig, input_tokens: int, tier: str | None = None, *, us_only: bool = False) -> Rates | None:
    """Return the rates for a prompt of this size in this tier, if known. The user's own price holds in every tier."""
    if config.usd_per_mtok is None and config.provider != "local":
        known = _list_prices(config, input_tokens, tier)
        known |= {key: rate * _US_ONLY for key, rate in known.items() if us_only and key.endswith("_mtok")}
    else:
        known = {f"{name}_mtok": rate for name, rate in price_of(config) or () if rate is not None}
    if not known:
        return None
    plain, output = known["input_mtok"], known["output_mtok"]
    write = known.get("cache_write_mtok", plain * _CACHE_WRITE)
    search = known.get("web_searches_kcount", 1000 * _SEARCH_USD * (config.provider in SERVICES)) / 1000
    return Rates(
        input=plain,
        output=output,
        cache_read=known.get("cache_read_mtok", plain),
        cache_write=write,
        hour_write=known.get("cache_write_1h_mtok", max(plain * _HOUR_WRITE, write)),
        audio_input=known.get("input_audio_mtok", plain),
        audio_output=known.get("output_audio_mtok", output),
        search=search if config.usd_per_search is None else config.usd_per_search,
        file_search=known.get("storage_searches_kcount", 1000 * _FILE_SEARCH_USD) / 1000,
    )


def context_of(config: ModelConfig) -> int | None:
    """Return the size of the model's context in tokens, if known. A listed model has the same at any address."""
    if config.context_tokens or not (service := SERVICES.get(config.provider)) or not service.priced_as:
        return config.context_tokens
    listed = _listed(service.priced_as, config.base_url, config.model) or _listed(service.priced_as, None, config.model)
    return listed.context_window if listed else None


def bill(config: ModelConfig, usage: Usage) -> float | None:
    """Return what one call cost in dollars, or None if the price is unknown."""
    from_rates = _bill_from_rates(config, usage)
    if usage.usd is None:
        return from_rates
    # OpenRouter's price depends on the host that it chose. A gateway may state 0 for a model that it does not know.
    return usage.usd if config.provider == "openrouter" else max(usage.usd, from_rates or 0)


def _bill_from_rates(config: ModelConfig, usage: Usage) -> float | None:
    if (own := rates_of(config, usage.input_tokens, usage.tier)) is None:
        return None
    total = usage.searches * own.search + usage.file_searches * own.file_search
    for step in usage.steps or [usage]:
        model, tier = config, usage.tier
        if step.model not in (None, config.model):
            model, tier = config.model_copy(update={"model": step.model, "usd_per_mtok": None, "base_url": None}), None
        if (rates := rates_of(model, step.input_tokens, tier, us_only=usage.us_only)) is None:
            return None
        total += _tokens_usd(step, rates)
    return total


def _tokens_usd(usage: Usage, rates: Rates) -> float:
    plain = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
    total = plain * rates.input + usage.cache_read_tokens * rates.cache_read + usage.output_tokens * rates.output
    total += usage.cache_write_tokens * rates.cache_write
    total += usage.hour_write_tokens * (rates.hour_write - rates.cache_write)
    total += usage.audio_input_tokens * (rates.audio_input - rates.input)
    return (total + usage.audio_output_tokens * (rates.audio_output - rates.output)) / 1e6


def _list_prices(config: ModelConfig, input_tokens: int, tier: str | None) -> dict[str, float]:
    """Return the list prices under genai-prices' names for them. Empty if the model or its tier is not listed."""
    service = SERVICES.get(config.provider)
    # With a `base_url`, "anthropic" and "openai" stand for any server of their API.
    url = config.base_url if config.provider == config.api else None
    if not service or not service.priced_as or not (listed := _listed(service.priced_as, url, config.model)):
        return {}
    tiers = [name for variant in listed.price_variants or () for name in variant.when.values()]
    if tier not in (None, *tiers, *_CHEAPER_TIERS):
        return {}
    prices, rates = listed.get_prices(datetime.now(UTC), {"service_tier": tier, "speed": tier} if tier else None), {}
    for key, rate in vars(prices).items():
        if rate is not None:
            reached = [each.price for each in getattr(rate, "tiers", ()) if input_tokens > each.start]
            rates[key] = float(reached[-1] if reached else getattr(rate, "base", rate))
    if "embed" in listed.id:
        rates.setdefault("output_mtok", 0)
    return rates if rates.keys() >= {"input_mtok", "output_mtok"} else {}


@lru_cache
def _listed(provider: str, url: str | None, model: str) -> "ModelInfo | None":
    """Find a model at the service that `url` or else `provider` names. The prices ship with the library."""
    if url and not url.startswith("https:"):
        return None  # Loading the library takes half a second.
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model, None, None if url else provider, url)[1]
    except LookupError:
        return None
