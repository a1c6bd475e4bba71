"""Appending to a ledger, in group commits."""

import asyncio
import base64
import contextlib
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, Self

from trinity.core.data import JsonObject, compact, sha256
from trinity.core.errors import BadInput, Outage, TrinityError
from trinity.core.files import write_atomically
from trinity.core.notices import AGAIN
from trinity.core.text import clip
from trinity.ledger.chain import FILE_NAME, GENESIS, LOG_NAME, PARTIAL_NAMES, TABLES, Event, Seal, event_hash
from trinity.ledger.reader import Reader, open_for_writing, quoted, views_sql

# Every call waits for a commit, and most of a commit's time is spent for each statement, not for each row. So a
# group is one prepared statement, which takes one value for each column, with a line for each row.
_LINES = "unnest(string_split(?, chr(10)))"
_ARTIFACTS = f"INSERT INTO artifacts SELECT {_LINES}, from_base64({_LINES})"
_EVENTS = f"INSERT INTO events SELECT {', '.join([_LINES] * len(Event._fields))}"
_PREPARE = f"PREPARE add_events AS {_EVENTS}; PREPARE add_both AS WITH stored AS ({_ARTIFACTS}) {_EVENTS}"
_LARGE_BYTES, _SOON_SECONDS = 100_000, 0.02


class _Group(NamedTuple):
    events: list[Event]
    artifacts: list[tuple[str, bytes]]
    done: asyncio.Future[None]


class Writer(Reader):
    """`append` and `put` only queue. What was queued is durable once `commit` returns."""

    def __init__(self, folder: Path) -> None:
        self._closing = contextlib.ExitStack()
        connection = self._closing.enter_context(open_for_writing(folder / FILE_NAME))
        super().__init__(connection, folder)
        connection.execute(_PREPARE)
        last = connection.execute("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1").fetchone()
        #: The number and the hash of the last durable event.
        self.head: tuple[int, str] = last or (0, GENESIS)
        self._tip = self.head
        self._stored = {name for (name,) in connection.execute("SELECT hash FROM artifacts").fetchall()}
        self._events: list[Event] = []
        self._artifacts: list[tuple[str, bytes]] = []
        #: The artifacts that are queued or being written. The journal already shows the events that name them.
        self._unwritten: dict[str, bytes] = {}
        self._groups: SimpleQueue[_Group] = SimpleQueue()
        self._failure: TrinityError | None = None
        self._timer: asyncio.TimerHandle | None = None
        # The thread starts the next transaction by itself, since a turn of a busy event loop takes longer than one.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trinity-ledger")

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Open a stage's ledger, and create it if there is none."""
        if not (folder / FILE_NAME).exists():
            _create(folder / FILE_NAME)
        return cls(folder)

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
            self._unwritten[name] = data
            self.append("artifact", {"hash": name, "bytes": len(data)})
        return name

    def holds(self, name: str) -> bool:
        return name in self._stored

    def artifact(self, name: str) -> bytes:
        return super().artifact(name) if (data := self._unwritten.get(name)) is None else data

    async def commit(self) -> None:
        if self.head != self._tip:
            await self._send()
        if self._failure:
            raise self._failure

    def commit_soon(self) -> None:
        """Commit shortly, without waiting. Usually another commit comes first, and includes what is queued."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SOON_SECONDS, self._send)

    def _send(self) -> asyncio.Future[None]:
        if self._timer is not None:
            self._timer.cancel()
        done: asyncio.Future[None] = asyncio.Future()
        self._groups.put(_Group(self._events, self._artifacts, done))
        self._events, self._artifacts, self._timer = [], [], None
        self._thread.submit(self._write_queued)
        return done

    async def aclose(self) -> None:
        """Close the ledger, after any commit that is still running because its callers were cancelled."""
        if self._timer is not None:
            self._send()
        # This blocks, since a second cancellation would otherwise leave the file open until the process ends.
        self._thread.shutdown()
        self._closing.close()

    def _write_queued(self) -> None:
        """Write all waiting groups in one transaction. After a failure, write nothing: the chain must have no gap."""
        if not (groups := [self._groups.get() for _ in range(self._groups.qsize())]):
            return
        try:
            if (events := [event for group in groups for event in group.events]) and self._failure is None:
                self._insert(events, artifacts := [artifact for group in groups for artifact in group.artifacts])
                for name, _ in artifacts:
                    del self._unwritten[name]
                self.head = events[-1].seq, events[-1].hash
        except Exception as error:
            self._failure = Outage(f"The ledger cannot be written: {clip(str(error), 300)}")
        groups[0].done.get_loop().call_soon_threadsafe(_wake, groups)

    def _insert(self, events: list[Event], artifacts: list[tuple[str, bytes]]) -> None:
        small = [(name, base64.b64encode(data).decode()) for name, data in artifacts if len(data) < _LARGE_BYTES]
        large = [(name, self._for_its_row(name, data)) for name, data in artifacts if len(data) >= _LARGE_BYTES]
        group = f"EXECUTE add_{'both' if small else 'events'}({', '.join([*_columns(small), *_columns(events)])})"
        if large:
            self._connection.begin().executemany("INSERT INTO artifacts VALUES (?, ?)", large).execute(group).commit()
        else:
            self._connection.execute(group)

    def _for_its_row(self, name: str, data: bytes) -> bytes | None:
        """Write an image to its file, before the row that names it."""
        if not data.startswith((b"\x89PNG", b"\xff\xd8\xff")):
            return data
        write_atomically(self._images / name, data)
        return None


def _wake(groups: Sequence[_Group]) -> None:
    for group in groups:
        if not group.done.cancelled():
            group.done.set_result(None)


def _columns(rows: Sequence[Sequence[object]]) -> list[str]:
    """No value holds a newline or a null character: each is a number, a name, JSON in ASCII, or base64."""
    return [quoted("\n".join(map(str, column))) for column in zip(*rows, strict=True)]


def _create(file: Path) -> None:
    """Build the empty ledger under another name, so that a kill cannot leave half of one."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(PARTIAL_NAMES[0])
    for leftover in (*PARTIAL_NAMES, LOG_NAME):
        file.with_name(leftover).unlink(missing_ok=True)
    with partial.open("wb") as new:
        new.write(_empty_ledger())
        new.flush()
        os.fsync(new.fileno())
    partial.replace(file)


@cache
def _empty_ledger() -> bytes:
    with tempfile.TemporaryDirectory(prefix="trinity-ledger-") as scratch:
        with open_for_writing(file := Path(scratch, FILE_NAME)) as connection:
            connection.execute(f"{TABLES} CREATE VIEW logged AS SELECT 0 AS ledger, * FROM events; {views_sql()}")
            connection.execute("CHECKPOINT")  # Closing does this too, but says nothing when the disk is full.
        return file.read_bytes()


def export(folder: Path, ledger: Reader, seal: Seal) -> None:
    """Write the readable files that the seal names. A file of the user's is never replaced."""
    for name, artifact in seal.files.items():
        file, data = folder / name, ledger.artifact(artifact)
        if not os.path.lexists(file):
            write_atomically(file, data)
        elif not (file.is_file() and file.read_bytes() == data):
            raise BadInput(
                f"{file} was not written by Trinity, which needs that name for a result. It is left as it is. "
                "Move it, and ",
                AGAIN,
                " to go on; nothing is paid twice.",
            )
