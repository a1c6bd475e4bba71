"""Where the journal keeps what it looks up."""

import sqlite3
import weakref
from collections.abc import Hashable, Sequence, Sized

_ROWS_A_BATCH = 512


class ScratchTable:
    """A table that is looked up by key, in a nameless SQLite database that spills to a private temporary file.

    A ledger can outgrow memory, and DuckDB needs a millisecond to find one row. Most lookups are of new keys, so those
    are answered from a set of hashes, and rows are written in batches.
    """

    def __init__(self, name: str, schema: str) -> None:
        self._name, self._database = name, sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(f"PRAGMA journal_mode = OFF; {schema}")
        self._hashes: set[int] = set()
        self._unwritten: list[Sequence[object]] = []

    def put(self, key: Hashable, row: Sequence[object]) -> None:
        self._hashes.add(hash(key))
        self._unwritten.append(row)
        if len(self._unwritten) >= _ROWS_A_BATCH:
            self._write()

    def may_hold(self, key: Hashable) -> bool:
        return hash(key) in self._hashes

    def execute(self, query: str, parameters: Sequence[object] = ()) -> sqlite3.Cursor:
        self._write()
        return self._database.execute(query, parameters)

    def _write(self) -> None:
        if rows := self._unwritten:
            self._unwritten = []
            self._database.executemany(f"INSERT OR REPLACE INTO {self._name} VALUES ({marks(rows[0])})", rows)


def marks(values: Sized) -> str:
    """A placeholder for each value, for a query."""
    return ", ".join("?" * len(values))
