"""Scores from a sealed test."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from trinity.config.task import Cohort
from trinity.harness.module import BARE
from trinity.reports import statistics
from trinity.reports.figures import Figures
from trinity.reports.statistics import Readings, Tally, Verdict
from trinity.stages.route.arms import BARE_ARM, HINDSIGHT, ROUTED, WITHOUT
from trinity.stages.route.results import Results, TaskResult

#: For one task, each case: did the base win, and did the other arm? None stands for a technical failure.
Pairs = Sequence[tuple[bool | None, bool | None]]


class Score(Figures):
    instances: int
    base: float
    trained: float
    gain: float
    interval: tuple[float, float]
    p_value: float
    verdict: Verdict


class TaskScore(Score):
    task_id: str
    cohort: Cohort
    harness: str
    #: For each module that said anything, the number of test episodes in which it did.
    modules_heard: dict[str, int]
    left_out: int


class Comparison(Figures):
    """One arm against another, which is its `base`."""

    overall: Score
    cohorts: dict[str, Score]
    tasks: dict[str, Score]


class Arm(Figures):
    name: str
    #: It was chosen with the outcomes in view, so no user could have had it, and its figures claim nothing.
    hindsight: bool
    #: The actor's mean for one episode, with tasks weighted equally.
    tokens: float | None
    against_bare: Comparison
    against_routed: Comparison


def main_comparison(results: Results) -> Comparison | None:
    return _compare(results, {task.task: _pairs(task, BARE_ARM, ROUTED) for task in results.tasks})


def score_of(tasks: Sequence[Pairs]) -> Score:
    """One claim over all of them."""
    return _family({"": tasks})[""]


def task_scores(results: Results, main: Comparison) -> list[TaskScore]:
    return [
        TaskScore(
            task_id=task.task,
            cohort=task.cohort,
            harness=task.harness,
            modules_heard=task.spoke,
            left_out=task.left_out,
            **dict(main.tasks[task.task]),
        )
        for task in results.tasks
        if task.task in main.tasks
    ]


def arms(results: Results) -> list[Arm]:
    """An arm covers the tasks that have it: a module is removed only where the routed harness holds it."""
    found = []
    names = dict.fromkeys(arm.name for task in results.tasks for arm in task.arms)
    for name in sorted(names, key=lambda name: name.startswith(WITHOUT)):
        bare, routed = (
            _compare(results, {task.task: _pairs(task, base, name) for task in results.tasks})
            for base in (BARE_ARM, ROUTED)
        )
        tokens = [arm.tokens for task in results.tasks for arm in task.arms if arm.name == name and arm.won]
        known = [each for each in tokens if each is not None]
        if bare and routed:
            mean = fmean(known) if len(known) == len(tokens) else None
            found.append(
                Arm(name=name, hindsight=name == HINDSIGHT, tokens=mean, against_bare=bare, against_routed=routed)
            )
    return found


def _pairs(task: TaskResult, base: str, other: str) -> Pairs:
    won = {arm.name: arm.won for arm in task.arms} or {
        BARE_ARM: {pair.case: pair.base for pair in task.pairs},
        ROUTED: {pair.case: pair.trained for pair in task.pairs},
    }
    if other not in won:
        return []
    pairs = [(won[base].get(case), won[other].get(case)) for case in won[base] | won[other]]
    # One agent on both sides would have tied in the cases that failed. But a task must keep its weight.
    same = pairs and (base == other or (task.played == BARE and {base, other} == {BARE_ARM, ROUTED}))
    return pairs + [(None, None)] * (0 if same else len(task.pairs) + task.left_out - len(pairs))


def _compare(results: Results, pairs: Mapping[str, Pairs]) -> Comparison | None:
    """A task with no whole pair has no score of its own, but still weighs on the others."""
    tasks = [task for task in results.tasks if pairs[task.task]]
    if not (scored := [task for task in tasks if _whole(pairs[task.task])]):
        return None
    cohorts = dict.fromkeys(task.cohort for task in scored)
    return Comparison(
        overall=score_of([pairs[task.task] for task in tasks]),
        cohorts=_family({name: [pairs[task.task] for task in tasks if task.cohort == name] for name in cohorts}),
        tasks=_family({task.task: [pairs[task.task]] for task in scored}),
    )


def _family(groups: Mapping[str, Sequence[Pairs]]) -> dict[str, Score]:
    """A score for each group of tasks, corrected for the number of groups."""
    readings = {name: Readings(_tallies(tasks, False), _tallies(tasks, True)) for name, tasks in groups.items()}
    corrected = statistics.holm([each.p_value for each in readings.values()])
    return {name: _score(groups[name], readings[name], p) for name, p in zip(groups, corrected, strict=True)}


def _whole(pairs: Pairs) -> list[tuple[bool, bool]]:
    return [(base, other) for base, other in pairs if base is not None and other is not None]


def _tallies(tasks: Sequence[Pairs], kindly: bool) -> list[Tally]:
    """Every episode that failed is read as in the other arm's favour, or as against it."""
    differences = (
        [(kindly if other is None else other) - (not kindly if base is None else base) for base, other in pairs]
        for pairs in tasks
    )
    return [Tally(len(each), each.count(1), each.count(-1)) for each in differences]


def _score(tasks: Sequence[Pairs], readings: Readings, p: float) -> Score:
    whole = [*filter(None, map(_whole, tasks))]
    gain, (low, high) = statistics.gain(_tallies(whole, False)), readings.interval
    return Score(
        instances=sum(map(len, whole)),
        base=fmean(fmean(base for base, _ in pairs) for pairs in whole),
        trained=fmean(fmean(other for _, other in pairs) for pairs in whole),
        gain=gain,
        interval=(min(low, gain), max(high, gain)),
        p_value=p,
        verdict=statistics.verdict((low, high), p),
    )
