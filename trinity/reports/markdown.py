"""A run's tree, scores and spend in Markdown, for Prefect's artifacts."""

import re
from pathlib import Path

from trinity.core.text import one_line, printable
from trinity.reports.metrics import RunMetrics, measure_sources
from trinity.reports.sources import opened
from trinity.reports.tables import Table, scores_table, spend_table, verdict
from trinity.reports.team_tables import team_tables
from trinity.stages.analyse.stage import Analysis


def documents_of(run: Path) -> dict[str, str]:
    """Return the Markdown documents by key, leaving out those whose stage the run has not reached."""
    with opened([run]) as sources:
        metrics, analysis = measure_sources(sources), sources[0].output("analyse")
    [measured] = metrics.runs
    warnings = (f"Warning: {literal(warning)}" for warning in metrics.warnings)
    parts = {
        "tree": analysis and _table(_tree(Analysis.model_validate_json(analysis), measured)),
        "scores": (overall := measured.overall)
        and f"{verdict(measured, overall)}\n\n{_table(scores_table(measured, overall))}",
        "teams": "\n\n".join(f"## {each.title}\n\n{_table(each)}" for each in team_tables(measured)),
        "spend": "\n\n".join([_table(spend_table(metrics)), *warnings]),
    }
    return {key: f"# {key.capitalize()} of {literal(str(run))}\n\n{part}\n" for key, part in parts.items() if part}


def literal(text: str) -> str:
    """Quote text as a code span, so that it holds no markup. Bars are replaced: no escape works in every table."""
    line = printable(one_line(text)).replace("|", "\N{BROKEN BAR}")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if line else ""


def _table(table: Table) -> str:
    header, *rows = ([*map(_cell, row)] for row in [table.header, *table.rows])
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([*lines, "", literal(table.remark)]).strip()


def _cell(value: object) -> str:
    return text if re.fullmatch(r"([a-zA-Z0-9 %+,()-]|(?<=\d)\.(?=\d))*", text := str(value)) else literal(text)


def _tree(analysis: Analysis, run: RunMetrics) -> Table:
    kept = [(change.node, change.module) for change in run.changes if change.kept]
    kept += [(each.node, each.harness) for each in (run.search.deliveries if run.search else ()) if each.candidate]
    rows = [
        [
            node.id,
            capability.definition if (capability := analysis.capability_of(node)) else "",
            ", ".join(node.tasks),
            ", ".join(name for at, name in kept if at == node.id),
        ]
        for node in analysis.nodes
    ]
    return Table("Tree", ["node", "capability", "tasks", "changes kept"], rows)
