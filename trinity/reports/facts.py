"""What a run's episodes say about its scorer, its agent and its cases."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from trinity.adapters.playable import Case
from trinity.config.task import PoolSizes
from trinity.core.data import leaves, legible
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.ledger import query
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.training import NO_EXAMPLES
from trinity.ledger.run import TESTS
from trinity.reports.metrics import RunMetrics
from trinity.reports.verified import VerifiedRun
from trinity.reports.words import percent

#: Only a "generated" task has new cases for another seed. A "scarce" one generates them too, but has run out.
Supply = Literal["listed", "generated", "scarce"]

#: How an episode ends when the agent has given its answer.
_ANSWERED = "('the agent returned', 'the environment ended it')"
# A world has a scorer of its own.
_BY_TASK = f"""
SELECT task, count(*), count(*) FILTER (outcome = 'won'), count(*) FILTER (outcome = 'failed'),
    count(*) FILTER (outcome = 'lost' AND reason NOT IN {_ANSWERED}), min(score), max(score)
FROM episodes WHERE pool <> 'world' GROUP BY task ORDER BY task
"""
_REASONS = f"""
SELECT outcome, reason FROM episodes WHERE pool <> 'world' AND outcome <> 'won' AND reason NOT IN {_ANSWERED}
GROUP BY ALL ORDER BY count(*), reason
"""
_LOOKED_AT = "SELECT coalesce(max((payload->>'retrained')::INTEGER), 0) FROM latest WHERE kind = 'look'"
_LOST_IN_PRACTICE = """
SELECT count(*) FROM logged WHERE kind = 'episode' AND (payload->>'pool') IN ('practice', 'world')
    AND coalesce((payload->>'grade')::DOUBLE < 1, (payload->>'outcome') = 'lost')
"""
_HALTS = "SELECT payload->>'text' FROM latest WHERE kind = 'halt'"


@dataclass(frozen=True)
class TaskOutcomes:
    task: str
    episodes: int
    won: int
    #: Technical failures.
    failed: int
    #: Lost before the agent had answered, as by a crash or a spent budget.
    unanswered: int
    lowest: float | None
    highest: float | None

    @property
    def is_flat(self) -> bool:
        """No episode was told from any other."""
        return self.episodes > self.failed and self.won in (0, self.episodes - self.failed) and not self.scores_vary

    @property
    def scores_vary(self) -> bool:
        return self.lowest != self.highest


@dataclass(frozen=True)
class EpisodeFacts:
    tasks: list[TaskOutcomes]
    #: The commonest reason for a technical failure, and for a loss without an answer.
    failure: str
    unanswered: str
    halt: str
    #: The test cases that an earlier test had used, with another harness or set-up.
    looked_at: int
    #: The losses that the author could be shown.
    lost_in_practice: int

    def total(self, figure: str) -> int:
        return sum(getattr(each, figure) for each in self.tasks)


def facts_of(source: VerifiedRun) -> EpisodeFacts:
    with query.over(source.folders("explore", "analyse", "train", *TESTS)) as connection:
        tasks = [TaskOutcomes(*row) for row in query.with_memory_limit(connection, _BY_TASK)]
        reasons = dict(query.with_memory_limit(connection, _REASONS))
        halts = query.with_memory_limit(connection, _HALTS)
        [(looked_at,)] = query.with_memory_limit(connection, _LOOKED_AT)
        [(lost,)] = query.with_memory_limit(connection, _LOST_IN_PRACTICE)
    halt = halts[-1][0] if halts else ""
    return EpisodeFacts(tasks, reasons.get("failed", ""), reasons.get("lost", ""), halt, looked_at, lost)


def supplies_of(source: VerifiedRun) -> dict[str, Supply]:
    """Where each task's cases come from, judged by its test pool."""
    output, project = source.output("discover"), source.project
    if output is None or project is None:
        return {}
    pools, found = Handoff.model_validate_json(output).pools, dict[str, Supply]()
    for task in (task for task in project.tasks if task.id in pools):
        asked = task.split.test if isinstance(task.split, PoolSizes) else project.evaluation.instances
        cases = pools[task.id].test
        generated = not task.has_own_agent and all(case.instance.keys() == {"seed"} for case in cases)
        found[task.id] = "listed" if not generated else "generated" if len(cases) >= asked else "scarce"
    return found


_MOST_CASES, _LEAST_CASES, _TEXT_CHARS = 200, 10, 2000


def why_examples_would_help(source: VerifiedRun, run: RunMetrics) -> str | None:
    """A sentence with the evidence, or None if there is none."""
    if source.project is None or source.training is None or (output := source.output("discover")) is None:
        return None
    private = {task.id for task in source.project.tasks if task.is_private}
    pools = Handoff.model_validate_json(output).pools if private else {}
    for score in (each for each in run.scores if each.task_id in private):
        right = _nearest_answer_is_right([*pools[score.task_id].practice[:_MOST_CASES]])
        if right > score.trained:
            return f"For {percent(right)} of the practice cases, the most similar other one has the same answer."
    if run.search and any(each.problem == NO_EXAMPLES for each in run.search.candidates):
        return "A change was rejected only because it reads examples."
    return None


def _nearest_answer_is_right(cases: list[Case]) -> float:
    """The share of the cases with an `answer` that their nearest neighbour gets right. 0 if they are too few."""
    solved = [
        SolvedCase(case=case.id, text=_text_of(case), answer=legible(case.instance["answer"]))
        for case in cases
        if "answer" in case.instance
    ]
    if len(solved) < _LEAST_CASES:
        return 0
    bank = ExampleBank(cases=tuple(solved))
    return fmean(bank.search(each.text, 1, each.case)[0][0].answer == each.answer for each in solved)


def _text_of(case: Case) -> str:
    asked = {key: value for key, value in case.instance.items() if key != "answer"}
    return " ".join(map(str, leaves(asked)))[:_TEXT_CHARS]
