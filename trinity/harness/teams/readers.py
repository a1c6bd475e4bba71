"""The frozen models that coordinators read transcripts with."""

import numpy as np

from trinity.core.errors import TrinityError, require_extra
from trinity.core.model import ProviderError
from trinity.harness.teams.head import Array
from trinity.models.local.model import LocalReader


class Readers:
    """The reader models by name, each loaded on first use."""

    def __init__(self) -> None:
        self._open: dict[str, LocalReader] = {}

    async def read(self, name: str, transcript: str | None) -> Array:
        """Return the transcript's hidden state or, if it is None, the reader's singular directions."""
        if name not in self._open:
            require_extra("A coordinator", "local")
            self._open[name] = LocalReader(name)
        try:
            return np.asarray(await self._open[name].complete(transcript), np.float32)
        except ProviderError as error:
            raise TrinityError(f"coordinator.reader: {error}") from None

    async def close(self) -> None:
        for reader in self._open.values():
            await reader.close()
