"""SQL over all the ledgers of a run at once."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import duckdb

from trinity.core.data import DUCKDB_OFFLINE
from trinity.ledger.chain import FILE_NAME, TABLES
from trinity.ledger.engines import Engines, attach, quoted
from trinity.ledger.reader import views_sql


def _start() -> duckdb.DuckDBPyConnection:
    """An engine with views of its own, since those stored in a ledger are not covered by its hashes."""
    engine = duckdb.connect(config=DUCKDB_OFFLINE)
    engine.execute(f"SET temp_directory = ''; CREATE SCHEMA blank; USE blank; {TABLES} USE main;")
    _point_views(engine, [], {})
    return engine.execute(views_sql())


_ENGINES = Engines(_start)


@contextlib.contextmanager
def over(folders: Iterable[Path], skip: Mapping[Path, int] | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection that sees the given stages read-only, without as many of each one's first events as `skip` says."""
    stages = [*folders]
    with _ENGINES.reading([folder / FILE_NAME for folder in stages]) as connection:
        _point_views(connection, stages, skip or {})
        yield connection


@contextlib.contextmanager
def confined_to(folders: Sequence[Path]) -> Iterator[duckdb.DuckDBPyConnection]:
    """Like `over`, for a user's query: the connection can read no other file."""
    with _start() as connection:
        attach(connection, [folder / FILE_NAME for folder in folders])
        _point_views(connection, folders, {})
        yield connection.execute("SET enable_external_access = false; SET lock_configuration = true")


def _point_views(connection: duckdb.DuckDBPyConnection, folders: Sequence[Path], skip: Mapping[Path, int]) -> None:
    """Make `events`, `artifacts` and `logged`, on which all other views stand, read these attached stages."""
    sources = [("NULL::VARCHAR", "blank")]
    logged = ["SELECT 0 AS ledger, * FROM blank.events"]
    for index, folder in enumerate(folders):
        sources.append((quoted(folder.name), f"ledger{index}"))
        logged.append(f"SELECT {index}, * FROM ledger{index}.events WHERE seq > {skip.get(folder, 0)}")
    for table in ("events", "artifacts"):
        union = " UNION ALL ".join(f"SELECT {stage} AS stage, * FROM {name}.{table}" for stage, name in sources)
        connection.execute(f"CREATE OR REPLACE VIEW {table} AS {union}")
    connection.execute(f"CREATE OR REPLACE VIEW logged AS {' UNION ALL '.join(logged)}")


def with_memory_limit(connection: duckdb.DuckDBPyConnection, query: str) -> list[tuple[Any, ...]]:
    """The rows of a query over whole ledgers, which DuckDB would keep in memory. It gets more only if it must."""
    try:
        with contextlib.suppress(duckdb.OutOfMemoryException):
            connection.execute("SET memory_limit = '400MB'")
            return connection.execute(query).fetchall()
    finally:
        connection.execute("RESET memory_limit")
    return connection.execute(query).fetchall()
