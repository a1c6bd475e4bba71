"""The router's choice for one planned task, recorded with its hash before any test episode."""

import contextlib
from dataclasses import dataclass
from functools import partial

from trinity.core.data import compact, digest
from trinity.core.errors import TechnicalFailure
from trinity.harness.router import NONE, Candidate, Choice, PastRecord, PublicTask, choose, contenders
from trinity.runtime.context import Context
from trinity.runtime.journal import Address
from trinity.stages.route.plans import Trial

_OPENINGS = 3


@dataclass(frozen=True)
class Prediction:
    candidate: Candidate
    #: In the published protocol, an invalid choice loses every case.
    forfeit: bool
    hash: str


async def predict(
    context: Context, trial: Trial, records: tuple[PastRecord, ...], frozen: Candidate | None = None
) -> Prediction:
    """`frozen` is a choice that an export has already made."""
    task, address = trial.task, context.address.at(task=trial.task.id)
    if (recorded := context.journal.find("choice", address)) is None:
        choice = Choice(candidate=frozen) if frozen else await _ask(context, address, trial, records)
        harness = choice.candidate.harness.id
        recorded = {"task": task.id, "name": choice.candidate.name, "harness": harness, "fallback": choice.fallback}
        recorded["hash"] = digest([task.id, harness, choice.fallback, [case.id for case in trial.test]])
        await context.journal.record("choice", address, recorded)
    context.progress.advance()
    candidate = next(each for each in [*trial.candidates, NONE] if each.harness.id == recorded["harness"])
    return Prediction(candidate, recorded["fallback"] and context.project.published, recorded["hash"])


async def _ask(context: Context, address: Address, trial: Trial, records: tuple[PastRecord, ...]) -> Choice:
    ask = partial(context.authors.ask, address, "author", may_miss=True)
    chars = context.project.authoring.evidence_chars // 4
    offered = trial.candidates if context.project.published else contenders(trial.task.id, trial.candidates, records)
    choice = await choose(await _public(context, address, trial), offered, records, context.sandbox, ask, chars)
    if choice.fallback:
        fate = "it counts as lost, as published" if context.project.published else "it runs bare"
        await context.warn(address, f"The router gave no usable choice for {trial.task.id}, so {fate}.")
    return choice


async def _public(context: Context, address: Address, trial: Trial) -> PublicTask:
    """Recorded, since an environment that does not replay would show the router something else on a resume."""
    if recorded := context.journal.find("public-task", address):
        return PublicTask.model_validate_json(compact(recorded["task"]))
    openings = []
    for world, case in trial.preparation[:_OPENINGS]:
        with contextlib.suppress(TechnicalFailure):
            async with context.environments.of(trial.task).session(world, case.instance) as session:
                openings.append((session.observation, session.action_schema))
    public = PublicTask(id=trial.task.id, description=trial.task.description, openings=tuple(openings))
    await context.journal.record("public-task", address, {"task": public.as_json()})
    return public
