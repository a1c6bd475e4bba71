"""Reading a run while it is being written. DuckDB locks readers out of a ledger that is open, but not out of a copy."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from trinity.ledger import run as runs
from trinity.ledger.chain import FILE_NAME
from trinity.ledger.seals import HEAD_FILE, Head
from trinity.ledger.verify import inspect

_TRIES = 5


@contextlib.contextmanager
def snapshot(run: Path) -> Iterator[Path]:
    """A run that stands still. It takes no lock that the writer needs, and asks nothing of the writer.

    A copy that a commit has torn fails its hashes, and is made again. One that always fails is the run's own damage,
    and then the run itself is given, so that messages name its files.
    """
    runs.require_run(run)
    sealed = {stage: _is_sealed(run / stage) for stage in runs.stages_in(run)}
    if all(sealed.values()):
        yield run
        return
    with tempfile.TemporaryDirectory(prefix="trinity-snapshot-") as scratch:
        copy = Path(scratch)
        for stage in (stage for stage in sealed if sealed[stage]):
            (copy / stage).symlink_to((run / stage).resolve())
        whole = all(_copy_whole(run / stage, copy / stage) for stage in sealed if not sealed[stage])
        yield copy if whole and _verifies(copy) else run


def _is_sealed(folder: Path) -> bool:
    try:
        return Head.model_validate_json((folder / HEAD_FILE).read_bytes()).sealed
    except (OSError, ValidationError):
        return False


def _copy_whole(folder: Path, target: Path) -> bool:
    for attempt in range(_TRIES):
        time.sleep(0.1 * attempt)
        shutil.rmtree(target, ignore_errors=True)
        with contextlib.suppress(OSError):
            # The ledger last, so that it holds whatever the other files speak of.
            shutil.copytree(folder, target, ignore=shutil.ignore_patterns(".*", "*.duckdb*"))
            for name in (FILE_NAME, f"{FILE_NAME}.wal"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(folder / name, target / name)
            if not inspect(target).problems:
                return True
    return False


def _verifies(run: Path) -> bool:
    try:
        runs.verified(run)
    except runs.Tampered:
        return False
    return True
