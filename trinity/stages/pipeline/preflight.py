"""Checks before anything is spent: those that refuse a run, and those of `trinity check` and `doctor`."""

import asyncio
import contextlib
import math
import tempfile
from collections.abc import AsyncIterator, Callable, Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trinity.adapters.check import DriverAdvice, check_tasks, show_case
from trinity.adapters.proof import prove
from trinity.config.prices import is_paid, price_of
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.errors import BadInput, TechnicalFailure, TrinityError, blaming_task, require_extra
from trinity.core.model import Role
from trinity.core.notices import Command, OptionName
from trinity.ledger import run as runs
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.records.discovery import Pools, SearchTerms
from trinity.ledger.spending import SpendHistory
from trinity.ledger.verify import Inspection
from trinity.ledger.writer import Writer
from trinity.models.bounds import Bound, bound_of
from trinity.models.pool import ThinkingAllowance
from trinity.models.providers import require_usable
from trinity.models.structured import author_request
from trinity.runtime.calls import PROBE
from trinity.runtime.context import Context
from trinity.runtime.host import Host, open_host
from trinity.stages.discover.backends import documents_in
from trinity.stages.discover.logs import nameless_warning, screen_logs
from trinity.stages.discover.register import Register, open_register
from trinity.stages.discover.sources import open_sources
from trinity.stages.discover.splits import split_task
from trinity.stages.pipeline.estimate import unpriced
from trinity.stages.pipeline.protocols import protocol_of
from trinity.stages.pipeline.stages import STAGES, before
from trinity.stages.traffic.rounds import take_traffic


def cap_warning(project: Project) -> str | None:
    """Warn that max_usd cannot cap a model with no price. Raises BadInput if max_calls is not set either."""
    names = unpriced(project)
    if project.limits.chosen_usd_cap is None or not names:
        return None
    problem = f"limits.max_usd cannot cap models.{names[0]}, whose price is unknown."
    fix = f"Give it usd_per_mtok = {{ input = ..., output = ... }} under [models.{names[0]}] (0 for a free server)"
    if any(task.has_own_agent for task in project.tasks):
        fix += ', or in Python give the model as a dict with "usd_per_mtok": {"input": ..., "output": ...}'
    if project.limits.max_calls is None:
        raise BadInput(f"{problem} {fix}, or set limits.max_calls.")
    return f"{problem} Only limits.max_calls holds it. {fix}."


def author_reservations(project: Project) -> dict[str, Bound]:
    """What one call of the author or the reviewer has to reserve, by the names of their models."""
    request = author_request("x" * project.authoring.evidence_chars, project.authoring.max_tokens)
    models = project.models_behind("author") | project.models_behind("reviewer")
    return {name: bound_of(ThinkingAllowance(each).added_to(request), each, {}) for name, each in models.items()}


def require_cap_fits_an_author(project: Project) -> None:
    """Raise BadInput if the cap is below what one call of the author or the reviewer has to reserve."""
    if (cap := project.limits.usd_cap) is None:
        return
    for name, bound in author_reservations(project).items():
        if bound.usd == math.inf:
            raise BadInput(
                f'the cost of a call of models.{name} has no bound: {bound.why}, or set max_usd = "unlimited".'
            )
        if bound.usd > cap:
            raise BadInput(
                f"one call of models.{name} as author has to reserve ${bound.usd:.2f}, so the run would stop at its "
                "first. Raise limits.max_usd, or lower authoring.max_tokens."
            )


def require_priced_pool(project: Project) -> None:
    """Raise BadInput unless there is a model that might be cheaper, and every price is known."""
    if not project.pool:
        raise BadInput(
            'goal = "cost" needs cheaper models to try. Give each a table under [models] and no role, or list them in '
            "the argument models of trinity.optimize."
        )
    for name, config in ({project.model_name("actor"): project.model_for("actor")} | project.pool).items():
        if price_of(config) is None:
            raise BadInput(f'goal = "cost" needs the price of models.{name}. Set its usd_per_mtok (0 if it is free).')
    if not is_paid(project.model_for("actor")):
        raise BadInput('goal = "cost" has nothing to save, since the actor is free. Give it a price, as usd_per_mtok.')


def require_one_purpose(names: Sequence[str], out: Path) -> None:
    """A run has one test, so it either trains, evaluates an export, or compares versions."""
    purposes = {"evaluate": "an evaluation", "compare": "a comparison"}
    held = sorted({purposes.get(name, "a training run") for name in {*names, *runs.stages_in(out)} - {"discover"}})
    if len(held) > 1:
        raise BadInput(f"{out} cannot hold both {held[0]} and {held[1]}. Choose another ", OptionName("out"), ".")


def require_something_to_train(name: str, project: Project, run: Path) -> None:
    if name not in runs.COMPARISONS and not project.cohort("train"):
        raise BadInput(
            "No training task that the search found can be run. ",
            Command("discover status", run),
            " says what each one lacks.",
        )


def sealed_inputs(name: str, run: Path) -> dict[str, Inspection]:
    """The verified stages that `name` rests on."""
    found = runs.verified(run) if STAGES[name].needs else {}
    for need in before(name):
        if need not in found or not found[need].sealed:
            raise BadInput(
                f"{name} needs a sealed {need} stage in {run}. Use ",
                Command(need),
                ", or ",
                Command("run"),
                " for all.",
            )
    return {need: found[need] for need in before(name)}


