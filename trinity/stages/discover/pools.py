"""Dealing a task's instances into disjoint practice, gate and test pools."""

import itertools
from collections.abc import Mapping
from typing import Self

from trinity.adapters.environment import Environment
from trinity.adapters.worlds import Case
from trinity.core.data import Record, seed_for
from trinity.runtime.episode import Pool

# The order of the deal. It gives a small, finite task 40% for the test, 20% for practice and 40% for the gate.
_ORDER: tuple[Pool, ...] = ("test", "practice", "gate", "test", "gate")


class Pools(Record):
    practice: tuple[Case, ...]
    gate: tuple[Case, ...]
    test: tuple[Case, ...]

    @property
    def disjoint(self) -> bool:
        return not {case.id for case in self.test} & {case.id for case in self.practice + self.gate}

    def filled(self) -> Self:
        """For a task with too few cases: an empty pool borrows, and from the test pool only as a last resort."""
        spare = self.practice or self.gate or self.test
        return self.model_copy(update={"practice": spare, "gate": self.gate or spare, "test": self.test or spare})


class Dealer:
    """`owners` says which pool each known case stands in. All tasks share it, and dealing adds to it."""

    def __init__(self, quotas: Mapping[Pool, int], owners: dict[str, Pool]) -> None:
        self._quotas, self._owners = quotas, owners
        self._hands: dict[Pool, dict[str, Case]] = {pool: {} for pool in _ORDER}
        self._turns = itertools.cycle(_ORDER)

    @property
    def done(self) -> bool:
        return not any(map(self._has_room, _ORDER))

    def deal(self, case: Case) -> None:
        if case.id not in self._owners and not self.done:
            self._owners[case.id] = next(filter(self._has_room, self._turns))
        if (pool := self._owners.get(case.id)) and self._has_room(pool):
            self._hands[pool].setdefault(case.id, case)

    def pools(self) -> Pools:
        return Pools(**{pool: tuple(hand.values()) for pool, hand in self._hands.items()})

    def _has_room(self, pool: Pool) -> bool:
        return len(self._hands.get(pool, ())) < self._quotas.get(pool, 0)


async def deal(environment: Environment, seed: int, quotas: Mapping[Pool, int], owners: dict[str, Pool]) -> Pools:
    """Fill the quotas from the task's manifest, as far as it has distinct cases."""
    task, dealer = environment.task, Dealer(quotas, owners)
    enough = 3 * sum(quotas.values()) + 50
    for instance in await environment.manifest(task.options, enough, seed_for(seed, task.id)):
        if dealer.done:
            break
        dealer.deal(await environment.case(task.options, instance))
    return dealer.pools()
