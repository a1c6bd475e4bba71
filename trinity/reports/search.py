"""What a search tried, and what it delivered."""

from duckdb import DuckDBPyConnection

from trinity.core.data import CamelCaseRecord
from trinity.ledger import query
from trinity.ledger.records.training import Training
from trinity.reports.worlds import WorldFigures, world_figures


class RacedCandidate(CamelCaseRecord):
    number: int
    node: str
    parent: int
    origin: str
    summary: str
    harness: str
    #: Why it was never played.
    problem: str | None
    #: These are as they stood when its race ended.
    episodes: int
    rival: int | None
    lead: float | None
    error: float | None


class DeliveredHarness(CamelCaseRecord):
    node: str
    tasks: list[str]
    candidate: int
    harness: str
    #: The search's own estimate, which flatters.
    gain: float
    ending: str


class SearchFigures(CamelCaseRecord):
    candidates: list[RacedCandidate]
    #: These two are empty until training is sealed.
    deliveries: list[DeliveredHarness]
    worlds: list[WorldFigures]

    @property
    def lineage(self) -> set[int]:
        """The numbers of the delivered candidates and of their ancestors."""
        found = {each.candidate for each in self.deliveries}
        for each in reversed(self.candidates):
            found |= {each.parent} if each.number in found else set()
        return found


def search_of(train: DuckDBPyConnection, training: Training | None) -> SearchFigures | None:
    fields = RacedCandidate.model_fields
    rows = query.with_memory_limit(train, f"SELECT {', '.join(fields)} FROM candidates ORDER BY number")
    candidates = [RacedCandidate.model_validate(dict(zip(fields, row, strict=True))) for row in rows]
    delivered = training.search.deliveries if training and training.search else ()
    deliveries = [DeliveredHarness.model_validate(each.as_json()) for each in delivered]
    worlds = world_figures(train, training.search.worlds if training and training.search else ())
    return (
        SearchFigures(candidates=candidates, deliveries=deliveries, worlds=worlds) if candidates or deliveries else None
    )
