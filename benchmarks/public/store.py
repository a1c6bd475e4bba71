"""Results that outlive the process, so that a killed run pays for nothing twice."""

import asyncio
import json
import os
from pathlib import Path

from pydantic import TypeAdapter

from trinity.core.errors import BadInput
from trinity.core.text import explain


def read_points(file: Path, shape: TypeAdapter) -> list:
    """There are none until the file is written."""
    try:
        return shape.validate_json(file.read_bytes()) if file.exists() else []
    except ValueError as error:
        raise BadInput(f"{file} is damaged: {explain(error)}") from None


class Store:
    """JSON values by key, one a line, in a file that only grows."""

    def __init__(self, file: Path):
        file.parent.mkdir(parents=True, exist_ok=True)
        data = file.read_bytes() if file.exists() else b""
        whole = data[: data.rfind(b"\n") + 1]
        if whole != data:  # A kill cut the last line short.
            os.truncate(file, len(whole))
        self._file, self._known, self._locks = file, dict(map(json.loads, whole.splitlines())), {}

    async def once(self, key: str, work):
        """The stored value, or else that of `await work()`. Callers with the same key wait for the first."""
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._known:
                line = json.dumps([key, await work()])
                with self._file.open("a") as file:
                    print(line, file=file, flush=True)
                    os.fsync(file.fileno())
                # Read back, so that a first run and a resumed one get the very same value.
                self._known[key] = json.loads(line)[1]
        return self._known[key]
