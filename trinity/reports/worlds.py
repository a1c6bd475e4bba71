"""What each world of a search cost, and what came of it."""

from collections.abc import Sequence

from duckdb import DuckDBPyConnection

from trinity.core.data import CamelCaseRecord
from trinity.core.text import counted
from trinity.ledger.query import with_memory_limit
from trinity.ledger.records.training import WorldAccount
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
