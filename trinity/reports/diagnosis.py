"""A run's outcome, its cause and the next steps. The page, the terminal, Python and the Prefect UI all show this."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trinity.core.data import legible
from trinity.core.statistics import cases_to_confirm
from trinity.core.text import counted
from trinity.harness.module import BARE
from trinity.ledger.records.episodes import Episode, Exploration
from trinity.ledger.run import TEAMS
from trinity.ledger.scores import Score
from trinity.reports import words
from trinity.reports.facts import EpisodeFacts, facts_of, why_examples_would_help
from trinity.reports.metrics import Metrics, RunMetrics
from trinity.reports.steps import Advisor, NextStep, Surface
from trinity.reports.verified import VerifiedRun
from trinity.reports.words import code, named, points

RunOutcome = Literal["better", "unproven", "unchanged", "worse", "broken", "unfinished"]

#: With this share of technical failures, they and not the harness decide the verdict.
_MANY_FAILURES = 0.1
#: A gain that takes more test cases than this to prove is better made larger first.
_MOST_CASES = 5000
_QUOTED_CHARS = 130
_MEND = "Remove the cause of that error."
_USED_UP = (
    "This run's test cases are used up, so a new claim needs fresh ones. Testing on them again is marked as a second "
    "look, which widens the interval."
)


class Finding(NamedTuple):
    outcome: RunOutcome
    headline: str
    cause: str
    steps: Sequence[NextStep]


@dataclass(frozen=True)
class RunDiagnosis:
    """Its sentences are prose with code spans, but for the headline and the result, which hold nobody else's text."""

    outcome: RunOutcome
    headline: str
    #: The sealed test's figures, or "".
    result: str
    #: What was tried, and why it came out as it did.
    cause: str
    #: One or two, the likeliest to help first.
    steps: Sequence[NextStep]
    caution: str

    @property
    def verdict(self) -> str:
        return f"{self.headline}: {self.result}." if self.result else f"{self.headline}."

    def lines(self) -> list[str]:
        """As plain text."""
        steps = [f"{number}. {each.title}. {each.how} {each.price}." for number, each in enumerate(self.steps, 1)]
        return [*filter(None, [self.verdict, self.cause, "What to do next:" * bool(steps), *steps, self.caution])]


def diagnose(source: VerifiedRun, metrics: Metrics, surface: Surface = "terminal") -> RunDiagnosis | None:
    """Explain a run, whose own `metrics` these are. None for a team's, and for one with no sealed stage."""
    [run], project = metrics.runs, source.project
    if project is None or (run.overall is None and {"profile", *TEAMS} & source.stages.keys()):
        return None
    advisor, facts = Advisor(source, project, metrics, surface), facts_of(source)
    if (score := run.overall) is None:
        outcome, headline, cause, steps = _unfinished(source, facts, advisor)
        return RunDiagnosis(outcome, headline, "", cause, steps, "")
    if score.verdict == "better":
        found = _better(source, run, facts, advisor)
    elif score.verdict == "worse":
        found = _worse(source, run, advisor)
    elif score.same_agent:
        found = _broken(source, facts, advisor) or _unchanged(source, run, facts, advisor)
    else:
        found = _broken(source, facts, advisor) or _unproven(source, run, score, advisor)
    cause = " ".join(filter(None, [what_was_tried(source, run), found.cause]))
    if found.outcome != "broken" and (flat := [each.task for each in facts.tasks if each.is_flat and not each.won]):
        cause += f" No episode of {named(flat)} was won, so it is too hard or it is scored wrongly."
    caution = _USED_UP * (found.outcome != "better")
    steps = found.steps
    if found.outcome != "broken" and (why := why_examples_would_help(source, run)):
        steps = [*steps[:1], advisor.allow_examples(why)]
    return RunDiagnosis(found.outcome, found.headline, words.result(score), cause, steps, caution)


