"""The page's data on worlds."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from trinity.core.data import legible
from trinity.core.text import clip
from trinity.ledger.records.worlds import Attempt, CaseBatch, without_images
from trinity.reports.metrics import RunMetrics
from trinity.reports.page.training import events_of
from trinity.reports.sources import Source
from trinity.reports.worlds import WorldFigures

_CASES_SHOWN, _CASE_CHARS = 20, 400


@dataclass
class WorldCard:
    #: From 1. Links to it go by this.
    number: int
    node: str
    task: str
    name: str
    idea: str
    problem: str | None
    #: Of a tuned or a coded world.
    attempts: list[Attempt] = field(default_factory=list)
    #: Of generated cases.
    batches: list[CaseBatch] = field(default_factory=list)
    #: Only a search that is sealed has them.
    figures: WorldFigures | None = None

    def cases(self, *, refused: bool) -> list[tuple[str, str]]:
        """A sample of the cases that were kept, each with its aspect, or of those refused, each with the reason."""
        found = [each for batch in self.batches for each in batch.cases if bool(each.refused_by) == refused]
        return [
            (
                clip(legible(without_images(each.instance)), _CASE_CHARS),
                f"{each.refused_by}: {each.problem}" if refused else each.aspect,
            )
            for each in found[:: len(found) // _CASES_SHOWN + 1]
        ]


def worlds_of(source: Source, run: RunMetrics) -> list[WorldCard]:
    attempts, batches = defaultdict[str, list[Attempt]](list), defaultdict[str, list[CaseBatch]](list)
    for address, attempt in events_of(source, "world", Attempt):
        attempts[_world_at(address)].append(attempt)
    for address, batch in events_of(source, "cases", CaseBatch):
        batches[_world_at(address)].append(batch)
    if run.search and run.search.worlds:
        return [
            WorldCard(
                each.number,
                each.node,
                each.task,
                each.name or each.kind,
                each.idea,
                each.problem,
                attempts[str(each.number)],
                batches[str(each.number)],
                each,
            )
            for each in run.search.worlds
        ]
    cards: list[WorldCard] = []
    for own in attempts.values():
        last = own[-1]
        name, idea = (last.program.name, last.program.idea) if last.program else ("tuned", "")
        cards.append(WorldCard(len(cards) + 1, last.node, last.task, name, idea, last.problem, attempts=own))
    for versions in batches.values():
        batch = versions[-1]
        cards.append(
            WorldCard(len(cards) + 1, batch.node, batch.task, batch.name, batch.idea, batch.problem, batches=versions)
        )
    return cards


def _world_at(address: str) -> str:
    """The number of a search's world, or else the address that a world's attempts share."""
    return found[1] if (found := re.search(r"/built=(\d+)/", address)) else address.rpartition("/")[0]
