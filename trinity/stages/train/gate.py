"""The gate: a sequential test, on matched pairs of real episodes, of whether a change helps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trinity.adapters.worlds import Case
from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.data import Record
from trinity.core.turns import mixed
from trinity.harness.module import Harness
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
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
    #: The change had nothing to say in any pair that it won, so those were luck.
    unheard: bool = False
    #: In the published protocol a change meets no pairs. These are its wins and episodes of validation in the world.
    validation: tuple[int, int] | None = None

    @property
    def counts(self) -> str:
        if self.validation:
            return "won {} of {} validation episodes".format(*self.validation)
        silent = "; it was silent in every pair that it won" if self.unheard else ""
        return f"{self.wins} better, {self.losses} worse, of {self.pairs} pairs{silent}"


@dataclass(frozen=True)
class Pair:
    before: Episode
    after: Episode
    reused: bool

    @property
    def difference(self) -> int | None:
        return self.after.won - self.before.won if self.before.scored and self.after.scored else None


class Gate:
    """Hands each gate the next block of each task's gate pool, and starts again when a pool is used up."""

    def __init__(self, context: Context, pools: Mapping[str, Sequence[Case]]) -> None:
        self._context, self._pools = context, pools
        self._used = dict.fromkeys(pools, 0)

    async def judge(self, address: Address, tasks: Sequence[Task], old: Harness, new: Harness) -> Verdict:
        settings = self._context.project.training
        block = self._block(tasks)[: settings.gate_pairs]
        bet = Bet(settings.gate_wealth, len(block))
        pairs: list[Pair] = []
        while not bet.decided:
            # No wave is longer than the shortest way to keep the change, and each is read in order.
            wave = await self._play(address, block[len(pairs) : len(pairs) + bet.wins_needed], old, new)
            pairs += wave
            for pair in wave:
                if not bet.decided:
                    bet.add(pair.difference)
        read = pairs[: len(bet.pairs)]
        unheard = bet.kept and not _heard(old, new, read)
        return _verdict(read, kept=bet.kept and not unheard, unheard=unheard)

    async def compare(self, address: Address, tasks: Sequence[Task], old: Harness, new: Harness, each: int) -> Verdict:
        """The published rule: more wins over `each` pairs for each task, with no technical failure."""
        block = [(task, place) for task, place in self._block(tasks) if place < self._used[task.id] + each]
        pairs = await self._play(address, block, old, new)
        differences = [pair.difference for pair in pairs]
        return _verdict(pairs, kept=None not in differences and differences.count(1) > differences.count(-1))

    async def _play(self, address: Address, block: list[tuple[Task, int]], old: Harness, new: Harness) -> list[Pair]:
        for task, _ in block:
            self._used[task.id] += 1
        return await together(self._pair(address, task, place, old, new) for task, place in block)

    def _block(self, tasks: Sequence[Task]) -> list[tuple[Task, int]]:
        """Places in the tasks' pools, interleaved. No case stands twice in one block."""
        rows = [[(task, self._used[task.id] + step) for step in range(len(self._pools[task.id]))] for task in tasks]
        return mixed(*rows)

    async def _pair(self, address: Address, task: Task, place: int, old: Harness, new: Harness) -> Pair:
        pool = self._pools[task.id]
        matches = (Match(task, "gate", pool[place % len(pool)], harness) for harness in (old, new))
        before, after = await together(self._context.player.play(address, match) for match in matches)
        return Pair(before, after, reused=place >= len(pool))


def _heard(old: Harness, new: Harness, pairs: Sequence[Pair]) -> bool:
    """A module that knows only the practice instances is silent here, and could pass by chance alone."""
    changed = [each for each in old.modules + new.modules if (each in old.modules) != (each in new.modules)]
    spoke = {name for pair in pairs if pair.difference == 1 for name in pair.before.speakers | pair.after.speakers}
    return any(module.always_shows or module.id in spoke for module in changed)


def _verdict(pairs: Sequence[Pair], *, kept: bool, unheard: bool = False) -> Verdict:
    differences = [pair.difference for pair in pairs]
    return Verdict(
        kept=kept,
        pairs=len(pairs),
        wins=differences.count(1),
        losses=differences.count(-1),
        left_out=differences.count(None),
        reused=sum(pair.reused for pair in pairs),
        unheard=unheard,
    )
