"""The embedded model, for generating replies and for reading hidden states. Torch loads on first use."""

from typing import Any

from trinity.core.model import Reply, Request
from trinity.models.local.batcher import Batched, Batcher


class LocalModel(Batcher[Request, Reply]):
    def __init__(self, name: str, adapter: bytes | None = None) -> None:
        def load() -> Batched[Request]:
            from trinity.models.local import engine, weights

            return engine.Engine(*weights.load(name, adapter))

        super().__init__(name, load)


class LocalReader(Batcher[str | None, Any]):
    """Gives a text's hidden state as an array, and for None the singular directions. See `states`."""

    def __init__(self, name: str) -> None:
        def load() -> Batched[str | None]:
            from trinity.models.local import states, weights

            return states.HiddenStates(*weights.load(name))

        super().__init__(name, load)
