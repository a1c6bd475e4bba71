"""The router's choice for one planned task, recorded with its hash before any test episode."""

import contextlib
from dataclasses import dataclass
from functools import partial

from trinity.core.data import compact, digest
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Address
from trinity.harness.router import NONE, Candidate, Choice, PublicTask, Routing, choose
from trinity.runtime.context import Context
from trinity.stages.route.parts import RoutingParts
from trinity.stages.route.plans import TaskPlan

_OPENINGS = 3


@dataclass(frozen=True)
class Prediction:
    candidate: Candidate
    #: In the published protocol, an invalid choice loses every case.
    forfeit: bool
    hash: str


async def predict(
    parts: RoutingParts,
    context: Context,
    task_plan: TaskPlan,
    routing: Routing,
    frozen: Candidate | None = None,
) -> Prediction:
    """Choose the task's harness and record the choice. `frozen` is one that an export has already made."""
    task, address = task_plan.task, context.address.at(task=task_plan.task.id)
    if (recorded := context.journal.find("choice", address)) is None:
        choice = Choice(candidate=frozen) if frozen else await _ask(parts, context, address, task_plan, routing)
        harness = choice.candidate.harness.id
        recorded = {"task": task.id, "name": choice.candidate.name, "harness": harness, "fallback": choice.fallback}
        recorded["hash"] = digest([task.id, harness, choice.fallback, [case.id for case in task_plan.test]])
        await context.journal.record("choice", address, recorded)
    context.progress.advance()
    candidate = next(each for each in [*task_plan.candidates, NONE] if each.harness.id == recorded["harness"])
    return Prediction(candidate, recorded["fallback"] and parts.forfeits, recorded["hash"])


async def _ask(
    parts: RoutingParts, context: Context, address: Address, task_plan: TaskPlan, routing: Routing
) -> Choice:
    ask = partial(context.authors.ask, address, "author", may_miss=True)
    public = await _public(context, address, task_plan)
    routing = routing.model_copy(update={"candidates": task_plan.candidates})
    choice = await choose(public, routing, parts.router_settings(context.project), context.sandbox, ask)
    if choice.fallback:
        consequence = "it counts as lost, as published" if parts.forfeits else "it runs bare"
        await context.warn(address, f"The router gave no usable choice for {task_plan.task.id}, so {consequence}.")
    return choice


async def _public(context: Context, address: Address, task_plan: TaskPlan) -> PublicTask:
    """Return what the router sees of a task. It is recorded, since a live environment could differ on a resume."""
    if recorded := context.journal.find("public-task", address):
        return PublicTask.model_validate_json(compact(recorded["task"]))
    openings = []
    for world, case in task_plan.preparation[:_OPENINGS]:
        with contextlib.suppress(TechnicalFailure):
            async with context.environments.of(task_plan.task).session(world, case.instance) as session:
                openings.append((session.observation, session.action_schema))
    public = PublicTask(id=task_plan.task.id, description=task_plan.task.description, openings=tuple(openings))
    await context.journal.record("public-task", address, {"task": public.as_json()})
    return public
