"""Opening ledger files with DuckDB.

Starting a DuckDB engine takes ten times as long as attaching a file to one, and a command reads ledgers dozens of
times. So readers borrow an idle engine, and attach their files to it.
"""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import duckdb

from trinity.core.data import DUCKDB_OFFLINE
from trinity.core.errors import TrinityError
from trinity.core.text import clip


class LedgerBusy(TrinityError):
    """Another process is writing the ledger. DuckDB then locks readers out too."""


def quoted(text: str) -> str:
    """As an SQL literal."""
    return "'" + text.replace("'", "''") + "'"


@contextlib.contextmanager
def _opening(file: Path) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        if "Could not set lock" in str(error):
            raise LedgerBusy(f"{file} is in use by another process. Try again when that has ended.") from None
        raise TrinityError(f"{file} cannot be opened: {clip(str(error), 300)}") from None


def open_for_writing(file: Path) -> duckdb.DuckDBPyConnection:
    with _opening(file):
        return duckdb.connect(file, config=DUCKDB_OFFLINE | {"threads": 1})


def attach(engine: duckdb.DuckDBPyConnection, files: Sequence[Path]) -> None:
    """Attach the files read-only, as ledger0, ledger1 and so on."""
    for index, file in enumerate(files):
        with _opening(file):
            engine.execute(f"ATTACH {quoted(str(file))} AS ledger{index} (READ_ONLY, TYPE duckdb)")


class Engines:
    """Idle in-memory engines of one kind. Each is lent to one reader at a time."""

    def __init__(self, start: Callable[[], duckdb.DuckDBPyConnection]) -> None:
        self._start = start
        #: By process, since an engine's threads do not survive a fork.
        self._idle: dict[int, list[duckdb.DuckDBPyConnection]] = {}
        atexit.register(self._close)

    @contextlib.contextmanager
    def reading(self, files: Sequence[Path]) -> Iterator[duckdb.DuckDBPyConnection]:
        """Lend an engine with the files attached. One that an error passed through is not used again."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            engine = idle.pop()
        except IndexError:
            engine = self._start()
        with contextlib.ExitStack() as unless_reused:
            unless_reused.enter_context(engine)
            attach(engine, files)
            yield engine
            for index in range(len(files)):
                engine.execute(f"DETACH ledger{index}")
            unless_reused.pop_all()
        idle.append(engine)

    def _close(self) -> None:
        for engine in self._idle.pop(os.getpid(), ()):
            engine.close()
