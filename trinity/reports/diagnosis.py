"""A run's outcome, its cause and the next steps. The page, the terminal, Python and the Prefect UI all show this."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from trinity.core.data import legible
from trinity.core.errors import SUSPECT_THE_SCORER
from trinity.core.statistics import cases_for_margin, cases_to_confirm
from trinity.core.text import counted
from trinity.harness.export import baseline_of
from trinity.harness.module import BARE
from trinity.ledger.records import Stop
from trinity.ledger.records.results import TODAY
from trinity.ledger.records.training import BUDGET_SPENT, NO_EXAMPLES
from trinity.ledger.run import TEAMS
from trinity.ledger.scores import MANY_FAILURES, Score
from trinity.reports.facts import RunFacts, facts_of
from trinity.reports.metrics import Metrics, RunMetrics
from trinity.reports.steps import Advisor, FrontEnd, NextStep
from trinity.reports.training import GatedChange, RacedCandidate
from trinity.reports.verified import VerifiedRun
from trinity.reports.words import code, named, percent, points, result, sentences, version_claim

#: A gain that takes more test cases than this to prove is better made larger first.
_MOST_CASES = 5000
_QUOTED_CHARS = 130
_SET_UP = "set-up"
_REMOVE_CAUSE = "Remove the cause of that error."
_USED_UP = (
    "This run's test cases are used up, so a new claim needs fresh ones. Testing on them again is marked as a second "
    "look, which widens the interval."
)


@dataclass(frozen=True)
class RunDiagnosis:
    """Its sentences are prose with code spans, but for the headline and the result, which hold nobody else's text."""

    outcome: Literal["better", "unproven", "unchanged", "worse", "broken", "unfinished"]
    headline: str
    #: What was tried, and why it came out as it did.
    cause: str
    #: One or two, the likeliest to help first.
    steps: Sequence[NextStep]
    #: The sealed test's figures, if there are any.
    result: str = ""
    caution: str = ""

    @property
    def verdict(self) -> str:
        return f"{self.headline}: {self.result}." if self.result else f"{self.headline}."

    def lines(self) -> list[str]:
        """As plain text."""
        steps = [f"{number}. {each.title}. {each.how} {each.price}." for number, each in enumerate(self.steps, 1)]
        return [*filter(None, [self.verdict, self.cause, "What to do next:", *steps, self.caution])]


def diagnose(run: VerifiedRun, metrics: Metrics, front_end: FrontEnd = "terminal") -> RunDiagnosis | None:
    """Explain a run, whose own `metrics` these are. None for a team's run or a first stage, unless it stopped."""
    if run.project is None or (metrics.overall is None and {"profile", *TEAMS} & run.stages.keys()):
        return _stopped(run.stop, _launch_again) if run.stop else None
    if run.project.given.versions:
        found = _of_comparison(metrics.runs[0], run.stop)
    else:
        found = diagnosis_from(facts_of(run, run.project, metrics), front_end)
    if run.judge is None or found.outcome == "unfinished":
        return found
    return replace(found, headline=f"{found.headline} (judged)", cause=f"The judge {run.judge.record}. {found.cause}")


def diagnosis_from(facts: RunFacts, front_end: FrontEnd = "terminal") -> RunDiagnosis:
    advisor = Advisor(facts, front_end)
    if (score := facts.metrics.overall) is None:
        return _unfinished(facts, advisor)
    if (margin := facts.metrics.margin) is not None:
        return _of_saving(facts, score, margin, advisor)
    if score.verdict == "better":
        found = _better(facts, advisor)
    elif score.verdict == "worse":
        found = _worse(facts, advisor)
    elif score.same_agent:
        found = _broken(facts, advisor) or _unchanged(facts, advisor)
    else:
        found = _broken(facts, advisor) or _unproven(facts, score, advisor)
    cause, steps = sentences(_what_was_tried(facts), found.cause), found.steps
    if found.outcome != "broken":
        if never_won := [each.task for each in facts.outcomes if each.is_flat and not each.won]:
            cause += f" No episode of {named(never_won)} was won, so it is too hard or it is scored wrongly."
        if why := _why_examples_would_help(facts):
            steps = [steps[0], advisor.allow_examples(why)]
    caution = _USED_UP * (found.outcome != "better")
    return replace(found, cause=cause, steps=steps, result=result(score), caution=caution)


