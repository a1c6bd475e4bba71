"""Metrics on standard output, or in a page."""

import sys
from collections.abc import Sequence
from pathlib import Path

from trinity.cli.text import print_table
from trinity.core.errors import BadInput
from trinity.core.files import write_whole
from trinity.core.text import printable
from trinity.reports.metrics import RunMetrics, measure
from trinity.reports.spreadsheet import as_csv
from trinity.reports.tables import Table, arms_table, changes_table, scores_table, search_tables, spend_table, verdict
from trinity.reports.team_tables import team_tables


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
        if run.changes:
            _print(changes_table(run))
        elif run.search:
            for table in search_tables(run.search):
                _print(table)
        elif {"train", "route"} & {*metrics.model_usage.by_stage}:
            print("\nLearnt: nothing. No change has been judged.")
        _print_scores(run)
        for table in team_tables(run):
            _print(table)
    _print(spend_table(metrics, by))
    for warning in metrics.warnings:
        print(f"Warning: {printable(warning)}")


def _print_scores(run: RunMetrics) -> None:
    if run.overall is None:
        return
    _print(scores_table(run, run.overall))
    if len(run.arms) > 2:
        _print(arms_table(run))
    if run.unhelped_tasks:
        print(printable(f"\nNo module that helps was found for: {', '.join(run.unhelped_tasks)}"))
    print(f"\n{verdict(run, run.overall)}")


def _print(table: Table) -> None:
    print(f"\n{table.title}")
    print_table(table.header, table.rows)
    if table.remark:
        print(printable(table.remark))
