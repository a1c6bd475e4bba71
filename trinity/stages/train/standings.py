"""One node's view of the archive: which candidate leads once its cost is charged, and which cases tell most."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from trinity.harness.patches import parts_of, text_of_part
from trinity.ledger.records.training import Trust
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import Archive, TableEntry, TrainingCandidate, World
from trinity.stages.train.ranking import Estimate, Ranking
from trinity.stages.train.search.agreement import agreements, is_flat, log_odds, trust_in
from trinity.stages.train.search.draws import CaseDraw

#: The success that each character of a harness's prompts and code has to earn: a tenth of a point for 1,000.
_LENGTH_PRICE = 1e-6
#: Saving more than half of the tokens earns no more, so that a free harness cannot win on its price alone.
_LEAST_COST = 0.5


class Standings:
    """Ranks the candidates of a node and of the nodes above it, by their episodes on this node's tasks."""

    def __init__(
        self, archive: Archive, tasks: Sequence[str], cases: Sequence[EpisodeSpec], token_price: float
    ) -> None:
        """`cases` are those to race on. `token_price` is the success that twice the tokens have to earn."""
        self._archive, self._tasks, self._token_price = archive, tasks, token_price
        self.ranking = Ranking(tasks)
        self.candidates = [archive.bare]
        self._read = (1, 0)
        self._draws: dict[World | None, CaseDraw] = {None: CaseDraw(cases)}
        self._in_world: dict[World, Ranking] = {}
        self._results: dict[World | None, set[tuple[int, float]]] = defaultdict(set)
        #: For each world of these tasks, the chance that it ranks candidates as the real cases do.
        self.agreement: dict[World, float] = {}
        self._entries: dict[int, list[TableEntry]] = defaultdict(list)
        self._prices: dict[int, float] = {}

    def update(self) -> None:
        """Take in what the archive has gained."""
        archive, (candidates, entries) = self._archive, self._read
        for world in (each for each in archive.worlds if each.task in self._tasks and each not in self._in_world):
            self._draws[world], self._in_world[world] = CaseDraw(world.cases), Ranking([world.task])
            for each in self.candidates[1:]:
                _add(self._in_world[world], each)
        for each in archive.candidates[candidates:]:
            if each.problem is None and each.tasks >= {*self._tasks}:
                self.candidates.append(each)
                for ranking in [self.ranking, *self._in_world.values()]:
                    _add(ranking, each)
        for entry in archive.entries[entries:]:
            if entry.task in self._tasks and entry.candidate in self.candidates:
                self._enter(entry)
        self._read = len(archive.candidates), len(archive.entries)
        if self._in_world:
            self._weigh_worlds()

    def ranked(self) -> list[TrainingCandidate]:
        """The candidates that have played, best first."""
        played = [each for each in self.candidates if self.episodes(each) or each is self._archive.bare]
        gains = self.ranking.gains([each.number for each in played])
        net = {each: round(gain - self.price(each), 6) for each, gain in zip(played, gains, strict=True)}
        return sorted(played, key=lambda each: -net[each])

    def lead(self, candidate: TrainingCandidate, over: TrainingCandidate) -> Estimate:
        """The estimated lead, after each has paid its price."""
        mean, error = self.ranking.lead(candidate.number, over.number)
        return Estimate(round(mean - self.price(candidate) + self.price(over), 6), error)

    def price(self, candidate: TrainingCandidate) -> float:
        if candidate.number not in self._prices:
            length = sum(len(text_of_part(part)) for part in parts_of(candidate.harness).values())
            doublings = math.log2(max(self.cost(candidate), _LEAST_COST))
            self._prices[candidate.number] = self._token_price * doublings + _LENGTH_PRICE * length
        return self._prices[candidate.number]

    def cost(self, candidate: TrainingCandidate) -> float:
        """Its tokens as a multiple of the bare agent's, or its calls where tokens are not counted."""
        # Unless a module can act in the model's place, an episode without a call broke off, and shows no cost.
        ratios, acts = [], any(module.hook == "act" for module in candidate.harness.modules)
        for task in self._tasks:
            own, bare = (
                [each for each in self._entries[n] if each.task == task and (each.calls or (n and acts))]
                for n in (candidate.number, 0)
            )
            if own and bare:
                by_tokens = all(each.tokens for each in own + bare if each.calls)
                used = [
                    fmean(each.tokens if by_tokens and each.tokens else each.calls for each in side)
                    for side in (own, bare)
                ]
                ratios.append(used[0] / used[1])
        return fmean(ratios) if ratios else self.cost(candidate.parent) if candidate.parent else 1

    def episodes(self, candidate: TrainingCandidate, task: str | None = None) -> int:
        """Its episodes on real cases."""
        entries = self._entries[candidate.number]
        return len(entries) if task is None else Counter(each.task for each in entries)[task]

    def has_lost(self, candidate: TrainingCandidate) -> bool:
        return any(each.score is not None and each.score < 1 for each in self._entries[candidate.number])

    def trust(self, world: World) -> Trust:
        return "dropped" if is_flat(self._results[world]) else trust_in(self.agreement[world])

    def is_known(self, spec: EpisodeSpec) -> bool:
        """Whether any candidate has a result on this case."""
        return self._draws[self._archive.world_of(spec.task.id, spec.pool, spec.case)].is_known(spec)

    def telling_cases(
        self,
        candidate: TrainingCandidate,
        rival: TrainingCandidate,
        count: int,
        seed: int,
        *,
        blind: bool,
        world: World | None = None,
    ) -> list[EpisodeSpec]:
        """Draw real cases, or those of a world, on which the two can act differently."""
        tasks = self.ranking.differs_on(candidate.number, rival.number)
        order = self._draws[world].order(candidate, rival, seed, blind=blind)
        return [*itertools.islice((spec for spec in order if spec.task.id in tasks), count)]

    def _enter(self, entry: TableEntry) -> None:
        number = entry.candidate.number
        self._draws[entry.world].enter(entry)
        if entry.world is None:
            self._entries[number].append(entry)
            self._prices = {each: price for each, price in self._prices.items() if number not in (0, each)}
        if entry.score is not None:
            ranking = self._in_world[entry.world] if entry.world else self.ranking
            ranking.observe(number, entry.task, entry.case, entry.score)
            self._results[entry.world].add((number, entry.score))

    def _weigh_worlds(self) -> None:
        """A world's results count in the ranking as far as it is likely to agree with the real cases."""
        real, worlds = self.ranking.own_worths(), self._in_world
        self.agreement = agreements(
            {each: log_odds(zip(real, worlds[each].own_worths(), strict=True)) for each in worlds}
        )
        self.ranking.borrow([(worlds[each], self.agreement[each]) for each in worlds if self.trust(each) != "dropped"])


def _add(ranking: Ranking, candidate: TrainingCandidate) -> None:
    is_proposal = candidate.origin not in ("merge", "prune")
    ranking.add(candidate.number, candidate.changes, candidate.reach, is_proposal=is_proposal)
