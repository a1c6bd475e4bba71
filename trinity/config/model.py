"""A table under [models], and the providers and services that it may name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from trinity.config import Dollars, Seconds, Section, plain_url
from trinity.core.data import JsonObject


class Provider(NamedTuple):
    """One kind of model. To add a provider, write its `Model` and add a row to PROVIDERS."""

    #: "module:name" of what makes the `Model` from a ModelConfig and a ProviderContext. It is imported on first use.
    #: It raises BadInput if the model cannot be used, and starts no work. None if the model is not made from its table.
    factory: str | None
    #: The fields of ModelConfig that it takes, beside those that no provider lists, which all take.
    settings: tuple[str, ...] = ()
    #: The settings that it cannot do without, each with an example of a value.
    required: Mapping[str, str] = {}
    #: False if `model` is only a label, and may be left out.
    names_model: bool = True
    #: The protocols in which it takes an agent's requests as they are.
    protocols: tuple[str, ...] = ()


_HTTP = ("base_url", "api_key_env", "auth", "effort", "native_tools", "vision", "usd_per_search", "context_tokens")
PROVIDERS = {
    "anthropic": Provider(
        "trinity.models.anthropic:AnthropicModel", (*_HTTP, "api_version", "thinking"), protocols=("messages",)
    ),
    "openai": Provider("trinity.models.openai:OpenAIModel", (*_HTTP, "temperature"), protocols=("chat", "responses")),
    "local": Provider("trinity.models.local:LocalModel", ("vision",)),
    "command": Provider(
        "trinity.models.command:CommandModel",
        ("command", "plain"),
        {"command": '["python", "agent.py"]'},
        names_model=False,
    ),
    "mailbox": Provider("trinity.models.mailbox:open_mailbox", ("folder",), {"folder": '"mailbox"'}, names_model=False),
    "team": Provider(None, ("folder",), {"folder": '"run/coordinator/team"'}, names_model=False),
    "function": Provider(None),
}
UNNAMED = tuple(name for name, provider in PROVIDERS.items() if not provider.names_model)


class ModelService(NamedTuple):
    """A hosted service or a local server that speaks OpenAI's or Anthropic's API. Its name counts as a provider's."""

    api: Literal["openai", "anthropic"]
    #: None if the user must give it, or the SDK works it out.
    url: str | None
    url_variable: str | None
    key_variables: tuple[str, ...]
    #: Its id in genai-prices.
    priced_as: str | None
    #: A pattern for its further addresses, such as regional ones, each as "scheme://host".
    origins: str | None = None


SERVICES = {
    "anthropic": ModelService(
        "anthropic", "https://api.anthropic.com", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",), "anthropic"
    ),
    "bedrock": ModelService(
        "anthropic",
        None,
        "ANTHROPIC_BEDROCK_BASE_URL",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "aws",
        r"https://(vpce-[\w-]+\.)?bedrock-runtime(-fips)?\.[a-z]+(-[a-z]+)+-\d(\.vpce)?\.amazonaws\.com",
    ),
    "vertex": ModelService(
        "anthropic",
        None,
        "ANTHROPIC_VERTEX_BASE_URL",
        (),
        "google",
        r"https://([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
    ),
    "openai": ModelService(
        "openai",
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ("OPENAI_API_KEY",),
        "openai",
        r"https://\w+\.api\.openai\.com",
    ),
    "azure": ModelService(
        "openai",
        None,
        "AZURE_OPENAI_ENDPOINT",
        ("AZURE_OPENAI_API_KEY",),
        "azure",
        r"https://[\w-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
    ),
    "gemini": ModelService(
        "openai",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        None,
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "google",
    ),
    "deepseek": ModelService("openai", "https://api.deepseek.com", None, ("DEEPSEEK_API_KEY",), "deepseek"),
    "xai": ModelService("openai", "https://api.x.ai/v1", None, ("XAI_API_KEY",), "x-ai"),
    "openrouter": ModelService("openai", "https://openrouter.ai/api/v1", None, ("OPENROUTER_API_KEY",), "openrouter"),
    "mistral": ModelService("openai", "https://api.mistral.ai/v1", None, ("MISTRAL_API_KEY",), "mistral"),
    "groq": ModelService("openai", "https://api.groq.com/openai/v1", None, ("GROQ_API_KEY",), "groq"),
    "together": ModelService("openai", "https://api.together.xyz/v1", None, ("TOGETHER_API_KEY",), "together"),
    "vllm": ModelService("openai", "http://127.0.0.1:8000/v1", "VLLM_BASE_URL", ("VLLM_API_KEY",), None),
    "ollama": ModelService("openai", "http://127.0.0.1:11434/v1", "OLLAMA_BASE_URL", ("OLLAMA_API_KEY",), None),
}
#: The SDK's clients for these find the cloud's own credentials. Each needs the extra of its name.
CLOUDS = ("bedrock", "vertex")


