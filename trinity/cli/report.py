"""Metrics on standard output, or in a page."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from trinity.cli.text import print_table
from trinity.core.errors import BadInput
from trinity.core.files import write_whole
from trinity.core.text import printable
from trinity.ledger.run import STAGES
from trinity.reports.metrics import Metrics, RunMetrics, measure
from trinity.reports.spreadsheet import as_csv
from trinity.reports.team_tables import team_tables
from trinity.reports.usage import EpisodeTotals, Totals
from trinity.reports.words import CLAIMS, SCORE_COLUMNS, cost, helpers, percent, points, score_cells, span


def print_json(runs: Sequence[Path]) -> None:
    print(measure(runs).model_dump_json(indent=2, ensure_ascii=True))


def print_csv(runs: Sequence[Path]) -> None:
    sys.stdout.buffer.write(as_csv(measure(runs)).encode())


def write_page(runs: Sequence[Path], file: Path) -> None:
    from trinity.reports.page.page import page_of

    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise BadInput(f"{file}: --html takes the name of the file to write, such as report.html.")
    write_whole(file, page_of(runs).encode())
    print(printable(f"Wrote {file}"))


def print_metrics(runs: Sequence[Path], by: str = "stage") -> None:
    metrics = measure(runs)
    for run in metrics.runs:
        if len(metrics.runs) > 1:
            print(printable(f"\n== {run.run}"))
        if run.discovery:
            print(f"\nDiscovered: {run.discovery.sentence}")
        if run.changes or not {"evaluate", "profile"} & {*metrics.model_usage.by_stage}:
            _print_changes(run)
        _print_scores(run)
        for table in team_tables(run):
            print(f"\n{table.title}")
            print_table(table.header, table.rows)
            if table.remark:
                print(printable(table.remark))
    _print_spend(metrics, by)
    for warning in metrics.warnings:
        print(f"Warning: {printable(warning)}")


def _print_changes(run: RunMetrics) -> None:
    if not run.changes:
        print("\nLearnt: nothing. No gate reached a verdict.")
        return
    print("\nLearnt (each module against the harness without it, on matched pairs of gate instances)")
    print_table(
        ["module", "change", "tried on", "pairs won", "lost", "played", "gate", "tree node"],
        (
            [
                *(each.module, each.change, ", ".join(each.tasks), each.wins, each.losses, each.pairs),
                *("dropped" if not each.kept else "kept" if each.pairs else "kept ungated", each.node),
            ]
            for each in run.changes
        ),
    )


def _print_scores(run: RunMetrics) -> None:
    if run.overall is None:
        return
    print("\nSealed test")
    rows = [[score.task_id, score.cohort, *score_cells(score), helpers(score)] for score in run.scores]
    rows += [["all", name, *score_cells(score), ""] for name, score in run.cohorts.items() if len(run.cohorts) > 1]
    header = ["task", "cohort", *SCORE_COLUMNS, "modules that spoke"]
    print_table(header, [*rows, ["overall", "", *score_cells(run.overall), ""]])
    _print_arms(run)
    if run.unhelped_tasks:
        print(printable(f"\nNo module that helps was found for: {', '.join(run.unhelped_tasks)}"))
    print(f"\n{CLAIMS[run.overall.verdict]}: {points(run.overall.gain)} points, {span(run.overall)}.")


def _print_arms(run: RunMetrics) -> None:
    if len(run.arms) <= 2:
        return
    print("\nArms, on the same cases")
    print_table(
        ["arm", "tasks", "success", *run.cohorts, "against bare", "against routed", "tokens an episode"],
        (
            [
                *(arm.name, len(bare.tasks), percent(bare.overall.trained)),
                *(percent(bare.cohorts[name].trained) if name in bare.cohorts else "" for name in run.cohorts),
                *(f"{points(each.overall.gain)} ({span(each.overall)})" for each in (bare, arm.against_routed)),
                "unknown" if arm.tokens is None else round(arm.tokens),
            ]
            for arm in run.arms
            if (bare := arm.against_bare)
        ),
    )


def _print_spend(metrics: Metrics, by: str) -> None:
    spent: Mapping[str, Totals] = getattr(metrics.model_usage, f"by_{by}")
    played: Mapping[str, EpisodeTotals] = getattr(metrics.episodes, f"by_{by}", {})
    names = [name for name in STAGES if name in spent] if by == "stage" else [*spent]
    print("\nSpend")
    print_table(
        [
            *(by, "calls", "uncounted", "input tokens", "cached", "output tokens", "thinking", "searches", "dollars"),
            *("episodes", "their cost", "mean score"),
        ],
        [
            *(_spend(name, spent[name], played.get(name)) for name in names),
            _spend(
                "total" if by in ("stage", "role", "model") else f"total, with or without a {by}",
                metrics.model_usage,
                metrics.episodes,
            ),
        ],
    )


def _spend(name: str, spent: Totals, played: EpisodeTotals | None) -> list[object]:
    counted = [spent.input_tokens, spent.cache_read_tokens, spent.output_tokens, spent.thinking_tokens, spent.searches]
    score = "" if played is None or played.mean_score is None else f"{played.mean_score:.3g}"
    return [
        *(name, spent.calls, spent.unknown_calls, *(["unknown"] * len(counted) if spent.uncounted else counted)),
        cost(spent),
        *((played.episodes, f"{played.cost:g}", score) if played else ("", "", "")),
    ]
