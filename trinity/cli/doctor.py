"""`trinity doctor` and `trinity check`, which find problems before anything is spent."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from trinity.cli.forecast import print_cases_needed, print_cost, print_power, print_trial, print_unestimated_work
from trinity.config.loading import load_project, model_from_variables
from trinity.config.model import ModelConfig
from trinity.config.prices import is_paid, price_of
from trinity.config.project import Project
from trinity.config.tables import Limits
from trinity.config.variables import url_of
from trinity.core.errors import BadInput, TechnicalFailure, TrinityError, require_extra
from trinity.core.progress import ProgressDisplay
from trinity.core.text import printable
from trinity.models.providers import require_usable
from trinity.models.transport import require_reachable
from trinity.runtime.host import Host, open_host
from trinity.sandbox.cells import LocalSandbox
from trinity.stages.discover.backends import documents_in
from trinity.stages.discover.matching import offers_of
from trinity.stages.pipeline.check import Report, examine
from trinity.stages.pipeline.estimate import opening_tokens
from trinity.stages.pipeline.preflight import cap_warning, require_cap_fits_an_author
from trinity.stages.pipeline.settings import fingerprints
from trinity.stages.pipeline.trial import try_live
from trinity.stages.team.profile import roster_of


class Checklist:
    """Prints "ok" or "FAIL" for each check, and counts the failures."""

    def __init__(self) -> None:
        self.failures = 0

    @contextlib.contextmanager
    def check(self, subject: str) -> Iterator[list[str]]:
        """The block fails the check by raising TrinityError. Details added to the yielded list follow "ok"."""
        details: list[str] = []
        try:
            yield details
        except TrinityError as error:
            self.failures += 1
            print(printable(f"FAIL  {subject}: {error}"))
        else:
            print(printable(f"ok    {subject}" + "".join(f" ({each})" for each in details)))

    async def check_tasks(self, project: Project, folder: Path) -> list[Report]:
        reports = await examine(project, folder, lambda text: print(text, file=sys.stderr, flush=True))
        for report in reports:
            print(*map(printable, report.lines()), sep="\n")
            self.failures += report.problem is not None
        return reports


def check_drivers(path: Path) -> None:
    checklist = Checklist()
    reports = asyncio.run(checklist.check_tasks(*load_project(path, trains=False)))
    if not reports:
        print("The project lists no task. `trinity discover` checks each one that it finds.")
    if checklist.failures:
        raise TrinityError(f"{checklist.failures} of {len(reports)} tasks fail the check.")


def run_doctor(path: Path | None, gain: float | None = None, *, live: bool = False) -> None:
    """Check the sandbox, the models and the project, and estimate a run."""
    if gain is not None and not 0.5 <= gain <= 50:
        raise BadInput("--gain is in points of success, from 0.5 to 50. For five points, give 5.")
    project, folder = load_project(path) if path else (None, Path())
    if live and not (project and project.cohort("train") and not project.missing_actor):
        raise BadInput("--live needs a PROJECT with an actor and a training task under [[tasks]].")
    checklist = Checklist()
    with checklist.check("sandbox") as details:
        details.append(try_sandbox())
    for name, config in (project.models_in_use() if project else {"default": model_from_variables()}).items():
        with checklist.check(f"models.{name} ({_describe_model(config)})"):
            require_usable(config, folder)
            if config.base_url or config.provider in ("vllm", "ollama"):
                require_reachable(str(url_of(config)))
    if project:
        asyncio.run(_check_project(checklist, project, folder, live=live))
    if gain or (project and not checklist.failures):
        print_cases_needed(gain)
    if checklist.failures:
        raise TrinityError(f"Checks that failed: {checklist.failures}.")


async def _check_project(checklist: Checklist, project: Project, folder: Path, *, live: bool) -> None:
    openings = None
    with checklist.check("drivers and export load" if project.training.start_from else "drivers load"):
        async with open_host(project, folder) as host:
            await _check_optional_tables(checklist, host, folder)
            await fingerprints(host)
            try:
                openings = await opening_tokens(host)
            except TechnicalFailure as failure:
                raise TrinityError(f"{failure}. `trinity check` says more.") from None
    reports = await checklist.check_tasks(project, folder) if openings else []
    with checklist.check(f"limits ({_describe_caps(project)})"):
        if warning := cap_warning(project):
            print(f"Warning: {warning}")
        if not project.missing_actor:
            require_cap_fits_an_author(project)

    print_unestimated_work(project)
    if openings and not project.missing_actor and all(report.test_cases for report in reports):
        if live and not checklist.failures:
            await _check_live(checklist, project, folder)
        else:
            print_cost(project, openings)
        print_power(project, [report.test_cases for report in reports])


async def _check_optional_tables(checklist: Checklist, host: Host, folder: Path) -> None:
    project = host.project
    if discover := project.discover:
        with checklist.check(f"search ({discover.search}), and the drivers' catalogues"):
            if discover.search == "folder":
                documents_in(folder / discover.folder)
            elif discover.url:
                require_reachable(discover.url, "discover.url")
            await offers_of(host.environments, discover)
    if project.team:
        with checklist.check(f"team ({', '.join(project.members)})"):
            roster_of(project)
            if project.conductor.grpo:
                require_extra("[conductor.grpo]", "grpo")
    if project.training.proposer:
        with checklist.check("the proposer loads"):
            host.own_proposer()
    if project.dask:
        with checklist.check("the dask extra"):
            require_extra("[dask]", "dask")


async def _check_live(checklist: Checklist, project: Project, folder: Path) -> None:
    trial = None
    with checklist.check("live trial"):
        with ProgressDisplay() as progress:
            trial = await try_live(project, folder, progress)
        if 2 * sum(count for _, count in trial.faults) >= max(trial.episodes, 1):
            raise TrinityError("half or more of its episodes did not end properly.")
    if trial:
        print_trial(project, trial)


def _describe_caps(project: Project) -> str:
    caps = project.limits.model_dump(include={"max_usd", "max_calls"}, exclude_none=True)
    if any(map(is_paid, project.models_in_use().values())):
        caps.setdefault("max_usd", f"{project.limits.usd_cap} by default")
    return ", ".join(f"{name} = {value}" for name, value in caps.items()) or "no cap is set"


def _describe_model(config: ModelConfig) -> str:
    price = price_of(config)
    rates = "price unknown" if price is None else f"${price.input:g} in and ${price.output:g} out per million tokens"
    return f"{config.provider}, {config.model}, {rates}"


def try_sandbox() -> str:
    """Start a sandbox, and return its kind. Raises TrinityError."""

    async def enter() -> str:
        sandbox = LocalSandbox(Limits().module_seconds)
        async with sandbox.cell():
            pass
        await sandbox.close()
        return str(sandbox.kind)

    return asyncio.run(enter())