def _better(source: VerifiedRun, run: RunMetrics, facts: EpisodeFacts, advisor: Advisor) -> Finding:
    harmed = [each.task_id for each in run.scores if each.verdict == "worse"]
    cause = _moved(source) + f" It harms {named(harmed)}, which should keep the bare agent." * bool(harmed)
    if not facts.looked_at:
        return Finding("better", words.CLAIMS["better"], cause, [advisor.ship()])
    cause += f" But an earlier test had used {facts.looked_at:,} of its cases, so the gain may be overstated."
    cause += f" The interval allows for {source.results.looks} looks." * (source.results.looks > 1)
    return Finding("better", words.CLAIMS["better"], cause, [advisor.prove(advisor.tested), advisor.ship()])


def _worse(source: VerifiedRun, run: RunMetrics, advisor: Advisor) -> Finding:
    worst = min(run.scores, key=lambda each: each.gain / each.width)
    cause = _moved(source) + f" {code(worst.task_id, 40)} lost most." * (len(run.scores) > 1)
    if source.training:
        cause += " What helped on the training cases did not hold on these."
    keep = NextStep(
        "Keep your agent as it is", "Do not ship this harness. The report shows each case it broke.", "Free"
    )
    if source.training is None:
        return Finding("worse", words.CLAIMS["worse"], cause, [keep, advisor.mend("Train on these tasks", "")])
    return Finding("worse", words.CLAIMS["worse"], cause, [keep, advisor.search_longer("Train again, for longer")])


def _unproven(source: VerifiedRun, run: RunMetrics, score: Score, advisor: Advisor) -> Finding:
    improve = _ways_to_improve(source, run, advisor)
    if score.gain <= 0:
        cause = f"{_moved(source)} It is delivered all the same, but nothing here speaks for shipping it."
        return Finding("unproven", "The change shows no gain", cause, improve)
    cases = _rounded_up(cases_to_confirm(score.gain / score.width, _margin(score), advisor.tested))
    cause = f"{_moved(source)} Chance alone could do that, so it is delivered but unproven."
    if cases > _MOST_CASES:
        return Finding("unproven", "The gain is too small to prove", f"{cause} A proof takes {cases:,} cases.", improve)
    return Finding("unproven", "The gain is not proven", cause, [advisor.prove(cases), *improve[:1]])


def _unchanged(source: VerifiedRun, run: RunMetrics, facts: EpisodeFacts, advisor: Advisor) -> Finding:
    if source.training and not facts.lost_in_practice:
        cause = "The agent lost no episode in practice, so the author had no failure to learn from."
        steps = [advisor.mend("Train on harder cases", "Add cases that your agent gets wrong.")]
    else:
        cause, steps = why_none_was_kept(source, run), _ways_to_improve(source, run, advisor)
    return Finding("unchanged", "No change was kept", cause, steps)


def _ways_to_improve(source: VerifiedRun, run: RunMetrics, advisor: Advisor) -> list[NextStep]:
    if source.training is None:
        return [advisor.mend("Train on these tasks", "")]
    candidates = run.search.candidates if run.search else []
    most_rejected = 2 * sum(bool(each.problem) for each in candidates) > len(candidates)
    longer = [advisor.search_longer()] if ran_out_of_budget(source, run) else []
    return [advisor.stronger_author(), *longer] if most_rejected else [*longer, advisor.stronger_author()]


