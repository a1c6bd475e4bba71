"""The interface between Trinity and a sandbox."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from pydantic import JsonValue

from trinity.core.data import JsonObject


class SandboxFault(Exception):
    """The sandboxed code raised, died or broke a limit."""


class SandboxTimeout(SandboxFault):
    """The sandboxed code ran out of time."""


class Cell(Protocol):
    """A fresh process in the sandbox. Nothing that happens in it outlives it."""

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        """Call the `run(inputs, carry)` that `source` defines. Raises SandboxFault.

        `inputs["images"]`, if there, holds base64 text, and reaches the function as Pillow images.
        """


class Sandbox(Protocol):
    def cell(self) -> AbstractAsyncContextManager[Cell]: ...

    async def close(self) -> None: ...
