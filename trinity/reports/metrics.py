"""What one or more runs spent, learnt and gained. Every ledger is verified before it is believed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from duckdb import DuckDBPyConnection

from trinity.ledger import query
from trinity.ledger import run as runs
from trinity.ledger.verify import Inspection
from trinity.reports.figures import Figures
from trinity.reports.scores import Score, TaskScore, overall_score, task_scores
from trinity.reports.usage import Usage, usage, usage_warnings
from trinity.stages.route.results import Results
from trinity.stages.train.results import Training


class Change(Figures):
    """A module that went to the gate."""

    node: str
    module: str
    change: str
    tasks: list[str]
    kept: bool
    pairs: int
    wins: int
    losses: int


class RunMetrics(Figures):
    run: str
    #: The sealed test is done.
    complete: bool
    changes: list[Change]
    #: Training tasks for which the gate kept nothing, and on which no module spoke in the test. None after
    #: --finish, which ends the search before it could say so.
    unhelped_tasks: list[str]
    scores: list[TaskScore]
    overall: Score | None


class Metrics(Figures):
    version: Literal[1] = 1
    accounting_complete: bool
    warnings: list[str]
    monetary_cost: float | None
    model_usage: Usage
    #: Those of the one run that has any. Separate runs are never pooled; see `runs`.
    scores: list[TaskScore]
    overall: Score | None
    runs: list[RunMetrics]


def measure(folders: Sequence[Path]) -> Metrics:
    for folder in folders:
        runs.require_run(folder)
    found = {folder: runs.verified(folder) for folder in folders}
    # Runs that were started from one another hold copies of a stage, which were paid for once.
    distinct = {stage.head: stage.folder for stages in found.values() for stage in stages.values()}
    with query.over(distinct.values()) as connection:
        spent = usage(connection)
        warnings = usage_warnings(spent) + _recorded_warnings(connection)
    reports = [_measure_run(folder, stages) for folder, stages in found.items()]
    warnings += [f"{report.run} has no sealed test yet, so no scores." for report in reports if not report.complete]
    tested = list({found[Path(each.run)]["route"].head: each for each in reports if each.complete}.values())
    if len(tested) > 1:
        warnings.append("These runs took separate tests, so each has its own scores and none are pooled.")
    return Metrics(
        accounting_complete=spent.monetary_cost is not None and not spent.unknown_calls,
        warnings=warnings,
        monetary_cost=spent.monetary_cost,
        model_usage=spent,
        scores=tested[0].scores if len(tested) == 1 else [],
        overall=tested[0].overall if len(tested) == 1 else None,
        runs=reports,
    )


def _measure_run(folder: Path, stages: dict[str, Inspection]) -> RunMetrics:
    with query.over([stages["train"].folder] if "train" in stages else []) as connection:
        rows = connection.execute(f"SELECT {', '.join(Change.model_fields)} FROM gates ORDER BY iteration, address")
        changes = [Change.model_validate(dict(zip(Change.model_fields, row, strict=True))) for row in rows.fetchall()]
    complete = "route" in stages and stages["route"].sealed
    results = Results.model_validate_json(runs.output_of(stages["route"])) if complete else Results(tasks=())
    cut_short = complete and Training.model_validate_json(runs.output_of(stages["train"])).finished_early
    helped = {task for change in changes if change.kept for task in change.tasks}
    unheard = [task.task for task in results.tasks if task.cohort == "train" and not task.spoke]
    return RunMetrics(
        run=str(folder),
        complete=complete,
        changes=changes,
        unhelped_tasks=[] if cut_short else [task for task in unheard if task not in helped],
        scores=task_scores(results),
        overall=overall_score(results),
    )


def _recorded_warnings(connection: DuckDBPyConnection) -> list[str]:
    said = "SELECT DISTINCT payload->>'text' FROM events WHERE kind = 'warning' ORDER BY 1"
    failed = """
        SELECT stage, task, count(*), min(reason) FROM episodes WHERE outcome = 'failed' GROUP BY ALL ORDER BY ALL
    """
    return [text for (text,) in connection.execute(said).fetchall()] + [
        f"In {stage}, {count} episodes of {task} were technical failures and were left out with their pairs: {reason}."
        for stage, task, count, reason in connection.execute(failed).fetchall()
    ]
