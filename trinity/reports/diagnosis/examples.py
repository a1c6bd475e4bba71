"""Whether a task whose cases are private would likely gain from using them as examples."""

from statistics import fmean

from trinity.adapters.worlds import Case
from trinity.core.data import leaves, legible
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.training import NO_EXAMPLES
from trinity.reports.metrics import RunMetrics
from trinity.reports.sources import Source
from trinity.reports.words import percent

_MOST_CASES, _LEAST_CASES, _TEXT_CHARS = 200, 10, 2000


def why_examples_would_help(source: Source, run: RunMetrics) -> str | None:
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