def _of_comparison(run: RunMetrics, stop: Stop | None) -> RunDiagnosis:
    if (version := run.deciding_version) is None:
        return _stopped(stop, _launch_again)
    if run.scored_nothing:
        step = NextStep(
            "Check the scorer", "Read some answers on the page, then compare again.", "No reply is paid twice"
        )
        cause = f"No version scored on any case, so the comparison shows nothing. {SUSPECT_THE_SCORER}"
        return RunDiagnosis("broken", "The scorer passes no answer", cause, [step])
    first, subject = run.versions[0], "The new version" if len(run.versions) == 2 else "A new version"
    cause = version_claim(version, first)
    if version.is_worse:
        step = NextStep("Keep what you have", "Then read the cases that were made worse, on the page.", "Free")
        return RunDiagnosis("worse", f"{subject} is worse", cause, [step])
    if version.verdict != "unclear":
        how = "If you tuned it on these cases, confirm that on new ones first."
        return RunDiagnosis("better", f"{subject} is {version.verdict}", cause, [NextStep("Switch", how, "Free")])
    how = "A loss or a gain within that interval is not ruled out. Four times the cases would halve it."
    step = NextStep("Add cases, if that is too wide", how, "Only the new cases are paid for")
    return RunDiagnosis("unproven", "No difference is proven", cause, [step])


def _of_saving(facts: RunFacts, score: Score, margin: float, advisor: Advisor) -> RunDiagnosis:
    """Explain a run whose goal is cost."""
    allowed, (low, high) = f"the margin of {100 * margin:g} points", (end / score.width for end in score.interval)
    share = "an unknown share" if score.cost_ratio is None else f"{100 * score.cost_ratio:.3g}%"
    worst = f"At worst it loses {-100 * low:.1f} points, against {allowed}." * (low < 0)
    chosen = named([each.chosen for each in facts.metrics.gate_choices.values() if each.chosen != TODAY])
    saving = f"With {chosen or 'the harness'}, an episode costs {share} of what it does today."
    never_fails = facts.total("won") == facts.total("episodes")
    doubt = "Every model won every episode, so check that the scorer can fail an answer." * never_fails
    cause = sentences(saving, _cases_moved(facts), worst, doubt, _earlier_looks(facts))
    # After a headline on cost, bare points would read as the saving.
    figures = "its score changed by " * (not score.same_agent) + result(score)
    if score.verdict == "cheaper":
        return RunDiagnosis("better", "The agent is cheaper", cause, [advisor.ship()], figures)
    steps = [advisor.train("Try other models", "Add some that are priced between the cheap ones and today's.")]
    if score.same_agent:
        if facts.test_size < (needed := cases_for_margin(margin)):
            steps.insert(0, advisor.train("Give it more cases", cases=_rounded_up(needed)))
        cause = f"On the gate cases, nothing cheaper was clearly within {allowed}."
        found = RunDiagnosis("unchanged", "No saving was found", cause, steps)
    elif score.verdict == "worse":
        keep = NextStep("Keep your agent as it is", "The report shows each case that was made worse.", "Free")
        found = RunDiagnosis("worse", "The cheaper agent is worse", cause, [keep, *steps])
    else:
        spare = score.gain / score.width + margin
        if spare > 0 and (needed := cases_to_confirm(spare, (high - low) / 2, facts.test_size)) <= _MOST_CASES:
            steps.insert(0, advisor.prove(_rounded_up(needed)))
        found = RunDiagnosis("unproven", "The saving is not proven", cause, steps)
    broken = _failing(facts, advisor) if facts.total("won") else _broken(facts, advisor)
    return replace(broken or found, result=figures, caution=_USED_UP)


def _better(facts: RunFacts, advisor: Advisor) -> RunDiagnosis:
    cause = sentences(_cases_moved(facts), _earlier_looks(facts))
    if harmed := [each.task_id for each in facts.metrics.scores if each.verdict == "worse"]:
        cause += f" It harms {named(harmed)}, which should keep the bare agent."
    return RunDiagnosis("better", "The trained agent is better", cause, [advisor.ship()])


def _earlier_looks(facts: RunFacts) -> str:
    used = f"But an earlier test had used {facts.looked_at:,} of its cases, so the result may be overstated."
    allowed = f"The interval allows for {facts.results.looks} looks." * (facts.results.looks > 1)
    return sentences(used, allowed) if facts.looked_at else ""


