"""Appending to a ledger, in group commits."""

import asyncio
import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import duckdb

from trinity.core.data import JsonObject, clip, compact, sha256
from trinity.core.errors import TrinityError
from trinity.ledger.chain import FILE_NAME, GENESIS, TABLES, Event, event_hash
from trinity.ledger.reader import Reader, connect, views_sql

# One parameter for each column, with a line for each row. Binding the values one by one is many times slower.
_LINES = "unnest(string_split(?, chr(10)))"
_INSERT_EVENTS = f"INSERT INTO events SELECT {', '.join([_LINES] * len(Event._fields))}"
_INSERT_ARTIFACTS = f"INSERT INTO artifacts SELECT {_LINES}, from_base64({_LINES})"
_LARGE_BYTES = 100_000


class Writer(Reader):
    """`append` and `put` only queue. What was queued is durable once `commit` returns."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        super().__init__(connection)
        last = connection.execute("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1").fetchone()
        #: The number and the hash of the last durable event.
        self.head: tuple[int, str] = last or (0, GENESIS)
        self._tip = self.head
        self._stored = {name for (name,) in connection.execute("SELECT hash FROM artifacts").fetchall()}
        self._events: list[Event] = []
        self._artifacts: list[tuple[str, bytes]] = []
        self._flush: asyncio.Task[None] | None = None

    @classmethod
    def open(cls, folder: Path) -> Self:
        file = folder / FILE_NAME
        if not file.exists():
            _create(file)
        return cls(connect(file, read_only=False))

    def append(self, kind: str, payload: JsonObject) -> None:
        self.append_text(kind, compact(payload))

    def append_text(self, kind: str, text: str) -> None:
        seq, previous = self._tip
        event = Event(seq + 1, kind, text, previous, event_hash(previous, seq + 1, kind, text))
        self._events.append(event)
        self._tip = event.seq, event.hash

    def put(self, data: bytes) -> str:
        """Store an artifact once, under its hash. Its event is what makes a later removal show."""
        name = sha256(data)
        if name not in self._stored:
            self._stored.add(name)
            self._artifacts.append((name, data))
            self.append("artifact", {"hash": name, "bytes": len(data)})
        return name

    async def commit(self) -> None:
        wanted = self._tip[0]
        while self.head[0] < wanted:
            # A failed flush stays in place and fails every later commit: the chain must have no hole.
            if self._flush is None:
                self._flush = asyncio.create_task(self._write_group())
            await asyncio.shield(self._flush)

    async def aclose(self) -> None:
        """A commit that its callers gave up on may still be using the connection."""
        if self._flush is not None:
            await asyncio.gather(self._flush, return_exceptions=True)
        self._connection.close()

    async def _write_group(self) -> None:
        events, artifacts, self._events, self._artifacts = self._events, self._artifacts, [], []
        try:
            await asyncio.to_thread(self._insert, events, artifacts)
        except duckdb.Error as error:
            problem = clip(str(error), 300)
            raise TrinityError(
                f"The ledger cannot be written: {problem}\nMend that, then run the same command to go on."
            ) from None
        self.head, self._flush = (events[-1].seq, events[-1].hash), None

    def _insert(self, events: list[Event], artifacts: list[tuple[str, bytes]]) -> None:
        self._connection.begin()
        if small := [(name, base64.b64encode(data).decode()) for name, data in artifacts if len(data) < _LARGE_BYTES]:
            self._connection.execute(_INSERT_ARTIFACTS, _columns(small))
        for name, data in artifacts:
            if len(data) >= _LARGE_BYTES:
                self._connection.execute("INSERT INTO artifacts VALUES (?, ?)", [name, data])
        self._connection.execute(_INSERT_EVENTS, _columns(events))
        self._connection.commit()


def _columns(rows: Sequence[Sequence[object]]) -> list[str]:
    """No value holds a newline: each is a number, a name, JSON or base64."""
    return ["\n".join(map(str, column)) for column in zip(*rows, strict=True)]


def _create(file: Path) -> None:
    """Build the empty ledger under another name, so that a kill cannot leave half of one."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name("partial.duckdb")
    for leftover in file.parent.glob("partial.duckdb*"):
        leftover.unlink()
    with connect(partial, read_only=False) as connection:
        connection.execute(f"{TABLES} CREATE VIEW logged AS SELECT 0 AS ledger, * FROM events; {views_sql()}")
        connection.execute("CHECKPOINT")  # Closing does this too, but says nothing when the disk is full.
    partial.replace(file)
