"""The plan is frozen, then every choice and skill. Only then are the sealed test instances played."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from trinity.config.plan import Plan, skill_file
from trinity.core.concurrency import together
from trinity.harness.export import Export
from trinity.harness.module import Harness
from trinity.harness.router import Routing
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.stages.batches import play_batch, require_some_scored
from trinity.stages.discover.stage import Handoff
from trinity.stages.looks import Look, record_look, setup_of, training_of
from trinity.stages.route.arms import ROUTED, Arms
from trinity.stages.route.choices import Prediction, predict
from trinity.stages.route.plans import Trial, plans_of, trials_of
from trinity.stages.route.results import Pair, Results, TaskResult
from trinity.stages.route.skills import Skills
from trinity.stages.train.results import Training


@dataclass(frozen=True)
class Entry:
    """All that is fixed about a task before its test."""

    trial: Trial
    prediction: Prediction
    skill: str
    #: Every candidate with its skill, if an arm needs them.
    candidates: list[Harness]


async def route(context: Context, handoff: Handoff, training: Training) -> Results:
    given = context.project.given.plan
    plans, trials = await _freeze(context, training.routing, handoff, training.world_cases)
    skills = Skills(context, trials, given.skills if given else {}, prepare=context.project.prepares_skills)
    entries = await together(_enter(context, trial, training.routing, skills) for trial in trials)
    await _look(context, training.routing, plans, entries)
    return Results(tasks=await _test(context, entries), plans=plans)


async def evaluate(context: Context, handoff: Handoff) -> Results:
    """The same test for an export, as it is deployed: with its frozen choices and skills, and no training."""
    export = Export.model_validate(context.project.given.export)
    plans, trials = await _freeze(context, export.routing, handoff, ())
    frozen = {skill_file(name, task.harness): task.skill for name, task in export.tasks.items() if task.harness}
    skills = Skills(context, trials, frozen, prepare=False)
    entries = await together(_enter(context, trial, export.routing, skills, export) for trial in trials)
    await _look(context, export.routing, plans, entries)
    return Results(tasks=await _test(context, entries), plans=plans)


async def _freeze(
    context: Context, routing: Routing, handoff: Handoff, world_cases: Sequence[str]
) -> tuple[tuple[Plan, ...], list[Trial]]:
    plans, register = plans_of(context.project, routing), await handoff.register(context)
    register.enter(dict.fromkeys(world_cases, "world"))
    known = dict(register.pools)
    trials = await trials_of(context, plans, routing, handoff, register)
    for plan in plans:
        await context.journal.record("plan", context.address.at(split=plan.split), plan.as_json())
    if seen := {key: pool for key, pool in register.pools.items() if pool not in ("test", known.get(key))}:
        await context.journal.record("seen", context.address, {"cases": {**seen}})
    context.progress.begin("route", len(trials))
    return plans, trials


async def _look(context: Context, routing: Routing, plans: Sequence[Plan], entries: Sequence[Entry]) -> None:
    """The last step before a test case is played."""
    context.watchdog.require_answers()
    played = {entry.trial.task.id: _main_arms(entry)[-1].id for entry in entries}
    cases = tuple(sorted({case.id for entry in entries for case in entry.trial.test}))
    setup = setup_of(context.project, plans, played)
    await record_look(context, Look(training=training_of(routing), setup=setup, cases=cases))


async def _enter(
    context: Context, trial: Trial, routing: Routing, skills: Skills, export: Export | None = None
) -> Entry:
    frozen = export and export.routed(trial.task.id)
    prediction = await predict(context, trial, routing.records, frozen[0] if frozen else None)
    others = trial.candidates if {"random", "oracle"} & {*context.project.evaluation.arms} else ()
    harnesses = [each.harness for each in (prediction.candidate, *others)]
    skill, *texts = await together(skills.of(trial, harness) for harness in harnesses)
    return Entry(trial, prediction, skill, [*map(Harness.with_skill, harnesses[1:], texts)])


async def _test(context: Context, entries: list[Entry]) -> tuple[TaskResult, ...]:
    context.progress.begin("test", sum(len(entry.trial.test) * len(_main_arms(entry)) for entry in entries))
    played = await together(_play(context, entry) for entry in entries)
    require_some_scored("test case", [[each for arms in played for each in arms[side]] for side in (0, 1)])
    if context.finish:
        await context.journal.record("finish", context.address, {})
    as_it_is = context.finish or (context.journal.replaying and context.journal.find("finish", context.address))
    for entry, arms in zip(entries, played, strict=True) if not as_it_is else ():
        command = "evaluate" if context.address == "evaluate" else "run"
        remedy = f"`trinity {command} --finish` seals the test as it is, and reads this task at its worst."
        require_some_scored(f"test case of {entry.trial.task.id}", arms, remedy)
    context.watchdog.require_answers()
    if context.project.evaluation.arms:
        context.progress.begin("arms", len(entries))
    return tuple(await together(_result(context, entry, *both) for entry, both in zip(entries, played, strict=True)))


def _main_arms(entry: Entry) -> list[Harness]:
    """A task routed to the bare agent has one arm: a second would only measure noise, and cost as much."""
    routed = entry.prediction.candidate.harness.with_skill(entry.skill)
    return [Harness(), routed] if routed.modules else [Harness()]


async def _play(context: Context, entry: Entry) -> tuple[list[Episode], list[Episode]]:
    trial, arms = entry.trial, _main_arms(entry)
    matches = [trial.match(case, harness) for case in trial.test for harness in arms]
    episodes = await play_batch(context, f"test {trial.task.id}", matches)
    return episodes[:: len(arms)], episodes[len(arms) - 1 :: len(arms)]


async def _result(context: Context, entry: Entry, bare: list[Episode], routed: list[Episode]) -> TaskResult:
    task, chosen = entry.trial.task, entry.prediction.candidate
    arms = Arms(context, entry.trial, chosen.harness, entry.skill, entry.candidates, bare, routed)
    if context.project.evaluation.arms:
        results = await context.tracker.task(f"arms {task.id}", arms.play)
        context.progress.advance()
    else:
        results = await arms.play()
    both = [(old, new) for old, new in zip(bare, routed, strict=True) if old.scored and new.scored]
    pairs = [
        Pair(case=old.case.id, base=old.won, trained=new.won and not entry.prediction.forfeit) for old, new in both
    ]
    counted = {"won": {new.case.id: new.won and not entry.prediction.forfeit for new in routed if new.scored}}
    return TaskResult(
        task=task.id,
        benchmark=task.benchmark,
        cohort=task.cohort,
        harness=chosen.name,
        harness_id=chosen.harness.id,
        prediction=entry.prediction.hash,
        skill=entry.skill,
        played=routed[0].harness,
        spoke=dict(sorted(Counter(module for _, new in both for module in new.speakers).items())),
        pairs=tuple(pairs),
        left_out=len(bare) - len(both),
        arms=tuple(arm.model_copy(update=counted) if arm.name == ROUTED else arm for arm in results),
    )
