"""Candidates that need no author: the leader with a good change of another line, or without a bad one of its own."""

from collections.abc import Iterator
from typing import NamedTuple

from trinity.harness.module import Harness
from trinity.harness.patches import patched
from trinity.ledger.records.training import Origin
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.standings import Standings

#: In standard errors: the worth of a change that is merged in. One is pruned if it is not worth its price.
_PROMISING = 0.3


class Recombination(NamedTuple):
    origin: Origin
    harness: Harness
    #: The candidate whose change is added or taken away.
    source: TrainingCandidate


def recombinations(standings: Standings, leader: TrainingCandidate) -> Iterator[Recombination]:
    """Yield the merges and removals that are likely to help, and that the archive does not hold."""
    known = {each.harness.id for each in standings.candidates}
    for each in standings.candidates:
        if each.parent is None or each.origin in ("merge", "prune", "examples") or not standings.episodes(each):
            continue
        worth = standings.ranking.worth(each.number)
        net = worth.mean - standings.price(each) + standings.price(each.parent)
        origin: Origin
        if each.number in leader.changes and net <= 0:
            origin, harness = "prune", patched(leader.harness, each.harness, each.parent.harness)
        elif each.number not in leader.changes and net > _PROMISING * worth.error > 0:
            origin, harness = "merge", patched(leader.harness, each.parent.harness, each.harness)
        else:
            continue
        if harness and harness.id not in known:
            yield Recombination(origin, harness, each)
