"""The gate: a sequential test, on matched pairs of real episodes, of whether a change helps."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trinity.adapters.worlds import Case
from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.data import Record, seed_for
from trinity.core.turns import mixed
from trinity.harness.module import Harness
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.runtime.player import Match

DROP_AT = 0.2

#: Tasks, each with a place in its gate pool.
Round = list[tuple[Task, int]]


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
        """A fault in the new arm alone may be the change's doing, so it forfeits a case that the old arm won."""
        counts = self.before.scored and (self.after.scored or self.before.won)
        return self.after.won - self.before.won if counts else None


class Gate:
    """Hands each gate the next block of each task's gate pool, and starts again when a pool is used up."""

    def __init__(self, context: Context, pools: Mapping[str, Sequence[Case]]) -> None:
        self._context, self._pools = context, pools
        self._used = dict.fromkeys(pools, 0)

    async def judge(self, address: Address, tasks: Sequence[Task], old: Harness, new: Harness) -> Verdict:
        """Decide only between rounds, each of which has one pair of every task. So no task can be passed over."""
        if recorded := self._recorded(address, tasks, old):
            return recorded
        settings = self._context.project.training
        rounds = self._rounds(address, tasks, max(settings.gate_pairs, len(tasks)))
        bet = Bet(settings.gate_wealth, sum(map(len, rounds)))
        pairs: list[Pair] = []
        while not bet.decided:
            # No more is played at once than the shortest way to keep the change.
            if len(pairs) == len(bet.pairs):
                pairs += await self._play(address, _first_rounds(rounds, bet.wins_needed), old, new)
            for pair in pairs[len(bet.pairs) :][: len(rounds.pop(0))]:
                bet.add(pair.difference)
        read = pairs[: len(bet.pairs)]
        unheard = bet.kept and not _heard(old, new, read)
        return _verdict(read, kept=bet.kept and not unheard, unheard=unheard)

    async def compare(self, address: Address, tasks: Sequence[Task], old: Harness, new: Harness, each: int) -> Verdict:
        """The published rule: more wins over `each` pairs for each task, with no technical failure."""
        rounds = self._rounds(address, tasks, each * len(tasks))[:each]
        pairs = await self._play(address, [*itertools.chain(*rounds)], old, new)
        differences = [pair.difference for pair in pairs]
        whole = all(pair.before.scored and pair.after.scored for pair in pairs)
        return _verdict(pairs, kept=whole and differences.count(1) > differences.count(-1))

    def _recorded(self, address: Address, tasks: Sequence[Task], old: Harness) -> Verdict | None:
        """A verdict stands once it is recorded, even if this release would have played other pairs for it."""
        journal = self._context.journal
        if (recorded := journal.find("gate", address)) is None:
            return None
        for task, place in itertools.chain(*self._rounds(address, tasks, None)):
            played = address.at(task=task.id, case=self._case(task, place).id, harness=old.id)
            self._used[task.id] += journal.find("episode", played) is not None
        return Verdict.model_validate({name: recorded[name] for name in Verdict.model_fields if name in recorded})

    def _rounds(self, address: Address, tasks: Sequence[Task], most: int | None) -> list[Round]:
        """At most `most` pairs, with no case twice. Chance picks the tasks of a last round that is cut short."""
        order = sorted(tasks, key=lambda task: seed_for(self._context.project.seed, address, task.id))
        places = mixed(*([(step, task) for step in range(len(self._pools[task.id]))] for task in order))[:most]
        return [
            [(task, self._used[task.id] + step) for _, task in round_]
            for step, round_ in itertools.groupby(places, key=lambda place: place[0])
        ]

    async def _play(self, address: Address, places: Round, old: Harness, new: Harness) -> list[Pair]:
        for task, _ in places:
            self._used[task.id] += 1
        return await together(self._pair(address, task, place, old, new) for task, place in places)

    def _case(self, task: Task, place: int) -> Case:
        return self._pools[task.id][place % len(self._pools[task.id])]

    async def _pair(self, address: Address, task: Task, place: int, old: Harness, new: Harness) -> Pair:
        matches = (Match(task, "gate", self._case(task, place), harness) for harness in (old, new))
        before, after = await together(self._context.player.play(address, match) for match in matches)
        return Pair(before, after, reused=place >= len(self._pools[task.id]))


def _first_rounds(rounds: Sequence[Round], pairs: int) -> Round:
    """The fewest whole rounds that hold this many pairs."""
    places: Round = []
    for each in rounds:
        if len(places) >= pairs:
            break
        places += each
    return places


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
