"""The sealed test: play each task's frozen harness against what the user runs today, and pair the results.

Each use of the test cases is recorded. A test that is repeated after any change is a further *look*, and proves less.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from trinity.config.plan import Plan
from trinity.core.concurrency import together
from trinity.core.data import clusters
from trinity.core.notices import Command, Detail
from trinity.harness.export import Export
from trinity.harness.router import Routing
from trinity.ledger.records.episodes import Episode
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
from trinity.runtime.context import Context
from trinity.runtime.evaluate import Entrant, case_scores, require_some_scored, run_side_by_side, trials_by_case
from trinity.stages.discover.register import group_of
from trinity.stages.route.arms import FurtherArms
from trinity.stages.route.plans import FrozenTask, TaskPlan

#: The record of looks lies in the project's folder, since separate runs know nothing of each other.
_LOOKS_FILE = "test-looks.jsonl"
_FRESH_CASES = Detail(
    "folder",
    "For a fresh test, add new cases and make them the test's with the task's `split`, or record new traffic. Another "
    "`seed` gives new cases only if the task generates them.",
    otherwise="Only a test on fresh cases settles it.",
)
#: A task's episodes in the base arm and in the routed arm.
_MainArms = tuple[list[Episode], list[Episode]]


class Contender(NamedTuple):
    """An agent with its models, which are its context's, and a harness for each task."""

    context: Context
    tasks: Sequence[FrozenTask]


async def play_sealed_test(
    context: Context, routing: Routing, plans: tuple[Plan, ...], tasks: Sequence[FrozenTask], own_agent: str | None
) -> Results:
    """`own_agent` is the hash that stands for the prompts of the user's own agent, if there is one."""
    # A stage that has to halt must do so before its test cases count as looked at.
    context.watchdog.require_answers()
    setup = setup_of(context.project, plans, {each.plan.task.id: each.routed.id for each in tasks}, own_agent)
    cases = tuple(sorted({case.id for each in tasks for case in each.plan.test}))
    looks = await record_test_use(context, SealedTestUse(training=training_of(routing), setup=setup, cases=cases))

    [results] = await play_against(both := Contender(context, tasks), [both])
    return Results(tasks=results, plans=plans, looks=looks, margin=context.project.training.allowed_loss)


async def play_against(first: Contender, others: Sequence[Contender]) -> list[tuple[TaskResult, ...]]:
    """Play the first one's baselines, and the routed harnesses of the others. Return each other one's results."""
    context = first.context
    # For each task, an entrant of each contender. Two that are the same play once, or they would only measure noise.
    rows = [
        [
            Entrant(context, task.baseline, task.plan.test_specs()),
            *(Entrant(side, own[place].routed, own[place].plan.test_specs()) for side, own in others),
        ]
        for place, task in enumerate(first.tasks)
    ]
    context.progress.begin("test", sum(len(each.cases) for row in rows for each in _distinct(row).values()))
    played = await together(map(_play, rows))
    paired = [[(episodes[0], episodes[place]) for episodes in played] for place in range(1, len(others) + 1)]
    for other, arms in zip(others, paired, strict=True):
        await _require_scores(*other, arms)
    context.watchdog.require_answers()

    if context.project.evaluation.arms:
        context.progress.begin("arms", len(first.tasks))
    return [
        tuple(await together(_result(side, task, *arms) for task, arms in zip(tasks, own, strict=True)))
        for (side, tasks), own in zip(others, paired, strict=True)
    ]


def _distinct(entrants: Sequence[Entrant]) -> dict[tuple[str, str], Entrant]:
    return {(each.context.address, each.harness.id): each for each in entrants}


async def _play(entrants: Sequence[Entrant]) -> list[list[Episode]]:
    distinct = _distinct(entrants)
    episodes = await run_side_by_side(f"test {entrants[0].cases[0].task.id}", [*distinct.values()])
    played = dict(zip(distinct, episodes, strict=True))
    return [played[each.context.address, each.harness.id] for each in entrants]


