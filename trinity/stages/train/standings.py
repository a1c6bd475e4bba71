"""One node's view of the archive: which candidate leads once its cost is charged, and which cases to race on."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from trinity.harness.module import parts_of, text_of_part
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import Archive, EpisodeScore, TrainingCandidate, World
from trinity.stages.train.ranking import Estimate, Ranking

#: The success that each character of a harness's prompts and code has to earn: a tenth of a point for 1,000.
_LENGTH_PRICE = 1e-6
#: Saving more than half of the tokens earns no more, so that a free harness cannot win on its price alone.
_LEAST_COST = 0.5
#: A case's weight in a draw rests on this many of its latest results, and its difficulty is known after this many.
_RECENT_RESULTS, _ENOUGH_RESULTS = 10, 3
#: Even a case whose results never vary is drawn now and then.
_LEAST_VARIANCE = 0.02


class Standings:
    """Ranks the candidates of a node and of the nodes above it, by their episodes on this node's tasks."""

    def __init__(
        self, archive: Archive, tasks: Sequence[str], cases: Sequence[EpisodeSpec], token_price: float
    ) -> None:
        """`cases` are the real cases to race on. `token_price` is the success that twice the tokens have to earn."""
        self._archive, self._tasks, self._token_price = archive, tasks, token_price
        self.ranking = Ranking(tasks)
        #: Those that passed the screen.
        self.candidates = [archive.bare]
        self._draws: dict[World | None, _CaseDraw] = {None: _CaseDraw(cases)}
        #: By candidate, its episodes on real cases, and its price.
        self._real_scores: dict[int, list[EpisodeScore]] = defaultdict(list)
        self._prices: dict[int, float] = {}
        self._candidates_read, self._scores_read = 1, 0

    def update(self) -> None:
        """Take in what the archive has gained."""
        archive = self._archive
        self._draws |= {world: _CaseDraw(world.cases) for world in archive.worlds if world not in self._draws}
        for each in archive.candidates[self._candidates_read :]:
            if each.problem is None and each.tasks >= {*self._tasks}:
                self.candidates.append(each)
                self.ranking.add(each.number, each.changes, each.reach, is_new=each.origin not in ("merge", "prune"))
        for score in archive.scores[self._scores_read :]:
            if score.task in self._tasks and score.candidate in self.candidates:
                self._enter(score)
        self._candidates_read, self._scores_read = len(archive.candidates), len(archive.scores)

    def ranked(self) -> list[TrainingCandidate]:
        """The candidates that have played, best first."""
        played = [each for each in self.candidates if self.episodes(each) or each is self._archive.bare]
        gains = self.ranking.gains([each.number for each in played])
        net = {each: round(gain - self.price(each), 6) for each, gain in zip(played, gains, strict=True)}
        return sorted(played, key=lambda each: -net[each])

    def lead(self, candidate: TrainingCandidate, over: TrainingCandidate) -> Estimate:
        """The estimated lead, after each of the two has paid its price."""
        mean, error = self.ranking.lead(candidate.number, over.number)
        return Estimate(round(mean - self.price(candidate) + self.price(over), 6), error)

    def price(self, candidate: TrainingCandidate) -> float:
        """The success that a candidate has to earn to make up for its tokens and its length."""
        if candidate.number not in self._prices:
            length = sum(len(text_of_part(part)) for part in parts_of(candidate.harness).values())
            doublings = math.log2(max(self.cost(candidate), _LEAST_COST))
            self._prices[candidate.number] = self._token_price * doublings + _LENGTH_PRICE * length
        return self._prices[candidate.number]

    def cost(self, candidate: TrainingCandidate) -> float:
        """Its tokens as a multiple of the bare agent's, or its calls where tokens are not counted."""
        ratios = []
        for task in self._tasks:
            own, bare = self._costed(candidate, task), self._costed(self._archive.bare, task)
            if own and bare:
                has_tokens = all(each.tokens for each in own + bare if each.calls)
                own_use, bare_use = (
                    fmean(each.tokens if has_tokens and each.tokens else each.calls for each in side)
                    for side in (own, bare)
                )
                ratios.append(own_use / bare_use)
        if ratios:
            return fmean(ratios)
        return self.cost(candidate.parent) if candidate.parent else 1

    def episodes(self, candidate: TrainingCandidate) -> int:
        """How many episodes it has played on real cases."""
        return len(self._real_scores[candidate.number])

    def has_lost(self, candidate: TrainingCandidate) -> bool:
        return any(each.score is not None and each.score < 1 for each in self._real_scores[candidate.number])

    def has_result(self, spec: EpisodeSpec) -> bool:
        """Whether any candidate has a result on this case."""
        return self._draws[self._archive.world_of(spec)].has_result(spec)

    def cases_to_race(
        self,
        candidate: TrainingCandidate,
        rival: TrainingCandidate,
        count: int,
        seed: int,
        *,
        blind: bool,
        world: World | None = None,
    ) -> list[EpisodeSpec]:
        """Draw real cases, or the cases of a world, on which the two can act differently."""
        tasks = self.ranking.differs_on(candidate.number, rival.number)
        order = self._draws[world].order(candidate, rival, seed, blind=blind)
        return [*itertools.islice((spec for spec in order if spec.task.id in tasks), count)]

    def _costed(self, candidate: TrainingCandidate, task: str) -> list[EpisodeScore]:
        """An episode with no call broke off and shows no cost, unless a module can act in the model's place."""
        acts = bool(candidate.harness.modules_at("decision"))
        return [each for each in self._real_scores[candidate.number] if each.task == task and (each.calls or acts)]

    def _enter(self, score: EpisodeScore) -> None:
        number = score.candidate.number
        self._draws[score.world].enter(score)
        if score.world is None:
            self._real_scores[number].append(score)
            # Every price is relative to the bare agent's cost.
            self._prices = {each: price for each, price in self._prices.items() if number not in (0, each)}
        if score.score is not None:
            world = score.world.number if score.world else None
            self.ranking.observe(number, score.task, world, score.case, score.score)


