"""The commands that look into ledgers: `verify`, `sql` and `export`."""

import asyncio
import json
from pathlib import Path

import duckdb

from trinity.cli.report import print_table
from trinity.core.errors import BadInput, TrinityError
from trinity.core.text import printable
from trinity.ledger import query
from trinity.ledger import run as runs
from trinity.ledger.chain import FILE_NAME
from trinity.ledger.snapshot import snapshot
from trinity.ledger.verify import Inspection


class Unfinished(TrinityError):
    """A run is intact, but one of its stages is not sealed."""

    exit_status = 3


def verify_run(run: Path, *, replay: bool, by_address: bool) -> None:
    if by_address and not replay:
        raise BadInput("--by-address says how to replay. Add --replay.")
    runs.require_run(run)
    stages = runs.verified(run)
    for name, stage in stages.items():
        print(f"{name}: {stage.events} events intact, {'sealed' if stage.sealed else 'not sealed'}, head {stage.head}")
    if not stages.keys() & {*runs.TESTS, "profile"}:
        print("route: not begun, so this run has no test")
    sealed = {name: stage for name, stage in stages.items() if stage.sealed}
    if replay and sealed:
        _replay(sealed, by_address=by_address)
        print(f"Replayed {', '.join(sealed)} with no model: the results are the same.")
    if len(sealed) < len(runs.stages_in(run)):
        raise Unfinished(f"{run} is intact as far as it goes, but a stage is not sealed. Resume it.")


def _replay(stages: dict[str, Inspection], *, by_address: bool) -> None:
    from trinity.core.progress import ProgressDisplay
    from trinity.stages.pipeline.replay import replay

    with ProgressDisplay() as progress:
        asyncio.run(replay(stages, progress, by_address=by_address))


def print_query(run: Path, text: str, *, as_json: bool) -> None:
    try:
        # Not verified first: this is also the tool for looking at a damaged run.
        with snapshot(run) as copy, query.confined_to(_ledgers_in(copy.folder)) as connection:
            if [statement.type for statement in connection.extract_statements(text)] != [duckdb.StatementType.SELECT]:
                raise BadInput("QUERY must be one statement that only reads, such as: SELECT * FROM episodes")
            rows = connection.execute(text).fetchall()
            columns = [column[0] for column in connection.description]
    except duckdb.Error as error:
        raise BadInput(f"The query failed: {error}") from None
    if as_json:
        print(json.dumps([dict(zip(columns, row, strict=True)) for row in rows], indent=1, default=str))
    else:
        print_table(columns, (["NULL" if cell is None else cell for cell in row] for row in rows))


def _ledgers_in(run: Path) -> list[Path]:
    return [run / stage for stage in runs.stages_in(run) if (run / stage / FILE_NAME).exists()]


def export_run(run: Path, out: Path, *, force: bool = False) -> None:
    from trinity.stages.pipeline.exports import run_export

    (checked := run_export(run)).write(out, force=force)
    export = checked.export
    trained = sum(not candidate.harness.is_bare for candidate in export.routing.candidates)
    print(printable(f"Wrote {out} (trained harnesses: {trained}). Open it with trinity.load({str(out)!r}, model=...)."))
    if not trained and not any(task.skill for task in export.tasks.values()):
        print("Training kept no change, so this export behaves as your agent already does.")