async def require_ready(host: Host, names: Sequence[str], begun: Container[str]) -> None:
    search = host.project.discover if "discover" in names else None
    if search and search.search == "folder" and "discover" not in begun:
        documents_in(host.environments.folder / search.folder)
    if search or set(names) - {"discover"}:
        for own in host.versions.values() or [host]:
            for name, config in own.project.models_in_use().items():
                if name not in own.providers.opened:
                    require_usable(config, own.environments.folder)
        if warning := cap_warning(host.project):
            host.progress.warn(warning)
    leaders = [team.leader for team in host.project.given.teams.values()]
    readers = [each.reader for each in leaders if each.kind == "coordinator"]
    if any(readers) or ("coordinator" in names and host.project.coordinator.reader):
        require_extra("coordinator.reader", "local")
    if "conductor" in names and host.project.conductor.grpo:
        require_extra("[conductor.grpo]", "grpo")
    if "train" in names and host.project.training.proposer:
        host.own_proposer()
    has_exports = any(own.project.given.export for own in host.versions.values()) or host.project.given.member_exports
    if {"train", *runs.TESTS} & set(names) or has_exports:
        async with host.sandbox.cell():
            pass


PROGRESS_SECONDS = 5.0


@dataclass
class Report:
    task: str
    #: What would stop a run.
    problem: str | None
    warnings: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    test_cases: int = 0
    #: One case, as the actor will see it, and what was proved of the scorer.
    shown: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        first = f"FAIL  {self.task}: {self.problem}" if self.problem else f"ok    {self.task}: {'; '.join(self.facts)}"
        return [
            first,
            *(f"      {line}" for line in self.shown),
            *(f"warn  {self.task}: {text}" for text in self.warnings),
        ]


async def examine(project: Project, folder: Path, say: Callable[[str], None] = lambda text: None) -> list[Report]:
    """`say` hears how far it is, every few seconds."""
    async with open_host(project, folder) as host, contextlib.AsyncExitStack() as stack:
        take_traffic(host)
        register = open_register(host.project, folder)
        stack.callback(asyncio.create_task(_tell_progress(register, say)).cancel)
        problems = await check_tasks(host.environments, project.tasks)
        reports, pools = [Report(task.id, problems[task.id]) for task in project.tasks], dict[str, Pools]()
        # Logs are screened against every task's pools, so those come first.
        for check in (_check_pools, _check_logs):
            for task, report in zip(project.tasks, reports, strict=True):
                if report.problem is None:
                    try:
                        await check(host, task, register, pools, report)
                    except BadInput as error:
                        report.problem = str(error).removeprefix(f"tasks[{task.id}]: ")
        return reports


async def _tell_progress(register: Register, say: Callable[[str], None]) -> None:
    while True:
        await asyncio.sleep(PROGRESS_SECONDS)
        say(f"Checking: {len(register.pools):,} cases read so far" if register.pools else "Checking the drivers")


async def _check_pools(host: Host, task: Task, register: Register, pools: dict[str, Pools], report: Report) -> None:
    environment = host.environments.of(task)
    report.warnings += await (advice := DriverAdvice(environment)).gather()
    quotas = protocol_of(host.project).quotas(host.project)
    pools[task.id], warnings = await split_task(host.project, environment, register, quotas)
    report.warnings += [f"it {text.removeprefix(f'{task.id} ')}" for text in warnings.values()]
    report.test_cases = len(pools[task.id].test)
    report.facts += [f"cases: {pools[task.id].sizes}", f"{advice.step_seconds * 1000:.3g} ms a step"]
    report.facts += ["its code is model-written, and runs in the sandbox"] * task.is_model_written
    if task.driver in ("dataset", "agent", "written") and (cases := pools[task.id].practice or pools[task.id].test):
        with blaming_task(task.id):
            report.shown = [] if task.has_own_agent else await show_case(environment, cases[0].instance)
            proof = await prove(environment, [case.instance for case in cases], strict=task.is_model_written)
        report.shown += [proof.summary]
        report.warnings += proof.warnings


async def _check_logs(host: Host, task: Task, register: Register, pools: dict[str, Pools], report: Report) -> None:
    if task.logs:
        usable, withheld, nameless = await screen_logs(host.project, host.environments, task, pools, register)
        report.facts.append(f"{len(usable)} logs are usable, and {withheld} are of sealed cases")
        report.warnings += [nameless_warning(task, nameless)] if nameless else []


async def test_connection(host: Host) -> AsyncIterator[str]:
    """Make one real request of each kind that a search makes, and say how each went. Raises at the first that fails."""
    project, config = host.project, host.project.discover
    assert config is not None
    with tempfile.TemporaryDirectory(prefix="trinity-connect-") as scratch:
        async with contextlib.aclosing(Writer.open(Path(scratch))) as ledger:
            budget = Budget(project.limits, SpendHistory(), host.progress, priced=not unpriced(project))
            context = Context("discover", host, Journal((), Artifacts((), ledger), ledger), budget)
            roles: tuple[Role, ...] = ("reviewer", "author")
            for name, role in {project.model_name(role): role for role in roles}.items():
                try:
                    await context.models.complete(PROBE.at(context.address.at(role=role), role))
                except TechnicalFailure as failure:
                    raise TrinityError(f"models.{name}: {failure}") from None
                yield f"models.{name} answers"
            async with open_sources(context, config, SearchTerms.of(config, {"searches": 10})) as sources:
                await sources.gather(context.address, [config.topic])
                if not sources.captures:
                    raise TrinityError(f"The {config.search} search for the topic led to no document that can be read.")
                yield f"the {config.search} search led to {len(sources.captures)} documents that can be read"
