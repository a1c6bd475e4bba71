"""Calls, tokens, dollars and episodes, by SQL over ledgers."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, TypeVar

from duckdb import DuckDBPyConnection

from trinity.core.data import CamelCaseRecord
from trinity.core.notices import Detail, Notice
from trinity.core.text import counted
from trinity.ledger import query
from trinity.ledger.query import with_memory_limit
from trinity.ledger.records.warnings import overrun_warning
from trinity.reports.verified import VerifiedRun

_TOTALS = """
count(*),
count(*) FILTER (outcome = 'refused'),
count(*) FILTER (outcome <> 'refused' AND input_tokens IS NULL),
coalesce(sum(input_tokens), 0), coalesce(sum(output_tokens), 0),
coalesce(sum(cache_read_tokens), 0), coalesce(sum(cache_write_tokens), 0), coalesce(sum(thinking_tokens), 0),
coalesce(sum(searches), 0),
CASE WHEN count(*) FILTER (outcome <> 'refused' AND coalesce(usd, reserved_usd) IS NULL) = 0
    THEN round(coalesce(sum(usd), 0), 9) END,
round(coalesce(sum(reserved_usd) FILTER (usd IS NULL), 0), 9)
"""
_EPISODE_TOTALS = """
count(*), count(*) FILTER (outcome = 'won'), count(*) FILTER (outcome = 'failed'),
round(coalesce(sum(cost), 0), 9), round(avg(score), 9)
"""
_OVERRUNS = """
SELECT model, max(usd), arg_max(reserved_usd, usd) FROM calls WHERE usd > reserved_usd AND reserved_usd > 0
GROUP BY model ORDER BY model
"""
_UNPRICED = """
SELECT DISTINCT unnest(payload->>'$.reply.usage.unpriced[*]') FROM logged WHERE kind IN ('reply', 'error') ORDER BY 1
"""
WORLD_NUMBER = r"nullif(regexp_extract(address, '/built=(\d+)/', 1), '')::INTEGER"

F = TypeVar("F", bound=CamelCaseRecord)


class Totals(CamelCaseRecord):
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
    searches: int
    #: None when a price is unknown.
    monetary_cost: float | None
    #: What was reserved for the unknown calls, where their price is known.
    unknown_cost_bound: float

    @property
    def uncounted(self) -> bool:
        """No call has a count, so the sums of tokens say nothing."""
        return 0 < self.unknown_calls == self.calls - self.refused_calls


class UsageTotals(Totals):
    by_role: dict[str, Totals]
    by_stage: dict[str, Totals]
    by_model: dict[str, Totals]
    #: These two leave out the calls that belong to no node or task.
    by_node: dict[str, Totals]
    by_task: dict[str, Totals]


class EpisodeTotals(CamelCaseRecord):
    episodes: int
    won: int
    #: Technical failures.
    failed: int
    #: The sum of the receipts' costs, which are not money.
    cost: float
    #: Over the episodes that have a score.
    mean_score: float | None


class Episodes(EpisodeTotals):
    by_stage: dict[str, EpisodeTotals]
    by_node: dict[str, EpisodeTotals]
    by_task: dict[str, EpisodeTotals]


def usage(connection: DuckDBPyConnection) -> UsageTotals:
    return _grouped(connection, "calls", _TOTALS, Totals, UsageTotals)


def usage_of_worlds(connection: DuckDBPyConnection) -> dict[int, Totals]:
    """By the number of a search's world: the calls that built it, and those of the episodes played in it."""
    query = f"SELECT {WORLD_NUMBER}, {_TOTALS} FROM calls GROUP BY 1"
    return {
        number: Totals.model_validate(dict(zip(Totals.model_fields, row, strict=True)))
        for number, *row in with_memory_limit(connection, query)
    }


def episodes(connection: DuckDBPyConnection) -> Episodes:
    return _grouped(connection, "episodes", _EPISODE_TOTALS, EpisodeTotals, Episodes)


def _grouped(connection: DuckDBPyConnection, view: str, sums: str, part: type[CamelCaseRecord], whole: type[F]) -> F:
    """Sum a view in one query. `whole` has the fields of `part`, and a field by_COLUMN for each grouping column."""
    columns = [name.removeprefix("by_") for name in whole.model_fields if name not in part.model_fields]
    sets = ", ".join(f"({column})" for column in columns)
    groups: dict[str, dict[str, object]] = {f"by_{column}": {} for column in columns}
    total: dict[str, object] = {}
    names = ", ".join(columns)
    query = f"SELECT grouping({names}), {names}, {sums} FROM {view} GROUP BY GROUPING SETS ((), {sets}) ORDER BY ALL"
    for ungrouped, *row in with_memory_limit(connection, query):
        figures = dict(zip(part.model_fields, row[len(columns) :], strict=True))
        if ungrouped == 2 ** len(columns) - 1:
            total = figures
        for column, key in zip(columns, row, strict=False):
            if key is not None:
                groups[f"by_{column}"][key] = figures
    return whole.model_validate(total | groups)


