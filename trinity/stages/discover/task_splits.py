"""Splitting one task's cases into pools, with warnings for pools that are too small."""

from pathlib import Path
from typing import NamedTuple

from trinity.adapters.environment import Environment
from trinity.adapters.transcripts import read_transcripts
from trinity.config.project import Project
from trinity.config.task import PoolSizes, Task
from trinity.core.errors import BadInput, blaming_task
from trinity.ledger.records.discovery import Pools
from trinity.ledger.records.episodes import Pool
from trinity.stages.discover.logs import logged_case
from trinity.stages.discover.register import Register
from trinity.stages.discover.splits import split_cases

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