def _broken(source: VerifiedRun, facts: EpisodeFacts, advisor: Advisor) -> Finding | None:
    """Find a fault that leaves training and the test nothing to measure."""
    episodes, failed = facts.total("episodes"), facts.total("failed")
    left_out = sum(task.left_out for task in source.results.tasks)
    tested = left_out + sum(len(task.pairs) for task in source.results.tasks)
    if failed >= _MANY_FAILURES * episodes or left_out >= _MANY_FAILURES * tested:
        part, cause = _failures(source, facts)
        cause += " A claim must hold however those would have ended, and none does."
        return Finding("broken", f"The {part} fails", cause, [advisor.mend(f"Mend the {part}", _MEND)])
    if facts.total("won") == 0 and all(each.is_flat for each in facts.tasks):
        if 2 * (unanswered := facts.total("unanswered")) > episodes:
            cause = f"{unanswered:,} of {episodes:,} episodes ended with {code(facts.unanswered, _QUOTED_CHARS)}."
            step = advisor.mend("Let it finish", "Mend that, or raise the limit that it names.")
            return Finding("broken", "The agent never finishes", f"{cause} None was won.", [step])
        cause = (
            f"All {episodes - failed:,} episodes scored the same, so training had nothing to go by. {_sample(source)}"
        )
        check = advisor.mend("Check the scorer", "If a right answer scores no higher, mend it.")
        return Finding("broken", "The scorer passes no answer", cause.strip(), [check, advisor.stronger_author()])
    if facts.total("won") == episodes - failed:
        cause = f"All {episodes - failed:,} episodes were won, so there was no failure to learn from. {_sample(source)}"
        check = advisor.mend("Check the scorer", "If it passes a wrong answer, mend it. If not, find harder cases.")
        return Finding("broken", "The scorer passes every answer", cause.strip(), [check])
    assert source.project is not None
    ignored = [each for each in facts.tasks if each.scores_vary and not each.won]
    if facts.total("won") == 0 and all(task.objective is None for task in source.project.tasks) and ignored:
        ends = [end for each in ignored for end in (each.lowest, each.highest) if end is not None]
        cause = f"Scores ran from {min(ends):g} to {max(ends):g}, but only wins count, and no episode was won."
        ranged = {} if min(ends) >= 0 and max(ends) <= 1 else {"task.score_range": [min(*ends, 0), max(ends)]}
        first = "If the scorer can go beyond those, give its whole range." * bool(ranged)
        step = advisor.mend("Train on the score", first, {"task.objective": "score"} | ranged)
        return Finding("broken", "The scores are not counted", cause, [step])
    return None


def _unfinished(source: VerifiedRun, facts: EpisodeFacts, advisor: Advisor) -> Finding:
    if facts.halt:
        step = advisor.resume("Mend the cause", "Mend what that message names.")
        return Finding("broken", "The run was halted", f"It stopped with {code(facts.halt, 300)}", [step])
    if any(2 * each.failed > each.episodes for each in facts.tasks):
        part, cause = _failures(source, facts)
        return Finding("broken", f"The {part} fails", cause, [advisor.resume(f"Mend the {part}", _MEND)])
    step = advisor.resume("Let it go on", "If it has stopped at its cap, raise that.")
    cause = "It is still running, or it stopped before the test."
    return Finding("unfinished", "No sealed test yet", cause, [step, *advisor.finish()])


def _failures(source: VerifiedRun, facts: EpisodeFacts) -> tuple[str, str]:
    """Return the part that causes the technical failures, and a sentence on them."""
    assert source.project is not None
    # All that these two drivers do in a step is to score an answer.
    scores = all(task.driver in ("agent", "dataset") for task in source.project.tasks)
    error = facts.failure.removeprefix("the driver failed in step: ") if scores else facts.failure
    part = "scorer" if error != facts.failure else "driver" if error.startswith("the driver") else "set-up"
    counts = f"{facts.total('failed'):,} of {facts.total('episodes'):,} episodes"
    return part, f"{counts} could not be scored, most often because of {code(error, 2 * _QUOTED_CHARS)}."


def _sample(source: VerifiedRun) -> str:
    """A practice episode's answer and what was said of it, by which to judge the scorer."""
    output = source.output("explore")
    episodes = Exploration.model_validate_json(output).episodes if output else ()
    if not (answered := [each for each in episodes if each.scored and each.steps]):
        return ""
    # A lost answer that the case itself holds, or a won one that it does not, is the likeliest to be scored wrongly.
    odd = (each for each in answered if _holds_answer(each) != each.won)
    step = next(odd, answered[0]).steps[-1]
    answer = code(legible(step.decision.action), 60)
    if step.feedback:
        return f"One answer was {answer}, with the feedback {code(step.feedback, _QUOTED_CHARS)}."
    return f"One answer was {answer}, to {code(step.observation.text, _QUOTED_CHARS)}."


