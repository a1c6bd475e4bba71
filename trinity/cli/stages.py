"""The commands that run stages, and `trinity prepare`."""

import os
import shlex
import sys
from itertools import pairwise
from pathlib import Path

from trinity.cli.discovery import print_status
from trinity.cli.report import print_metrics
from trinity.config.loading import load_project
from trinity.core.errors import BadInput
from trinity.core.notices import PROJECT, Command, Notice
from trinity.core.progress import ProgressDisplay
from trinity.core.text import printable
from trinity.flows.launch import TEAM_STAGES, Launch
from trinity.flows.server import ServerLost
from trinity.ledger import run as runs
from trinity.runtime.host import open_host
from trinity.stages.discover.exports import run_behind
from trinity.stages.pipeline.controls import prepare
from trinity.stages.traffic.rounds import take_traffic


def run_launch(launch: Launch) -> None:
    """Run the stages of a launch, and print the result."""
    try:
        with ProgressDisplay() as progress:
            launch.run_as_flow(progress)
    except ServerLost as error:
        print(printable(str(error)), file=sys.stderr, flush=True)
        os._exit(error.exit_status)
    out, last = launch.out, launch.stages[-1]
    if last in (*runs.TESTS, "compare", *TEAM_STAGES):
        print_metrics([out])
        print()
    elif last == "discover" and launch.project.discover is not None:
        print_status(out)
    if last in runs.TEAMS:
        print(f"The team is in {out / last / 'team'}")
    elif last in (*runs.TESTS, "compare"):
        page = shlex.join(["trinity", "metrics", str(out), "--html", "report.html"])
        print(f"The run is sealed in {out}. For its report as a page, run `{page}`.")
    else:
        print(f"{last} is sealed in {out / last}")
        if following := dict(pairwise(runs.WHOLE_RUN)).get(last):
            print(printable(str(Notice("Next: ", Command(following, PROJECT, out=out)))))
    launch.require_passed()


def run_of(file: Path | None, place: str) -> Path | None:
    """Return the run in which `file` lies at `place`. Only with its run's ledger can a stage's output be verified."""
    if file is None:
        return None
    if place.startswith("discover/") and (run := run_behind(file)):
        return run
    if not file.is_file() or not file.resolve().match(place):
        raise BadInput(f"{file} is not the {place} of a run. Name that file where it lies, beside its ledger.")
    return file.resolve().parents[1]


async def write_configuration(path: Path, source: Path, file: Path) -> None:
    runs.require_run(source)
    async with open_host(*load_project(path)) as host:
        take_traffic(host, source, may_renew=False)
        await prepare(host, source, file)
    print(f"Wrote {file}")