def _worse(facts: RunFacts, advisor: Advisor) -> RunDiagnosis:
    worst = min(facts.metrics.scores, key=lambda each: each.gain / each.width)
    cause = _cases_moved(facts) + f" {code(worst.task_id, 40)} lost most." * (len(facts.metrics.scores) > 1)
    cause += " What helped on the training cases did not hold on these." * bool(facts.training)
    how = "Do not ship this harness. The report shows each case it broke."
    train = advisor.train_longer("Train again, for longer") if facts.training else advisor.train("Train on these tasks")
    return RunDiagnosis(
        "worse", "The trained agent is worse", cause, [NextStep("Keep your agent as it is", how, "Free"), train]
    )


def _unproven(facts: RunFacts, score: Score, advisor: Advisor) -> RunDiagnosis:
    improve = _ways_to_improve(facts, advisor)
    if score.gain <= 0:
        cause = f"{_cases_moved(facts)} It is delivered all the same, but nothing here speaks for shipping it."
        return RunDiagnosis("unproven", "The change shows no gain", cause, improve)
    margin = (score.interval[1] - score.interval[0]) / 2
    cases = _rounded_up(cases_to_confirm(score.gain / score.width, margin / score.width, facts.test_size))
    cause = f"{_cases_moved(facts)} Chance alone could do that, so it is delivered but unproven."
    if cases > _MOST_CASES:
        cause += f" A proof takes {cases:,} cases."
        return RunDiagnosis("unproven", "The gain is too small to prove", cause, improve)
    return RunDiagnosis("unproven", "The gain is not proven", cause, [advisor.prove(cases), improve[0]])


def _unchanged(facts: RunFacts, advisor: Advisor) -> RunDiagnosis:
    if facts.training and not facts.lost_in_practice:
        cause = "The agent lost no episode in practice, so the author had no failure to learn from."
        how = (
            "It needs feedback on bad replies."
            if facts.project.traffic_task
            else "Add cases that your agent gets wrong."
        )
        steps = [advisor.train("Train on harder cases", how)]
    else:
        cause, steps = _why_none_was_kept(facts), _ways_to_improve(facts, advisor)
    return RunDiagnosis("unchanged", "No change was kept", cause, steps)


def _failing(facts: RunFacts, advisor: Advisor) -> RunDiagnosis | None:
    """Find so many technical failures that they decide the verdict."""
    episodes, failed = facts.total("episodes"), facts.total("failed")
    left_out = sum(task.left_out for task in facts.results.tasks)
    tested = left_out + sum(len(task.pairs) for task in facts.results.tasks)
    if failed >= MANY_FAILURES * episodes or left_out >= MANY_FAILURES * tested:
        part, cause = _failures(facts)
        cause += " A claim must hold however those would have ended, and none does."
        return RunDiagnosis("broken", f"The {part} fails", cause, [advisor.train(f"Fix the {part}", _REMOVE_CAUSE)])
    return None


def _broken(facts: RunFacts, advisor: Advisor) -> RunDiagnosis | None:
    """Find a fault that leaves training and the test nothing to measure."""
    if failing := _failing(facts, advisor):
        return failing
    episodes, won, failed = facts.total("episodes"), facts.total("won"), facts.total("failed")
    if won == 0 and all(each.is_flat for each in facts.outcomes):
        if 2 * (unanswered := facts.total("unanswered")) > episodes:
            cause = f"{unanswered:,} of {episodes:,} episodes ended with {code(facts.reasons['lost'], _QUOTED_CHARS)}."
            step = advisor.train("Let it finish", "Fix that, or raise the limit that it names.")
            return RunDiagnosis("broken", "The agent never finishes", f"{cause} None was won.", [step])
        cause = f"All {episodes - failed:,} episodes scored the same, so there was nothing to go by.{_sample(facts)}"
        check = advisor.train("Check the scorer", "If a right answer scores no higher, fix it.")
        has_author = facts.training is not None and facts.project.training.goal != "cost"
        steps = [check, advisor.stronger_author()] if has_author else [check]
        return RunDiagnosis("broken", "The scorer passes no answer", cause, steps)
    if won == episodes - failed:
        cause = f"All {won:,} episodes were won, so there was no failure to learn from.{_sample(facts)}"
        check = advisor.train("Check the scorer", "If it passes a wrong answer, fix it. If not, find harder cases.")
        return RunDiagnosis("broken", "The scorer passes every answer", cause, [check])
    ends = [
        end for each in facts.outcomes if each.scores_vary for end in (each.lowest, each.highest) if end is not None
    ]
    if won == 0 and ends and all(task.objective is None for task in facts.project.tasks):
        cause = f"Scores ran from {min(ends):g} to {max(ends):g}, but only wins count, and no episode was won."
        ranged = {} if min(ends) >= 0 and max(ends) <= 1 else {"task.score_range": [min(*ends, 0), max(ends)]}
        first = "If the scorer can go beyond those, give its whole range." * bool(ranged)
        step = advisor.train("Train on the score", first, {"task.objective": "score"} | ranged)
        return RunDiagnosis("broken", "The scores are not counted", cause, [step])
    return None


