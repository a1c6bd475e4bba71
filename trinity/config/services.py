"""The services that a model's name may begin with, as in "deepseek:deepseek-chat"."""

from typing import Literal, NamedTuple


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