async def _require_scores(context: Context, tasks: Sequence[FrozenTask], played: Sequence[_MainArms]) -> None:
    """Keep the stage open while failures leave a task with no scored case, unless the user asked to finish."""
    require_some_scored("test case", [[each for arms in played for each in arms[side]] for side in (0, 1)])
    if context.finish:
        await context.journal.record("finish", context.address, {})
    if context.finish or (context.journal.replaying and context.journal.find("finish", context.address)):
        return
    finish = Command("evaluate" if context.address == "evaluate" else "run", finish=True)
    remedy = Detail("project", " ", finish, " seals the test as it is, and reads this task at its worst.")
    for task, arms in zip(tasks, played, strict=True):
        require_some_scored(f"test case of {task.plan.task.id}", arms, "" if context.project.given.versions else remedy)


async def _result(context: Context, frozen: FrozenTask, base: list[Episode], routed: list[Episode]) -> TaskResult:
    task, further = frozen.plan.task, FurtherArms(context, frozen, base, routed)
    if context.project.evaluation.arms:
        arms = await context.tracker.task(f"arms {task.id}", further.play)
        context.progress.advance()
    else:
        arms = await further.play()
    groups, practised = await _dependent_cases(context, frozen.plan, base, routed)
    before, after = _without(case_scores(base), practised), _without(case_scores(routed), practised)
    after = dict.fromkeys(after, False) if frozen.forfeit else after
    pairs = {case: Pair(case=case, base=before[case], trained=after[case]) for case in before if case in after}
    spoke = Counter(module for episode in routed if episode.case.id in pairs for module in episode.speakers)
    return TaskResult(
        task=task.id,
        benchmark=task.benchmark,
        cohort=task.cohort,
        harness=frozen.chosen.name,
        harness_id=frozen.chosen.harness.id,
        prediction=frozen.choice_hash,
        skill=frozen.skill,
        # Versions with one harness are still two agents.
        played=None if context.project.given.versions else frozen.routed.id,
        spoke=dict(sorted(spoke.items())),
        pairs=tuple(pairs.values()),
        left_out=len(frozen.plan.test) - len(practised) - len(pairs),
        arms=tuple(
            arm.model_copy(update={"won": after if arm.name == ROUTED else _without(arm.won, practised)})
            for arm in arms
        ),
        score_range=task.graded_range,
        repeats=_repeats(frozen, pairs, base, routed) if task.trials > 1 and pairs else None,
        baseline=frozen.baseline.id,
        groups=groups,
        routing=frozen.routing,
    )


async def _dependent_cases(
    context: Context, plan: TaskPlan, base: Sequence[Episode], routed: Sequence[Episode]
) -> tuple[dict[str, str], set[str]]:
    """Find the test cases that are not independent evidence, by their groups and by what the model was really shown.

    The split goes by a case's fields, so it misses repeats that only the agent's requests reveal. Both arms are
    read, so that whether a case counts does not depend on which arm did better.

    Returns the first case of its group for each case that has one, and the cases that showed the model the same as a
    training case did. Those are not scored.
    """
    task, cases = plan.task, [case.id for case in plan.test]
    links = [(each.case.id, each.shown) for each in [*base, *routed] if each.shown]
    trained_on = plan.trained_on | context.player.shown
    practised = {case for case, shown in links if shown in trained_on}
    if context.project.given.versions:
        # An edit that drops the question from the prompt shows every case the same, and must not make them one.
        pairs = zip(base, routed, strict=True)
        links = [(one.case.id, f"{one.shown} {other.shown}") for one, other in pairs if one.shown or other.shown]
    links += [(case.id, group) for case in plan.test if (group := group_of(task, case))]
    is_all = len(practised) == len(cases)
    if practised:
        await context.warn(
            context.address.at(task=task.id, cases="repeated"),
            f"{len(practised)} of the {len(cases)} test cases of {task.id} showed the model the same as a training "
            f"case, so they {'count as one' if is_all else 'are left out'}. To keep such cases in one pool, name a "
            "field that they share as the task's `group`.",
        )
    if is_all:
        # A test with no case would have no figures. One case gives them, and can prove nothing.
        links, practised = [*links, *((case, "practised") for case in cases)], set()
    first = clusters([case for case in cases if case not in practised], links)
    sizes = Counter(first.values())
    return {case: group for case, group in first.items() if sizes[group] > 1}, practised


