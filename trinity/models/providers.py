"""From a model's table in the project file to a `Model`. Each provider's libraries load on use."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from trinity.config.model import PROVIDERS, ModelConfig
from trinity.core.errors import BadInput
from trinity.core.model import Model


@dataclass(frozen=True)
class Adapter:
    """Trained changes to an embedded model's weights. A replay needs only their hash."""

    hash: str
    read: Callable[[], bytes]


@dataclass(frozen=True)
class ProviderContext:
    """What a provider is given beside its model's table."""

    #: Where the table's relative paths start.
    folder: Path
    #: Tells the user something.
    say: Callable[[str], None]
    adapter: Adapter | None


def open_model(
    config: ModelConfig, folder: Path = Path(), say: Callable[[str], None] = print, adapter: Adapter | None = None
) -> Model:
    """Make the model that `config` describes. Raises BadInput if it lacks its libraries, its program or its key."""
    if config.provider == "function":
        raise BadInput("A function is a model only where it is given to trinity.optimize or trinity.load.")
    factory = PROVIDERS[config.api].factory
    assert factory is not None, "A team is a harness, which is opened from its folder."
    model: Model = resolve_name(factory)(config, ProviderContext(folder, say, adapter))
    return model


def require_usable(config: ModelConfig, folder: Path) -> None:
    """Raise what `open_model` would. A model starts nothing before its first call, so this one needs no closing."""
    open_model(config, folder)
