"""Metrics as CSV: one figure a row, so that any of them can be filtered or pivoted."""

import csv
import io
from collections.abc import Iterator, Mapping

from trinity.reports.figures import Figures
from trinity.reports.metrics import Metrics, RunMetrics

HEADER = ("table", "run", "arm", "by", "key", "figure", "value")
Row = tuple[object, ...]


def as_csv(metrics: Metrics) -> str:
    csv.writer(text := io.StringIO()).writerows([HEADER, *([*map(_cell, row)] for row in _rows(metrics))])
    return text.getvalue()


def _rows(metrics: Metrics) -> Iterator[Row]:
    yield from _figures(("summary", "", "", "", ""), metrics)
    yield from (("summary", "", "", "", "", "warning", text) for text in metrics.warnings)
    for table, totals in (("modelUsage", metrics.model_usage), ("episodes", metrics.episodes)):
        yield from _figures((table, "", "", "total", ""), totals)
        for name, groups in totals:
            yield from _groups((table, "", ""), name.removeprefix("by_"), groups) if name.startswith("by_") else ()
    for run in metrics.runs:
        yield from _scores(run)


def _scores(run: RunMetrics) -> Iterator[Row]:
    place = ("scores", run.run, "routed")
    yield from _figures((*place, "total", ""), run.overall) if run.overall else ()
    yield from _groups(place, "cohort", run.cohorts)
    yield from _groups(place, "task", {score.task_id: score for score in run.scores})
    for arm in run.arms:
        yield from _figures(("arms", run.run, arm.name, "total", ""), arm)
        for table, comparison in (("againstBare", arm.against_bare), ("againstRouted", arm.against_routed)):
            place = (table, run.run, arm.name)
            yield from _figures((*place, "total", ""), comparison.overall)
            yield from _groups(place, "cohort", comparison.cohorts)
            yield from _groups(place, "task", comparison.tasks)


def _groups(place: Row, by: str, groups: Mapping[str, Figures]) -> Iterator[Row]:
    for key, figures in groups.items():
        yield from _figures((*place, by, key), figures)


def _figures(place: Row, figures: Figures) -> Iterator[Row]:
    for name, field in type(figures).model_fields.items():
        value = getattr(figures, name)
        if name == "interval":
            yield from ((*place, end, bound) for end, bound in zip(("intervalLow", "intervalHigh"), value, strict=True))
        elif isinstance(value, str | int | float) or (value is None and name != "overall"):
            yield (*place, field.alias, value)


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return str(value).lower() if isinstance(value, bool) else value
