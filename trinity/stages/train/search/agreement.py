"""How well a world's ranking of candidates agrees with that of the real cases, and what it is trusted with."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import TypeVar

from trinity.ledger.records.training import Trust
from trinity.stages.train.ranking import Estimate

K = TypeVar("K")

#: How often even a faithful world is taken to put a change on the right side of zero, from 0 (chance) to 1 (always).
_FAITHFULNESS = 0.9
#: The odds of a faithful world against an unrelated one, above which it is trusted and below which it is dropped.
_TRUSTED, _DROPPED = 1.6, 0.7
#: One Creator built them all, so each world's record counts this much for the others.
_KINSHIP = 0.5
#: A world ranks nothing if this many candidates all got one and the same score in it.
_FLAT_CANDIDATES = 4


def log_odds(worths: Iterable[tuple[Estimate, Estimate]]) -> float:
    """The evidence that a world is faithful, from each change's estimated worth there and on real cases.

    Only signs count, each as far as it is certain. So a change that real cases cannot judge, because the leader
    already wins them all, says nothing against the world that can.
    """
    return sum(math.log1p(_FAITHFULNESS * _sign(one) * _sign(other)) for one, other in worths)


def agreements(own: Mapping[K, float]) -> dict[K, float]:
    """From each world's log odds, the chance that it ranks candidates as real cases do."""
    total = sum(own.values())
    return {key: round(1 / (1 + math.exp(-odds - _KINSHIP * (total - odds))), 4) for key, odds in own.items()}


def is_flat(results: Set[tuple[int, float]]) -> bool:
    """`results` holds each score in a world, with the number of the candidate that got it."""
    return len({score for _, score in results}) == 1 and len(results) >= _FLAT_CANDIDATES


def trust_in(agreement: float) -> Trust:
    if agreement >= _TRUSTED / (1 + _TRUSTED):
        return "trusted"
    return "dropped" if agreement < _DROPPED / (1 + _DROPPED) else "on trial"


def _sign(worth: Estimate) -> float:
    """The expected sign, from -1 to 1."""
    return math.erf(worth.z / math.sqrt(2))