def _without(scores: Mapping[str, float], cases: Collection[str]) -> dict[str, float]:
    return {case: score for case, score in scores.items() if case not in cases}


def _repeats(frozen: FrozenTask, cases: Collection[str], *arms: list[Episode]) -> Repeats:
    """For each main arm, the share of the cases that it won in all their trials."""
    base, trained = (
        fmean(all(each.won for each in trials[case]) for case in cases) for trials in map(trials_by_case, arms)
    )
    return Repeats(trials=frozen.plan.task.trials, base=base, trained=0 if frozen.forfeit else trained)


async def record_test_use(context: Context, test_use: SealedTestUse) -> int:
    """Return which look at these cases it is, from 1."""
    if context.journal.replaying:
        return int((context.journal.find("look", context.address) or {}).get("looks", 1))
    test_use = await context.journal.once("look", context.address, SealedTestUse, partial(_compare, context, test_use))
    if test_use.retrained:
        corrected = f", so the interval and the verdict allow for {test_use.looks}" * (test_use.looks > 1)
        await context.warn(
            context.address.at(pool="test"),
            f"{test_use.retrained} of the {len(test_use.cases)} test cases were looked at before, with other training, "
            "skills, plans, prompts, models or numbers of cases. A gain that is picked from several looks is "
            f"overstated{corrected}. ",
            _FRESH_CASES,
        )
    elif test_use.repeated:
        await context.warn(
            context.address.at(pool="test"),
            f"{test_use.repeated} of the {len(test_use.cases)} cases were tested before. ",
            _FRESH_CASES,
        )
    return test_use.looks


async def _earlier_uses(context: Context, test_use: SealedTestUse) -> list[SealedTestUse]:
    """Read the uses that the project's file and its export know of, and add this one to the file."""
    file, earlier = context.environments.folder / _LOOKS_FILE, []
    if given := context.project.given.export:
        export = Export.model_validate(given)
        earlier.append(SealedTestUse(training=training_of(export.routing), cases=export.tested_on))
    try:
        with file.open("a+", encoding="utf-8", errors="replace") as log:
            log.seek(0)
            for line in (lines := log.readlines()):
                with contextlib.suppress(ValueError):  # A line that a kill cut short.
                    earlier.append(SealedTestUse.model_validate_json(line))
            if (entry := test_use.model_dump_json(exclude={"repeated", "retrained"}) + "\n") not in lines:
                log.write(entry if not lines or lines[-1].endswith("\n") else f"\n{entry}")
    except OSError as error:
        unwritten = f"{_LOOKS_FILE} cannot be written in the project's folder"
        await context.warn(
            context.address.at(file=_LOOKS_FILE),
            Detail("folder", unwritten, otherwise="The record of used test cases could not be kept"),
            f" ({error.strerror}), so a second look would go unnoticed.",
        )
    return earlier


async def _compare(context: Context, test_use: SealedTestUse) -> SealedTestUse:
    """Fill in how many of the cases were used before, and in how many different tests."""
    earlier = await _earlier_uses(context, test_use)
    # An evaluation is meant for new cases, so there even an identical test gets a warning.
    seen = {case for each in earlier if each.setup is None or context.address == "evaluate" for case in each.cases}
    otherwise = {case for each in earlier if each.differs_from(test_use) for case in each.cases}
    cases = {*test_use.cases}
    others = {
        (each.training, each.setup)
        for each in earlier
        if each.differs_from(test_use) and 2 * len(cases & {*each.cases}) >= min(len(cases), len(each.cases)) > 0
    }
    # An export's own test stands in the file too, where it has its set-up.
    others -= {(training, None) for training, setup in others if setup is not None}
    counts = {"repeated": len(seen & cases), "retrained": len(otherwise & cases), "looks": 1 + len(others)}
    return test_use.model_copy(update=counts)
