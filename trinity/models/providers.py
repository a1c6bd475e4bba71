"""From a model's table in the project file to a `Model`. Each provider's libraries load on use."""

from importlib.util import find_spec

from trinity.config.presets import api_key
from trinity.config.project import ModelConfig
from trinity.core.errors import BadInput
from trinity.core.model import Model


def require_usable(config: ModelConfig) -> None:
    """Refuse, without sending anything, a model that lacks its libraries or its key."""
    if config.provider != "local":
        api_key(config)
    elif missing := [name for name in ("torch", "transformers", "llguidance") if find_spec(name) is None]:
        raise BadInput(
            f"The local provider needs {', '.join(missing)}. Install Trinity with its `local` extra: "
            "in a checkout, pip install '.[local]'."
        )


def open_model(config: ModelConfig) -> Model:
    require_usable(config)
    if config.provider == "anthropic":
        from trinity.models.anthropic import AnthropicModel

        return AnthropicModel(config)
    if config.provider == "openai":
        from trinity.models.openai import OpenAIModel

        return OpenAIModel(config)
    from trinity.models.local.model import LocalModel

    return LocalModel(config.model)