def _unfinished(facts: RunFacts, advisor: Advisor) -> RunDiagnosis:
    is_halted = facts.stop is not None and facts.stop.cause == "error"
    if any(2 * each.failed > each.episodes for each in facts.outcomes):
        part, cause = _failures(facts)
        # Unless the user's own code is to blame, the error that halted the run says more.
        if part != _SET_UP or not is_halted:
            step = advisor.resume(f"Fix the {part}", _REMOVE_CAUSE)
            return RunDiagnosis("broken", f"The {part} fails", cause, [step])
    if is_halted:
        return _stopped(facts.stop, advisor.resume)
    if stage := facts.next_stage:
        cause = f"The stages before `{stage}` are done."
        return RunDiagnosis("unfinished", "No sealed test yet", cause, [advisor.run_stage(stage)])
    found = _stopped(facts.stop, advisor.resume)
    return replace(found, steps=[*found.steps, *advisor.finish()])


def _stopped(stop: Stop | None, resume: Callable[[str, str], NextStep]) -> RunDiagnosis:
    """Explain a stage that has no seal. `resume` makes the step, from its title and what to do first."""
    if stop is None:
        step = resume("Let it go on", "If it was killed, nothing is lost.")
        return RunDiagnosis("unfinished", "No sealed test yet", "It is still running, or it was killed.", [step])
    said = f"It stopped with {code(stop.text, 600)}"
    if stop.cause == "error":
        step = resume("Fix the cause", "Fix what that message names.")
        return RunDiagnosis("broken", "The run was halted", said, [step])
    if stop.cause == "cap":
        step = resume("Raise the cap", "Raise the limit that the message names.")
        return RunDiagnosis("unfinished", "The run stopped at its cap", said, [step])
    cause = "It was cancelled, paused or interrupted, and nothing is lost."
    return RunDiagnosis("unfinished", "The run was stopped", cause, [resume("Go on", "Leave its folder as it is.")])


def _launch_again(title: str, first: str) -> NextStep:
    return NextStep(title, f"{first} Then launch it again.", "No reply is paid for twice")


def _failures(facts: RunFacts) -> tuple[str, str]:
    """Return the part that causes the technical failures, and a sentence on them."""
    reason = facts.reasons.get("failed", "")
    # All that these two drivers do in a step is to score an answer.
    only_scores = all(task.has_own_agent or task.driver == "dataset" for task in facts.project.tasks)
    error = reason.removeprefix("the driver failed in step: ") if only_scores else reason
    part = "scorer" if error != reason else "driver" if error.startswith("the driver") else _SET_UP
    counts = f"{facts.total('failed'):,} of {facts.total('episodes'):,} episodes"
    return part, f"{counts} could not be scored, most often because of {code(error, 2 * _QUOTED_CHARS)}."


def _sample(facts: RunFacts) -> str:
    if (step := facts.sample) is None:
        return ""
    link, text = ("with the feedback", step.feedback) if step.feedback else ("to", step.observation.text)
    return f" One answer was {code(legible(step.decision.action), 60)}, {link} {code(text, _QUOTED_CHARS)}."


def _cases_moved(facts: RunFacts) -> str:
    differences = [pair.trained - pair.base for task in facts.results.tasks for pair in task.pairs]
    better, worse = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    improved = counted(better, "test case") if better else "no test case"
    against = " than the harness that you run today" * (facts.metrics.baseline != BARE)
    return f"The harness made {improved} better and {worse or 'none'} worse{against}."


