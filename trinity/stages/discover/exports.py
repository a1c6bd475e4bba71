"""Files made from a library for use outside its run: the tree, a dated handoff, and TOML tasks with their data."""

import os
from datetime import date
from pathlib import Path
from typing import Literal

import tomli_w

from trinity.config import PathText
from trinity.core.data import Record, readable, sha256
from trinity.core.errors import BadInput
from trinity.core.files import write_atomically
from trinity.ledger import run as runs
from trinity.ledger.reader import reading
from trinity.ledger.records.discovery import Handoff, Library, tree_text
from trinity.ledger.verify import Inspection

#: The hash of each file that was ever exported to its folder.
_WRITTEN = ".trinity-written"


class DatedHandoff(Record):
    format: Literal["trinity-handoff-v1"] = "trinity-handoff-v1"
    date: date
    #: The run's folder, relative to this file's folder.
    run: PathText
    #: The head hash of the discover ledger that the handoff came from.
    head: str
    handoff: Handoff


def library_files(library: Library, stage: Inspection, run: Path, folder: Path) -> dict[str, bytes]:
    """Return the exported files by name. The handoff and tasks.toml are included only if the search is sealed."""
    files = {"task-tree.md": tree_text(library).encode(), "task-tree.json": readable(library)}
    if stage.sealed:
        handoff = Handoff.model_validate_json(runs.output_of(stage))
        back = os.path.relpath(run.resolve(), folder.resolve())
        dated = DatedHandoff(date=date.today(), run=back, head=stage.head, handoff=handoff)
        tasks = [task.model_dump(mode="json", exclude_defaults=True) for task in handoff.tasks]
        labels = {task.id: f"# With {task.written.label}.\n" for task in library.tasks if task.written}
        listed = "\n".join(f"{labels.get(task['id'], '')}[[tasks]]\n{_toml_table(task)}" for task in tasks)
        files |= {f"handoff-{dated.date}.json": readable(dated), "tasks.toml": listed.encode()}
        with reading(stage.folder) as ledger:
            written = (task.written for task in library.runnable if task.written)
            files |= {each.path: ledger.artifact(each.data) for each in written if each.data}
    return files


def write_library(files: dict[str, bytes], folder: Path) -> None:
    """Write the files over an earlier export's. Raises BadInput if one is the user's, or was edited."""
    record = folder / _WRITTEN
    own = {*(record.read_text().split() if record.exists() else ()), *map(sha256, files.values())}
    for file in (folder / name for name in files):
        if file.is_symlink() or (file.exists() and not (file.is_file() and sha256(file.read_bytes()) in own)):
            raise BadInput(
                f"{file} is not as an export wrote it, and is left as it is. Move it, or choose another --to."
            )
    write_atomically(record, "\n".join(sorted(own)).encode())
    for name, data in files.items():
        write_atomically(folder / name, data)


def _toml_table(task: dict[str, object]) -> str:
    return tomli_w.dumps({"tasks": task}).removeprefix("[tasks]\n")


def run_behind(file: Path) -> Path | None:
    """Return the run that a dated handoff came from, after checking that they agree. None for any other file."""
    try:
        dated = DatedHandoff.model_validate_json(file.read_bytes())
    except (OSError, ValueError):
        return None
    run = file.resolve().parent / dated.run
    stage = runs.verified(run).get("discover")
    if stage is None or stage.head != dated.head or not stage.sealed:
        raise BadInput(f"{file} came from {run.resolve()}, which has since moved or been split again. Export it again.")
    if Handoff.model_validate_json(runs.output_of(stage)) != dated.handoff:
        raise BadInput(
            f"{file} was edited. To choose tasks by hand, list them in the project; see tasks.toml beside it."
        )
    return run