def _holds_answer(episode: Episode) -> bool:
    return str(episode.steps[-1].decision.action) in map(str, episode.case.instance.values())


def _moved(source: VerifiedRun) -> str:
    differences = [pair.trained - pair.base for task in source.results.tasks for pair in task.pairs]
    better, worse = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    mended = counted(better, "test case") if better else "no test case"
    against = " than the harness that you run today" * (source.results.base_arm != BARE)
    return f"The harness made {mended} better and {worse or 'none'} worse{against}."


def _margin(score: Score) -> float:
    return (score.interval[1] - score.interval[0]) / 2 / score.width


def _rounded_up(count: int) -> int:
    """To two figures."""
    unit: int = 10 ** max(len(str(count)) - 2, 1)
    return unit * math.ceil(count / unit)


_BUDGET_SPENT = "the budget is spent"


def what_was_tried(source: VerifiedRun, run: RunMetrics) -> str:
    if (training := source.training) is None:
        return ""
    kept = named([*dict.fromkeys(part for each in training.harnesses.values() for part in _parts(each.label))])
    count = len(run.search.candidates) if run.search else len(run.changes)
    played = f" in {training.search.episodes:,} episodes" if training.search else ""
    if not count:
        return f"Training tried no change{played}." if not kept else f"Training kept {kept}."
    return f"Training tried {counted(count, 'change')}{played}, and kept {kept or 'none'}."


def ran_out_of_budget(source: VerifiedRun, run: RunMetrics) -> bool:
    """Whether training would have gone on. Under a gate it always plays a fixed number of iterations."""
    if source.training and source.training.finished_early:
        return True
    return any(each.ending == _BUDGET_SPENT for each in run.search.deliveries) if run.search else bool(run.changes)


def why_none_was_kept(source: VerifiedRun, run: RunMetrics) -> str:
    if run.baseline != BARE:
        return "That is the harness of `start_from`, which you run today. Nothing was clearly ahead of it."
    if source.training is None or any(not each.is_bare for each in source.training.harnesses.values()):
        return "The router chose the bare agent for every task."
    cut = " Training was ended early." * source.training.finished_early
    return (_in_the_search(source, run) if run.search else _at_the_gate(run)) + cut


def _in_the_search(source: VerifiedRun, run: RunMetrics) -> str:
    assert run.search is not None
    candidates, spent = run.search.candidates, ran_out_of_budget(source, run)
    if not candidates:
        if spent:
            return "The budget ran out before the first change was proposed."
        return "Practice had losses, but the author proposed nothing for them."
    if not (raced := [each for each in candidates if each.lead is not None]):
        [(problem, _)] = Counter(each.problem for each in candidates).most_common(1)
        return f"Each was rejected before it could play, most often because {code(problem, _QUOTED_CHARS)}."
    best = max(raced, key=lambda each: each.lead or 0)
    return (
        f"Nothing was clearly ahead of the bare agent. The best, {code(best.summary, _QUOTED_CHARS)}, stood at "
        f"{points(best.lead or 0)} points, give or take {round(100 * (best.error or 0))}, after "
        f"{counted(best.episodes, 'episode')}." + " Then the budget ran out." * spent
    )


def _at_the_gate(run: RunMetrics) -> str:
    if not run.changes:
        return "The author proposed no module that passed its checks."
    best = max(run.changes, key=lambda each: each.wins - each.losses)
    return (
        f"None passed the gate. The best, {code(best.module)}, won {best.wins} and lost {best.losses} of "
        f"{counted(best.pairs, 'pair')}."
    )


def _parts(label: str) -> list[str]:
    return [part for part in label.split(" + ") if part != BARE]
