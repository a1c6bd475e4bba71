"""The commands that run stages."""

import asyncio
import os
import shlex
import sys
from pathlib import Path

from trinity.cli.library import print_status
from trinity.cli.report import print_metrics
from trinity.config.loading import load_project
from trinity.core.errors import BadInput
from trinity.core.progress import ProgressDisplay
from trinity.core.text import printable
from trinity.flows.launch import TEAM_STAGES, Launch
from trinity.flows.server import ServerLost
from trinity.ledger import run as runs
from trinity.runtime.host import open_host
from trinity.stages.discover.exports import run_behind
from trinity.stages.pipeline.prepare import prepare


def run_launch(launch: Launch) -> None:
    """Run the stages of a launch under Prefect, and print the result."""
    out = launch.out
    try:
        with ProgressDisplay() as progress:
            launch.run_as_flow(progress)
    except ServerLost as error:
        print(printable(str(error)), file=sys.stderr, flush=True)
        os._exit(error.exit_status)
    if (last := launch.stages[-1]) in runs.TESTS:
        print_metrics([out])
        page = shlex.join(["trinity", "metrics", str(out), "--html", "report.html"])
        print(f"\nThe run is sealed in {out}. For its report as a page, run `{page}`.")
    elif last in TEAM_STAGES:
        print_metrics([out])
        print(
            f"\nThe team is in {out / last / 'team'}" if last in runs.TEAMS else f"\nprofile is sealed in {out / last}"
        )
    else:
        if last == "discover" and launch.project.discover is not None:
            print_status(out)
        print(f"{last} is sealed in {out / last}")


def run_of(file: Path | None, place: str) -> Path | None:
    """Return the run that a stage's output file belongs to, since only that run's ledger can be verified."""
    if file is None:
        return None
    if place.startswith("discover/") and (run := run_behind(file)):
        return run
    if not file.is_file() or not file.resolve().match(place):
        raise BadInput(f"{file} is not the {place} of a run. Name that file where it lies, beside its ledger.")
    return file.resolve().parents[1]


def write_configuration(path: Path, source: Path, file: Path) -> None:
    async def write() -> None:
        async with open_host(*load_project(path)) as host:
            await prepare(host, source, file)

    runs.require_run(source)
    asyncio.run(write())
    print(f"Wrote {file}")
