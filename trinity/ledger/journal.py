"""A stage's memory. A stage that runs again finds here all that it has paid for or decided."""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from trinity.core.data import JsonObject, Record, compact, sha256
from trinity.core.model import Address
from trinity.core.secrets import without_keys
from trinity.ledger.chain import Event
from trinity.ledger.reader import Reader, reading
from trinity.ledger.replies import ReplyIndex
from trinity.ledger.scratch import ScratchTable, marks
from trinity.ledger.writer import Writer

R = TypeVar("R", bound=Record)

#: The kinds of event that still hold when a halted stage begins again: what was paid for, and what the user chose.
_LASTING = (
    *("call", "reply", "error", "rejected", "attempt", "episode", "playback", "step-order"),
    *("orders", "finish", "allowance", "leg"),
)
_OF_REPLIES = ("call", "reply", "halt")
#: An address is escaped as in a URL, so it holds no quote. `record` writes it first.
_ADDRESS = re.compile(r'\{"address":"([^"\\]*)"')
_TABLE = "CREATE TABLE events (kind, address, text, PRIMARY KEY (kind, address))"
_FIND = "SELECT text FROM events WHERE kind = ? AND address = ?"


class Artifacts:
    """Images and other large data, by hash. They go to `ledger`, or to memory if there is none.

    The sealed stages in `folders` can be read too.
    """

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
    """The latest event of each kind at each address, and the replies by what was asked.

    New events go to `ledger`. With none, the journal only remembers.
    """

    def __init__(
        self, known: Iterable[Event], artifacts: Artifacts, ledger: Writer | None = None, *, replaying: bool = False
    ) -> None:
        self.artifacts, self._ledger = artifacts, ledger
        #: The stage is only being repeated, so no model may be called.
        self.replaying = replaying
        self._events, self.replies = ScratchTable("events", _TABLE), ReplyIndex()
        self._explored: Journal | None = None
        for _, kind, text, _, _ in known:
            if kind == "begin":
                self._begin_again()
            elif kind not in ("artifact", "seal"):
                self._keep(kind, found[1] if (found := _ADDRESS.match(text)) else json.loads(text)["address"], text)

    def read_exploration(self, folder: Path) -> None:
        """Let the stage share exploration's replies and episodes. Call it before `read_replies`."""
        with reading(folder) as ledger:
            self._explored = Journal(ledger.events("begin", *_OF_REPLIES, "episode", "playback"), self.artifacts)
            self.replies.read(ledger.events(*_OF_REPLIES), is_explored=True)

    def read_replies(self, ledger: Reader, earlier: Iterable[Path] = ()) -> None:
        """Index the replies of the stage's ledger. `earlier` has its folders in earlier versions, oldest first."""
        for folder in earlier:
            with reading(folder) as old:
                self.replies.read(old.events(*_OF_REPLIES), is_earlier=True)
        self.replies.read(ledger.events(*_OF_REPLIES), is_earlier=False)

    def find(self, kind: str, address: str) -> Any:
        """The payload, address included, or None."""
        text = self._text(kind, address)
        if text is None:
            return self._explored.find(kind, address) if self._explored else None
        return json.loads(text)

    def addresses(self, kind: str) -> Iterator[str]:
        """Where there is an event of this kind, in exploration and then in the stage."""
        yield from self._explored.addresses(kind) if self._explored else ()
        rows = self._events.execute("SELECT address FROM events WHERE kind = ? ORDER BY rowid", (kind,))
        yield from (address for (address,) in rows)

    def entries(self, *kinds: str) -> Iterator[tuple[str, Any]]:
        """The kind and the payload of each event of these kinds."""
        query = f"SELECT kind, text FROM events WHERE kind IN ({marks(kinds)}) ORDER BY rowid"
        return ((kind, json.loads(text)) for kind, text in self._events.execute(query, kinds))

    def below(self, kind: str, address: str) -> Iterator[Any]:
        """The payload of each event of this kind whose address goes on from `address`."""
        query = "SELECT text FROM events WHERE kind = ? AND address GLOB ?"  # An escaped address holds no wildcard.
        return (json.loads(text) for (text,) in self._events.execute(query, (kind, f"{address}/*")))

    async def once(self, kind: str, address: Address, shape: type[R], work: Callable[[], Awaitable[R]]) -> R:
        """The recorded result of some work, or else a new one. For work that might come out otherwise a second time."""
        if recorded := self.find(kind, address):
            del recorded["address"]
            return shape.model_validate(recorded)
        result = await work()
        await self.record(kind, address, result.as_json())
        return result

    async def record(self, kind: str, address: str, payload: JsonObject) -> None:
        """Make an event durable, unless it already is."""
        self.record_soon(kind, address, payload)
        await self.commit()

    async def commit(self) -> None:
        """Wait until all that was recorded is durable."""
        if self._ledger is not None:
            await self._ledger.commit()

    def record_soon(self, kind: str, address: str, payload: JsonObject) -> str:
        """Record without waiting, and return the text. It is durable within moments, and before any later event is."""
        text = without_keys(compact({"address": str(address)} | payload).encode()).decode()
        if self._text(kind, address) != text:
            self._keep(kind, address, text)
            if self._ledger is not None:
                self._ledger.append_text(kind, text)
                self._ledger.commit_soon()
        return text

    def _text(self, kind: str, address: str) -> str | None:
        key = kind, str(address)
        row = self._events.execute(_FIND, key).fetchone() if self._events.may_hold(key) else None
        return None if row is None else str(row[0])

    def _keep(self, kind: str, address: str, text: str) -> None:
        self._events.put((kind, str(address)), (kind, str(address), text))

    def _begin_again(self) -> None:
        """Forget what a halt blamed, and every decision, since it may rest on what was blamed."""
        for blamed in [key for _, halt in self.entries("halt") for key in halt["blamed"]]:
            self._events.execute("DELETE FROM events WHERE kind = ? AND address = ?", blamed)
        self._events.execute(f"DELETE FROM events WHERE kind NOT IN ({marks(_LASTING)})", _LASTING)
