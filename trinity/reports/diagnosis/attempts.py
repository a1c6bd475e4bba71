"""What training tried, and why nothing of it was kept."""

from collections import Counter

from trinity.core.text import counted
from trinity.harness.module import BARE
from trinity.reports.diagnosis.prose import code, named
from trinity.reports.metrics import RunMetrics
from trinity.reports.sources import Source
from trinity.reports.words import points

_BUDGET_SPENT, _QUOTED_CHARS = "the budget is spent", 110


def what_was_tried(source: Source, run: RunMetrics) -> str:
    if (training := source.training) is None:
        return ""
    kept = named([*dict.fromkeys(part for each in training.harnesses.values() for part in _parts(each.label))])
    count = len(run.search.candidates) if run.search else len(run.changes)
    played = f" in {training.search.episodes:,} episodes" if training.search else ""
    if not count:
        return f"Training tried no change{played}." if not kept else f"Training kept {kept}."
    return f"Training tried {counted(count, 'change')}{played}, and kept {kept or 'none'}."


def ran_out_of_budget(source: Source, run: RunMetrics) -> bool:
    """Whether training would have gone on. Under a gate it always plays a fixed number of iterations."""
    if source.training and source.training.finished_early:
        return True
    return any(each.ending == _BUDGET_SPENT for each in run.search.deliveries) if run.search else bool(run.changes)


def why_none_was_kept(source: Source, run: RunMetrics) -> str:
    if run.baseline != BARE:
        return "That is the harness of `start_from`, which you run today. Nothing was clearly ahead of it."
    if source.training is None or any(not each.is_bare for each in source.training.harnesses.values()):
        return "The router chose the bare agent for every task."
    cut = " Training was ended early." * source.training.finished_early
    return (_in_the_search(source, run) if run.search else _at_the_gate(run)) + cut


def _in_the_search(source: Source, run: RunMetrics) -> str:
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
