"""The commands that start or control a search for tasks."""

import asyncio
from pathlib import Path

from trinity.cli.launch import run_launch
from trinity.cli.library import print_budget
from trinity.config.loading import load_project
from trinity.config.project import Project
from trinity.core.data import JsonObject
from trinity.core.errors import BadInput
from trinity.core.progress import ProgressDisplay
from trinity.core.text import printable
from trinity.flows.launch import Launch
from trinity.runtime.host import open_host
from trinity.stages.pipeline import controls
from trinity.stages.pipeline.connection import test_connection


def search_for_tasks(path: Path, out: Path, source: Path | None, *, new: bool) -> None:
    if new:
        load_project(path)
        if earlier := controls.start_anew(out):
            print(printable(f"What the run held is now in {earlier}. To resume this search, leave out --new."))
    run_launch(Launch.of(path, "discover", out, [source]))


def change_budget(run: Path, amounts: dict[str, int]) -> None:
    if amounts:
        asyncio.run(controls.raise_budget(run, amounts))
    print_budget(run)
    if amounts:
        print("Run `trinity discover` or `trinity run` to go on.")


def split_again(path: Path, out: Path, source: Path | None, fraction: float | None, *, accept_gaps: bool) -> None:
    if fraction is not None and not 0 < fraction < 1:
        raise BadInput("--unseen-fraction must lie between 0 and 1, such as 0.25.")
    orders: JsonObject = {"accept_gaps": accept_gaps}
    orders |= {} if fraction is None else {"unseen_fraction": fraction}

    async def record_split() -> None:
        async with open_host(*_load_search_project(path)) as host:
            await controls.order_split(host, out, source, orders)

    asyncio.run(record_split())
    run_launch(Launch.of(path, "discover", out, finish=True))


def try_connection(path: Path) -> None:
    async def connect(progress: ProgressDisplay) -> None:
        async with open_host(*_load_search_project(path), progress) as host:
            async for line in test_connection(host):
                print(printable(f"ok    {line}"))

    with ProgressDisplay() as progress:
        asyncio.run(connect(progress))
    print(f"This test belongs to no run. It took {progress.spend}.")


def _load_search_project(path: Path) -> tuple[Project, Path]:
    project, folder = load_project(path)
    if project.discover is None:
        raise BadInput(f'{path}: the project searches for nothing. Add a [discover] table with topic = "...".')
    return project, folder
