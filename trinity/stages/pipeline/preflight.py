"""The checks that can refuse a run before it spends anything."""

import math
from collections.abc import Container, Sequence
from pathlib import Path

from trinity.config.prices import price_of
from trinity.config.project import Project
from trinity.core.errors import BadInput, require_extra
from trinity.core.notices import Command, OptionName
from trinity.ledger import run as runs
from trinity.ledger.verify import Inspection
from trinity.models.bounds import Bound, bound_of
from trinity.models.pool import ThinkingAllowance
from trinity.models.providers import require_usable
from trinity.models.structured import author_request
from trinity.runtime.host import Host
from trinity.stages.discover.backends import documents_in
from trinity.stages.pipeline.stages import STAGES, before


def unpriced(project: Project) -> list[str]:
    return [name for name, config in project.models_in_use().items() if price_of(config) is None]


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


def require_one_purpose(names: Sequence[str], out: Path) -> None:
    """A run has one test, so it either trains or evaluates an export."""
    if {"evaluate"} < {*names, *runs.stages_in(out)} - {"discover"}:
        raise BadInput(
            f"{out} cannot hold both a training run and an evaluation. Choose another ", OptionName("out"), "."
        )


def require_something_to_train(name: str, project: Project, run: Path) -> None:
    if name != "evaluate" and not project.cohort("train"):
        raise BadInput(
            "No training task that the search found has a driver. ",
            Command("discover status", run),
            " lists them, and ",
            Command("discover scaffold", run, "TASK"),
            " starts one.",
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
        for name, config in host.project.models_in_use().items():
            if name not in host.providers.opened:
                require_usable(config, host.environments.folder)
        if warning := cap_warning(host.project):
            host.progress.warn(warning)
    if "coordinator" in names or any(team.leader.kind == "coordinator" for team in host.project.given.teams.values()):
        require_extra("A coordinator", "local")
    if "conductor" in names and host.project.conductor.grpo:
        require_extra("[conductor.grpo]", "grpo")
    if "train" in names and host.project.training.proposer:
        host.own_proposer()
    if {"train", *runs.TESTS} & set(names) or host.project.given.member_exports:
        async with host.sandbox.cell():
            pass
