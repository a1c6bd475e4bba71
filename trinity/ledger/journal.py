"""A stage's memory: events by address. Running again walks the same addresses and finds what is already known."""

import json
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from trinity.core.data import JsonObject, Record, compact, sha256
from trinity.core.secrets import without_keys
from trinity.ledger.chain import Event
from trinity.ledger.reader import reading
from trinity.ledger.writer import Writer

R = TypeVar("R", bound=Record)

_OF_EPISODES = ("call", "reply", "error", "attempt")
_LASTING = (*_OF_EPISODES, "rejected", "episode", "orders", "finish", "allowance", "leg", "step-order")
_EPISODE = re.compile(".*/harness=[^/]*(?=/)")
#: An address is escaped as in a URL, so it holds no quote. `record` writes it first.
_ADDRESS = re.compile(r'\{"address":"([^"\\]*)"')


class Address(str):
    """A path of named scopes, such as `explore/task=goto/case=1f3a/harness=bare/step=2/ask=1`."""

    def at(self, **scopes: object) -> "Address":
        return Address("/".join([self, *(f"{name}={quote(str(value), safe='>')}" for name, value in scopes.items())]))


def episode_of(address: str) -> str | None:
    """The address of the episode that a call belongs to, if it belongs to one."""
    return found[0] if (found := _EPISODE.match(address)) else None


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


class Journal:
    """With no ledger it remembers and stores nothing durably, which is how a replay runs."""

    def __init__(
        self, known: Iterable[Event], artifacts: Artifacts, ledger: Writer | None = None, *, begun_at: int = 0
    ) -> None:
        """`begun_at` is the number of the stage's latest `begin` event."""
        self.artifacts, self._ledger = artifacts, ledger
        #: The latest payload of each kind at each address.
        self.entries: dict[tuple[str, str], str] = {}
        #: The entries from before a halt. Such a reply may be for a request that is no longer made.
        self.carried_over: set[tuple[str, str]] = set()
        #: The addresses at which a recorded reply stands, even if its request is now worded otherwise.
        self.rewordable: set[str] = set()
        self._under: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for seq, kind, text, _, _ in known:
            if kind == "begin":
                self._begin_again()
            elif kind not in ("artifact", "seal"):
                address = found[1] if (found := _ADDRESS.match(text)) else json.loads(text)["address"]
                self._keep(kind, address, text, forget=seq > begun_at)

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
        self.record_soon(kind, address, payload)
        if self._ledger is not None:
            await self._ledger.commit()

    def record_soon(self, kind: str, address: Address, payload: JsonObject) -> None:
        """Do not wait: the event is durable within moments, and before any later one is."""
        text = without_keys(compact({"address": str(address)} | payload).encode()).decode()
        if self.entries.get((kind, address)) != text:
            self._keep(kind, address, text)
            if self._ledger is not None:
                self._ledger.append_text(kind, text)
                self._ledger.commit_soon()

    def _begin_again(self) -> None:
        """Keep what was paid for, but not what a halt blamed, and no decision: it may rest on what was blamed."""
        halts = [json.loads(text) for (kind, _), text in self.entries.items() if kind == "halt"]
        blamed = {(kind, address) for halt in halts for kind, address in halt["blamed"]}
        self.entries = {key: text for key, text in self.entries.items() if key[0] in _LASTING and key not in blamed}
        self.carried_over = set(self.entries)

    def _keep(self, kind: str, address: str, text: str, *, forget: bool = True) -> None:
        """A scored episode is never played again, so its calls, which are most of a ledger, can leave the memory."""
        self.entries[kind, address] = text
        self.carried_over.discard((kind, address))
        if self.replaying or not forget:
            return
        if kind in _OF_EPISODES and (episode := episode_of(address)):
            self._under[episode].add((kind, address))
        elif kind == "episode" and _is_settled(json.loads(text)):
            for key in self._under.pop(address, ()):
                del self.entries[key]


def _is_settled(episode: Any) -> bool:
    """No retry and no halt will come back to its calls."""
    return episode["outcome"] != "failed" and not any(step["decision"]["problem"] for step in episode["steps"][-1:])
