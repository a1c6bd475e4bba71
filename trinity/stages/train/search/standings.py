"""One node's view of the archive: which candidate leads once its cost is charged, and which cases tell most."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.search.archive import Archive, SearchCandidate, TableEntry
from trinity.stages.train.search.patches import parts_of, text_of_part
from trinity.stages.train.search.ranking import Estimate, Ranking

#: The success that each character of a harness's prompts and code has to earn: a tenth of a point for 1,000.
_LENGTH_PRICE = 1e-6
_RECENT, _WELL_KNOWN, _LEAST_INTEREST = 10, 3, 0.02


class Standings:
    """Ranks the candidates of a node and of the nodes above it, by their episodes on this node's tasks."""

    def __init__(
        self, archive: Archive, tasks: Sequence[str], cases: Sequence[EpisodeSpec], token_price: float
    ) -> None:
        """`cases` are those to race on. `token_price` is the success that twice the tokens have to earn."""
        self._archive, self._tasks, self._cases, self._token_price = archive, tasks, cases, token_price
        self.ranking = Ranking(tasks)
        self.candidates = [archive.bare]
        self._read = (1, 0)
        self._places = {(spec.task.id, spec.case.id): place for place, spec in enumerate(cases)}
        self._plays: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(cases)))
        self._scores: dict[int, list[float]] = defaultdict(list)
        self._appeal = np.full(len(cases), _appeal([]))
        self._entries: dict[int, list[TableEntry]] = defaultdict(list)
        self._prices: dict[int, float] = {}

    def update(self) -> None:
        """Take in what the archive has gained."""
        archive, (candidates, entries) = self._archive, self._read
        for each in archive.candidates[candidates:]:
            if each.problem is None and each.tasks >= {*self._tasks}:
                self.candidates.append(each)
                self.ranking.add(
                    each.number, each.changes, each.reach, is_proposal=each.origin not in ("merge", "prune")
                )
        for entry in archive.entries[entries:]:
            if entry.task in self._tasks and entry.candidate in self.candidates:
                self._enter(entry)
        self._read = len(archive.candidates), len(archive.entries)

    def ranked(self) -> list[SearchCandidate]:
        """The candidates that have played, best first."""
        played = [each for each in self.candidates if self.episodes(each) or each is self._archive.bare]
        gains = self.ranking.gains([each.number for each in played])
        net = {each: round(gain - self.price(each), 6) for each, gain in zip(played, gains, strict=True)}
        return sorted(played, key=lambda each: -net[each])

    def lead(self, candidate: SearchCandidate, over: SearchCandidate) -> Estimate:
        """The estimated lead, after each has paid its price."""
        mean, error = self.ranking.lead(candidate.number, over.number)
        return Estimate(round(mean - self.price(candidate) + self.price(over), 6), error)

    def price(self, candidate: SearchCandidate) -> float:
        if candidate.number not in self._prices:
            length = sum(len(text_of_part(part)) for part in parts_of(candidate.harness).values())
            self._prices[candidate.number] = (
                self._token_price * math.log2(self.cost(candidate)) + _LENGTH_PRICE * length
            )
        return self._prices[candidate.number]

    def cost(self, candidate: SearchCandidate) -> float:
        """Its tokens as a multiple of the bare agent's, or its calls where tokens are not counted."""
        ratios = []
        for task in self._tasks:
            own, bare = (
                [each for each in self._entries[n] if each.task == task and each.calls] for n in (candidate.number, 0)
            )
            if own and bare:
                by_tokens = all(each.tokens for each in own + bare)
                used = [
                    fmean(each.tokens if by_tokens and each.tokens else each.calls for each in side)
                    for side in (own, bare)
                ]
                ratios.append(used[0] / used[1])
        return fmean(ratios) if ratios else self.cost(candidate.parent) if candidate.parent else 1

    def episodes(self, candidate: SearchCandidate, task: str | None = None) -> int:
        entries = self._entries[candidate.number]
        return len(entries) if task is None else Counter(each.task for each in entries)[task]

    def has_lost(self, candidate: SearchCandidate) -> bool:
        return any(each.score is not None and each.score < 1 for each in self._entries[candidate.number])

    def is_known(self, spec: EpisodeSpec) -> bool:
        """Whether any candidate has a result on this case."""
        return bool(self._scores[self._places[spec.task.id, spec.case.id]])

    def telling_cases(
        self, candidate: SearchCandidate, rival: SearchCandidate, count: int, seed: int, *, blind: bool
    ) -> list[EpisodeSpec]:
        """Draw cases for `candidate` to play. Those it has played least come first, and then those that tell most.

        A `blind` draw ignores how other candidates did.
        """
        tasks, seen = self.ranking.differs_on(candidate.number, rival.number), candidate.seen | rival.seen
        chance = random.Random(seed)
        gumbel = -np.log(-np.log([chance.uniform(1e-9, 1 - 1e-9) for _ in self._cases]))
        appeal = (self._appeal * (not blind) + (self._plays[rival.number] > 0) + gumbel).round(6)
        order = (self._cases[place] for place in np.lexsort((-appeal, self._plays[candidate.number])))
        return [spec for spec in order if spec.task.id in tasks and (spec.pool == "gate" or spec.case.id not in seen)][
            :count
        ]

    def _enter(self, entry: TableEntry) -> None:
        number = entry.candidate.number
        self._entries[number].append(entry)
        self._prices = {each: price for each, price in self._prices.items() if number not in (0, each)}
        if (place := self._places.get((entry.task, entry.case))) is not None:
            self._plays[number][place] += 1
        if entry.score is None:
            return
        self.ranking.observe(number, entry.task, entry.case, entry.score)
        if place is not None:
            self._scores[place].append(entry.score)
            self._appeal[place] = _appeal(self._scores[place][-_RECENT:])


def _appeal(scores: Sequence[float]) -> float:
    """The log weight of a case in a draw. It is high if the case's results vary, and its difficulty is known."""
    count = len(scores)
    mean = (sum(scores) + 0.5) / (count + 1)
    interest = mean * (1 - mean) * (count + 1) / (count + 2) + _LEAST_INTEREST
    return 3 * math.log(interest) + 2 * min(count, _WELL_KNOWN) / _WELL_KNOWN
