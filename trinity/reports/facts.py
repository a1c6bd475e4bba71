"""All that a diagnosis needs to know of a run, read once from its ledgers. The rules themselves read nothing."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

from trinity.adapters.playable import Case
from trinity.config.project import Project
from trinity.config.task import PoolSizes, Task
from trinity.core.data import leaves, legible
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.ledger import query
from trinity.ledger.query import with_memory_limit
from trinity.ledger.records import Stop
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Episode, Exploration, Step
from trinity.ledger.records.results import Results
from trinity.ledger.records.training import Training
from trinity.ledger.run import TESTS, WHOLE_RUN
from trinity.reports.metrics import Metrics, RunMetrics
from trinity.reports.usage import UsageTotals
from trinity.reports.verified import VerifiedRun

#: Only a "generated" task has new cases for another seed. A "scarce" one generates them too, but has run out.
CaseSupply = Literal["listed", "generated", "scarce"]

_MOST_NEIGHBOURS, _LEAST_NEIGHBOURS, _TEXT_CHARS = 200, 10, 2000
#: How an episode ends when the agent has given its answer.
_ANSWERED = "('the agent returned', 'the environment ended it')"
# These two leave worlds out, since a world has a scorer of its own.
_BY_TASK = f"""
SELECT task, count(*), count(*) FILTER (outcome = 'won'), count(*) FILTER (outcome = 'failed'),
    count(*) FILTER (outcome = 'lost' AND reason NOT IN {_ANSWERED}), min(score), max(score)
FROM episodes WHERE pool <> 'world' GROUP BY task ORDER BY task
"""
_REASONS = f"""
SELECT outcome, reason FROM episodes WHERE pool <> 'world' AND outcome <> 'won' AND reason NOT IN {_ANSWERED}
GROUP BY ALL ORDER BY count(*), reason
"""
_LOOKED_AT = """
SELECT coalesce(max(greatest((payload->>'retrained')::INTEGER, (payload->>'repeated')::INTEGER)), 0)
FROM latest WHERE kind = 'look'
"""
_LOST_IN_PRACTICE = """
SELECT count(*) FROM logged WHERE kind = 'episode' AND (payload->>'pool') IN ('practice', 'world')
    AND coalesce((payload->>'grade')::DOUBLE < 1, (payload->>'outcome') = 'lost')
"""


@dataclass(frozen=True)
class TaskOutcomes:
    """How a task's episodes ended, over all stages."""

    task: str
    episodes: int
    won: int
    #: Technical failures.
    failed: int = 0
    #: Lost before the agent had answered, as by a crash or a spent budget.
    unanswered: int = 0
    lowest: float | None = None
    highest: float | None = None

    @property
    def is_flat(self) -> bool:
        """All its episodes scored the same."""
        return self.episodes > self.failed and self.won in (0, self.episodes - self.failed) and not self.scores_vary

    @property
    def scores_vary(self) -> bool:
        return self.lowest != self.highest


@dataclass(frozen=True)
class RunFacts:
    folder: Path
    project: Project
    stages: Collection[str]
    training: Training | None
    results: Results
    metrics: RunMetrics
    usage: UsageTotals
    outcomes: Sequence[TaskOutcomes]
    #: The commonest reason for an episode that ended without an answer, by its outcome: "failed" or "lost".
    reasons: Mapping[str, str]
    stop: Stop | None
    #: The stage of training that comes next, if all that have begun are sealed.
    next_stage: str | None
    #: How many test cases an earlier test had used.
    looked_at: int
    #: How many losses the author could be shown.
    lost_in_practice: int
    supplies: Mapping[str, CaseSupply]
    #: For each task whose cases are private, the share of them whose nearest neighbour has the same answer.
    neighbour_accuracy: Mapping[str, float]
    #: If no task has both wins and losses, an answer by which the user can judge the scorer.
    sample: Step | None

    def total(self, figure: Literal["episodes", "won", "failed", "unanswered"]) -> int:
        return sum(getattr(each, figure) for each in self.outcomes)

    @property
    def counts_iterations(self) -> bool:
        """Whether `iterations` is the budget of training, as under the protocols with a gate."""
        return self.project.training.protocol != "search" or bool(self.training and self.training.search is None)

    @property
    def test_size(self) -> int:
        """The number of test cases of the largest task."""
        return max((len(task.pairs) + task.left_out for task in self.results.tasks), default=0)


def facts_of(run: VerifiedRun, project: Project, metrics: Metrics) -> RunFacts:
    with query.over(run.folders("explore", "analyse", "train", *TESTS)) as connection:
        outcomes = [TaskOutcomes(*row) for row in with_memory_limit(connection, _BY_TASK)]
        reasons = dict(with_memory_limit(connection, _REASONS))
        [(looked_at,)] = with_memory_limit(connection, _LOOKED_AT)
        [(lost_in_practice,)] = with_memory_limit(connection, _LOST_IN_PRACTICE)
    handoff = run.output("discover", Handoff)
    split = [(task, handoff.pools[task.id]) for task in project.tasks if handoff and task.id in handoff.pools]
    tells_apart = any(0 < each.won < each.episodes - each.failed for each in outcomes)
    exploration = None if tells_apart else run.output("explore", Exploration)
    is_between = all(stage.sealed for stage in run.stages.values()) and not project.given.only_tests
    return RunFacts(
        folder=Path(run.name),
        project=project,
        stages=run.stages.keys(),
        training=run.training,
        results=run.results,
        metrics=metrics.runs[0],
        usage=metrics.model_usage,
        outcomes=outcomes,
        reasons=reasons,
        stop=run.stop,
        next_stage=next((name for name in WHOLE_RUN if name not in run.stages), None) if is_between else None,
        looked_at=looked_at,
        lost_in_practice=lost_in_practice,
        supplies={task.id: _supply(project, task, pools.test) for task, pools in split},
        neighbour_accuracy={task.id: _neighbour_accuracy(pools.practice) for task, pools in split if task.is_private},
        sample=_sample(exploration.episodes) if exploration else None,
    )


def _supply(project: Project, task: Task, test: Sequence[Case]) -> CaseSupply:
    if task.has_own_agent or any(case.instance.keys() != {"seed"} for case in test):
        return "listed"
    wanted = task.split.test if isinstance(task.split, PoolSizes) else project.evaluation.instances
    return "generated" if len(test) >= wanted else "scarce"


def _neighbour_accuracy(cases: Sequence[Case]) -> float:
    """The share of the cases with an `answer` that their nearest neighbour gets right. 0 if they are too few."""
    solved = [
        SolvedCase(case=case.id, text=_question(case), answer=legible(case.instance["answer"]))
        for case in cases[:_MOST_NEIGHBOURS]
        if "answer" in case.instance
    ]
    if len(solved) < _LEAST_NEIGHBOURS:
        return 0
    bank = ExampleBank(cases=tuple(solved))
    return fmean(bank.search(each.text, 1, each.case)[0][0].answer == each.answer for each in solved)


def _question(case: Case) -> str:
    asked = {key: value for key, value in case.instance.items() if key != "answer"}
    return " ".join(map(str, leaves(asked)))[:_TEXT_CHARS]


def _sample(episodes: Iterable[Episode]) -> Step | None:
    """The answer that is likeliest to be scored wrongly: a lost one that its case holds, or a won one that it lacks."""

    def is_plausible(episode: Episode) -> bool:
        return episode.won == (str(episode.steps[-1].decision.action) in map(str, episode.case.instance.values()))

    answered = [each for each in episodes if each.scored and each.steps]
    return min(answered, key=is_plausible).steps[-1] if answered else None
