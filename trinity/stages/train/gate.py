"""The gate: a sequential test, on matched pairs of real episodes, of whether a change helps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trinity.adapters.playable import Case
from trinity.config.task import Task
from trinity.core.data import seed_for
from trinity.core.grouping import interleave
from trinity.core.model import Address
from trinity.harness.module import Harness
from trinity.ledger.records.training import GateResult
from trinity.runtime.context import Context
from trinity.runtime.evaluate import EpisodePair, compare, difference, ignored_rise, total
from trinity.runtime.player import EpisodeSpec

DROP_AT = 0.2

#: The pairs to play, each as a task and an index into its gate pool.
Round = list[tuple[Task, int]]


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


class Gate:
    """Tests changes, each on the next unused cases of every task's gate pool. A pool that is used up starts again."""

    def __init__(self, context: Context, pools: Mapping[str, Sequence[Case]]) -> None:
        self._context, self._pools = context, pools
        self._used = dict.fromkeys(pools, 0)

    async def judge(self, address: Address, tasks: Sequence[Task], old: Harness, new: Harness) -> GateResult:
        """Test `new` against `old`. It stops only between rounds of one pair per task, so no task is skipped."""
        if recorded := self._recorded(address, tasks, old):
            return recorded
        settings = self._context.project.training
        rounds = self._rounds(address, tasks, max(settings.gate_pairs, len(tasks)))
        test = SequentialTest(settings.gate_wealth, sum(map(len, rounds)))
        places, pairs = [*itertools.chain(*rounds)], list[EpisodePair]()
        while not test.decided:
            # Play only the fewest rounds that could be enough to keep the change.
            if len(pairs) == len(test.pairs):
                pairs += await self._play(address, _first_rounds(rounds, test.wins_needed), old, new)
            for pair in pairs[len(test.pairs) :][: len(rounds.pop(0))]:
                test.add(difference(pair))
        read = pairs[: len(test.pairs)]
        unheard = test.kept and not _spoke_in_a_win(old, new, read)
        return self._result(places, read, kept=test.kept and not unheard, unheard=unheard)

    async def compare(
        self, address: Address, tasks: Sequence[Task], old: Harness, new: Harness, each: int
    ) -> GateResult:
        """Keep `new`, as published, if it wins more over `each` pairs per task, with no technical failure."""
        places = [*itertools.chain(*self._rounds(address, tasks, each * len(tasks))[:each])]
        pairs = await self._play(address, places, old, new)
        whole = all(episode.scored for pair in pairs for episode in pair)
        return self._result(
            places, pairs, kept=whole and total(after for _, after in pairs) > total(before for before, _ in pairs)
        )

    def _recorded(self, address: Address, tasks: Sequence[Task], old: Harness) -> GateResult | None:
        """Return the recorded result, if any. It holds even if this release would have played other pairs."""
        journal = self._context.journal
        if (recorded := journal.find("gate", address)) is None:
            return None
        for task, place in itertools.chain(*self._rounds(address, tasks, None)):
            played = address.at(task=task.id, case=self._case(task, place).id, harness=old.id)
            self._used[task.id] += journal.find("episode", played) is not None
        return GateResult.model_validate({name: recorded[name] for name in GateResult.model_fields if name in recorded})

    def _rounds(self, address: Address, tasks: Sequence[Task], most: int | None) -> list[Round]:
        """Plan rounds of `most` pairs at most, with no case twice. A last round that is cut short gets random tasks."""
        order = sorted(tasks, key=lambda task: seed_for(self._context.project.seed, address, task.id))
        places = interleave(*([(step, task) for step in range(len(self._pools[task.id]))] for task in order))[:most]
        return [
            [(task, self._used[task.id] + step) for _, task in round_]
            for step, round_ in itertools.groupby(places, key=lambda place: place[0])
        ]

    async def _play(self, address: Address, places: Round, old: Harness, new: Harness) -> list[EpisodePair]:
        for task, _ in places:
            self._used[task.id] += 1
        cases = [EpisodeSpec(task, "gate", self._case(task, place)) for task, place in places]
        return (await compare(self._context, address, [old, new], cases)).pairs(old, new)

    def _case(self, task: Task, place: int) -> Case:
        return self._pools[task.id][place % len(self._pools[task.id])]

    def _result(self, places: Round, pairs: list[EpisodePair], *, kept: bool, unheard: bool = False) -> GateResult:
        differences = [*map(difference, pairs)]
        return GateResult(
            kept=kept,
            pairs=len(pairs),
            wins=sum(each > 0 for each in filter(None, differences)),
            losses=sum(each < 0 for each in filter(None, differences)),
            left_out=differences.count(None),
            reused=sum(place >= len(self._pools[task.id]) for task, place in places[: len(pairs)]),
            unheard=unheard,
            ignored_rise=None if kept else ignored_rise(pairs),
        )


def _first_rounds(rounds: Sequence[Round], pairs: int) -> Round:
    """The fewest whole rounds that hold this many pairs."""
    places: Round = []
    for each in rounds:
        if len(places) >= pairs:
            break
        places += each
    return places


def _spoke_in_a_win(old: Harness, new: Harness, pairs: Sequence[EpisodePair]) -> bool:
    """Whether the change spoke in a pair that it won. If not, it may fit only practice cases and pass by chance."""
    changed = [each for each in old.modules + new.modules if (each in old.modules) != (each in new.modules)]
    spoke = {name for pair in pairs if (difference(pair) or 0) > 0 for episode in pair for name in episode.speakers}
    return any(module.always_shows or module.id in spoke for module in changed)