class _CaseDraw:
    """Chooses which of a set of cases a candidate should play next."""

    def __init__(self, cases: Sequence[EpisodeSpec]) -> None:
        self._cases = cases
        self._places = {(spec.task.id, spec.case.id): place for place, spec in enumerate(cases)}
        #: By candidate, how often it has played each case.
        self._plays: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(cases)))
        self._results: dict[int, list[float]] = defaultdict(list)
        self._log_weights = np.full(len(cases), _log_weight([]))

    def enter(self, score: EpisodeScore) -> None:
        if (place := self._places.get((score.task, score.case))) is None:
            return
        self._plays[score.candidate.number][place] += 1
        if score.score is not None:
            self._results[place].append(score.score)
            self._log_weights[place] = _log_weight(self._results[place][-_RECENT_RESULTS:])

    def has_result(self, spec: EpisodeSpec) -> bool:
        return bool(self._results[self._places[spec.task.id, spec.case.id]])

    def order(
        self, candidate: TrainingCandidate, rival: TrainingCandidate, seed: int, *, blind: bool
    ) -> Iterator[EpisodeSpec]:
        """Put first the cases that `candidate` has played least, and draw among those by their weights.

        A case that the rival has played weighs more. A `blind` draw ignores earlier results. A case that the proposers
        of either one have read is left out.
        """
        seen, chance = candidate.seen | rival.seen, random.Random(seed)
        # Sorting by log weights plus Gumbel noise is a weighted draw without replacement.
        gumbel = -np.log(-np.log([chance.uniform(1e-9, 1 - 1e-9) for _ in self._cases]))
        keys = (self._log_weights * (not blind) + (self._plays[rival.number] > 0) + gumbel).round(6)
        order = (self._cases[place] for place in np.lexsort((-keys, self._plays[candidate.number])))
        return (spec for spec in order if spec.pool == "gate" or spec.case.id not in seen)


def _log_weight(results: Sequence[float]) -> float:
    """A case is worth drawing if its results vary, and if it has enough of them for its difficulty to be known."""
    count = len(results)
    mean = (sum(results) + 0.5) / (count + 1)
    variance = mean * (1 - mean) * (count + 1) / (count + 2) + _LEAST_VARIANCE
    return 3 * math.log(variance) + 2 * min(count, _ENOUGH_RESULTS) / _ENOUGH_RESULTS