def split_name(name: str) -> dict[str, str]:
    """Split "provider:name" into those two settings. Without a known provider in front, all of it is the model."""
    provider, _, model = name.strip().partition(":")
    provider, model = provider.strip().lower(), model.strip()
    return {"provider": provider, "model": model} if provider in _prefixes() else {"model": name}


def _provider_names() -> list[str]:
    """What a project file may give as `provider`."""
    return [name for name in SERVICES | PROVIDERS if name != "function"]


def _prefixes() -> list[str]:
    """What may stand before the colon in "provider:name"."""
    return [name for name in _provider_names() if name not in UNNAMED]


class Price(Section):
    """Dollars per million tokens. See `rates_of` for a cache rate that is left out."""

    input: Dollars
    """For a million tokens read."""
    output: Dollars
    """For a million tokens written."""
    cache_read: Dollars | None = None
    """For a million read from the cache."""
    cache_write: Dollars | None = None
    """For a million written to the cache."""


class ModelConfig(Section):
    """One model's settings."""

    provider: str
    """The service or kind of model, unless `model` is `"provider:name"`."""
    model: str = Field(min_length=1)
    """The model's name. For `command` and `mailbox` it is an optional label."""
    command: tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...] | None = Field(default=None, min_length=1)
    """For `command`: the program and its arguments, as a list."""
    plain: StrictBool | None = None
    """For `command`: exchange text and not JSON."""
    folder: str | None = Field(default=None, pattern=r"^[^\x00]+$")
    """The folder of a `mailbox`, or of a trained `team`."""
    base_url: str | None = None
    """Another address than the service's own. For `openai`, include `/v1`."""
    api_key_env: str | None = None
    """The environment variable that holds the key."""
    auth: Literal["x-api-key", "bearer"] | None = None
    """How the key is sent, if not in the service's usual way."""
    api_version: str | None = None
    """The `anthropic-version` header."""
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    """The effort of reasoning."""
    thinking: StrictBool | None = None
    """Turns Claude's adaptive thinking on or off."""
    thinking_tokens: int | None = Field(default=None, strict=True, ge=0, le=10**6, exclude_if=lambda n: n is None)
    """Tokens allowed for thinking, on top of the answer. By default the allowance grows as needed."""
    native_tools: StrictBool | None = None
    """False for a server that cannot call tools."""
    vision: StrictBool | None = None
    """Whether it is shown images as author or reviewer. By default, all but text-only `local` models are."""
    temperature: float | None = Field(default=None, strict=True, ge=0, le=2)
    """For OpenAI's API only."""
    usd_per_mtok: Price | None = None
    """The price in dollars, in place of the list price."""
    usd_per_search: Dollars | None = None
    """The price of one web search."""
    context_tokens: int | None = Field(default=None, strict=True, ge=1, le=10**9, exclude_if=lambda n: n is None)
    """The size of its context, if that is not listed."""
    timeout_seconds: Seconds = 300
    """The longest wait for a reply."""
    retries: int = Field(default=6, strict=True, ge=0, le=100)
    """How often a failed call is tried again."""

    @model_validator(mode="before")
    @classmethod
    def _split_model_name(cls, table: object) -> object:
        if isinstance(table, dict) and "provider" not in table and isinstance(table.get("model"), str):
            if "provider" not in (named := split_name(table["model"])):
                close = get_close_matches(table["model"].partition(":")[0].lower(), known := _prefixes(), n=1)
                choice = f"the nearest provider is {close[0]}" if close else f"the providers are {', '.join(known)}"
                raise ValueError(f'model must be "provider:name"; {choice}')
            return table | named
        if isinstance(table, dict) and table.get("provider") in UNNAMED:
            return {"model": table["provider"]} | table
        return table

    @field_validator("provider")
    @classmethod
    def _known(cls, provider: str) -> str:
        if provider not in SERVICES | PROVIDERS:
            raise ValueError(f"should be one of {', '.join(_provider_names())}")
        return provider

    _plain_url = field_validator("base_url")(plain_url)

    @field_validator("api_key_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not (name.isascii() and name.isidentifier()):
            raise ValueError("must be the name of an environment variable, never the key itself")
        return name

    @model_validator(mode="after")
    def _fits_provider(self) -> Self:
        own = PROVIDERS[self.api]
        for name in (name for other in PROVIDERS.values() for name in other.settings if name not in own.settings):
            if getattr(self, name) is not None:
                raise ValueError(f"the {self.provider} provider has no {name}; remove it")
        for name, example in own.required.items():
            if getattr(self, name) is None:
                raise ValueError(f"names no {name}; add {name} = {example}")
        if self.provider == "vertex" and not self.model.startswith("claude"):
            raise ValueError('the vertex provider serves only Claude; for Gemini use model = "gemini:NAME"')
        if self.provider == "team" and self.usd_per_mtok is not None:
            raise ValueError("a team has its members' prices; remove usd_per_mtok")
        return self

    @property
    def api(self) -> str:
        """Its row in PROVIDERS. For a service, that is the API which it speaks."""
        return SERVICES[self.provider].api if self.provider in SERVICES else self.provider

    @property
    def calls_tools(self) -> bool:
        """Whether it calls tools natively. Any other model is given tools as part of its reply's schema."""
        return self.provider in SERVICES and self.native_tools is not False

    @property
    def protocols(self) -> tuple[str, ...]:
        """The protocols in which it takes an agent's requests as they are."""
        return () if self.provider in CLOUDS else PROVIDERS[self.api].protocols

    @property
    def reads_images(self) -> bool:
        return (self.provider != "local" or "vlm" in self.model.lower()) if self.vision is None else self.vision

    def at_same_service(self, model: str) -> "ModelConfig":
        """Return the table of another model with this one's address and key. Only a price of 0 holds for both."""
        own = dict.fromkeys(["effort", "thinking", "thinking_tokens", "temperature", "vision", "context_tokens"])
        is_free = self.usd_per_mtok is not None and not any(self.usd_per_mtok.model_dump().values())
        return self.model_copy(update=own | {"model": model, "usd_per_mtok": self.usd_per_mtok if is_free else None})

    def identity(self) -> JsonObject:
        """Return the settings that decide the replies. Others, such as the URL or the price, may change in a run."""
        deciding = {"provider", "model", "effort", "thinking", "temperature", "plain", "native_tools", "vision"}
        return self.model_dump(mode="json", include=deciding, exclude_none=True)


def table_named(name: str, tables: Mapping[str, ModelConfig]) -> str | None:
    """Find the table that an agent means by a model's name: the one of that name, or else the first of that model."""
    single = {key: config for key, config in tables.items() if config.provider != "team"}
    return name if name in single else next((key for key, config in single.items() if config.model == name), None)
