"""Reading a run while it is being written. DuckDB locks readers out of a ledger that is open, but not out of a copy."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trinity.ledger import run as runs
from trinity.ledger.chain import FILE_NAME, LOG_NAME, read_head
from trinity.ledger.verify import Inspection, inspect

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
