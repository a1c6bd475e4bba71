"""One node's view of the archive: which candidate leads once its cost is charged, and which cases to race on."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np

from trinity.harness.module import parts_of, text_of_part
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import Archive, EpisodeScore, Slot, TrainingCandidate
from trinity.stages.train.pairs import TouchedPairs
from trinity.stages.train.ranking import Estimate, Ranking

#: The success that each character of a harness's prompts and code has to earn: a tenth of a point for 1,000.
_LENGTH_PRICE = 1e-6
#: Saving more than half of the tokens earns no more, so that a free harness cannot win on its price alone.
_LEAST_COST = 0.5
#: A case's weight in a draw rests on this many of its latest results, and its difficulty is known after this many.
_RECENT_RESULTS, _ENOUGH_RESULTS = 10, 3
#: Even a case whose results never vary is drawn now and then.
_LEAST_VARIANCE = 0.02
#: In a blind draw, the cases that the rival has played all but surely come first.
_BLIND_BONUS = 10
#: A candidate plays a case at most this often. It also ends the races of candidates that cost nothing.
MOST_TRIALS = 4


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
        self._draw = _CaseDraw(cases)
        self._narrow: set[int] = set()
        self._costs: dict[TrainingCandidate, float] = {}
        self._prices: dict[TrainingCandidate, float] = {}
        self._candidates_read, self._scores_read, self._revisions_read = 1, 0, 0

    def update(self) -> None:
        """Take in what the archive has gained."""
        archive = self._archive
        for each in archive.candidates[self._candidates_read :]:
            if each.problem is None and each.tasks >= {*self._tasks}:
                self.candidates.append(each)
                is_new = each.origin not in ("merge", "prune")
                self.ranking.add(each.number, each.changes, each.reach, is_new=is_new, expected=each.expected)
        for score in archive.scores[self._scores_read :]:
            if score.slot.task in self._tasks and score.candidate in self.candidates:
                self._enter(score)
        for each in dict.fromkeys(archive.revised[self._revisions_read :]):
            if each in self.candidates:
                self._revise(each)
        self._candidates_read, self._scores_read = len(archive.candidates), len(archive.scores)
        self._revisions_read = len(archive.revised)

    def ranked(self) -> list[TrainingCandidate]:
        """The candidates that have results and are still in the running, best first."""
        archive = self._archive
        able = [each for each in self.candidates if each is archive.bare or archive.results[each]]
        able = [each for each in able if each not in archive.disqualified]
        gains = self.ranking.gains([each.number for each in able])
        net = {each: round(gain - self.price(each), 6) for each, gain in zip(able, gains, strict=True)}
        return sorted(able, key=lambda each: -net[each])

    def pairs(self, candidate: TrainingCandidate) -> TouchedPairs:
        assert candidate.parent is not None
        tasks = self.ranking.differs_on(candidate.number, candidate.parent.number)
        return TouchedPairs(self._archive, candidate, tasks)

    def reached_narrowly(self, candidate: TrainingCandidate) -> set[str]:
        """The cases that a narrow one of its changes is known to touch."""
        changes = (self._archive.candidates[number] for number in candidate.changes & self._narrow)
        return {slot.case for each in changes for slot, is_touched in self._archive.touches[each].items() if is_touched}

    def lead(self, candidate: TrainingCandidate, over: TrainingCandidate) -> Estimate:
        """The estimated lead, after each of the two has paid its price."""
        mean, error = self.ranking.lead(candidate.number, over.number)
        return Estimate(round(mean - self.price(candidate) + self.price(over), 6), error)

    def gain(self, candidate: TrainingCandidate) -> Estimate:
        """Its estimated gain over the bare agent, for a reader.

        The ranking expects a change to move few cases. A large gain moves many, so the draw of cases adds to its error.
        """
        mean, error = self.ranking.lead(candidate.number, 0)
        if self._archive.worlds_among(candidate.seen):  # A gain in a world cannot add to real cases that are all won.
            mean = round(min(mean, 1 - self.success(self._archive.bare)), 6)
        cases, size = max(min(map(self.episodes, (candidate, self._archive.bare))), 1), min(abs(mean), 1)
        return Estimate(mean, round((error**2 + size * (1 - size) / cases) ** 0.5, 6))

    def price(self, candidate: TrainingCandidate) -> float:
        """The success that a candidate has to earn to make up for its tokens and its length."""
        if candidate not in self._prices:
            length = sum(len(text_of_part(part)) for part in parts_of(candidate.harness).values())
            doublings = math.log2(max(self.cost(candidate), _LEAST_COST))
            self._prices[candidate] = self._token_price * doublings + _LENGTH_PRICE * length
        return self._prices[candidate]

    def cost(self, candidate: TrainingCandidate) -> float:
        """Its tokens as a multiple of the bare agent's, or its calls where tokens are not counted."""
        if candidate.parent is None:
            return 1
        if candidate not in self._costs:
            # Cases differ in length far more than harnesses do, so the same cases are compared where there are any.
            if (ratio := self._use_beside(candidate, candidate.parent, same_slots=True)) is not None:
                self._costs[candidate] = ratio * self.cost(candidate.parent)
            else:
                ratio = self._use_beside(candidate, self._archive.bare, same_slots=False)
                self._costs[candidate] = self.cost(candidate.parent) if ratio is None else ratio
        return self._costs[candidate]

    def results(self, candidate: TrainingCandidate) -> list[EpisodeScore]:
        """Its episodes on this node's real cases, those that it has from its parent included."""
        held = self._archive.results[candidate].values()
        return [each for each in held if each.world is None and each.slot.task in self._tasks]

    def differences(self, candidate: TrainingCandidate, other: TrainingCandidate) -> list[float]:
        """How much better it did in each trial that both have, on the tasks where the two can differ."""
        tasks, others = self.ranking.differs_on(candidate.number, other.number), self._archive.results[other]
        shared = (each for each in self.results(candidate) if each.slot in others and each.slot.task in tasks)
        return [(each.score or 0) - (others[each.slot].score or 0) for each in shared]

    def episodes(self, candidate: TrainingCandidate) -> int:
        return len(self.results(candidate))

    def success(self, candidate: TrainingCandidate) -> float:
        """Its estimated mean score."""
        bare = [each.score for each in self.results(self._archive.bare) if each.score is not None]
        return min(fmean(bare or [0]) + self.ranking.lead(candidate.number, 0).mean, 1)

    def lost_in_worlds(self, candidate: TrainingCandidate) -> float:
        """The share of its episodes in this node's worlds that it lost."""
        held = (each for each in self._archive.results[candidate].values() if each.slot.task in self._tasks)
        return fmean([1 - (each.score or 0) for each in held if each.world] or [0])

    def has_lost(self, candidate: TrainingCandidate) -> bool:
        return any(each.score is not None and each.score < 1 for each in self.results(candidate))

    def has_won_all(self, candidate: TrainingCandidate) -> bool:
        """Whether it has played every task, and lost nothing there or in a world."""
        played = {each.slot.task for each in self.results(candidate)}
        return played == {*self._tasks} and not (self.has_lost(candidate) or self.lost_in_worlds(candidate))

    def has_result(self, spec: EpisodeSpec) -> bool:
        """Whether any candidate has a result on this case."""
        return self._draw.has_result(spec)

    def cases_to_race(
        self,
        candidates: Sequence[TrainingCandidate],
        rival: TrainingCandidate,
        count: int,
        seed: int,
        *,
        blind: bool,
    ) -> list[EpisodeSpec]:
        """Draw real cases on which the candidates can act otherwise than the rival.

        A case that the proposer of any of them has read is left out.
        """
        tasks = {task for each in candidates for task in self.ranking.differs_on(each.number, rival.number)}
        seen, results = rival.seen.union(*(each.seen for each in candidates)), self._archive.results
        order = self._draw.order(results[candidates[0]], results[rival], seed, blind=blind)
        fair = (spec for spec in order if spec.task.id in tasks and (spec.pool == "gate" or spec.case.id not in seen))
        return [*itertools.islice(fair, count)]

    def _use_beside(self, candidate: TrainingCandidate, other: TrainingCandidate, *, same_slots: bool) -> float | None:
        """The candidate's tokens or calls as a multiple of the other's, as a mean over the tasks that show it."""
        sides, ratios = [self._costed(candidate), self._costed(other)], []
        if same_slots:
            sides = [{slot: side[slot] for slot in side if all(slot in each for each in sides)} for side in sides]
        for task in self._tasks:
            own, others = ([each for slot, each in side.items() if slot.task == task] for side in sides)
            has_tokens = all(each.tokens for each in own + others if each.calls)
            own_use, other_use = (
                fmean([each.tokens if has_tokens and each.tokens else each.calls for each in side] or [0])
                for side in (own, others)
            )
            ratios += [own_use / other_use] if own and other_use else []
        return fmean(ratios) if ratios else None

    def _costed(self, candidate: TrainingCandidate) -> dict[Slot, EpisodeScore]:
        """An episode with no call broke off and shows no cost, unless a module can act in the model's place."""
        acts = bool(candidate.harness.modules_at("decision"))
        return {each.slot: each for each in self.results(candidate) if each.calls or acts}

    def _enter(self, score: EpisodeScore) -> None:
        candidate, (task, case, _) = score.candidate, score.slot
        is_evidence = score.world is None and case not in candidate.seen and not (score.is_copy or score.is_paired)
        if score.score is not None and is_evidence:
            self._draw.enter(task, case, score.score)
            self.ranking.observe(candidate.number, task, case, score.score)

    def _revise(self, candidate: TrainingCandidate) -> None:
        self._costs.pop(candidate, None)
        self._prices.pop(candidate, None)
        if candidate.parent and ((pairs := self.pairs(candidate)).played or pairs.is_narrow):
            self._narrow |= {candidate.number} if pairs.is_narrow else set()
            self.ranking.observe_difference(candidate.number, candidate.parent.number, pairs.lead)


