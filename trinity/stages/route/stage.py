"""The plan is frozen, then every choice and skill. Only then are the sealed test instances played."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from trinity.config.plan import Plan, skill_file
from trinity.core.concurrency import together
from trinity.evaluation.evaluate import require_some_scored, run_batch
from trinity.evaluation.score_table import case_scores, trials_by_case
from trinity.evaluation.test_uses import SealedTestUse, record_test_use, setup_of, training_of
from trinity.harness.export import Export
from trinity.harness.module import Harness
from trinity.harness.router import Routing
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.stages.discover.stage import Handoff
from trinity.stages.route.arms import ROUTED, Arms
from trinity.stages.route.choices import Prediction, predict
from trinity.stages.route.parts import RoutingParts
from trinity.stages.route.plans import TaskPlan, plans_of, task_plans_of
from trinity.stages.route.results import Pair, Repeats, Results, TaskResult
from trinity.stages.route.skills import Skills
from trinity.stages.train.results import Training


@dataclass(frozen=True)
class FrozenTask:
    """All that is fixed about a task before its test."""

    task_plan: TaskPlan
    prediction: Prediction
    skill: str
    #: Every candidate with its skill, if an arm needs them.
    candidates: list[Harness]


async def route(parts: RoutingParts, context: Context, handoff: Handoff, training: Training) -> Results:
    given, prepare = context.project.given.plan, parts.prepares_skills(context.project)
    plans, task_plans = await _freeze(
        context, training.routing, handoff, training.world_cases, prepare * parts.skills.gate_cases
    )
    skills = parts.skills(context, task_plans, given.skills if given else {}, prepare=prepare)
    tasks = await together(_choose(parts, context, each, training.routing, skills) for each in task_plans)
    await _record_use(context, training.routing, plans, tasks)
    return Results(tasks=await _test(context, tasks), plans=plans)


async def evaluate_export(parts: RoutingParts, context: Context, handoff: Handoff) -> Results:
    """The same test for an export, as it is deployed: with its frozen choices and skills, and no training."""
    export = Export.model_validate(context.project.given.export)
    plans, task_plans = await _freeze(context, export.routing, handoff, (), 0)
    frozen = {skill_file(name, task.harness): task.skill for name, task in export.tasks.items() if task.harness}
    skills = Skills(context, task_plans, frozen, prepare=False)
    tasks = await together(_choose(parts, context, each, export.routing, skills, export) for each in task_plans)
    await _record_use(context, export.routing, plans, tasks)
    return Results(tasks=await _test(context, tasks), plans=plans)


async def _freeze(
    context: Context, routing: Routing, handoff: Handoff, world_cases: Sequence[str], gate_cases: int
) -> tuple[tuple[Plan, ...], list[TaskPlan]]:
    plans, register = plans_of(context.project, routing), await handoff.register(context)
    register.enter(dict.fromkeys(world_cases, "world"))
    known = dict(register.pools)
    task_plans = await task_plans_of(context, plans, routing, handoff, register, gate_cases)
    for plan in plans:
        await context.journal.record("plan", context.address.at(split=plan.split), plan.as_json())
    if seen := {key: pool for key, pool in register.pools.items() if pool not in ("test", known.get(key))}:
        await context.journal.record("seen", context.address, {"cases": {**seen}})
    context.progress.begin("route", len(task_plans))
    return plans, task_plans


async def _record_use(context: Context, routing: Routing, plans: Sequence[Plan], entries: Sequence[FrozenTask]) -> None:
    """The last step before a test case is played."""
    context.watchdog.require_answers()
    played = {entry.task_plan.task.id: _main_arms(entry)[-1].id for entry in entries}
    cases = tuple(sorted({case.id for entry in entries for case in entry.task_plan.test}))
    setup = setup_of(context.project, plans, played)
    await record_test_use(context, SealedTestUse(training=training_of(routing), setup=setup, cases=cases))


async def _choose(
    parts: RoutingParts,
    context: Context,
    task_plan: TaskPlan,
    routing: Routing,
    skills: Skills,
    export: Export | None = None,
) -> FrozenTask:
    frozen = export and export.routed(task_plan.task.id)
    prediction = await predict(parts, context, task_plan, routing.records, frozen[0] if frozen else None)
    others = task_plan.candidates if {"random", "oracle"} & {*context.project.evaluation.arms} else ()
    harnesses = [each.harness for each in (prediction.candidate, *others)]
    skill, *texts = await together(skills.of(task_plan, harness) for harness in harnesses)
    return FrozenTask(task_plan, prediction, skill, [*map(Harness.with_skill, harnesses[1:], texts)])


async def _test(context: Context, entries: list[FrozenTask]) -> tuple[TaskResult, ...]:
    context.progress.begin("test", sum(len(entry.task_plan.test_specs()) * len(_main_arms(entry)) for entry in entries))
    played = await together(_play(context, entry) for entry in entries)
    require_some_scored("test case", [[each for arms in played for each in arms[side]] for side in (0, 1)])
    if context.finish:
        await context.journal.record("finish", context.address, {})
    as_it_is = context.finish or (context.journal.replaying and context.journal.find("finish", context.address))
    for entry, arms in zip(entries, played, strict=True) if not as_it_is else ():
        command = "evaluate" if context.address == "evaluate" else "run"
        remedy = f"`trinity {command} --finish` seals the test as it is, and reads this task at its worst."
        require_some_scored(f"test case of {entry.task_plan.task.id}", arms, remedy)
    context.watchdog.require_answers()
    if context.project.evaluation.arms:
        context.progress.begin("arms", len(entries))
    return tuple(await together(_result(context, entry, *both) for entry, both in zip(entries, played, strict=True)))


def _main_arms(entry: FrozenTask) -> list[Harness]:
    """A task routed to the bare agent has one arm: a second would only measure noise, and cost as much."""
    routed = entry.prediction.candidate.harness.with_skill(entry.skill)
    return [Harness(), routed] if routed.modules else [Harness()]


async def _play(context: Context, entry: FrozenTask) -> tuple[list[Episode], list[Episode]]:
    arms = _main_arms(entry)
    table = await run_batch(context, f"test {entry.task_plan.task.id}", arms, entry.task_plan.test_specs())
    return table[arms[0]], table[arms[-1]]


async def _result(context: Context, entry: FrozenTask, bare: list[Episode], routed: list[Episode]) -> TaskResult:
    task, chosen = entry.task_plan.task, entry.prediction.candidate
    arms = Arms(context, entry.task_plan, chosen.harness, entry.skill, entry.candidates, bare, routed)
    if context.project.evaluation.arms:
        results = await context.tracker.task(f"arms {task.id}", arms.play)
        context.progress.advance()
    else:
        results = await arms.play()
    base, trained = case_scores(bare), case_scores(routed)
    trained = dict.fromkeys(trained, False) if entry.prediction.forfeit else trained
    pairs = {case: Pair(case=case, base=base[case], trained=trained[case]) for case in base if case in trained}
    heard = Counter(module for episode in routed if episode.case.id in pairs for module in episode.speakers)
    return TaskResult(
        task=task.id,
        benchmark=task.benchmark,
        cohort=task.cohort,
        harness=chosen.name,
        harness_id=chosen.harness.id,
        prediction=entry.prediction.hash,
        skill=entry.skill,
        played=routed[0].harness,
        spoke=dict(sorted(heard.items())),
        pairs=tuple(pairs.values()),
        left_out=len(entry.task_plan.test) - len(pairs),
        arms=tuple(arm.model_copy(update={"won": trained}) if arm.name == ROUTED else arm for arm in results),
        score_range=task.graded_range,
        repeats=_repeats(entry, pairs, bare, routed) if task.trials > 1 and pairs else None,
    )


def _repeats(entry: FrozenTask, cases: Collection[str], *arms: list[Episode]) -> Repeats:
    base, trained = (
        fmean(all(each.won for each in trials[case]) for case in cases) for trials in map(trials_by_case, arms)
    )
    return Repeats(trials=entry.task_plan.task.trials, base=base, trained=0 if entry.prediction.forfeit else trained)
