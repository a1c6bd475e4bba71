"""Calls, tokens and dollars, by SQL over ledgers."""

from duckdb import DuckDBPyConnection

from trinity.reports.figures import Figures

_TOTALS = """
count(*),
count(*) FILTER (outcome = 'refused'),
count(*) FILTER (outcome <> 'refused' AND input_tokens IS NULL),
coalesce(sum(input_tokens), 0), coalesce(sum(output_tokens), 0),
coalesce(sum(cache_read_tokens), 0), coalesce(sum(cache_write_tokens), 0), coalesce(sum(thinking_tokens), 0),
CASE WHEN count(*) FILTER (outcome <> 'refused' AND reserved_usd IS NULL) = 0 THEN round(coalesce(sum(usd), 0), 9) END,
round(coalesce(sum(reserved_usd) FILTER (usd IS NULL), 0), 9)
"""


class Totals(Figures):
    #: Every attempt, whatever came of it.
    calls: int
    #: Turned away by the server, and so not billed.
    refused_calls: int
    #: With no reply, or a reply without token counts. The sums below leave them out.
    unknown_calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    thinking_tokens: int
    #: None when a price is unknown.
    monetary_cost: float | None
    #: The most that the unknown calls can have cost besides, where their price is known.
    unknown_cost_bound: float


class Usage(Totals):
    by_role: dict[str, Totals]
    by_stage: dict[str, Totals]
    by_model: dict[str, Totals]


def usage(connection: DuckDBPyConnection) -> Usage:
    def totals(row: tuple[object, ...]) -> Totals:
        return Totals.model_validate(dict(zip(Totals.model_fields, row, strict=True)))

    def by(column: str) -> dict[str, Totals]:
        rows = connection.execute(f"SELECT {column}, {_TOTALS} FROM calls GROUP BY 1 ORDER BY 1").fetchall()
        return {row[0]: totals(row[1:]) for row in rows}

    [row] = connection.execute(f"SELECT {_TOTALS} FROM calls").fetchall()
    return Usage(**dict(totals(row)), by_role=by("role"), by_stage=by("stage"), by_model=by("model"))


def usage_warnings(total: Usage) -> list[str]:
    warnings = [
        f"The price of {model} is unknown, so there is no cost in dollars. Set its usd_per_mtok."
        for model, totals in total.by_model.items()
        if totals.monetary_cost is None
    ]
    if total.unknown_calls:
        bound = f" They cost at most ${total.unknown_cost_bound:.4f} more." if total.unknown_cost_bound else ""
        warnings.append(f"{total.unknown_calls} calls ended with no count of their tokens, which are left out.{bound}")
    return warnings
