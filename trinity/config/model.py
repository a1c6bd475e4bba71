"""A table under [models]."""

from difflib import get_close_matches
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from trinity.config.section import Dollars, Seconds, Section, plain_url
from trinity.core.data import JsonObject


class ModelService(NamedTuple):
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
#: Their SDK clients find the cloud's own credentials.
CLOUDS = ("bedrock", "vertex")
#: They have no one address, so the one in their `url_variable` counts as their own.
SELF_HOSTED = ("azure", "vllm", "ollama")
#: With a `base_url`, these two stand for any server of their API.
GENERIC = ("anthropic", "openai")


def split_name(name: str) -> dict[str, str]:
    """The provider and the model in "provider:name". Without a known provider in front, it is all the model."""
    provider, _, model = name.strip().partition(":")
    provider, model = provider.strip().lower(), model.strip()
    return {"provider": provider, "model": model} if provider in (*SERVICES, "local") else {"model": name}


#: The providers whose `model` is only a label.
UNNAMED = ("command", "mailbox", "team")
_HTTP_SETTINGS = (
    "base_url",
    "api_key_env",
    "auth",
    "effort",
    "native_tools",
    "vision",
    "usd_per_search",
    "context_tokens",
)
_OWN_SETTINGS = {
    "local": ("vision",),
    "anthropic": (*_HTTP_SETTINGS, "api_version", "thinking"),
    "openai": (*_HTTP_SETTINGS, "temperature"),
    "command": ("command", "plain"),
    "mailbox": ("folder",),
    "team": ("folder",),
    "function": (),
}
_PROVIDERS = (*SERVICES, "local", *UNNAMED, "function")


class Price(Section):
    """Dollars per million tokens. See `rates_of` for a cache rate that is left out."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class ModelConfig(Section):
    provider: str
    model: str = Field(min_length=1)
    command: tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...] | None = Field(default=None, min_length=1)
    plain: StrictBool | None = None
    folder: str | None = Field(default=None, pattern=r"^[^\x00]+$")
    base_url: str | None = None
    api_key_env: str | None = None
    auth: Literal["x-api-key", "bearer"] | None = None
    api_version: str | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    thinking: StrictBool | None = None
    thinking_tokens: int | None = Field(default=None, strict=True, ge=0, le=10**6, exclude_if=lambda n: n is None)
    native_tools: StrictBool | None = None
    vision: StrictBool | None = None
    temperature: float | None = Field(default=None, strict=True, ge=0, le=2)
    usd_per_mtok: Price | None = None
    usd_per_search: Dollars | None = None
    context_tokens: int | None = Field(default=None, strict=True, ge=1, le=10**9, exclude_if=lambda n: n is None)
    timeout_seconds: Seconds = 300
    retries: int = Field(default=6, strict=True, ge=0, le=100)

    @model_validator(mode="before")
    @classmethod
    def _named(cls, table: object) -> object:
        if isinstance(table, dict) and "provider" not in table and isinstance(table.get("model"), str):
            if "provider" not in (named := split_name(table["model"])):
                close = get_close_matches(table["model"].partition(":")[0].lower(), known := _PROVIDERS[:-4], n=1)
                choice = f"the nearest provider is {close[0]}" if close else f"the providers are {', '.join(known)}"
                raise ValueError(f'model must be "provider:name"; {choice}')
            return table | named
        if isinstance(table, dict) and table.get("provider") in UNNAMED:
            return {"model": table["provider"]} | table
        return table

    @field_validator("provider")
    @classmethod
    def _known(cls, provider: str) -> str:
        if provider not in _PROVIDERS:
            raise ValueError(f"should be one of {', '.join(_PROVIDERS[:-1])}")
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
        for name in dict.fromkeys(name for names in _OWN_SETTINGS.values() for name in names):
            if getattr(self, name) is not None and name not in _OWN_SETTINGS[self.api]:
                raise ValueError(f"the {self.provider} provider has no {name}; remove it")
        if self.provider == "vertex" and not self.model.startswith("claude"):
            raise ValueError('the vertex provider serves only Claude; for Gemini use model = "gemini:NAME"')
        if self.provider == "command" and self.command is None:
            raise ValueError('names no program; add command = ["python", "agent.py"]')
        if self.provider == "mailbox" and self.folder is None:
            raise ValueError('names no folder for its requests; add folder = "mailbox"')
        if self.provider == "team" and self.folder is None:
            raise ValueError('names no team; add folder = "run/coordinator/team"')
        if self.provider == "team" and self.usd_per_mtok is not None:
            raise ValueError("a team has its members' prices; remove usd_per_mtok")
        return self

    @property
    def api(self) -> str:
        """For a service, whose API it speaks: "openai" or "anthropic". Otherwise the provider."""
        return SERVICES[self.provider].api if self.provider in SERVICES else self.provider

    @property
    def calls_tools(self) -> bool:
        """Whether it calls tools natively. Any other model is given tools as part of its reply's schema."""
        return self.provider in SERVICES and self.native_tools is not False

    @property
    def protocols(self) -> tuple[str, ...]:
        """The protocols in which it takes an agent's requests as they are."""
        own = {"anthropic": ("messages",), "openai": ("chat", "responses")}.get(self.api, ())
        return () if self.provider in CLOUDS else own

    @property
    def reads_images(self) -> bool:
        return (self.provider != "local" or "vlm" in self.model.lower()) if self.vision is None else self.vision

    def identity(self) -> JsonObject:
        """The settings that decide the replies. The URL or command, key, price, timeout and retries may change."""
        deciding = {"provider", "model", "effort", "thinking", "temperature", "plain", "native_tools", "vision"}
        return self.model_dump(mode="json", include=deciding, exclude_none=True)
