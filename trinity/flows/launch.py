"""A launch: the stages that one command or form asks for. Prefect is imported late, so bad input is refused at once."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trinity.config.loading import load_project
from trinity.config.plan import load_plan
from trinity.config.project import Project
from trinity.config.tables import Goal
from trinity.core.errors import BadInput, Interrupted, Worse, require_extra
from trinity.core.notices import Command
from trinity.core.progress import Progress
from trinity.flows.server import PrefectServer, prefect_server
from trinity.harness.export import with_members
from trinity.ledger import run as runs
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure
from trinity.runtime.host import Host, open_host
from trinity.runtime.remote import Remote
from trinity.stages.pipeline.exports import export_in
from trinity.stages.pipeline.run import Pending, open_run, run_pending
from trinity.stages.pipeline.stages import before
from trinity.stages.pipeline.versions import comparison_of, read_versions

TEAM_STAGES = ("profile", *runs.TEAMS)
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopper:
    """Stops a launch once its calls in flight are recorded, since they are already paid for.

    A second signal drops those calls, unless `always_drain` is set: Prefect may send two signals for one stop.
    """

    def __init__(self, *, always_drain: bool = False) -> None:
        self._always_drain, self._signalled = always_drain, False
        self._asked = asyncio.Event()
        #: Set once no call is in flight, and none can start.
        self.drained = threading.Event()

    def stop(self) -> None:
        self._asked.set()

    @contextlib.contextmanager
    def guarding(self, host: Host) -> Iterator[None]:
        """Let SIGINT, SIGTERM and `stop` end this block, which then raises Interrupted."""
        loop, main = asyncio.get_running_loop(), asyncio.current_task()
        assert main is not None

        async def stop_when_asked() -> None:
            await self._asked.wait()
            if host.budget is not None:
                host.budget.stop(Interrupted())
                again = "" if self._always_drain else f" Press Ctrl-C{' again' * self._signalled} to drop them."
                host.progress.say(f"Stopping once the calls in flight are recorded.{again}")
                await host.budget.drain()
            self.drained.set()
            main.cancel()

        def on_signal() -> None:
            if self._asked.is_set() and not self._always_drain:
                main.cancel()
            self._signalled = True
            self.stop()

        stopping = loop.create_task(stop_when_asked())
        for number in _SIGNALS:
            loop.add_signal_handler(number, on_signal)
        try:
            yield
        except asyncio.CancelledError:
            raise Interrupted from None
        finally:
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
            stopping.cancel()
            self.drained.set()


@dataclass(frozen=True)
class Launch:
    project: Project
    #: The project's folder.
    folder: Path
    stages: Sequence[str]
    out: Path
    #: The run that the earlier stages are taken from, if that is not `out`.
    source: Path | None
    finish: bool
    #: It fails if its test finds a version worse.
    is_gate: bool = False

    def __post_init__(self) -> None:
        if self.project.dask is not None:
            require_extra("[dask]", "dask")

    @classmethod
    def comparing(cls, texts: Sequence[str], out: Path, margin: float | None = None) -> Self:
        """Read the versions to compare. Raises BadInput."""
        project = comparison_of(versions := read_versions(texts, margin))
        return cls(project, Path(versions[0].folder), ("discover", "compare"), out, None, False, is_gate=True)

    @classmethod
    def of(
        cls,
        path: Path,
        command: str,
        out: Path,
        *sources: Path | None,
        finish: bool = False,
        plan: Path | None = None,
        export: Path | None = None,
        goal: Goal | None = None,
        margin: float | None = None,
        is_gate: bool = False,
    ) -> Self:
        """Load the project at `path`, and list the stages that `command` stands for. Raises BadInput."""
        project, folder = load_project(path, trains=export is None, training={"goal": goal, "margin": margin})
        project = project.with_given(plan=plan and load_plan(plan))
        if export:
            project = with_members(project, stored := export_in(export)).with_given(export=stored.as_json())
        source = _one_source(command, [each for each in sources if each is not None])
        stages: Sequence[str] = {"run": WHOLE_RUN, "evaluate": ("discover", "evaluate")}.get(command, [command])
        if command in ("explore", *TEAM_STAGES) and source is None:
            stages = [*before(command), command]
        if export is not None and project.discover is not None:
            problem = f"{path}: an evaluation needs listed tasks."
            raise BadInput(f"{problem} List the tasks.toml of ", Command("discover export"), " instead.")
        if command not in TEAM_STAGES and project.missing_actor:
            raise BadInput(f"{path}: {project.missing_actor}.")
        return cls(project, folder, stages, out, source, finish, is_gate)

    def require_passed(self) -> None:
        if not self.is_gate:
            return
        (run := measure([self.out]).runs[0]).require_some_score()
        if run.is_worse:
            raise Worse("The gate fails: the test found a loss.")

    @contextlib.asynccontextmanager
    async def opened(self, progress: Progress, stopper: Stopper) -> AsyncIterator[tuple[Host, Pending]]:
        """Check and lock the run's folder. Yields the host, and the stages that are not yet sealed."""
        async with open_host(self.project, self.folder, progress) as host:
            with stopper.guarding(host):
                async with open_run(host, self.stages, self.out, source=self.source, finish=self.finish) as pending:
                    yield host, pending

    def run_as_flow(self, progress: Progress) -> None:
        """Run the stages for a command, as a flow on the user's Prefect server or else on a private one."""

        async def run(server: PrefectServer | None) -> None:
            async with self.opened(progress, stopper := Stopper()) as (host, pending):
                if pending.stages:
                    progress.say("Starting Prefect")
                    from trinity.flows.pipeline import run_flow

                    await run_flow(host, pending, stopper, server)

        with prefect_server() as server:
            asyncio.run(run(server))


async def run_here_or_on_dask(host: Host, pending: Pending) -> None:
    if host.project.dask is None:
        return await run_pending(host, pending)
    from trinity.flows.dask import dask_cluster

    async with dask_cluster(host.project.dask.scheduler, host.progress) as cluster:
        host.remote = Remote(cluster, host.project, host.environments.folder)
        return await run_pending(host, pending)


def _one_source(command: str, sources: list[Path]) -> Path | None:
    """Return the run to take earlier stages from. If several are named, the stages they share must be the same."""
    for source in sources:
        runs.require_run(source)
    for other in sources[1:]:
        first, second = runs.verified(sources[0]), runs.verified(other)
        if any(first[name].head != second[name].head for name in before(command) if name in first and name in second):
            raise BadInput(f"{sources[0]} was not made from {other}. Name one run.")
    return sources[0] if sources else None