class _CaseDraw:
    """Chooses which of a set of cases a candidate should play next."""

    def __init__(self, cases: Sequence[EpisodeSpec]) -> None:
        self._cases = cases
        self._places = {(spec.task.id, spec.case.id): place for place, spec in enumerate(cases)}
        self._results: dict[int, list[float]] = defaultdict(list)
        self._log_weights = np.full(len(cases), _log_weight([]))

    def enter(self, task: str, case: str, score: float) -> None:
        if (place := self._places.get((task, case))) is not None:
            self._results[place].append(score)
            self._log_weights[place] = _log_weight(self._results[place][-_RECENT_RESULTS:])

    def has_result(self, spec: EpisodeSpec) -> bool:
        return bool(self._results[self._places[spec.task.id, spec.case.id]])

    def order(self, own: Iterable[Slot], rivals: Iterable[Slot], seed: int, *, blind: bool) -> Iterator[EpisodeSpec]:
        """Put first the cases with the fewest of the `own` slots, and draw among those by their weights.

        A case that the rival has played weighs more. A `blind` draw ignores earlier results.
        """
        plays, chance = self._plays(own), random.Random(seed)
        # Sorting by log weights plus Gumbel noise is a weighted draw without replacement.
        gumbel = -np.log(-np.log([chance.uniform(1e-9, 1 - 1e-9) for _ in self._cases]))
        bonus = (self._plays(rivals) > 0) * (_BLIND_BONUS if blind else 1)
        keys = (self._log_weights * (not blind) + bonus + gumbel).round(6)
        return (self._cases[place] for place in np.lexsort((-keys, plays)) if plays[place] < MOST_TRIALS)

    def _plays(self, slots: Iterable[Slot]) -> np.ndarray:
        places = [self._places[task, case] for task, case, _ in slots if (task, case) in self._places]
        return np.bincount(np.array(places, dtype=int), minlength=len(self._cases))


def _log_weight(results: Sequence[float]) -> float:
    """A case is worth drawing if its results vary, and if it has enough of them for its difficulty to be known."""
    count = len(results)
    mean = (sum(results) + 0.5) / (count + 1)
    variance = mean * (1 - mean) * (count + 1) / (count + 2) + _LEAST_VARIANCE
    return 3 * math.log(variance) + 2 * min(count, _ENOUGH_RESULTS) / _ENOUGH_RESULTS
