"""Metrics on standard output."""

from collections.abc import Sequence
from pathlib import Path

from trinity.cli.text import print_table, printable
from trinity.harness.module import BARE
from trinity.ledger.run import STAGES
from trinity.reports.metrics import Metrics, RunMetrics, measure
from trinity.reports.scores import Score, TaskScore

_CLAIMS = {
    "better": "The trained agent is better",
    "worse": "The trained agent is worse",
    "unclear": "No gain is claimed",
}


def print_metrics(runs: Sequence[Path], *, as_json: bool = False) -> None:
    metrics = measure(runs)
    if as_json:
        print(metrics.model_dump_json(indent=2, ensure_ascii=True))
        return
    for run in metrics.runs:
        if len(metrics.runs) > 1:
            print(f"\n== {run.run}")
        _print_changes(run)
        _print_scores(run)
    _print_spend(metrics)
    for warning in metrics.warnings:
        print(f"Warning: {printable(warning)}")


def _print_changes(run: RunMetrics) -> None:
    if not run.changes:
        print("\nLearnt: nothing. No gate reached a verdict.")
        return
    print("\nLearnt (each module against the harness without it, on matched pairs of gate instances)")
    print_table(
        ["module", "change", "tree node", "tried on", "pairs won", "lost", "played", "gate"],
        (
            [
                *(each.module, each.change, each.node, ", ".join(each.tasks)),
                *(each.wins, each.losses, each.pairs, "kept" if each.kept else "dropped"),
            ]
            for each in run.changes
        ),
    )


def _print_scores(run: RunMetrics) -> None:
    if run.overall is None:
        return
    print("\nSealed test")
    rows = [[score.task_id, score.cohort, *_figures(score), _helpers(score)] for score in run.scores]
    header = ["task", "cohort", "cases", "bare", "trained", "gain", "95% interval", "verdict", "modules that spoke"]
    print_table(header, [*rows, ["overall", "", *_figures(run.overall), ""]])
    if run.unhelped_tasks:
        print(printable(f"\nNo module that helps was found for: {', '.join(run.unhelped_tasks)}"))
    low, high = run.overall.interval
    print(f"\n{_CLAIMS[run.overall.verdict]}: {_points(run.overall.gain)} points, {_points(low)} to {_points(high)}.")


def _figures(score: Score) -> list[object]:
    span = " to ".join(map(_points, score.interval))
    return [score.instances, f"{score.base:.0%}", f"{score.trained:.0%}", _points(score.gain), span, score.verdict]


def _helpers(score: TaskScore) -> str:
    return ", ".join(score.modules_heard) or ("none (routed bare)" if score.harness == BARE else "none")


def _points(share: float) -> str:
    return f"{round(100 * share):+d}"


def _print_spend(metrics: Metrics) -> None:
    usage = metrics.model_usage
    print("\nSpend")
    print_table(
        ["stage", "calls", "input tokens", "of them cached", "output tokens", "dollars"],
        (
            [
                *(name, each.calls, each.input_tokens, each.cache_read_tokens, each.output_tokens),
                "unknown" if each.monetary_cost is None else f"{each.monetary_cost:.4f}",
            ]
            for name, each in [
                *((name, usage.by_stage[name]) for name in STAGES if name in usage.by_stage),
                ("total", usage),
            ]
        ),
    )
