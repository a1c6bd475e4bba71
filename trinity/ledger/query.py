"""SQL over all the ledgers of a run at once, also while the run is being written."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from trinity.core.data import DUCKDB_OFFLINE
from trinity.ledger import run as runs
from trinity.ledger.chain import FILE_NAME, LOG_NAME, TABLES, read_head
from trinity.ledger.reader import EnginePool, attach, quoted, views_sql
from trinity.ledger.verify import Inspection, inspect

#: Without a limit, DuckDB would keep whole ledgers in memory.
_LIMIT_MEMORY = "SET memory_limit = '400MB'"


def _start() -> duckdb.DuckDBPyConnection:
    """Start an engine with views of its own, since those stored in a ledger are not covered by its hashes."""
    engine = duckdb.connect(config=DUCKDB_OFFLINE | {"temp_directory": ""})
    engine.execute(f"CREATE SCHEMA blank; USE blank; {TABLES} USE main;")
    _point_views(engine, [], {})
    return engine.execute(views_sql())


_ENGINES = EnginePool(lambda: _start().execute(_LIMIT_MEMORY))


@contextlib.contextmanager
def over(folders: Iterable[Path], skip: Mapping[Path, int] | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open the stages for `with_memory_limit`. `skip` gives the number of first events to leave out of a stage."""
    stages = [*folders]
    with _ENGINES.lend([folder / FILE_NAME for folder in stages]) as connection:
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
    """Make `events`, `artifacts` and `logged`, which all other views select from, read these attached stages."""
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
    """Fetch the rows of a query from a connection of `over`. The limit is lifted only for a query that needs more."""
    with contextlib.suppress(duckdb.OutOfMemoryException):
        return connection.execute(query).fetchall()
    try:
        return connection.execute("RESET memory_limit").execute(query).fetchall()
    finally:
        connection.execute(_LIMIT_MEMORY)


_TRIES = 5


class Snapshot(NamedTuple):
    folder: Path
    #: None if it has not been verified.
    stages: dict[str, Inspection] | None = None

    def verified(self) -> dict[str, Inspection]:
        return runs.verified(self.folder) if self.stages is None else self.stages


@contextlib.contextmanager
def snapshot(run: Path) -> Iterator[Snapshot]:
    """Yield a view of the run that does not change. It takes no lock, and needs nothing from the writer.

    A copy that was made during a commit fails its hashes, and is made again. If every copy fails, the run itself is
    damaged. Then the run is yielded in place of a copy, so that messages name its own files.
    """
    runs.require_run(run)
    sealed = {stage: _is_sealed(run / stage) for stage in runs.stages_in(run)}
    if all(sealed.values()):
        yield Snapshot(run)
        return
    with tempfile.TemporaryDirectory(prefix="trinity-snapshot-") as scratch:
        copy = Path(scratch)
        for stage in (stage for stage in sealed if sealed[stage]):
            (copy / stage).symlink_to((run / stage).resolve())
        copied = {stage: _copy_whole(run / stage, copy / stage) for stage in sealed if not sealed[stage]}
        still = Snapshot(run)
        if len(whole := {stage: found for stage, found in copied.items() if found}) == len(copied):
            with contextlib.suppress(runs.Tampered):
                still = Snapshot(copy, runs.verified(copy, whole))
        yield still


def _is_sealed(folder: Path) -> bool:
    return (head := read_head(folder)) is not None and head.sealed


def _copy_whole(folder: Path, target: Path) -> Inspection | None:
    for attempt in range(_TRIES):
        time.sleep(0.1 * attempt)
        shutil.rmtree(target, ignore_errors=True)
        with contextlib.suppress(OSError):
            # The ledger last, so that it holds whatever the other files refer to.
            shutil.copytree(folder, target, ignore=shutil.ignore_patterns(".*", "*.duckdb*"))
            for name in (FILE_NAME, LOG_NAME):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(folder / name, target / name)
            if not (found := inspect(target)).problems:
                return found
    return None
