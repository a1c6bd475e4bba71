"""Splitting a task's instances into disjoint practice, gate and test pools."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from trinity.adapters.environment import Environment
from trinity.adapters.worlds import Case
from trinity.config.task import PoolSizes, Task
from trinity.core.data import JsonObject, compact, seed_for
from trinity.core.driver import STRATUM
from trinity.core.errors import BadInput
from trinity.core.text import clip, column_name
from trinity.ledger.records.discovery import Pools
from trinity.ledger.records.episodes import Pool
from trinity.stages.discover.register import Register, group_of

# The order in which pools take cases. A small task gets 40% for the test, 20% for practice, 40% for the gate.
_ORDER: tuple[Pool, ...] = ("test", "practice", "gate", "test", "gate")

_NAMES: dict[str, Pool] = {"test": "test", "train": "practice", "practice": "practice"}
_NAMES |= dict.fromkeys(("gate", "validation", "val", "dev"), "gate")
_WHOLE = 200_000


class Splitter:
    """Assigns cases to pools. `owners` maps each known case to its pool; all tasks share it and add to it."""

    def __init__(self, quotas: Mapping[Pool, int], owners: dict[str, Pool]) -> None:
        self._quotas, self._owners = quotas, owners
        self._cases: dict[Pool, dict[str, Case]] = {pool: {} for pool in _ORDER}
        self._turns: dict[str, Iterator[Pool]] = {}

    def wants(self, among: Collection[Pool]) -> bool:
        return any(map(self._has_room, among))

    def add(
        self, case: Case, among: Collection[Pool] = _ORDER, key: str | None = None, group: str | None = None
    ) -> None:
        """Add a case, unless it already belongs to a pool outside `among`.

        Cases with the same `key` are one. Those with the same `group` go to the same pool, or to none.
        """
        key = key or case.id
        group = group or key
        if group not in self._owners and key in self._owners:
            self._owners[group] = self._owners[key]
        elif group not in self._owners and self.wants(among):
            # Each stratum starts one place further on, so that the rare ones do not all go to the test.
            fresh = itertools.islice(itertools.cycle(_ORDER), len(self._turns) % len(_ORDER), None)
            turns = self._turns.setdefault(str(case.instance.get(STRATUM)), fresh)
            self._owners[group] = next(pool for pool in turns if pool in among and self._has_room(pool))
        pool = self._owners.get(group)
        if pool and pool in among and self._has_room(pool) and self._owners.setdefault(key, pool) == pool:
            self._cases[pool].setdefault(key, case)

    def pools(self) -> Pools:
        return Pools(**{pool: tuple(cases.values()) for pool, cases in self._cases.items()})

    def _has_room(self, pool: Pool) -> bool:
        return len(self._cases.get(pool, ())) < self._quotas.get(pool, 0)


async def split_cases(
    environment: Environment, seed: int, quotas: Mapping[Pool, int], register: Register, earlier: Pools | None = None
) -> Pools:
    """Fill the quotas from an earlier split and then from the task's manifest, as far as it has distinct cases."""
    task = environment.task
    if isinstance(task.split, PoolSizes):
        quotas = {pool: getattr(task.split, pool) for pool in quotas}
    splitter = Splitter(quotas, register.pools)
    for pool in quotas if earlier else ():
        for case in getattr(earlier, pool):
            if splitter.wants([pool]):
                splitter.add(case, [pool], await register.identify(environment, case), group_of(task, case))
    if not splitter.wants(quotas):
        return splitter.pools()
    # The manifest begins with the cases that are already assigned, so it has to reach beyond them.
    assigned = len(register.pools) + len(register.logged)
    enough = _WHOLE if isinstance(task.split, str) else 3 * sum(quotas.values()) + 50 + assigned * bool(earlier)
    repeats = await register.repeats(environment)
    enough += len(repeats.cases) - len(repeats.names)
    instances = await environment.manifest(task.options, enough, seed_for(seed, task.id))
    _require_groups(task, instances)
    for instance, among in zip(instances, _allowed(task, instances), strict=True):
        if splitter.wants(among):
            case = await environment.case(task.options, instance)
            splitter.add(case, among, await register.identify(environment, case), group_of(task, case))
    return splitter.pools()


def _require_groups(task: Task, instances: Sequence[JsonObject]) -> None:
    keys = {key for instance in instances for key in instance}
    if task.group and column_name(task.group) not in map(column_name, keys):
        raise BadInput(
            f"tasks[{task.id}].group: no case has the field {task.group!r}. They have: {', '.join(sorted(keys))}."
        )


def _allowed(task: Task, instances: Sequence[JsonObject]) -> list[Collection[Pool]]:
    """For each instance, the pools that the task's own split lets it go to."""
    if not isinstance(task.split, str):
        return [_ORDER] * len(instances)
    named: list[Pool] = []
    for instance in instances:
        labels = {column_name(key): str(value).strip().lower() for key, value in instance.items()}
        if (pool := _NAMES.get(labels.get(column_name(task.split), ""))) is None:
            raise BadInput(
                f"tasks[{task.id}].split: the instance {clip(compact(instance), 150)} must have {task.split!r} set to "
                f"one of {', '.join(_NAMES)}."
            )
        named.append(pool)
    # With only a training and a test part, the gate takes its cases from the training part.
    shared = "gate" not in named
    return [("practice", "gate") if pool == "practice" and shared else (pool,) for pool in named]
