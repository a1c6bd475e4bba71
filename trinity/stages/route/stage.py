"""Every task's harness is chosen and recorded first. Then bare and trained agents play the sealed test instances."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from functools import partial

from trinity.adapters.worlds import Case
from trinity.config.project import Task
from trinity.core.concurrency import together
from trinity.core.errors import TechnicalFailure, TrinityError
from trinity.harness.module import BARE, Harness
from trinity.harness.router import NONE, Choice, PublicTask, choose
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode, Pool
from trinity.runtime.journal import Address
from trinity.runtime.player import Match
from trinity.stages.batches import play_batch, require_some_scored
from trinity.stages.discover.pools import deal
from trinity.stages.discover.stage import Handoff
from trinity.stages.route.results import Pair, Results, TaskResult
from trinity.stages.train.results import Routing, Training

_OPENINGS = 3


async def route(context: Context, handoff: Handoff, training: Training) -> Results:
    tasks = context.project.tasks
    practised: dict[str, Pool] = dict.fromkeys(training.world_cases, "world")
    owners = practised | handoff.owners()
    cases = [await _test_cases(context, task, handoff, owners) for task in tasks]
    context.progress.begin("route", len(tasks))
    chosen = await together(_choose(context, task, handoff, training.routing) for task in tasks)

    batches = [_matches(*each) for each in zip(tasks, cases, chosen, strict=True)]
    context.progress.begin("test", sum(map(len, batches)))
    played = await together(play_batch(context, f"test {batch[0].task.id}", batch) for batch in batches)
    require_some_scored([episode for episodes in played for episode in episodes])
    return Results(tasks=tuple(_result(context, *each) for each in zip(tasks, chosen, played, strict=True)))


async def _test_cases(context: Context, task: Task, handoff: Handoff, owners: dict[str, Pool]) -> Sequence[Case]:
    """The dealt test pool, and further unused cases if the project now asks for more."""
    wanted, dealt = context.project.evaluation.instances, handoff.pools[task.id].test
    if len(dealt) >= wanted:
        return dealt[:wanted]
    try:
        more = await deal(context.environments.of(task), context.project.seed, {"test": wanted}, owners)
    except TechnicalFailure as failure:
        raise TrinityError(f"tasks[{task.id}]: {failure}.") from None
    return list({case.id: case for case in dealt + more.test}.values())[:wanted]


async def _choose(context: Context, task: Task, handoff: Handoff, routing: Routing) -> Choice:
    address = context.address.at(task=task.id)
    if (recorded := context.journal.find("choice", address)) is None:
        public = await _public(context, task, handoff.pools[task.id].practice[:_OPENINGS], address)
        ask = partial(context.authors.ask, address, "author")
        chars = context.project.authoring.evidence_chars // 4
        choice = await choose(public, routing.candidates, routing.records, context.sandbox, ask, chars)
        if choice.fallback:
            fate = "it counts as lost, as published" if _published(context) else "it runs bare"
            await context.warn(address, f"The router gave no usable choice for {task.id}, so {fate}.")
        named = {"name": choice.candidate.name, "harness": choice.candidate.harness.id}
        recorded = {"task": task.id, **named, "fallback": choice.fallback}
        await context.journal.record("choice", address, recorded)
    context.progress.advance()
    candidate = next(each for each in [*routing.candidates, NONE] if each.harness.id == recorded["harness"])
    return Choice(candidate=candidate, fallback=recorded.get("fallback", False))


def _published(context: Context) -> bool:
    return context.project.training.protocol == "paper"


async def _public(context: Context, task: Task, cases: Sequence[Case], address: Address) -> PublicTask:
    """Recorded, since an environment that does not replay would show the router something else on a resume."""
    if recorded := context.journal.find("public-task", address):
        return PublicTask.model_validate(recorded["task"])
    openings = []
    for case in cases:
        with contextlib.suppress(TechnicalFailure):
            async with context.environments.of(task).session(task.options, case.instance) as session:
                openings.append((session.observation.model_copy(update={"images": ()}), session.action_schema))
    public = PublicTask(id=task.id, description=task.description, openings=tuple(openings))
    await context.journal.record("public-task", address, {"task": public.as_json()})
    return public


def _matches(task: Task, cases: Sequence[Case], choice: Choice) -> list[Match]:
    """A task routed to the bare agent has one arm: a second would only measure noise, and cost as much."""
    chosen = choice.candidate
    arms = [Harness(), chosen.harness] if chosen.harness.modules else [Harness()]
    return [Match(task, "test", case, harness) for case in cases for harness in arms]


def _result(context: Context, task: Task, choice: Choice, episodes: Sequence[Episode]) -> TaskResult:
    chosen, forfeit = choice.candidate, choice.fallback and _published(context)
    base = [episode for episode in episodes if episode.harness == BARE]
    trained = [episode for episode in episodes if episode.harness == chosen.harness.id]
    both = [(old, new) for old, new in zip(base, trained, strict=True) if old.scored and new.scored]
    return TaskResult(
        task=task.id,
        cohort=task.cohort,
        harness=chosen.name,
        spoke=dict(sorted(Counter(module for _, new in both for module in new.speakers).items())),
        pairs=tuple(Pair(case=old.case.id, base=old.won, trained=new.won and not forfeit) for old, new in both),
        left_out=len(base) - len(both),
    )
