"""A stage's memory: events by address. Running again walks the same addresses and finds what is already known."""

import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import quote

from trinity.core.data import JsonObject, Record, compact
from trinity.ledger.chain import Event
from trinity.ledger.writer import Writer
from trinity.runtime.artifacts import Artifacts

R = TypeVar("R", bound=Record)


class Address(str):
    """A path of named scopes, such as `explore/task=goto/case=1f3a/harness=bare/step=2/ask=1`."""

    def at(self, **scopes: object) -> "Address":
        return Address("/".join([self, *(f"{name}={quote(str(value), safe='>')}" for name, value in scopes.items())]))


class Journal:
    """With no ledger it remembers and stores nothing durably, which is how a replay runs."""

    def __init__(self, known: Iterable[Event], artifacts: Artifacts, ledger: Writer | None = None) -> None:
        self.artifacts, self._ledger = artifacts, ledger
        #: The latest payload of each kind at each address.
        self.entries: dict[tuple[str, str], str] = {}
        for event in known:
            if event.kind not in ("artifact", "begin", "seal"):
                self.entries[event.kind, json.loads(event.payload)["address"]] = event.payload

    @property
    def replaying(self) -> bool:
        return self._ledger is None

    def find(self, kind: str, address: Address) -> Any:
        """The payload, address included, or None."""
        text = self.entries.get((kind, address))
        return None if text is None else json.loads(text)

    async def once(self, kind: str, address: Address, shape: type[R], work: Callable[[], Awaitable[R]]) -> R:
        """The recorded result of some work, or else a new one. For work that might come out otherwise a second time."""
        if recorded := self.find(kind, address):
            del recorded["address"]
            return shape.model_validate(recorded)
        result = await work()
        await self.record(kind, address, result.as_json())
        return result

    async def record(self, kind: str, address: Address, payload: JsonObject) -> None:
        """Make an event durable, unless it already is."""
        payload = {"address": str(address)} | payload
        text = compact(payload)
        if self.entries.get((kind, address)) != text:
            self.entries[kind, address] = text
            if self._ledger is not None:
                self._ledger.append(kind, payload)
                await self._ledger.commit()
