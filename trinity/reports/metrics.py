"""What one or more runs spent, learnt and gained. Every ledger is verified before it is read."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from duckdb import DuckDBPyConnection
from pydantic import Field

from trinity.core.data import CamelCaseRecord
from trinity.core.model import REJECTED
from trinity.core.notices import Detail, Notice
from trinity.harness.module import BARE
from trinity.ledger import query
from trinity.ledger.reader import reading
from trinity.ledger.records.discovery import SearchStatus, standing_of
from trinity.ledger.records.warnings import StoredWarning
from trinity.ledger.scores import Arm, Score, TaskScore, arms, main_comparison, task_scores
from trinity.ledger.verify import Inspection
from trinity.reports.teams import Duty, MemberProfile, TeamTest, duties, pool_of, team_tests, team_warnings
from trinity.reports.training import GatedChange, SearchFigures, search_of
from trinity.reports.usage import Episodes, UsageTotals, episodes, unpriced_tools, usage, usage_warnings
from trinity.reports.verified import VerifiedRun, verified_runs


class Discovery(CamelCaseRecord):
    topic: str
    rounds: int
    turns: int
    searches: int
    sources_captured: int
    sources_skipped: int
    tasks_found: int
    tasks_rejected: int
    tasks_runnable: int
    #: Among the runnable.
    tasks_unseen: int
    #: In the library.
    quotes_verified: int
    quotes_refused: int
    gaps: list[str]
    coverage_gaps: list[str]

    @property
    def sentence(self) -> str:
        return (
            f"{self.tasks_found} tasks found ({self.tasks_rejected} more rejected), {self.quotes_verified} quotes "
            f"verified ({self.quotes_refused} refused), {self.tasks_runnable} tasks runnable ({self.tasks_unseen} of "
            f"them unseen); from {self.sources_captured} sources ({self.sources_skipped} skipped)."
        )


def discovery_of(status: SearchStatus | None) -> Discovery | None:
    if status is None or (library := status.library) is None:
        return None
    return Discovery(
        topic=library.topic,
        rounds=library.rounds,
        turns=status.turns,
        searches=status.searches,
        sources_captured=len(library.captures),
        sources_skipped=len(library.skipped.keys() - library.captures.keys()),
        tasks_found=len(library.tasks),
        tasks_rejected=len(library.rejected),
        tasks_runnable=len(library.runnable),
        tasks_unseen=sum(task.cohort == "unseen" for task in library.runnable),
        quotes_verified=library.quotes_verified,
        quotes_refused=library.quotes_refused,
        gaps=library.shortfalls(),
        coverage_gaps=[*library.coverage_gaps],
    )


class Tested(CamelCaseRecord):
    scores: list[TaskScore] = Field(default_factory=list)
    cohorts: dict[str, Score] = Field(default_factory=dict)
    overall: Score | None = None
    arms: list[Arm] = Field(default_factory=list)


class RunMetrics(Tested):
    run: str
    #: The sealed test is done.
    complete: bool
    #: What the trained agent is compared with: "bare", or "today" for the harness of `start_from`.
    baseline: str
    #: None unless it searched for tasks.
    discovery: Discovery | None
    changes: list[GatedChange]
    #: None under a protocol with a gate.
    search: SearchFigures | None
    #: A harness was delivered, and the test could not tell it from the bare agent.
    unproven: bool
    #: Training tasks for which training kept nothing, and on which no module spoke in the test. None after
    #: --finish, which ends the search before it could say so.
    unhelped_tasks: list[str]
    pool: MemberProfile | None
    teams: list[TeamTest]
    #: Each member's turns, where teams played the project's roles.
    duties: list[Duty]


class Metrics(Tested):
    """The metrics of all runs. Scores are set only if there is one test, since tests are never pooled; see `runs`."""

    version: Literal[1] = 1
    accounting_complete: bool
    #: The warnings as a terminal words them. Other front ends word `notices`, which holds the same ones.
    warnings: list[str]
    notices: list[Notice] = Field(exclude=True)
    monetary_cost: float | None
    model_usage: UsageTotals
    episodes: Episodes
    runs: list[RunMetrics]


def measure(folders: Sequence[Path]) -> Metrics:
    with verified_runs(folders) as sources:
        return metrics_of(sources)


def metrics_of(sources: Sequence[VerifiedRun]) -> Metrics:
    shared = _shared([stage for source in sources for stage in source.stages.values()])
    with query.over(shared, skip=shared) as connection:
        spent, played = usage(connection), episodes(connection)
        warnings = usage_warnings(spent, connection) + _recorded_warnings(connection)
        gaps = spent.unknown_calls or spent.unknown_cost_bound or unpriced_tools(connection)
    reports = [*map(_measure_run, sources)]
    warnings += [f"The split has a gap. {gap}" for each in reports if each.discovery for gap in each.discovery.gaps]
    warnings += [warning for each in reports for test in each.teams for warning in team_warnings(test)]
    warnings += [_unfinished(source) for source, report in zip(sources, reports, strict=True) if not report.complete]
    tested = [
        *{source.test.head: report for source, report in zip(sources, reports, strict=True) if source.test}.values()
    ]
    if len(tested) > 1:
        warnings += ["These runs took separate tests, so each has its own scores and none are pooled."]
        warnings += _reused_tests(sources)
    return Metrics(
        accounting_complete=spent.monetary_cost is not None and not gaps,
        warnings=[*map(str, warnings)],
        notices=[*map(Notice, warnings)],
        monetary_cost=spent.monetary_cost,
        model_usage=spent,
        episodes=played,
        runs=reports,
        **{name: getattr(tested[0], name) for name in Tested.model_fields if len(tested) == 1},
    )


def _shared(stages: Sequence[Inspection]) -> dict[Path, int]:
    """Count each stage's first events that a longer copy of it also holds, so that their cost is counted once."""
    ordered = sorted({stage.folder: stage for stage in stages}.values(), key=lambda each: -each.events)
    return {
        stage.folder: max((_in_common(other, stage) for other in ordered[:index]), default=0)
        for index, stage in enumerate(ordered)
    }


