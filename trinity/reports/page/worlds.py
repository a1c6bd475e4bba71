"""The page's data on worlds."""

from dataclasses import dataclass

from trinity.reports.page.training import events_of
from trinity.reports.sources import Source
from trinity.stages.train.worlds.attempts import Attempt


@dataclass
class WorldCard:
    #: From 1. Links to it go by this.
    number: int
    attempts: list[Attempt]

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    @property
    def name(self) -> str:
        return self.last.program.name if self.last.program else "tuned"

    @property
    def node(self) -> str:
        return self.last.node


def worlds_of(source: Source) -> list[WorldCard]:
    found: dict[str, list[Attempt]] = {}
    for address, attempt in events_of(source, "world", Attempt):
        found.setdefault(address.rpartition("/")[0], []).append(attempt)
    return [WorldCard(number, attempts) for number, attempts in enumerate(found.values(), 1)]
