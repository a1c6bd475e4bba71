"""The commands that run stages."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from trinity.cli.interrupts import interruptible
from trinity.cli.library import print_status
from trinity.cli.progress import ProgressDisplay
from trinity.cli.report import print_metrics
from trinity.config.loading import load_project
from trinity.config.plan import load_plan
from trinity.core.errors import BadInput
from trinity.flows.server import Server, prefect_server
from trinity.harness.export import read_export
from trinity.ledger import run as runs
from trinity.runtime.context import open_host
from trinity.runtime.progress import Progress
from trinity.stages.discover.exports import run_behind
from trinity.stages.pipeline import open_run
from trinity.stages.plan import WHOLE_RUN, before
from trinity.stages.prepare import prepare


def launch(
    path: Path,
    command: str,
    out: Path,
    sources: Sequence[Path | None] = (),
    *,
    finish: bool = False,
    plan: Path | None = None,
    export: Path | None = None,
) -> None:
    project, folder = load_project(path, trains=export is None)
    project = project.with_given(plan=plan and load_plan(plan), export=export and read_export(export).as_json())
    source = _one_source(command, [each for each in sources if each is not None])
    names: Sequence[str] = {"run": WHOLE_RUN, "evaluate": ("discover", "evaluate")}.get(command, [command])
    if export is not None and project.discover is not None:
        raise BadInput(
            f"{path}: an evaluation needs listed tasks. List the tasks.toml of `trinity discover export` instead."
        )
    if command == "explore" and source is None:
        names = ["discover", "explore"]

    async def run(server: Server | None, progress: Progress) -> None:
        async with open_host(project, folder, progress) as host:
            with interruptible(host):
                async with open_run(host, names, out, source=source, finish=finish) as pending:
                    if pending.settings:
                        progress.say("Starting Prefect")
                        from trinity.flows.pipeline import run_flow

                        if server is not None:
                            await server.ready()
                        await run_flow(host, pending)

    with prefect_server() as server, ProgressDisplay() as progress:
        asyncio.run(run(server, progress))
    if names[-1] in runs.TESTS:
        print_metrics([out])
        print(f"\nThe run is sealed in {out}. See `trinity metrics --html FILE`, `trinity sql` and `trinity verify`.")
    else:
        if command == "discover" and project.discover is not None:
            print_status(out)
        print(f"{names[-1]} is sealed in {out / names[-1]}")


def run_of(file: Path | None, place: str) -> Path | None:
    """The run that a readable file belongs to. Only its ledger can vouch for it."""
    if file is None:
        return None
    if place.startswith("discover/") and (run := run_behind(file)):
        return run
    if not file.is_file() or not file.resolve().match(place):
        raise BadInput(f"{file} is not the {place} of a run. Name that file where it lies, beside its ledger.")
    return file.resolve().parents[1]


def _one_source(command: str, sources: list[Path]) -> Path | None:
    """Several options may name the input. They must agree on every stage that they both hold."""
    for source in sources:
        runs.require_run(source)
    for other in sources[1:]:
        first, second = runs.verified(sources[0]), runs.verified(other)
        if any(first[name].head != second[name].head for name in before(command) if name in first and name in second):
            raise BadInput(f"{sources[0]} was not made from {other}. Name one run.")
    return sources[0] if sources else None


def write_configuration(path: Path, source: Path, file: Path) -> None:
    async def write() -> None:
        async with open_host(*load_project(path)) as host:
            await prepare(host, source, file)

    runs.require_run(source)
    asyncio.run(write())
    print(f"Wrote {file}")
