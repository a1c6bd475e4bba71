"""A run's tree, scores and spend in Markdown, for Prefect's artifacts."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from trinity.core.text import one_line, printable
from trinity.ledger.run import STAGES
from trinity.reports.metrics import Metrics, RunMetrics, measure_sources
from trinity.reports.sources import opened
from trinity.reports.team_tables import team_tables
from trinity.reports.words import CLAIMS, SCORE_COLUMNS, cost, helpers, points, score_cells, span
from trinity.stages.analyse.stage import Analysis


def documents_of(run: Path) -> dict[str, str]:
    """By their keys. Only those that the run has come far enough for."""
    with opened([run]) as sources:
        metrics, analysis = measure_sources(sources), sources[0].output("analyse")
    parts = {
        "tree": analysis and _tree(Analysis.model_validate_json(analysis), metrics.runs[0]),
        "scores": _scores(metrics.runs[0]),
        "teams": _teams(metrics.runs[0]),
        "spend": _spend(metrics),
    }
    return {key: f"# {key.capitalize()} of {literal(str(run))}\n\n{part}\n" for key, part in parts.items() if part}


def literal(text: str) -> str:
    """A code span, in which nothing is a link, an image or a tag. No escape of a bar holds in every table."""
    line = printable(one_line(text)).replace("|", "\N{BROKEN BAR}")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if line else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def _tree(analysis: Analysis, run: RunMetrics) -> str:
    rows = (
        [
            literal(node.id),
            literal(capability.definition) if (capability := analysis.capability_of(node)) else "",
            ", ".join(map(literal, node.tasks)),
            ", ".join(literal(change.module) for change in run.changes if change.kept and change.node == node.id),
        ]
        for node in analysis.nodes
    )
    return _table(["node", "capability", "tasks", "changes kept"], rows)


def _scores(run: RunMetrics) -> str | None:
    if run.overall is None:
        return None
    rows = [[literal(each.task_id), each.cohort, *score_cells(each), literal(helpers(each))] for each in run.scores]
    table = _table(
        ["task", "cohort", *SCORE_COLUMNS, "modules that spoke"],
        [*rows, ["overall", "", *score_cells(run.overall), ""]],
    )
    return f"{CLAIMS[run.overall.verdict]}: {points(run.overall.gain)} points, {span(run.overall)}.\n\n{table}"


def _teams(run: RunMetrics) -> str:
    return "\n\n".join(
        f"## {each.title}\n\n"
        + _table([*map(literal, each.header)], ([literal(str(cell)) for cell in row] for row in each.rows))
        + f"\n\n{literal(each.remark)}"
        for each in team_tables(run)
    )


def _spend(metrics: Metrics) -> str:
    usage = metrics.model_usage
    totals = {name: usage.by_stage[name] for name in STAGES if name in usage.by_stage} | {"total": usage}
    rows = (
        [
            *(name, each.calls, each.unknown_calls),
            *(["unknown"] * 2 if each.uncounted else [each.input_tokens, each.output_tokens]),
            cost(each),
        ]
        for name, each in totals.items()
    )
    table = _table(["stage", "calls", "uncounted", "input tokens", "output tokens", "dollars"], rows)
    return "\n\n".join([table, *(f"Warning: {literal(warning)}" for warning in metrics.warnings)])