def unpriced_tools(connection: DuckDBPyConnection) -> list[str]:
    """The server tools that were used, and whose fees no reply shows."""
    return [name for (name,) in with_memory_limit(connection, _UNPRICED)]


def usage_warnings(total: UsageTotals, connection: DuckDBPyConnection) -> list[str | Notice]:
    set_price = Detail("folder", " Set its usd_per_mtok.", otherwise=" Its price can be set in the project.")
    warnings: list[str | Notice] = [overrun_warning(*row) for row in with_memory_limit(connection, _OVERRUNS)]
    warnings += [
        Notice(
            f"The price of {model} is unknown, so there is no cost in dollars.",
            " It counts no tokens either." if totals.uncounted else set_price,
        )
        for model, totals in total.by_model.items()
        if totals.monetary_cost is None
    ]
    [(reused, usd)] = with_memory_limit(connection, "SELECT count(*), coalesce(sum(usd), 0) FROM calls WHERE reused")
    if reused:
        warnings.append(
            Notice(
                f"{reused:,} of these calls (${usd:.4f}) were paid for before the project was edited, and not again. "
                "What else was spent then is ",
                Detail("folder", "in the run's earlier-N folders: "),
                "outside these totals, but under the same cap.",
            )
        )
    if tools := unpriced_tools(connection):
        warnings.append(f"Replies do not show the fees of {', '.join(tools)}, so the true cost is higher than this.")
    if total.unknown_calls:
        bound = f" ${total.unknown_cost_bound:.4f} was reserved for them." if total.unknown_cost_bound else ""
        warnings.append(
            f"The tokens of {counted(total.unknown_calls, 'call')} were not counted, and are left out.{bound}"
        )
    return warnings


# An episode is charged the price and the time of each reply that it shared or reused, as if it had made the call.
_EPISODES = """
WITH paid AS (
    SELECT regexp_extract(address, '^(.*/harness=[^/]*)/', 1) AS address,
        CASE WHEN count(saved_seconds) = count_if(reused) THEN coalesce(sum(saved_seconds), 0) END AS saved,
        CASE WHEN count(usd) = count(*) THEN sum(usd) END AS usd
    FROM requests WHERE outcome = 'replied' AND role <> 'environment' GROUP BY 1
), timed AS (
    SELECT payload->>'address' AS address, arg_max((payload->>'seconds')::DOUBLE, seq) AS seconds
    FROM logged WHERE kind = 'duration' GROUP BY 1
)
SELECT task, harness, calls, tokens, CASE WHEN calls = 0 THEN 0 ELSE usd END, seconds + saved
FROM episodes LEFT JOIN paid USING (address) LEFT JOIN timed USING (address)
WHERE pool = 'test' AND outcome <> 'failed' AND NOT contains(address, '/arm=')
"""


@dataclass(frozen=True)
class EpisodeCost:
    """Means over one arm's test episodes. None stands for unknown."""

    calls: float
    tokens: float | None
    usd: float | None
    #: The median, since a resumed or a retried episode is far off.
    seconds: float | None


def episode_costs(source: VerifiedRun) -> tuple[EpisodeCost, EpisodeCost] | None:
    """Return the baseline's and the trained agent's, or None before the test."""
    if source.test is None:
        return None
    with query.over([source.test.folder]) as connection:
        rows = query.with_memory_limit(connection, _EPISODES)
    played = source.trained_arms((task, harness) for task, harness, *_ in rows)
    baselines = {task.task: task.baseline for task in source.results.tasks}
    base, trained = ([row for row in rows if row[1] == arm.get(row[0])] for arm in (baselines, played))
    return (_cost(base), _cost(trained)) if base and trained else None


def _cost(rows: Sequence[tuple[Any, ...]]) -> EpisodeCost:
    _, _, calls, tokens, usd, seconds = zip(*rows, strict=True)
    timed = [each for each in seconds if each is not None]
    means = [None if None in each else fmean(each) for each in (tokens, usd)]
    return EpisodeCost(fmean(calls), means[0], means[1], median(timed) if timed else None)