def _in_common(one: Inspection, other: Inspection) -> int:
    if one.folder.name != other.folder.name:
        return 0
    if one.head == other.head:
        return one.events
    with reading(one.folder) as first, reading(other.folder) as second:
        same = (mine.hash == theirs.hash for mine, theirs in zip(first.events(), second.events(), strict=False))
        return sum(itertools.takewhile(bool, same))


def _unfinished(source: VerifiedRun) -> Notice:
    running = [name for name, stage in source.stages.items() if not stage.sealed]
    where = f" Its {running[0]} stage is not sealed, and a call that is in flight counts as unknown." if running else ""
    name = Detail("folder", source.name, otherwise=f'The run "{source.name}"')
    return Notice(name, f" has no sealed test yet, so no scores.{where}")


def _reused_tests(sources: Sequence[VerifiedRun]) -> list[str]:
    uses = [(each.name, test_use) for each in sources if (test_use := each.test_use)]
    return [
        f"{one} and {other} tested different harnesses, skills, plans or prompts on {len(shared)} of the same cases. "
        "The better of the two gains is overstated."
        for (one, mine), (other, theirs) in itertools.combinations(uses, 2)
        if mine.differs_from(theirs) and (shared := {*mine.cases} & {*theirs.cases})
    ]


def _measure_run(source: VerifiedRun) -> RunMetrics:
    with query.over(source.folders("train")) as connection:
        rows = query.with_memory_limit(
            connection, f"SELECT {', '.join(GatedChange.model_fields)} FROM gates ORDER BY iteration, address"
        )
        changes = [GatedChange.model_validate(dict(zip(GatedChange.model_fields, row, strict=True))) for row in rows]
        search = search_of(connection, source.training)
    with query.over(source.folders()) as connection:
        team_duties = duties(connection)
    teams, unsealed = team_tests(source), not all(stage.sealed for stage in source.stages.values())
    results, main = source.results, main_comparison(source.results)
    helped = {task for change in changes if change.kept for task in change.tasks}
    helped |= {task for each in (search.deliveries if search else ()) if each.candidate for task in each.tasks}
    delivered = any(task.played != task.baseline for task in results.tasks)
    silent = [task for task in results.tasks if task.cohort == "train" and not task.spoke]
    searched = source.training is not None and not source.training.finished_early
    return RunMetrics(
        run=source.name,
        complete=source.test is not None or (bool(teams) and not unsealed),
        baseline=results.base_arm,
        pool=pool_of(source),
        teams=teams,
        duties=team_duties,
        discovery=discovery_of(standing_of(source.stages.get("discover"))),
        changes=changes,
        search=search,
        unproven=delivered and main is not None and main.overall.verdict == "unclear",
        unhelped_tasks=[task.task for task in silent if searched and (task.benchmark or task.task) not in helped],
        scores=task_scores(results, main) if main else [],
        cohorts=main.cohorts if main else {},
        overall=main.overall if main else None,
        arms=arms(results),
    )


def _recorded_warnings(connection: DuckDBPyConnection) -> list[str | Notice]:
    recorded = """
        SELECT payload->>'text', any_value(payload->'parts') FROM latest WHERE kind IN ('warning', 'halt')
        GROUP BY 1 ORDER BY 1
    """
    unplayed = f"""
        SELECT stage, task, outcome, count(*), count(*) FILTER (harness = '{BARE}'), min(reason) FROM episodes
        WHERE outcome = 'failed' OR contains(reason, '{REJECTED}') GROUP BY ALL ORDER BY ALL
    """
    consequences = {
        "failed": "were technical failures and were left out with their pairs, and a claim must hold however they "
        "would have ended",
        "lost": "count as lost",
    }
    faults = f"""
        SELECT payload->>'task', payload->>'fault', count(*), count(*) FILTER ((payload->>'harness') = '{BARE}'),
            min(payload->>'reason')
        FROM logged WHERE kind = 'episode' AND (payload->>'fault') IS NOT NULL
            AND NOT contains(payload->>'reason', '{REJECTED}')
        GROUP BY ALL ORDER BY ALL
    """
    of_agents = [
        f"{count} episodes of {task} ({bare} with no harness) "
        + f"{'could not be helped' if fault == 'silent' else 'count as lost'}: {reason.rstrip('.')}."
        for task, fault, count, bare, reason in query.with_memory_limit(connection, faults)
    ]
    stored: list[str | Notice] = [
        StoredWarning(text=text, parts=json.loads(parts or "[]")).notice
        for text, parts in query.with_memory_limit(connection, recorded)
    ]
    return (
        stored
        + of_agents
        + [
            f"In {stage}, {count} episodes of {task} ({bare} of the bare agent) {consequences[outcome]}: {reason}."
            for stage, task, outcome, count, bare, reason in query.with_memory_limit(connection, unplayed)
        ]
    )
