"""What environment variables say of models: their addresses, their keys, and the default model."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from trinity.config import plain_url
from trinity.config.model import CLOUDS, SERVICES, ModelConfig, split_name
from trinity.core.errors import BadInput
from trinity.core.files import read_toml
from trinity.core.secrets import protect_keys

DEFAULT_MODELS = {"local": "HuggingFaceTB/SmolLM2-360M-Instruct", "anthropic": "claude-opus-5-6"}
#: These services have no one address, so the one in their `url_variable` counts as their own.
_SELF_HOSTED = ("azure", "vllm", "ollama")
_BEARER_TOKEN, _GENERAL_KEY = "ANTHROPIC_AUTH_TOKEN", "TRINITY_API_KEY"
_SETTING_VARIABLES = {
    "model": "TRINITY_MODEL",
    "base_url": "TRINITY_BASE_URL",
    "auth": "TRINITY_AUTH",
    "api_version": "TRINITY_API_VERSION",
    "effort": "TRINITY_EFFORT",
}


def url_of(config: ModelConfig) -> str | None:
    """Return the root of a model's API, from its table, a variable or its service. None if the SDK works it out."""
    service = SERVICES[config.provider]
    try:
        given = config.base_url or plain_url(os.environ.get(service.url_variable or "", "").strip() or None)
    except ValueError as error:
        raise BadInput(f"The variable {service.url_variable} {error}.") from None
    if (url := given or service.url) is None and config.provider not in CLOUDS:
        raise BadInput(f"The model {config.model} needs an address. Set the variable {service.url_variable}.")
    url = url and url.rstrip("/")
    if url and config.provider == "azure":
        return f"{url.removesuffix('/v1').removesuffix('/openai')}/openai/v1"
    return url


def at_own_host(config: ModelConfig) -> bool:
    """Whether a model's address is its service's own, and so may be sent the service's credentials."""
    service = SERVICES[config.provider]
    if (url := url_of(config)) is None:
        return True
    named = os.environ.get(service.url_variable or "") if config.provider in _SELF_HOSTED else None
    return same_origin(url, named or service.url) or bool(
        service.origins and re.fullmatch(service.origins, _origin(url))
    )


def same_origin(url: str | None, other: str | None) -> bool:
    return bool(url and other and _origin(url) == _origin(other))


def _origin(url: str) -> str:
    parts = urlsplit(url.strip().lower())
    return f"{parts.scheme}://{parts.netloc.removesuffix(':443') if parts.scheme == 'https' else parts.netloc}"


def key_variables(config: ModelConfig) -> list[str]:
    """Return every variable that may hold a model's key. The first that is set is used."""
    if config.api_key_env or config.provider not in SERVICES:
        return [*filter(None, [config.api_key_env])]
    own = [*SERVICES[config.provider].key_variables]
    return own + [_GENERAL_KEY] * (config.provider not in CLOUDS) + [_BEARER_TOKEN] * (config.provider == "anthropic")


def _sendable_variables(config: ModelConfig) -> list[str]:
    """Return the key variables meant for the model's address. TRINITY_API_KEY belongs to TRINITY_BASE_URL, if set."""
    if config.api_key_env:
        return [config.api_key_env]
    own, general_url = at_own_host(config), os.environ.get(_SETTING_VARIABLES["base_url"])
    general = same_origin(url_of(config), general_url) if general_url else own
    return [name for name in key_variables(config) if (general if name == _GENERAL_KEY else own)]


def api_key(config: ModelConfig) -> str | None:
    """Return the key, or None for a server that needs none or a cloud with its own credentials. Raises BadInput."""
    protect_keys(key_variables(config))
    if name := _first_set(names := _sendable_variables(config)):
        if not ((key := os.environ[name].strip()).isascii() and key.isprintable()):
            raise BadInput(f"The variable {name} holds characters that no API key has. Set it again.")
        return key
    hosted = config.provider not in CLOUDS and SERVICES[config.provider].priced_as is not None
    if config.api_key_env or (hosted and at_own_host(config)):
        raise BadInput(f"The model {config.model} needs a key. Set the environment variable {names[0]}.")
    return None


def uses_bearer(config: ModelConfig) -> bool:
    """Whether a key for the Messages API goes in the Authorization header."""
    return config.auth == "bearer" or (config.auth is None and _first_set(_sendable_variables(config)) == _BEARER_TOKEN)


def _first_set(names: list[str]) -> str | None:
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def table_from_variables(model: str | None = None) -> dict[str, object]:
    """Return the model table of a project that has no [models]. `model` stands in for TRINITY_MODEL."""
    chosen = os.environ.get("TRINITY_PROVIDER") or None
    settings = {name: os.environ[key] for name, key in _SETTING_VARIABLES.items() if os.environ.get(key)}
    settings |= {"model": model} if model else {}
    if "provider" in (named := split_name(settings.get("model", ""))) and (model or not chosen):
        chosen, settings["model"] = named["provider"], named["model"]
    if chosen is None:
        remote = settings.keys() - {"model"} or os.environ.get(_GENERAL_KEY)
        chosen = "anthropic" if remote or settings.get("model", "").startswith("claude-") else "local"
    presets = read_toml(Path(path)) if (path := os.environ.get("TRINITY_PROVIDERS_FILE")) else {}
    table = presets.get(chosen, {"provider": chosen})
    if not isinstance(table, dict):
        raise BadInput(f"TRINITY_PROVIDERS_FILE: {chosen} must be a table like those under [models].")
    default = DEFAULT_MODELS.get(str(table.get("provider")))
    return ({"model": default} if default else {}) | table | settings
