"""SQL over all the ledgers of a run at once."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import duckdb

from trinity.ledger.chain import FILE_NAME, SETTINGS, TABLES
from trinity.ledger.reader import connect, quoted, views_sql


@contextlib.contextmanager
def over(folders: Iterable[Path], skip: Mapping[Path, int] | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection that sees the given stages read-only, and no other file.

    The views are made anew: those stored in a ledger are not covered by its hashes. They leave out as many of a
    stage's first events as `skip` says.
    """
    with duckdb.connect(config=SETTINGS) as connection:
        connection.execute(f"CREATE SCHEMA blank; USE blank; {TABLES} USE main;")
        sources = [("NULL::VARCHAR", "blank")]
        logged = ["SELECT 0 AS ledger, * FROM blank.events"]
        for index, folder in enumerate(folders):
            try:
                connection.execute(f"ATTACH {quoted(str(folder / FILE_NAME))} AS ledger{index} (READ_ONLY)")
            except duckdb.Error:
                connect(folder / FILE_NAME, read_only=True).close()  # For its clear errors.
                raise
            sources.append((quoted(folder.name), f"ledger{index}"))
            logged.append(f"SELECT {index}, * FROM ledger{index}.events WHERE seq > {(skip or {}).get(folder, 0)}")
        for table in ("events", "artifacts"):
            union = " UNION ALL ".join(f"SELECT {stage} AS stage, * FROM {name}.{table}" for stage, name in sources)
            connection.execute(f"CREATE VIEW {table} AS {union}")
        connection.execute(f"CREATE VIEW logged AS {' UNION ALL '.join(logged)}; {views_sql()}")
        connection.execute("SET temp_directory = ''; SET allowed_configs = ['memory_limit']")
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        yield connection


def with_memory_limit(connection: duckdb.DuckDBPyConnection, query: str) -> list[tuple[Any, ...]]:
    """The rows of a query over whole ledgers, which DuckDB would keep in memory. It gets more only if it must."""
    try:
        with contextlib.suppress(duckdb.OutOfMemoryException):
            connection.execute("SET memory_limit = '400MB'")
            return connection.execute(query).fetchall()
    finally:
        connection.execute("RESET memory_limit")
    return connection.execute(query).fetchall()
