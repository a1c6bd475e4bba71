"""Splitting a task's instances into disjoint practice, gate and test pools."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trinity.adapters.environment import Environment
from trinity.adapters.playable import Case
from trinity.adapters.transcripts import read_transcripts
from trinity.config.project import Project
from trinity.config.task import PoolSizes, Task
from trinity.core.data import JsonObject, compact, seed_for
from trinity.core.driver import STRATUM
from trinity.core.errors import BadInput, blaming_task
from trinity.core.text import clip, column_name
from trinity.ledger.records.discovery import Pools
from trinity.ledger.records.episodes import Pool
from trinity.stages.discover.logs import logged_case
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


#: A manifest shorter than this is taken to be a fixed list of cases, to which the user can add.
_SHORT_MANIFEST = 50


class Quotas(NamedTuple):
    """How many cases a protocol wants of each training task."""

    practice: int
    #: If the driver has reference answers, which make a case useful without being played.
    answered_practice: int
    gate: int
    #: With fewer, no change could be kept.
    least_gate: int


class TaskSplit(NamedTuple):
    pools: Pools
    #: At most one for each pool.
    warnings: dict[Pool, str]


def open_register(project: Project, folder: Path) -> Register:
    """Return the register of seen cases as it is before the run splits any task. Raises BadInput."""
    register = Register(project)
    # An export that does not say which logs it has read may have read all of the project's.
    for task in project.tasks if not register.knows_all_logs else ():
        register.logged += (
            [logged_case(task, each) for each in read_transcripts(folder / task.logs, task.log_fields)]
            if task.logs
            else []
        )
    return register


async def split_task(project: Project, environment: Environment, register: Register, wanted: Quotas) -> TaskSplit:
    """Split a task's cases into pools, with a warning for each that is too small. Raises BadInput."""
    task = environment.task
    quotas: dict[Pool, int] = {
        "practice": project.exploration.episodes,
        "gate": 0,
        "test": project.evaluation.instances,
    }
    with blaming_task(task.id):
        if task.cohort == "train":
            answered = wanted.answered_practice > wanted.practice and await _has_answers(environment)
            quotas |= {"practice": wanted.answered_practice if answered else wanted.practice, "gate": wanted.gate}
        own = await split_cases(environment, project.seed, quotas, register)
        listed = (
            len(await environment.manifest(task.options, _SHORT_MANIFEST, 0)) < _SHORT_MANIFEST
            or task.split is not None
            or bool((await register.repeats(environment)).cases)
        )
    if not (pools := own.filled()).test:
        raise BadInput(f"tasks[{task.id}]: all its instances stand in other tasks' gate pools. Give it its own.")
    if listed and not pools.disjoint:
        raise BadInput(
            f"tasks[{task.id}]: it has too few distinct cases for disjoint pools ({own.sizes}), so no gain could be "
            f"claimed. Give it more{f' values of {task.group!r}' if task.group else ''}; about 60 is a start."
        )
    warnings = _warnings(project, task, pools, listed=listed)
    return TaskSplit(pools, warnings | ({"gate": text} if (text := small_gate(task, pools, wanted.least_gate)) else {}))


async def repeats_notice(environment: Environment, register: Register) -> str | None:
    """Say how many of a task's listed cases repeat others, if any do."""
    repeats = await register.repeats(environment)
    listed, distinct = len(repeats.cases), len(repeats.names)
    if distinct == listed:
        return None
    return f"{listed - distinct:,} of its {listed:,} cases repeat others, so {distinct:,} are used"


async def _has_answers(environment: Environment) -> bool:
    first = await environment.manifest(environment.task.options, 1, 0)
    return bool(first) and await environment.reference_answer(first[0]) is not None


def _warnings(project: Project, task: Task, pools: Pools, *, listed: bool) -> dict[Pool, str]:
    found: dict[Pool, str] = {}
    hint = (
        ("Add groups." if task.group else "Add cases.")
        if listed
        else "If its instances differ in hidden ways, define initial_state() in its driver."
    )
    asked = task.split.test if isinstance(task.split, PoolSizes) else project.evaluation.instances
    if not pools.disjoint:
        found["test"] = f"{task.id} has too few distinct cases for disjoint pools, so its test is not sealed. {hint}"
    elif len(pools.test) < asked:
        found["test"] = f"{task.id} has only {len(pools.test)} distinct test cases of {asked} asked for. {hint}"
    return found


def small_gate(task: Task, pools: Pools, needed: int) -> str | None:
    if task.cohort != "train" or len(pools.gate) >= needed:
        return None
    return (
        f"{task.id} has {len(pools.gate)} gate cases, and keeping a change takes {needed} won pairs. "
        "Give it more instances, or lower training.gate_wealth."
    )
