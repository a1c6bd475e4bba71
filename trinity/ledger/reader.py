"""Opening a ledger's file with DuckDB, and reading it.

Starting a DuckDB engine takes ten times as long as attaching a file to one, and a command opens ledgers dozens of
times. So readers and writers borrow an idle engine, and attach their files to it.
"""

import atexit
import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb

from trinity.core.data import DUCKDB_OFFLINE
from trinity.core.errors import TrinityError
from trinity.core.text import clip
from trinity.ledger.chain import FILE_NAME, IMAGES, Event

_CACHED_ROWS = 50_000
_IN_ORDER = """
SELECT count(*) = 0 FROM (SELECT seq, lag(seq, 1, 0) OVER () AS last FROM ledger0.events) WHERE (seq > last) IS NOT TRUE
"""


class LedgerBusy(TrinityError):
    """Another process is writing the ledger. DuckDB then locks readers out too."""


def quoted(text: str) -> str:
    """The text as an SQL literal."""
    return "'" + text.replace("'", "''") + "'"


def views_sql() -> str:
    return files("trinity.ledger").joinpath("views.sql").read_text()


def attach(engine: duckdb.DuckDBPyConnection, ledgers: Sequence[Path], mode: str = "READ_ONLY") -> None:
    """Attach the files as ledger0, ledger1 and so on."""
    for index, file in enumerate(ledgers):
        try:
            engine.execute(f"ATTACH {quoted(str(file))} AS ledger{index} ({mode}, TYPE duckdb)")
        except duckdb.Error as error:
            if "Could not set lock" in str(error):
                raise LedgerBusy(f"{file} is in use by another process. Try again when that has ended.") from None
            raise TrinityError(f"{file} cannot be opened: {clip(str(error), 300)}") from None


class EnginePool:
    """Idle in-memory engines of one kind. Each is lent to one user at a time."""

    def __init__(self, start: Callable[[], duckdb.DuckDBPyConnection]) -> None:
        self._start = start
        #: By process, since an engine's threads do not survive a fork.
        self._idle: dict[int, list[duckdb.DuckDBPyConnection]] = {}
        atexit.register(self._close)

    @contextlib.contextmanager
    def lend(self, ledgers: Sequence[Path], mode: str = "READ_ONLY") -> Iterator[duckdb.DuckDBPyConnection]:
        """Yield a connection to an engine that has the files attached. After an error, the engine is not reused."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            engine = idle.pop()
        except IndexError:
            engine = self._start()
        with contextlib.ExitStack() as unless_reused:
            unless_reused.enter_context(engine)
            attach(engine, ledgers, mode)
            # Closing this connection also ends its unfinished queries, which would keep the files open.
            with engine.cursor() as connection:
                yield connection
            # Detaching fails if a full disk keeps a log from being merged. The log then stays, and nothing is lost.
            with contextlib.suppress(duckdb.Error):
                for index in range(len(ledgers)):
                    engine.execute(f"DETACH ledger{index}")
                unless_reused.pop_all()
                idle.append(engine)

    def _close(self) -> None:
        for engine in self._idle.pop(os.getpid(), ()):
            engine.close()


_ENGINES = EnginePool(lambda: duckdb.connect(config=DUCKDB_OFFLINE | {"threads": 1, "temp_directory": ""}))


@contextlib.contextmanager
def open_for_writing(file: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a ledger's file, or create it. Leaving the block merges the write-ahead log into it."""
    with _ENGINES.lend([file], "READ_WRITE") as connection:
        yield connection.execute("USE ledger0")


@contextlib.contextmanager
def reading(folder: Path) -> Iterator["Reader"]:
    """Open a stage's ledger read-only."""
    with _ENGINES.lend([folder / FILE_NAME]) as connection:
        yield Reader(connection, folder)


class Reader:
    """The events and artifacts of the ledger that is attached to a connection as ledger0."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path) -> None:
        self._connection, self._images = connection, folder / IMAGES

    def events(self, *kinds: str) -> Iterator[Event]:
        """Events in order: all of them, or those of the given kinds."""
        return map(Event._make, self.rows(*kinds))

    def rows(self, *kinds: str) -> Iterator[tuple[int, str, str, str, str]]:
        """Like `events`, as plain tuples."""
        only = f"WHERE kind IN ({', '.join(map(quoted, kinds))})" if kinds else ""
        # Sorting takes memory, and the rows are stored in order unless they were tampered with.
        [(in_order,)] = self._rows(_IN_ORDER, (), 1)
        order = "" if in_order else "ORDER BY seq"
        return self._rows(f"SELECT seq, kind, payload, prev_hash, hash FROM ledger0.events {only} {order}", (), 2048)

    def payloads(self, kind: str, after: int = 0) -> Iterator[Any]:
        return (json.loads(event.payload) for event in self.events(kind) if event.seq > after)

    def artifacts(self) -> Iterator[tuple[str, bytes]]:
        rows = self._rows("SELECT hash, data FROM ledger0.artifacts", (), 64)
        return ((name, self._image(name) if data is None else data) for name, data in rows)

    def image_files(self) -> list[str]:
        return [name for (name,) in self._rows("SELECT hash FROM ledger0.artifacts WHERE data IS NULL", (), 2048)]

    def holds(self, name: str) -> bool:
        return any(self._rows("SELECT 1 FROM ledger0.artifacts WHERE hash = ?", (name,), 1))

    def artifact(self, name: str) -> bytes:
        data: bytes | None = next(self._rows("SELECT data FROM ledger0.artifacts WHERE hash = ?", (name,), 1))[0]
        return self._image(name) if data is None else data

    def _image(self, name: str) -> bytes:
        """A file that is missing reads as empty, which verification then reports."""
        file = self._images / str(name)
        return file.read_bytes() if str(name).isalnum() and file.is_file() else b""

    def _rows(self, query: str, parameters: tuple[str, ...], batch: int) -> Iterator[Any]:
        with self._connection.cursor() as cursor:
            cursor.execute(query, parameters)
            read = 0
            while rows := cursor.fetchmany(batch):
                yield from rows
                if (read := read + len(rows)) >= _CACHED_ROWS:
                    read = 0
                    self._shed_cache()

    def _shed_cache(self) -> None:
        """Make DuckDB drop the rows that it has cached. A permanent memory limit would make it refuse large rows."""
        with self._connection.cursor() as cursor:
            with contextlib.suppress(duckdb.OutOfMemoryException):
                cursor.execute("SET memory_limit = '32MB'")
            cursor.execute("RESET memory_limit")
