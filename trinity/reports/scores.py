"""Scores from a sealed test."""

from collections.abc import Sequence
from statistics import fmean

from trinity.config.project import Cohort
from trinity.reports import statistics
from trinity.reports.figures import Figures
from trinity.reports.statistics import Tally, Verdict
from trinity.stages.route.results import Results, TaskResult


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


def task_scores(results: Results) -> list[TaskScore]:
    """A task with no pair at all has no score."""
    tasks = [task for task in results.tasks if task.pairs]
    corrected = statistics.holm([statistics.p_value([_tally(task)]) for task in tasks])
    return [
        TaskScore(
            task_id=task.task,
            cohort=task.cohort,
            harness=task.harness,
            modules_heard=task.spoke,
            left_out=task.left_out,
            **dict(_score([task], p)),
        )
        for task, p in zip(tasks, corrected, strict=True)
    ]


def overall_score(results: Results) -> Score | None:
    tasks = [task for task in results.tasks if task.pairs]
    return _score(tasks, statistics.p_value([_tally(task) for task in tasks])) if tasks else None


def _tally(task: TaskResult) -> Tally:
    differences = [pair.trained - pair.base for pair in task.pairs]
    return Tally(len(differences), differences.count(1), differences.count(-1))


def _score(tasks: Sequence[TaskResult], p: float) -> Score:
    tallies = [_tally(task) for task in tasks]
    return Score(
        instances=sum(tally.pairs for tally in tallies),
        base=fmean(fmean(pair.base for pair in task.pairs) for task in tasks),
        trained=fmean(fmean(pair.trained for pair in task.pairs) for task in tasks),
        gain=statistics.gain(tallies),
        interval=statistics.interval(tallies),
        p_value=p,
        verdict=statistics.verdict(tallies, p),
    )
