"""The route stage: freeze the plan, then every choice and skill, and only then play the sealed test."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from trinity.config.plan import Plan, skill_file
from trinity.core.concurrency import together
from trinity.core.notices import Command, Detail
from trinity.harness.export import Export, baseline_of
from trinity.harness.module import SKILL, Harness
from trinity.harness.router import Routing
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Episode, Pool
from trinity.ledger.records.results import (
    ROUTED,
    Pair,
    Repeats,
    Results,
    SealedTestUse,
    TaskResult,
    setup_of,
    training_of,
)
from trinity.ledger.records.training import Training
from trinity.runtime.context import Context
from trinity.runtime.evaluate import case_scores, require_some_scored, run_batch, trials_by_case
from trinity.stages.discover.register import register_after
from trinity.stages.route.arms import Arms
from trinity.stages.route.choices import Prediction, predict
from trinity.stages.route.independence import independent_cases
from trinity.stages.route.parts import RoutingParts
from trinity.stages.route.plans import TaskPlan, plans_of, task_plans_of
from trinity.stages.route.skills import Skills
from trinity.stages.route.test_uses import record_test_use


@dataclass(frozen=True)
class FrozenTask:
    """All that is fixed about a task before its test."""

    task_plan: TaskPlan
    prediction: Prediction
    skill: str
    #: Every candidate with its skill, if an arm needs them.
    candidates: list[Harness]
    #: What the user runs today.
    baseline: Harness


async def route(parts: RoutingParts, context: Context, handoff: Handoff, training: Training) -> Results:
    given, prepare = context.project.given.plan, parts.prepares_skills(context.project)
    plans, task_plans = await _freeze(
        context, training.routing, handoff, training.seen(), prepare * parts.skills.gate_cases
    )
    supplied = _skills_of_today(context, task_plans) | (given.skills if given else {})
    skills = parts.skills(context, task_plans, supplied, prepare=prepare)
    tasks = await together(_choose(parts, context, each, training.routing, skills) for each in task_plans)
    return await _test(context, training.routing, plans, tasks, training.own_agent)


async def evaluate_export(parts: RoutingParts, context: Context, handoff: Handoff) -> Results:
    """Test an export as it is deployed: with its frozen choices and skills, and no training."""
    export = Export.model_validate(context.project.given.export)
    plans, task_plans = await _freeze(context, export.routing, handoff, {}, 0)
    supplied = {skill_file(name, task.harness): task.skill for name, task in export.tasks.items() if task.harness}
    skills = Skills(context, task_plans, supplied, prepare=False)
    tasks = await together(_choose(parts, context, each, export.routing, skills, export) for each in task_plans)
    return await _test(context, export.routing, plans, tasks, None)


def _skills_of_today(context: Context, task_plans: Sequence[TaskPlan]) -> dict[str, str]:
    """A harness that training left as it is served today keeps its skill, so that it is the same agent."""
    served = {each.task.benchmark: baseline_of(context.project, each.task.benchmark) for each in task_plans}
    return {
        skill_file(task, harness.without_skill().id): skill.prompt
        for task, harness in served.items()
        if (skill := harness.find(SKILL))
    }


async def _freeze(
    context: Context, routing: Routing, handoff: Handoff, trained_on: Mapping[str, Pool], gate_cases: int
) -> tuple[tuple[Plan, ...], list[TaskPlan]]:
    plans, register = plans_of(context.project, routing), await register_after(handoff, context)
    register.enter(trained_on)
    known = dict(register.pools)
    task_plans = await task_plans_of(context, plans, routing, handoff, register, gate_cases)
    for plan in plans:
        await context.journal.record("plan", context.address.at(split=plan.split), plan.as_json())
    if seen := {key: pool for key, pool in register.pools.items() if pool not in ("test", known.get(key))}:
        await context.journal.record("seen", context.address, {"cases": {**seen}})
    context.progress.begin("route", len(task_plans))
    return plans, task_plans


async def _record_use(
    context: Context, routing: Routing, plans: Sequence[Plan], tasks: Sequence[FrozenTask], own_agent: str | None
) -> int:
    """Record this use of the test cases, and return which look it is. It is the last step before they are played."""
    context.watchdog.require_answers()
    played = {frozen.task_plan.task.id: _main_arms(frozen)[-1].id for frozen in tasks}
    cases = tuple(sorted({case.id for frozen in tasks for case in frozen.task_plan.test}))
    setup = setup_of(context.project, plans, played, own_agent)
    return await record_test_use(context, SealedTestUse(training=training_of(routing), setup=setup, cases=cases))


async def _choose(
    parts: RoutingParts,
    context: Context,
    task_plan: TaskPlan,
    routing: Routing,
    skills: Skills,
    export: Export | None = None,
) -> FrozenTask:
    exported = export and export.routed(task_plan.task.id)
    prediction = await predict(parts, context, task_plan, routing, exported[0] if exported else None)
    others = task_plan.candidates if {"random", "oracle"} & {*context.project.evaluation.arms} else ()
    harnesses = [each.harness for each in (prediction.candidate, *others)]
    skill, *texts = await together(skills.of(task_plan, harness) for harness in harnesses)
    candidates = [*map(Harness.with_skill, harnesses[1:], texts)]
    return FrozenTask(task_plan, prediction, skill, candidates, baseline_of(context.project, task_plan.task.benchmark))


async def _test(
    context: Context, routing: Routing, plans: tuple[Plan, ...], tasks: list[FrozenTask], own_agent: str | None
) -> Results:
    looks = await _record_use(context, routing, plans, tasks, own_agent)
    episodes = sum(len(frozen.task_plan.test_specs()) * len(_main_arms(frozen)) for frozen in tasks)
    context.progress.begin("test", episodes)
    played = await together(_play(context, frozen) for frozen in tasks)
    require_some_scored("test case", [[each for arms in played for each in arms[side]] for side in (0, 1)])
    if context.finish:
        await context.journal.record("finish", context.address, {})
    finishing = context.finish or (context.journal.replaying and context.journal.find("finish", context.address))
    for frozen, arms in zip(tasks, played, strict=True) if not finishing else ():
        finish = Command("evaluate" if context.address == "evaluate" else "run", finish=True)
        remedy = Detail("project", " ", finish, " seals the test as it is, and reads this task at its worst.")
        require_some_scored(f"test case of {frozen.task_plan.task.id}", arms, remedy)
    context.watchdog.require_answers()
    if context.project.evaluation.arms:
        context.progress.begin("arms", len(tasks))
    results = await together(_result(context, frozen, *both) for frozen, both in zip(tasks, played, strict=True))
    return Results(tasks=tuple(results), plans=plans, looks=looks)


def _main_arms(frozen: FrozenTask) -> list[Harness]:
    """Return the baseline and the routed harness, or just one if they are the same: two would only measure noise."""
    routed = frozen.prediction.candidate.harness.with_skill(frozen.skill)
    return [routed] if routed.id == frozen.baseline.id else [frozen.baseline, routed]


async def _play(context: Context, frozen: FrozenTask) -> tuple[list[Episode], list[Episode]]:
    arms = _main_arms(frozen)
    table = await run_batch(context, f"test {frozen.task_plan.task.id}", arms, frozen.task_plan.test_specs())
    return table[arms[0]], table[arms[-1]]


async def _result(context: Context, frozen: FrozenTask, bare: list[Episode], routed: list[Episode]) -> TaskResult:
    task, chosen = frozen.task_plan.task, frozen.prediction.candidate
    arms = Arms(
        context, frozen.task_plan, chosen.harness, frozen.skill, frozen.candidates, frozen.baseline, bare, routed
    )
    if context.project.evaluation.arms:
        results = await context.tracker.task(f"arms {task.id}", arms.play)
        context.progress.advance()
    else:
        results = await arms.play()
    base, trained = case_scores(bare), case_scores(routed)
    trained = dict.fromkeys(trained, False) if frozen.prediction.forfeit else trained
    groups, practised = await independent_cases(context, frozen.task_plan, [*bare, *routed])
    base, trained = _without(base, practised), _without(trained, practised)
    results = [
        arm.model_copy(update={"won": trained if arm.name == ROUTED else _without(arm.won, practised)})
        for arm in results
    ]
    pairs = {case: Pair(case=case, base=base[case], trained=trained[case]) for case in base if case in trained}
    spoke = Counter(module for episode in routed if episode.case.id in pairs for module in episode.speakers)
    return TaskResult(
        task=task.id,
        benchmark=task.benchmark,
        cohort=task.cohort,
        harness=chosen.name,
        harness_id=chosen.harness.id,
        prediction=frozen.prediction.hash,
        skill=frozen.skill,
        played=routed[0].harness,
        spoke=dict(sorted(spoke.items())),
        pairs=tuple(pairs.values()),
        left_out=len(frozen.task_plan.test) - len(practised) - len(pairs),
        arms=tuple(results),
        score_range=task.graded_range,
        repeats=_repeats(frozen, pairs, bare, routed) if task.trials > 1 and pairs else None,
        baseline=frozen.baseline.id,
        groups=groups,
    )


def _without(scores: Mapping[str, float], cases: Collection[str]) -> dict[str, float]:
    return {case: score for case, score in scores.items() if case not in cases}


def _repeats(frozen: FrozenTask, cases: Collection[str], *arms: list[Episode]) -> Repeats:
    base, trained = (
        fmean(all(each.won for each in trials[case]) for case in cases) for trials in map(trials_by_case, arms)
    )
    return Repeats(trials=frozen.task_plan.task.trials, base=base, trained=0 if frozen.prediction.forfeit else trained)
