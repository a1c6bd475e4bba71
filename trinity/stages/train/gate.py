"""The gate: a sequential test, on matched pairs of real episodes, of whether a change helps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trinity.adapters.environment import Case
from trinity.config.project import Task
from trinity.core.concurrency import together
from trinity.core.data import Record
from trinity.harness.module import Harness
from trinity.runtime.context import Context
from trinity.runtime.journal import Address
from trinity.runtime.player import Match

DROP_AT = 0.2


@dataclass
class Bet:
    """Wealth starts at 1 and is multiplied by 1 + d/2, where d is +1, 0 or -1 for each pair.

    If the change does not help, wealth ever reaches `goal` with a probability of at most 1 / goal.
    """

    goal: float
    limit: int
    #: None stands for a pair that was left out after a technical failure.
    pairs: list[int | None] = field(default_factory=list)
    wealth: float = 1.0

    def add(self, difference: int | None) -> None:
        self.pairs.append(difference)
        self.wealth *= 1 + (difference or 0) / 2

    @property
    def kept(self) -> bool:
        return self.wealth >= self.goal

    @property
    def wins_needed(self) -> int:
        return max(math.ceil(math.log(self.goal / self.wealth, 1.5) - 1e-9), 1)

    @property
    def decided(self) -> bool:
        """Also when the pairs that remain could no longer reach the goal."""
        return self.kept or self.wealth <= DROP_AT or self.wins_needed > self.limit - len(self.pairs)


class Verdict(Record):
    kept: bool = False
    pairs: int = 0
    wins: int = 0
    losses: int = 0
    left_out: int = 0
    #: Pairs on cases that an earlier gate had used.
    reused: int = 0


class Gate:
    """Hands each gate the next block of each task's gate pool, and starts again when a pool is used up."""

    def __init__(self, context: Context, pools: Mapping[str, Sequence[Case]]) -> None:
        self._context, self._pools = context, pools
        self._used = dict.fromkeys(pools, 0)

    async def judge(self, address: Address, tasks: Sequence[Task], old: Harness, new: Harness) -> Verdict:
        settings = self._context.project.training
        block = self._block(tasks)[: settings.gate_pairs]
        bet, played = Bet(settings.gate_wealth, len(block)), 0
        while not bet.decided:
            # No wave is longer than the shortest way to keep the change, and each is read in order.
            wave = block[played : played + bet.wins_needed]
            played += len(wave)
            for difference in await together(self._pair(address, task, place, old, new) for task, place in wave):
                if not bet.decided:
                    bet.add(difference)
        for task, _ in block[:played]:
            self._used[task.id] += 1
        return Verdict(
            kept=bet.kept,
            pairs=len(bet.pairs),
            wins=bet.pairs.count(1),
            losses=bet.pairs.count(-1),
            left_out=bet.pairs.count(None),
            reused=sum(place >= len(self._pools[task.id]) for task, place in block[: len(bet.pairs)]),
        )

    def _block(self, tasks: Sequence[Task]) -> list[tuple[Task, int]]:
        """Places in the tasks' pools, interleaved. No case stands twice in one block."""
        rows = [[(task, self._used[task.id] + step) for step in range(len(self._pools[task.id]))] for task in tasks]
        return [entry for column in itertools.zip_longest(*rows) for entry in column if entry]

    async def _pair(self, address: Address, task: Task, place: int, old: Harness, new: Harness) -> int | None:
        pool = self._pools[task.id]
        matches = (Match(task, "gate", pool[place % len(pool)], harness) for harness in (old, new))
        before, after = await together(self._context.player.play(address, match) for match in matches)
        return after.won - before.won if before.scored and after.scored else None
