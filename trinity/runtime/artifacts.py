"""Images and other large data, stored by hash."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from trinity.core.data import sha256
from trinity.core.secrets import without_keys
from trinity.ledger.reader import reading
from trinity.ledger.writer import Writer


class Artifacts:
    """Writes to `ledger`, or to memory if there is none. Also reads from the sealed stages in `folders`."""

    def __init__(self, folders: Sequence[Path] = (), ledger: Writer | None = None) -> None:
        self._folders, self._ledger = folders, ledger
        self._kept: dict[str, bytes] = {}
        #: The artifact with this hash, which a recorded event names.
        self.get = lru_cache(maxsize=32)(self._find)

    def put(self, data: bytes) -> str:
        """Store an artifact with the next event, without any key that it holds, and return its hash."""
        data = without_keys(data)
        if self._ledger is not None:
            return self._ledger.put(data)
        self._kept[name := sha256(data)] = data
        return name

    def _find(self, name: str) -> bytes:
        if name in self._kept:
            return self._kept[name]
        if self._ledger is not None and self._ledger.holds(name):
            return self._ledger.artifact(name)
        for folder in self._folders:
            with reading(folder) as ledger:
                if ledger.holds(name):
                    return ledger.artifact(name)
        raise LookupError(f"no ledger holds the artifact {name}")