def _what_was_tried(facts: RunFacts) -> str:
    if (training := facts.training) is None:
        return ""
    # What the user runs today enters the search as a candidate, but is no change.
    served = {baseline_of(facts.project, task.id).without_skill().id for task in facts.project.tasks}
    labels = (harness.label for harness in training.harnesses.values() if harness.id not in served)
    kept = named([*dict.fromkeys(part for label in labels for part in label.split(" + ") if part != BARE)])
    tried = [each for each in facts.metrics.candidates if facts.metrics.baseline == BARE or each.origin != "inherit"]
    played = f" in {training.search.episodes:,} episodes" if training.search else ""
    if count := len(tried or facts.metrics.changes):
        return f"Training tried {counted(count, 'change')}{played}, and kept {kept or 'none'}."
    return f"Training kept {kept}." if kept else f"Training tried no change{played}."


def _why_none_was_kept(facts: RunFacts) -> str:
    if facts.metrics.baseline != BARE:
        return "Nothing was clearly ahead of the harness that you run today."
    if facts.training is None or any(not each.is_bare for each in facts.training.harnesses.values()):
        return "The router chose the bare agent for every task."
    if facts.metrics.changes:
        why = _none_passed_the_gate(facts.metrics.changes)
    elif facts.metrics.candidates:
        why = _none_won_its_race(facts.metrics.candidates, _would_have_gone_on(facts))
    elif _would_have_gone_on(facts):
        why = "The budget ran out before the first change was proposed."
    else:
        why = "Practice had losses, but the author proposed nothing usable for them."
    return why + " Training was ended early." * facts.training.finished_early


def _none_won_its_race(candidates: Sequence[RacedCandidate], out_of_budget: bool) -> str:
    if not (raced := [each for each in candidates if each.lead is not None]):
        [(problem, _)] = Counter(each.problem for each in candidates).most_common(1)
        return f"Each was rejected before it could play, most often because {code(problem, _QUOTED_CHARS)}."
    best = max(raced, key=lambda each: each.lead or 0)
    return (
        f"Nothing was clearly ahead of the bare agent. The best, {code(best.summary, _QUOTED_CHARS)}, stood at "
        f"{points(best.lead or 0)} points, give or take {round(100 * (best.error or 0))}, after "
        f"{counted(best.episodes, 'episode')}." + " Then the budget ran out." * out_of_budget
    )


def _none_passed_the_gate(changes: Sequence[GatedChange]) -> str:
    best = max(changes, key=lambda each: each.wins - each.losses)
    counts = f"won {best.wins} and lost {best.losses} of {counted(best.pairs, 'pair')}"
    return f"None passed the gate. The best, {code(best.module)}, {counts}."


def _would_have_gone_on(facts: RunFacts) -> bool:
    """Whether only its budget ended training. The protocols with a gate always play all their iterations."""
    search = facts.metrics.search
    if facts.training and facts.training.finished_early:
        return True
    if facts.counts_iterations:
        return bool(facts.metrics.changes or facts.metrics.candidates)
    return search is not None and any(each.ending == BUDGET_SPENT for each in search.deliveries)


def _ways_to_improve(facts: RunFacts, advisor: Advisor) -> list[NextStep]:
    if facts.training is None:
        return [advisor.train("Train on these tasks")]
    candidates = facts.metrics.candidates
    most_rejected = 2 * sum(bool(each.problem) for each in candidates) > len(candidates)
    longer = [advisor.train_longer("Search for longer")] if _would_have_gone_on(facts) else []
    return [advisor.stronger_author(), *longer] if most_rejected else [*longer, advisor.stronger_author()]


def _why_examples_would_help(facts: RunFacts) -> str | None:
    """The evidence that a task whose cases are private would gain from them as examples, if there is any."""
    for score in facts.metrics.scores if facts.training else ():
        if (
            score.task_id in facts.neighbour_accuracy
            and (right := facts.neighbour_accuracy[score.task_id]) > score.trained
        ):
            return f"For {percent(right)} of the practice cases, the most similar other one has the same answer."
    if any(each.problem == NO_EXAMPLES for each in facts.metrics.candidates):
        return "A change was rejected only because it reads examples."
    return None


def _rounded_up(count: int) -> int:
    """Round up to two significant figures."""
    unit: int = 10 ** max(len(str(count)) - 2, 1)
    return unit * math.ceil(count / unit)
