"""The gate: a test, on matched pairs of real episodes, of whether one change helps."""

import itertools
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trinity.adapters.playable import Case
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.data import interleave, seed_for
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import GateResult
from trinity.runtime.evaluate import EpisodePair, difference, ignored_rise, total
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.state import Match

#: The wealth at which a change is dropped.
DROP_AT = 0.2


@dataclass
class SequentialTest:
    """A test by betting. Wealth starts at 1, and each pair multiplies it by 1 + d/2.

    d is the pair's difference as a share of the largest so far, so for wins it is +1, 0 or -1. If a pair's two results
    could as well have been swapped, wealth ever reaches `goal` with a probability of at most 1 / goal.
    """

    goal: float
    limit: int
    #: None stands for a pair that was left out after a technical failure.
    pairs: list[float | None] = field(default_factory=list)
    wealth: float = 1.0
    _largest: float = 0

    def add(self, difference: float | None) -> None:
        self.pairs.append(difference)
        if difference:
            self._largest = max(self._largest, abs(difference))
            self.wealth *= 1 + difference / self._largest / 2

    @property
    def kept(self) -> bool:
        """Whether wealth reached the goal with a positive total, so that small gains cannot hide one large loss."""
        return self.wealth >= self.goal and sum(filter(None, self.pairs)) > 0

    @property
    def wins_needed(self) -> int:
        return max(math.ceil(math.log(self.goal / self.wealth, 1.5) - 1e-9), 1)

    @property
    def decided(self) -> bool:
        """Whether the change is kept, is dropped, or can no longer reach the goal in the pairs that remain."""
        return self.kept or self.wealth <= DROP_AT or self.wins_needed > self.limit - len(self.pairs)


def pairs_needed(project: Project) -> int:
    """The fewest pairs in which a change can pass the gate."""
    return SequentialTest(project.training.gate_wealth, project.training.gate_pairs).wins_needed


@dataclass(frozen=True)
class Gate:
    """Tests a candidate against its parent, on the next unused gate cases. A pool that is used up starts again."""

    project: Project
    #: By task, the gate pool, and how many cases have been taken from it.
    pools: Mapping[str, Sequence[Case]]
    used: Counter[str]
    play: Callable[[Sequence[Match]], Awaitable[list[Episode]]]

    async def sequential_test(self, candidate: TrainingCandidate, tasks: Sequence[Task]) -> GateResult:
        """Bet on the candidate. The test stops only between rounds of one pair for each task, so none is skipped."""
        assert candidate.parent is not None
        rounds = self._rounds(candidate, tasks, max(self.project.training.gate_pairs, len(tasks)))
        cases, pairs = [*itertools.chain(*rounds)], list[EpisodePair]()
        test = SequentialTest(self.project.training.gate_wealth, len(cases))
        while not test.decided:
            if len(pairs) == len(test.pairs):
                # Play side by side only the fewest whole rounds that could be enough to keep the change.
                sizes = itertools.accumulate(map(len, rounds))
                size = next(size for size in sizes if size >= test.wins_needed)
                pairs += await self._play_pairs(candidate, cases[len(pairs) :][:size])
            for pair in pairs[len(test.pairs) :][: len(rounds.pop(0))]:
                test.add(difference(pair))
        counted = pairs[: len(test.pairs)]
        unheard = test.kept and not _spoke_in_a_win(candidate.parent.harness, candidate.harness, counted)
        return _result(cases, counted, kept=test.kept and not unheard, unheard=unheard)

    async def fixed_test(self, candidate: TrainingCandidate, tasks: Sequence[Task], pairs_a_task: int) -> GateResult:
        """Keep the candidate if it wins more of a fixed number of pairs, with no technical failure."""
        cases = [*itertools.chain(*self._rounds(candidate, tasks, pairs_a_task * len(tasks))[:pairs_a_task])]
        pairs = await self._play_pairs(candidate, cases)
        is_whole = all(episode.scored for pair in pairs for episode in pair)
        wins_more = total(new for _, new in pairs) > total(old for old, _ in pairs)
        return _result(cases, pairs, kept=is_whole and wins_more)

    def _rounds(self, candidate: TrainingCandidate, tasks: Sequence[Task], most: int) -> list[list[EpisodeSpec]]:
        """Plan rounds of `most` cases in all, with no case twice. A last round that is cut short gets random tasks."""
        order = sorted(tasks, key=lambda task: seed_for(self.project.seed, candidate.number, task.id))
        planned = interleave(*([(step, task) for step in range(len(self.pools[task.id]))] for task in order))[:most]
        return [
            [self._unused_case(task, step) for _, task in round_]
            for step, round_ in itertools.groupby(planned, key=lambda each: each[0])
        ]

    def _unused_case(self, task: Task, step: int) -> EpisodeSpec:
        """Each pass through a pool is a new trial, so that neither harness gets a reply from an earlier gate."""
        passes, place = divmod(self.used[task.id] + step, len(self.pools[task.id]))
        return EpisodeSpec(task, "gate", self.pools[task.id][place], trial=passes + 1)

    async def _play_pairs(self, candidate: TrainingCandidate, cases: Sequence[EpisodeSpec]) -> list[EpisodePair]:
        assert candidate.parent is not None
        self.used.update(spec.task.id for spec in cases)
        episodes = await self.play([(each, spec) for spec in cases for each in (candidate.parent, candidate)])
        return [*zip(episodes[::2], episodes[1::2], strict=True)]


def _result(cases: Sequence[EpisodeSpec], pairs: list[EpisodePair], *, kept: bool, unheard: bool = False) -> GateResult:
    differences = [*map(difference, pairs)]
    return GateResult(
        kept=kept,
        pairs=len(pairs),
        wins=sum(each > 0 for each in filter(None, differences)),
        losses=sum(each < 0 for each in filter(None, differences)),
        left_out=differences.count(None),
        reused=sum(spec.trial > 1 for spec in cases[: len(pairs)]),
        unheard=unheard,
        ignored_rise=None if kept else ignored_rise(pairs),
    )


def _spoke_in_a_win(old: Harness, new: Harness, pairs: Sequence[EpisodePair]) -> bool:
    """Whether the change spoke in a pair that it won. If not, it may fit only practice cases and pass by chance."""
    changed = [each for each in old.modules + new.modules if (each in old.modules) != (each in new.modules)]
    spoke = {name for pair in pairs if (difference(pair) or 0) > 0 for episode in pair for name in episode.speakers}
    return any(module.always_shows or module.id in spoke for module in changed)
