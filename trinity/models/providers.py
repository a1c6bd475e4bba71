"""From a model's table in the project file to a `Model`. Each provider's libraries load on use."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trinity.config.model import CLOUDS, ModelConfig
from trinity.config.variables import api_key, url_of
from trinity.core.errors import BadInput, require_extra
from trinity.core.model import Model
from trinity.models.command import CommandModel, require_program
from trinity.models.mailbox import MailboxModel


@dataclass(frozen=True)
class Adapter:
    """Trained changes to an embedded model's weights. A replay needs only their hash."""

    hash: str
    read: Callable[[], bytes]


def require_usable(config: ModelConfig, folder: Path) -> None:
    """Refuse, without sending anything, a model that lacks its libraries, its program or its key."""
    if config.provider == "function":
        raise BadInput("A function is a model only where it is given to trinity.optimize or trinity.load.")
    if config.command is not None:
        require_program(config.command, folder)
    elif config.folder is not None:
        if (mailbox := folder / config.folder).exists() and not mailbox.is_dir():
            raise BadInput(f"{mailbox} is not a folder, so it cannot be a mailbox. Name another as `folder`.")
    elif config.provider != "local":
        if config.provider in CLOUDS:
            require_extra(f"The {config.provider} provider", config.provider)
        url_of(config)
        api_key(config)
    else:
        require_extra("The local provider", "local")


def open_model(
    config: ModelConfig, folder: Path = Path(), say: Callable[[str], None] = print, adapter: Adapter | None = None
) -> Model:
    """Open the model that `config` describes. Its paths are relative to `folder`."""
    require_usable(config, folder)
    if config.command is not None:
        return CommandModel(config, folder)
    if config.folder is not None:
        return MailboxModel(folder / config.folder, say)
    if config.api == "anthropic":
        from trinity.models.anthropic import AnthropicModel

        return AnthropicModel(config)
    if config.api == "openai":
        from trinity.models.openai import OpenAIModel

        return OpenAIModel(config)
    from trinity.models.local.model import LocalModel

    return LocalModel(config.model, adapter.read() if adapter else None)
