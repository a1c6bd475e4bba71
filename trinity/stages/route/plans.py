"""From a plan, generated or the user's, to the cases that will be played."""

from collections.abc import Sequence
from dataclasses import dataclass

from trinity.adapters.worlds import Case
from trinity.config.plan import PREPARATION_WORLDS, Plan, PlannedTask, skill_file
from trinity.config.project import Project
from trinity.config.task import Cohort, PoolSizes, Task
from trinity.core.data import JsonObject
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.harness.agent import ASKS_PER_STEP, TOOL_CALLS_PER_STEP
from trinity.harness.module import Harness
from trinity.harness.router import NONE, Candidate, Routing
from trinity.runtime.context import Context
from trinity.runtime.episode import Pool
from trinity.runtime.player import Match
from trinity.stages.discover.pools import deal
from trinity.stages.discover.stage import Handoff


class Variant(Task):
    """A planned task: one of the project's, perhaps in another world, under another name or budget."""

    origin: str

    @property
    def benchmark(self) -> str:
        return self.origin


@dataclass(frozen=True)
class Trial:
    """A planned task, ready to be played."""

    task: Variant
    call_budget: int
    candidates: tuple[Candidate, ...]
    #: Each with its world. The router and the writer of skills may see these.
    preparation: tuple[tuple[JsonObject, Case], ...]
    test: tuple[Case, ...]

    def match(self, case: Case, harness: Harness, step_tokens: float = 0) -> Match:
        return Match(self.task, "test", case, harness, call_budget=self.call_budget, step_tokens=step_tokens)

    def rehearsals(self, harness: Harness) -> list[Match]:
        return [
            Match(self.task, "practice", case, harness, world, call_budget=self.call_budget)
            for world, case in self.preparation
        ]


def plans_of(project: Project, routing: Routing) -> tuple[Plan, ...]:
    """The user's plan, or else one for each cohort. Raises BadInput for one that does not fit the training."""
    if (given := project.given.plan) is None:
        splits: tuple[Cohort, ...] = ("train", "unseen")
        return tuple(_generate(project, routing, split) for split in splits if project.cohort(split))
    known = [task.id for task in project.cohort(given.plan.split)]
    for task in given.plan.tasks:
        if task.benchmark_id not in known:
            raise BadInput(
                f"The plan's tasks[{task.task_id}].benchmarkId: the project has no {given.plan.split} task "
                f"{task.benchmark_id!r}. Use one of: {', '.join(known)}."
            )
    harnesses = [candidate.harness.id for candidate in _candidates(given.plan, routing)]
    names = {skill_file(task.id, each.harness.id) for task in project.tasks for each in [*routing.candidates, NONE]}
    if stray := sorted(given.skills.keys() - names):
        raise BadInput(
            f"The plan's skillDirectory holds {stray[0]}, which names no task and harness. Name it "
            f"BENCHMARK.HARNESS.md, such as {skill_file(given.plan.tasks[0].benchmark_id, harnesses[-1])}."
        )
    return (given.plan,)


def _generate(project: Project, routing: Routing, split: Cohort) -> Plan:
    tasks = tuple(
        PlannedTask(
            task_id=task.id,
            benchmark_id=task.id,
            world=task.options,
            public_task=task.description[:10_000],
            budget=task.action_budget,
            # All that the agent could ask for, so it never binds.
            model_call_budget=task.action_budget * (ASKS_PER_STEP + TOOL_CALLS_PER_STEP),
        )
        for task in project.cohort(split)
    )
    candidates = tuple(candidate.harness.id for candidate in routing.candidates)
    return Plan(protocol_id=project.training.protocol, split=split, candidates=candidates, tasks=tasks)


def _candidates(plan: Plan, routing: Routing) -> tuple[Candidate, ...]:
    known = {name: each for each in [NONE, *routing.candidates] for name in (each.name, each.harness.id)}
    if unknown := [name for name in plan.candidates if name not in known]:
        listed = ", ".join(f"{each.harness.id} ({each.name})" for each in routing.candidates)
        raise BadInput(
            f"The plan's candidates: this training run has no harness {unknown[0]!r}. Name the run that the plan was "
            f"made for, or use: {listed}."
        )
    return tuple({known[name].harness.id: known[name] for name in plan.candidates}.values())


async def trials_of(
    context: Context, plans: Sequence[Plan], routing: Routing, handoff: Handoff, owners: dict[str, Pool]
) -> list[Trial]:
    """`owners` gives the pool of every case that is spoken for."""
    trials = []
    for plan in plans:
        for planned in plan.tasks:
            try:
                trials.append(await _trial(context, planned, _candidates(plan, routing), handoff, owners))
            except TechnicalFailure as failure:
                raise BadInput(f"tasks[{planned.task_id}]: {failure}.") from None
    return trials


async def _trial(
    context: Context, planned: PlannedTask, candidates: tuple[Candidate, ...], handoff: Handoff, owners: dict[str, Pool]
) -> Trial:
    project, origin = context.project, context.project.task(planned.benchmark_id)
    own = {"id": planned.task_id, "options": planned.world, "description": planned.public_task, "origin": origin.id}
    task = Variant.model_validate(origin.model_dump() | own | {"action_budget": min(planned.budget, 100_000)})
    environment, wanted = context.environments.of(task), project.evaluation.instances
    wanted = origin.split.test if isinstance(origin.split, PoolSizes) else wanted
    dealt = handoff.pools[origin.id] if planned.world == origin.options else None
    practice, test = (dealt.practice, dealt.test) if dealt else ((), ())
    if len(test) < wanted:
        quotas: dict[Pool, int] = {"test": wanted, "practice": 0 if dealt else PREPARATION_WORLDS}
        more = await deal(environment, project.seed, quotas, owners)
        practice, test = practice or more.practice, tuple({case.id: case for case in test + more.test}.values())
    if not test:
        raise BadInput(f"tasks[{task.id}]: it has no instance that training has not seen.")
    preparation = [(task.options, case) for case in practice[:PREPARATION_WORLDS]]
    if planned.preparation_worlds:
        worlds = [(task.options if each.world is None else each.world, each) for each in planned.preparation_worlds]
        preparation = [(world, await environment.case(world, each.instance)) for world, each in worlds]
        if any(owners.setdefault(case.id, "practice") == "test" for _, case in preparation):
            raise BadInput(f"The plan's tasks[{task.id}].preparationWorlds: one is a test case. Choose another.")
    distinct = {case.id: (world, case) for world, case in preparation}
    return Trial(task, planned.model_call_budget, candidates, tuple(distinct.values()), test[:wanted])
