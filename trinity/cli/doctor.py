"""`trinity doctor`: find problems and estimate the cost of a run, before anything is spent."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

from trinity.cli.checks import print_reports, say_aside
from trinity.cli.forecast import print_cases_needed, print_cost, print_power, print_trial
from trinity.config.loading import load_project, model_from_variables
from trinity.config.model import ModelConfig
from trinity.config.prices import is_paid, price_of
from trinity.config.project import Project
from trinity.config.tables import Discover, Limits
from trinity.config.variables import url_of
from trinity.core.errors import BadInput, TechnicalFailure, TrinityError, require_extra
from trinity.core.progress import ProgressDisplay
from trinity.core.text import printable
from trinity.flows.launch import require_dask
from trinity.models.providers import require_usable
from trinity.models.transport import require_reachable
from trinity.runtime.host import open_host
from trinity.sandbox.cells import LocalSandbox
from trinity.stages.discover.backends import documents_in
from trinity.stages.discover.stage import offers_of
from trinity.stages.pipeline.check import examine
from trinity.stages.pipeline.estimate import opening_tokens
from trinity.stages.pipeline.preflight import cap_warning, require_room_for_an_author
from trinity.stages.pipeline.settings import fingerprints
from trinity.stages.pipeline.trial import try_live
from trinity.stages.team.pool import roster_of


class Diagnosis:
    def __init__(self) -> None:
        self.failures = 0

    @contextlib.contextmanager
    def of(self, subject: str) -> Iterator[list[str]]:
        """Run one check, and print "ok" or "FAIL". Details added to the yielded list are printed after "ok"."""
        found: list[str] = []
        try:
            yield found
        except TrinityError as error:
            self.failures += 1
            print(printable(f"FAIL  {subject}: {error}"))
        else:
            print(printable(f"ok    {subject}" + "".join(f" ({each})" for each in found)))


def diagnose(path: Path | None, gain: float | None = None, *, live: bool = False) -> None:
    if gain is not None and not 0.5 <= gain <= 50:
        raise BadInput("--gain is in points of success, from 0.5 to 50. For five points, give 5.")
    project, folder = load_project(path) if path else (None, Path())
    if live and not (project and project.cohort("train") and not project.missing_actor):
        raise BadInput("--live needs a PROJECT with an actor and a training task under [[tasks]].")
    diagnosis = Diagnosis()
    with diagnosis.of("sandbox") as found:
        found.append(try_sandbox())
    for name, config in (project.models_in_use() if project else {"default": model_from_variables()}).items():
        with diagnosis.of(f"models.{name} ({_describe(config)})"):
            require_usable(config, folder)
            if config.base_url or config.provider in ("vllm", "ollama"):
                require_reachable(str(url_of(config)))
    if project:
        _diagnose_project(diagnosis, project, folder, live=live)
    if gain or (project and not diagnosis.failures):
        print_cases_needed(gain)
    if diagnosis.failures:
        raise TrinityError(f"Checks that failed: {diagnosis.failures}.")


def _diagnose_project(diagnosis: Diagnosis, project: Project, folder: Path, *, live: bool) -> None:
    openings = None
    if project.discover:
        with diagnosis.of(f"search ({project.discover.search}), and the drivers' catalogues"):
            asyncio.run(_try_search(project, project.discover, folder))
    with diagnosis.of("drivers and export load" if project.training.start_from else "drivers load"):
        openings = asyncio.run(_open_tasks(project, folder))
    reports = asyncio.run(examine(project, folder, say_aside)) if openings else []
    diagnosis.failures += print_reports(reports)
    if project.team:
        with diagnosis.of(f"team ({', '.join(project.members)})"):
            asyncio.run(_try_team(project, folder))
    if project.training.proposer:
        with diagnosis.of("the proposer loads"):
            asyncio.run(_load_proposer(project, folder))
    if project.dask:
        with diagnosis.of("the dask extra"):
            require_dask(project)
    with diagnosis.of(f"limits ({_caps(project)})"):
        if warning := cap_warning(project):
            print(f"Warning: {warning}")
        if not project.missing_actor:
            require_room_for_an_author(project)
    if project.discover:
        most = f"{project.discover.turns} calls and {project.discover.searches} searches"
        print(f"\nThe search for tasks takes at most {most}. `trinity discover connect-test` tries it for real.")
        print("For an estimate that covers what it finds, list the tasks.toml of `trinity discover export` instead.")
    if project.team:
        episodes = project.team.instances * len(project.cohort("train")) * len(project.members)
        print(
            f"\nThe team's profile plays up to {episodes:,} episodes. What training adds is not estimated: set a cap."
        )
    if openings and not project.missing_actor and all(report.test_cases for report in reports):
        if live and not diagnosis.failures:
            _try_live(diagnosis, project, folder)
        else:
            print_cost(project, openings)
        print_power(project, [report.test_cases for report in reports])


def _try_live(diagnosis: Diagnosis, project: Project, folder: Path) -> None:
    trial = None
    with diagnosis.of("live trial"):
        with ProgressDisplay() as progress:
            trial = asyncio.run(try_live(project, folder, progress))
        if 2 * sum(count for _, count in trial.faults) >= max(trial.episodes, 1):
            raise TrinityError("half or more of its episodes did not end properly.")
    if trial:
        print_trial(project, trial)


def _caps(project: Project) -> str:
    caps = project.limits.model_dump(include={"max_usd", "max_calls"}, exclude_none=True)
    if any(map(is_paid, project.models_in_use().values())):
        caps.setdefault("max_usd", f"{project.limits.usd_cap} by default")
    return ", ".join(f"{name} = {value}" for name, value in caps.items()) or "no cap is set"


def _describe(config: ModelConfig) -> str:
    price = price_of(config)
    rates = "price unknown" if price is None else f"${price.input:g} in and ${price.output:g} out per million tokens"
    return f"{config.provider}, {config.model}, {rates}"


def try_sandbox() -> str:
    async def enter() -> str:
        sandbox = LocalSandbox(Limits().module_seconds)
        async with sandbox.cell():
            pass
        await sandbox.close()
        return str(sandbox.kind)

    return asyncio.run(enter())


async def _try_search(project: Project, config: Discover, folder: Path) -> None:
    if config.search == "folder":
        documents_in(folder / config.folder)
    elif config.url:
        require_reachable(config.url, "discover.url")
    async with open_host(project, folder) as host:
        await offers_of(host.environments, config)


async def _try_team(project: Project, folder: Path) -> None:
    async with open_host(project, folder) as host:
        roster_of(host.project)
    if project.conductor.grpo:
        require_extra("[conductor.grpo]", "grpo")


async def _load_proposer(project: Project, folder: Path) -> None:
    async with open_host(project, folder) as host:
        host.own_proposer()


async def _open_tasks(project: Project, folder: Path) -> dict[str, float]:
    async with open_host(project, folder) as host:
        await fingerprints(host)
        try:
            return await opening_tokens(host)
        except TechnicalFailure as failure:
            raise TrinityError(f"{failure}. `trinity check` says more.") from None
