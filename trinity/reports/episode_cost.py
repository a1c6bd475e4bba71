"""What one episode costs and how long it takes, bare and trained. The user pays that on every case from then on."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from trinity.ledger import query
from trinity.reports.sources import Source

# An episode whose replies came from before an edit waited for no model, so its time says nothing.
_EPISODES = """
WITH paid AS (
    SELECT regexp_extract(address, '^(.*/harness=[^/]*)/', 1) AS address, bool_or(reused) AS reused,
        CASE WHEN count(usd) = count(*) THEN sum(usd) END AS usd
    FROM calls WHERE outcome = 'replied' AND role <> 'environment' GROUP BY 1
), timed AS (
    SELECT payload->>'address' AS address, arg_max((payload->>'seconds')::DOUBLE, seq) AS seconds
    FROM logged WHERE kind = 'duration' GROUP BY 1
)
SELECT task, harness, calls, tokens, CASE WHEN calls = 0 THEN 0 ELSE usd END, CASE WHEN NOT reused THEN seconds END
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


def episode_costs(source: Source) -> tuple[EpisodeCost, EpisodeCost] | None:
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
