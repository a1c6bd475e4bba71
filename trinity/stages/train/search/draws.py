"""Which of a set of cases a candidate should play next."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import TableEntry, TrainingCandidate

_RECENT, _WELL_KNOWN, _LEAST_INTEREST = 10, 3, 0.02


class CaseDraw:
    def __init__(self, cases: Sequence[EpisodeSpec]) -> None:
        self._cases = cases
        self._places = {(spec.task.id, spec.case.id): place for place, spec in enumerate(cases)}
        self._plays: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(cases)))
        self._scores: dict[int, list[float]] = defaultdict(list)
        self._appeal = np.full(len(cases), _appeal([]))

    def enter(self, entry: TableEntry) -> None:
        if (place := self._places.get((entry.task, entry.case))) is None:
            return
        self._plays[entry.candidate.number][place] += 1
        if entry.score is not None:
            self._scores[place].append(entry.score)
            self._appeal[place] = _appeal(self._scores[place][-_RECENT:])

    def is_known(self, spec: EpisodeSpec) -> bool:
        """Whether any candidate has a result on this case."""
        return bool(self._scores[self._places[spec.task.id, spec.case.id]])

    def order(
        self, candidate: TrainingCandidate, rival: TrainingCandidate, seed: int, *, blind: bool
    ) -> Iterator[EpisodeSpec]:
        """The cases that `candidate` has played least come first, and then those that tell most.

        A `blind` draw ignores how other candidates did. A case that either one's authors have read is left out.
        """
        seen, chance = candidate.seen | rival.seen, random.Random(seed)
        gumbel = -np.log(-np.log([chance.uniform(1e-9, 1 - 1e-9) for _ in self._cases]))
        appeal = (self._appeal * (not blind) + (self._plays[rival.number] > 0) + gumbel).round(6)
        order = (self._cases[place] for place in np.lexsort((-appeal, self._plays[candidate.number])))
        return (spec for spec in order if spec.pool == "gate" or spec.case.id not in seen)


def _appeal(scores: Sequence[float]) -> float:
    """The log weight of a case in a draw. It is high if the case's results vary, and its difficulty is known."""
    count = len(scores)
    mean = (sum(scores) + 0.5) / (count + 1)
    interest = mean * (1 - mean) * (count + 1) / (count + 2) + _LEAST_INTEREST
    return 3 * math.log(interest) + 2 * min(count, _WELL_KNOWN) / _WELL_KNOWN
