"""One launch, from the command line or a form. Prefect is not imported, so bad input is refused at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trinity.config.loading import load_project
from trinity.config.plan import load_plan
from trinity.config.project import Project
from trinity.core.errors import BadInput, require_extra
from trinity.core.notices import Command
from trinity.core.progress import Progress
from trinity.flows.interrupts import Stopper
from trinity.flows.server import Server, prefect_server
from trinity.ledger import run as runs
from trinity.runtime.host import Host, open_host
from trinity.runtime.remote import Remote
from trinity.stages.pipeline.exports import export_in
from trinity.stages.pipeline.run import Pending, open_run, run_pending
from trinity.stages.pipeline.stages import WHOLE_RUN, before

TEAM_STAGES = ("profile", *runs.TEAMS)


@dataclass(frozen=True)
class Launch:
    project: Project
    folder: Path
    stages: Sequence[str]
    out: Path
    source: Path | None
    finish: bool

    @classmethod
    def of(
        cls,
        path: Path,
        command: str,
        out: Path,
        sources: Sequence[Path | None] = (),
        *,
        finish: bool = False,
        plan: Path | None = None,
        export: Path | None = None,
    ) -> Self:
        project, folder = load_project(path, trains=export is None)
        project = project.with_given(plan=plan and load_plan(plan), export=export and export_in(export).as_json())
        source = _one_source(command, [each for each in sources if each is not None])
        stages: Sequence[str] = {"run": WHOLE_RUN, "evaluate": ("discover", "evaluate")}.get(command, [command])
        if export is not None and project.discover is not None:
            raise BadInput(
                f"{path}: an evaluation needs listed tasks. List the tasks.toml of ",
                Command("discover export"),
                " instead.",
            )
        if command in ("explore", *TEAM_STAGES) and source is None:
            stages = [*before(command), command]
        if command not in TEAM_STAGES and (problem := project.missing_actor):
            raise BadInput(f"{path}: {problem}.")
        require_dask(project)
        return cls(project, folder, stages, out, source, finish)

    @contextlib.asynccontextmanager
    async def opened(self, progress: Progress, stopper: Stopper) -> AsyncIterator[tuple[Host, Pending]]:
        async with open_host(self.project, self.folder, progress) as host:
            with stopper.guarding(host):
                async with open_run(host, self.stages, self.out, source=self.source, finish=self.finish) as pending:
                    yield host, pending

    def run_as_flow(self, progress: Progress) -> None:
        """Run the stages for a command, as a flow on the user's Prefect server or else on a private one."""

        async def run(server: Server | None) -> None:
            async with self.opened(progress, stopper := Stopper()) as (host, pending):
                if pending.stages:
                    progress.say("Starting Prefect")
                    from trinity.flows.pipeline import run_flow

                    if server is not None:
                        await server.ready()
                    await run_flow(host, pending, stopper, has_ui=server is None)

        with prefect_server() as server:
            asyncio.run(run(server))


async def run_here_or_on_dask(host: Host, pending: Pending) -> None:
    if host.project.dask is None:
        return await run_pending(host, pending)
    from trinity.flows.dask import dask_cluster

    async with dask_cluster(host.project.dask.scheduler, host.progress) as cluster:
        host.remote = Remote(cluster, host.project, host.environments.folder)
        return await run_pending(host, pending)


def require_dask(project: Project) -> None:
    if project.dask is not None:
        require_extra("[dask]", "dask")


def _one_source(command: str, sources: list[Path]) -> Path | None:
    """Return the run to take earlier stages from. If several are named, the stages they share must be the same."""
    for source in sources:
        runs.require_run(source)
    for other in sources[1:]:
        first, second = runs.verified(sources[0]), runs.verified(other)
        if any(first[name].head != second[name].head for name in before(command) if name in first and name in second):
            raise BadInput(f"{sources[0]} was not made from {other}. Name one run.")
    return sources[0] if sources else None
