"""Reading a ledger."""

import contextlib
import json
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb

from trinity.core.data import DUCKDB_OFFLINE
from trinity.ledger.chain import FILE_NAME, IMAGES, Event
from trinity.ledger.engines import Engines

_CACHED_ROWS = 50_000
_IN_ORDER = """
SELECT count(*) = 0 FROM (SELECT seq, lag(seq, 1, 0) OVER () AS last FROM {events}) WHERE (seq > last) IS NOT TRUE
"""
_ENGINES = Engines(lambda: duckdb.connect(config=DUCKDB_OFFLINE | {"threads": 1}))


def views_sql() -> str:
    return files("trinity.ledger").joinpath("views.sql").read_text()


@contextlib.contextmanager
def reading(folder: Path) -> Iterator["Reader"]:
    """Open a stage's ledger read-only."""
    with _ENGINES.reading([folder / FILE_NAME]) as engine:
        reader = Reader(engine, folder, "ledger0.")
        yield reader
        # A query that was not read to its end would keep the file open.
        for cursor in [*reader._cursors]:
            cursor.close()


class Reader:
    def __init__(self, connection: duckdb.DuckDBPyConnection, folder: Path, catalog: str = "") -> None:
        """`catalog` is the prefix of the ledger's tables, if it is attached to the connection."""
        self._connection, self._images, self._catalog = connection, folder / IMAGES, catalog
        self._cursors: set[duckdb.DuckDBPyConnection] = set()

    def events(self, *kinds: str) -> Iterator[Event]:
        """Events in order: all of them, or those of the given kinds."""
        return map(Event._make, self.rows(*kinds))

    def rows(self, *kinds: str) -> Iterator[tuple[int, str, str, str, str]]:
        """`events` as plain tuples. Rows lie in order unless they were tampered with, and sorting takes memory."""
        only = f"WHERE kind IN ({', '.join('?' * len(kinds))})" if kinds else ""
        [(in_order,)] = self._rows(_IN_ORDER, (), 1)
        query = (
            f"SELECT seq, kind, payload, prev_hash, hash FROM {{events}} {only} {'' if in_order else 'ORDER BY seq'}"
        )
        return self._rows(query, kinds, 2048)

    def payloads(self, kind: str, after: int = 0) -> Iterator[Any]:
        return (json.loads(event.payload) for event in self.events(kind) if event.seq > after)

    def artifacts(self) -> Iterator[tuple[str, bytes]]:
        rows = self._rows("SELECT hash, data FROM {artifacts}", (), 64)
        return ((name, self._image(name) if data is None else data) for name, data in rows)

    def image_files(self) -> list[str]:
        return [name for (name,) in self._rows("SELECT hash FROM {artifacts} WHERE data IS NULL", (), 2048)]

    def holds(self, name: str) -> bool:
        return any(self._rows("SELECT 1 FROM {artifacts} WHERE hash = ?", (name,), 1))

    def artifact(self, name: str) -> bytes:
        data: bytes | None = next(self._rows("SELECT data FROM {artifacts} WHERE hash = ?", (name,), 1))[0]
        return self._image(name) if data is None else data

    def _image(self, name: str) -> bytes:
        """A file that is missing reads as empty, which verification then reports."""
        file = self._images / str(name)
        return file.read_bytes() if str(name).isalnum() and file.is_file() else b""

    def _rows(self, query: str, parameters: tuple[str, ...], batch: int) -> Iterator[Any]:
        self._cursors.add(cursor := self._connection.cursor())
        try:
            cursor.execute(
                query.format(events=f"{self._catalog}events", artifacts=f"{self._catalog}artifacts"), parameters
            )
            read = 0
            while rows := cursor.fetchmany(batch):
                yield from rows
                if (read := read + len(rows)) >= _CACHED_ROWS:
                    read = 0
                    self._shed_cache()
        finally:
            self._cursors.remove(cursor)
            cursor.close()

    def _shed_cache(self) -> None:
        """DuckDB keeps all that it has read. A standing limit on its memory would make it refuse large rows."""
        with self._connection.cursor() as cursor:
            with contextlib.suppress(duckdb.OutOfMemoryException):
                cursor.execute("SET memory_limit = '32MB'")
            cursor.execute("RESET memory_limit")
