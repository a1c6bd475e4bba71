"""The interface between Trinity and a sandbox."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from pydantic import JsonValue

from trinity.core.data import JsonObject


class SandboxFault(Exception):
    """The sandboxed code raised, died or broke a limit."""


class Cell(Protocol):
    """A fresh process in the sandbox. Nothing that happens in it outlives it."""

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        """Call the `run(inputs, carry)` that `source` defines. Raises SandboxFault."""


class Sandbox(Protocol):
    def cell(self) -> AbstractAsyncContextManager[Cell]: ...

    async def close(self) -> None: ...
