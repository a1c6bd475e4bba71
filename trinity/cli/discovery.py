"""The commands that control a search for tasks, and show what it has found."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from trinity.cli.report import print_table
from trinity.config.loading import load_project
from trinity.config.project import Project
from trinity.core.data import JsonObject
from trinity.core.errors import BadInput, LimitReached
from trinity.core.progress import ProgressDisplay
from trinity.core.text import printable
from trinity.ledger import run as runs
from trinity.ledger.query import snapshot
from trinity.ledger.records.discovery import BUDGET, Library, LibraryTask, SearchStatus, require_search_status
from trinity.ledger.run import is_stage
from trinity.reports.metrics import discovery_of
from trinity.runtime.host import open_host
from trinity.stages.discover.exports import library_files, write_library
from trinity.stages.pipeline import controls
from trinity.stages.pipeline.preflight import test_connection


def set_search_aside(path: Path, out: Path) -> None:
    load_project(path)  # A mistake in the project must be refused before anything is moved.
    if earlier := controls.start_anew(out):
        print(printable(f"What the run held is now in {earlier}. To resume this search, leave out --new."))


def change_budget(run: Path, totals: dict[str, int]) -> None:
    """Raise the search's budget to any totals that are given, and print it."""
    if totals:
        asyncio.run(controls.raise_budget(run, totals))
    with _open_status(run) as status:
        _print_budget(status)
    if totals:
        print("Run `trinity discover` or `trinity run` to go on.")


async def record_new_split(
    path: Path, out: Path, source: Path | None, fraction: float | None, *, accept_gaps: bool
) -> None:
    """Record how the tasks are to be split. The next launch of the stage does it."""
    if fraction is not None and not 0 < fraction < 1:
        raise BadInput("--unseen-fraction must lie between 0 and 1, such as 0.25.")
    orders: JsonObject = {"accept_gaps": accept_gaps}
    orders |= {} if fraction is None else {"unseen_fraction": fraction}
    async with open_host(*_load_search_project(path)) as host:
        await controls.order_split(host, out, source, orders)


async def try_connection(path: Path) -> None:
    with ProgressDisplay() as progress:
        async with open_host(*_load_search_project(path), progress) as host:
            async for line in test_connection(host):
                print(printable(f"ok    {line}"))
    print(f"This test belongs to no run. It took {progress.spend}.")


def _load_search_project(path: Path) -> tuple[Project, Path]:
    project, folder = load_project(path)
    if project.discover is None:
        raise BadInput(f'{path}: the project searches for nothing. Add a [discover] table with topic = "...".')
    return project, folder


@contextlib.contextmanager
def _open_status(run: Path) -> Iterator[SearchStatus]:
    with snapshot(run) as copy:
        yield require_search_status(copy.verified(), run)


def _print_budget(status: SearchStatus) -> None:
    print("Used: " + ", ".join(f"{getattr(status, name)} of {getattr(status.terms, name)} {name}" for name in BUDGET))


def print_status(run: Path, *, as_json: bool = False) -> None:
    with _open_status(run) as status:
        library, figures = status.library, discovery_of(status)
    if as_json:
        budget = {name: {"used": getattr(status, name), "limit": getattr(status.terms, name)} for name in BUDGET}
        found = {"discovery": figures and figures.as_json(), "library": library and library.as_json()}
        print(json.dumps({"version": 1, "sealed": status.stage.sealed, "budget": budget} | found, indent=1))
        return
    if library and figures:
        _print_library(library)
        print(f"\n{figures.sentence}")
    _print_budget(status)
    print("The search is sealed." if status.stage.sealed else "The search is not sealed.")


def _print_library(library: Library) -> None:
    tasks = sorted(library.tasks, key=lambda task: (task.direction, task.id))
    rows = [[task.direction, task.id, task.cohort, task.group, task.status, _runner(task)] for task in tasks]
    print_table(["direction", "task", "cohort", "source group", "status", "driver"], rows)
    lines = [f"{task.id}: {task.written.evidence}" for task in tasks if task.written and task.written.proof]
    lines += [f"Not handed on: {task.id}: {task.problem}" for task in tasks if task.problem]
    lines += [f"Rejected: {each.name}: {each.reason}" for each in library.rejected]
    lines += [f"Skipped: {place} {reason}." for place, reason in library.skipped.items()]
    lines += [f"Not covered: {gap}" for gap in library.coverage_gaps]
    lines += [f"Gap in the split: {gap}" for gap in library.shortfalls()]
    lines += [f"{library.waiting} more tasks were named, and wait for another round."] * bool(library.waiting)
    for line in lines:
        print(printable(line))


def _runner(task: LibraryTask) -> str:
    return task.written.label if task.written else task.offer.key if task.offer else ""


def export_library(run: Path, folder: Path | None) -> None:
    folder = folder or run / "library"
    if is_stage(folder) or (folder.resolve().parent == run.resolve() and folder.name in runs.STAGES):
        raise BadInput(f"{folder} is a stage's own folder. Choose another with --to.")
    with _open_status(run) as status:
        files = library_files(_library(status), status.stage, run, folder)
    write_library(files, folder)
    for name in files:
        print(printable(f"Wrote {folder / name}"))
    if not status.stage.sealed:
        raise LimitReached("The search is not sealed, so there is no handoff yet. `trinity discover status` says more.")


def _library(status: SearchStatus) -> Library:
    if status.library is None:
        raise LimitReached("No round of the search is complete yet. Run `trinity discover` to go on.")
    return status.library
