"""`trinity metrics`, and the plain tables that it and other commands print."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from trinity.core.errors import BadInput
from trinity.core.files import write_atomically
from trinity.core.text import printable
from trinity.reports.diagnosis import diagnose
from trinity.reports.metrics import RunMetrics, measure, metrics_of
from trinity.reports.spreadsheet import as_csv
from trinity.reports.tables import (
    Table,
    arms_table,
    episode_table,
    scores_table,
    spend_table,
    team_tables,
    training_tables,
)
from trinity.reports.usage import episode_costs
from trinity.reports.verified import VerifiedRun, verified_runs

#: What tells a page that Trinity wrote, and so may replace, from a file of the user's.
_END_OF_TITLE = b"| Trinity report</title>"


def report_on(runs: Sequence[Path], by: str, *, as_json: bool, csv: bool, html: Path | None) -> None:
    if as_json + csv + (html is not None) > 1:
        raise BadInput("Choose one of --json, --csv and --html.")
    if html is not None:
        write_page(runs, html)
    elif as_json:
        print(measure(runs).model_dump_json(indent=2, ensure_ascii=True))
    elif csv:
        sys.stdout.buffer.write(as_csv(measure(runs)).encode())
    else:
        print_metrics(runs, by)


def write_page(runs: Sequence[Path], file: Path) -> None:
    from trinity.reports.page.page import page_of

    if file.suffix.lower() not in (".html", ".htm") or file.is_dir():
        raise BadInput(f"{file}: --html takes the name of the file to write, such as report.html.")
    if file.exists() and not (file.is_file() and _END_OF_TITLE in file.read_bytes()):
        raise BadInput(f"{file} is not a report of Trinity's, and is left as it is. Give --html another name.")
    write_atomically(file.resolve(), page_of(runs).encode())
    print(printable(f"Wrote {file}"))


def print_metrics(runs: Sequence[Path], by: str = "stage") -> None:
    """Print the tables, and then the diagnoses, since a terminal shows its last lines."""
    with verified_runs(runs) as sources:
        metrics, several = metrics_of(sources), len(sources) > 1
        for source, run in zip(sources, metrics.runs, strict=True):
            if several:
                print(printable(f"\n== {run.run}"))
            _print_run(source, run, began_training=bool({"train", "route"} & {*metrics.model_usage.by_stage}))
        _print(spend_table(metrics, by))
        for warning in metrics.warnings:
            print(f"Warning: {printable(warning)}")
        for source in sources:
            if diagnosis := diagnose(source, metrics_of([source]) if several else metrics):
                print(printable("\n".join([f"\n== {source.name}" * several, *diagnosis.lines()])))


def _print_run(source: VerifiedRun, run: RunMetrics, *, began_training: bool) -> None:
    if run.discovery:
        print(f"\nDiscovered: {run.discovery.sentence}")
    if run.changes or run.search:
        for table in training_tables(run):
            _print(table)
    elif began_training:
        print("\nLearnt: nothing. No change has been judged.")
    if run.overall is not None:
        _print(scores_table(run, run.overall))
        if len(run.arms) > 2:
            _print(arms_table(run))
        if run.unhelped_tasks:
            print(printable(f"\nNo module that helps was found for: {', '.join(run.unhelped_tasks)}"))
        if costs := episode_costs(source):
            _print(episode_table(costs, run.overall, run.baseline))
    for table in team_tables(run):
        _print(table)


def _print(table: Table) -> None:
    print(f"\n{table.title}")
    print_table(table.header, table.rows)
    if table.remark:
        print(printable(table.remark))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print plain columns that are never cut short, so that the output can be searched and pasted."""
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    widths = [min(max(map(len, column)), 90) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
