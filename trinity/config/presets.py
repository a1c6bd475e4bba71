"""What Trinity knows about providers without being told: keys, list prices, and the TRINITY_* variables."""

import os
from pathlib import Path

from trinity.config.model import ModelConfig, Price
from trinity.config.toml import read_toml
from trinity.core.errors import BadInput
from trinity.core.secrets import protect

DEFAULT_MODELS = {"local": "HuggingFaceTB/SmolLM2-360M-Instruct", "anthropic": "claude-opus-5-6"}
KEY_VARIABLES = {"anthropic": "ANTHROPIC_API_KEY", "openai": "OPENAI_API_KEY"}

_LIST_PRICES = {
    "claude-opus-5": Price(input=5, output=25, cache_read=0.5, cache_write=6.25),
    "claude-opus-5-5": Price(input=4, output=20, cache_read=0.2, cache_write=5),
    "claude-sonnet-5": Price(input=2, output=10, cache_read=0.2, cache_write=2.5),
}
_SEARCH_USD = 0.01
_SETTING_VARIABLES = {
    "model": "TRINITY_MODEL",
    "base_url": "TRINITY_BASE_URL",
    "auth": "TRINITY_AUTH",
    "api_version": "TRINITY_API_VERSION",
    "effort": "TRINITY_EFFORT",
}


def price_of(config: ModelConfig) -> Price | None:
    price = config.usd_per_mtok
    if price is None and config.provider == "local":
        return Price(input=0, output=0)
    if config.provider != "anthropic":
        return price
    if price is None:
        return _LIST_PRICES.get(config.model) if config.base_url is None else None
    standard = {"cache_read": price.input * 0.1, "cache_write": price.input * 1.25}
    return Price.model_validate(standard | price.model_dump(exclude_none=True))


def search_price(config: ModelConfig) -> float:
    """Dollars for one use of the provider's web search."""
    listed = _SEARCH_USD if config.provider == "anthropic" else 0
    return listed if config.usd_per_search is None else config.usd_per_search


def api_key(config: ModelConfig) -> str | None:
    """The key, or None for a server that needs none."""
    names = [config.api_key_env] if config.api_key_env else [KEY_VARIABLES[config.provider], "TRINITY_API_KEY"]
    protect(names)
    for name in names:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise BadInput(f"The variable {name} holds characters that no API key has. Set it again.")
            return key
    if config.api_key_env or config.base_url is None:
        raise BadInput(f"The model {config.model} needs a key. Set the environment variable {names[0]}.")
    return None


def table_from_variables(model: str | None = None) -> dict[str, object]:
    """The model table of a project that has no [models]. `model` stands in for TRINITY_MODEL."""
    chosen = os.environ.get("TRINITY_PROVIDER") or None
    settings = {name: os.environ[key] for name, key in _SETTING_VARIABLES.items() if os.environ.get(key)}
    settings |= {"model": model} if model else {}
    if chosen is None:
        remote = settings.keys() - {"model"} or os.environ.get("TRINITY_API_KEY")
        chosen = "anthropic" if remote or settings.get("model", "").startswith("claude-") else "local"
    table = _named_presets().get(chosen, {"provider": chosen})
    if not isinstance(table, dict):
        raise BadInput(f"TRINITY_PROVIDERS_FILE: {chosen} must be a table like those under [models].")
    default = DEFAULT_MODELS.get(str(table.get("provider")))
    return ({"model": default} if default else {}) | table | settings


def _named_presets() -> dict[str, object]:
    path = os.environ.get("TRINITY_PROVIDERS_FILE")
    return read_toml(Path(path)) if path else {}
