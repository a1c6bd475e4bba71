"""What each world of a search cost, and what came of it."""

from collections.abc import Sequence

from duckdb import DuckDBPyConnection

from trinity.core.data import CamelCaseRecord
from trinity.core.text import counted
from trinity.ledger import query
from trinity.ledger.query import with_memory_limit
from trinity.ledger.records.training import Training, WorldAccount
from trinity.reports.usage import WORLD_NUMBER, Totals, usage_of_worlds

_KINDS = {"cases": "model-written case", "tuned": "case of a tuned world", "coded": "case of a coded world"}
_TRUST = {
    "trusted": "It ranks candidates as the real cases do",
    "on trial": "Its ranking of candidates was not shown to agree with the real cases'",
    "dropped": "It did not rank candidates as the real cases do, so the search stopped paying for it",
}


class WorldFigures(CamelCaseRecord, WorldAccount):
    episodes: int
    #: None if it made no call.
    usage: Totals | None

    @property
    def contents(self) -> str:
        refused = ", ".join(f"{count} by '{audit}'" for audit, count in self.refused.items())
        held = _KINDS[self.kind].replace("case", "cases" if self.cases != 1 else "case")
        return f"{self.cases} {held}" + f" (refused: {refused})" * bool(refused)

    @property
    def outcome(self) -> str:
        if self.trust is None or self.agreement is None:
            return f"It could not be used: {(self.problem or '').rstrip('.')}."
        read = f"Its episodes were read for {counted(len(self.read_for), 'proposal')}"
        sentences = [
            f"{read}, of which {len(self.delivered)} delivered." if self.read_for else "No author read its episodes.",
            f"The delivered harness searches {self.examples} of its cases as examples." * bool(self.examples),
            f"{_TRUST[self.trust]} (agreement {self.agreement:.0%}).",
        ]
        return " ".join(filter(None, sentences))


def world_figures(train: DuckDBPyConnection, accounts: Sequence[WorldAccount]) -> list[WorldFigures]:
    if not accounts:
        return []
    usage = usage_of_worlds(train)
    played = dict(with_memory_limit(train, f"SELECT {WORLD_NUMBER}, count(*) FROM episodes GROUP BY 1"))
    return [
        WorldFigures(**each.model_dump(), episodes=played.get(each.number, 0), usage=usage.get(each.number))
        for each in accounts
    ]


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


class GatedChange(CamelCaseRecord):
    """A module that went to the gate."""

    node: str
    module: str
    change: str
    tasks: list[str]
    kept: bool
    pairs: int
    wins: int
    losses: int
