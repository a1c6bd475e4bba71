"""A task's existing logs, as practice evidence. They are never played, and so never stand in a gate or test pool."""

from collections import Counter
from functools import partial
from pathlib import Path

from trinity.adapters.environment import Environment
from trinity.adapters.transcripts import Transcript, read_transcripts
from trinity.adapters.worlds import Case
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, digest
from trinity.core.driver import Observation
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.core.text import column_name
from trinity.harness.agent import Decision
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode, Seen, Step
from trinity.stages.discover.pools import Pools

MOST_KEPT, _TELLING_CHARS = 200, 15


class Logs(Record):
    episodes: tuple[Episode, ...]
    #: Logs of cases that stand in the gate or test pool.
    withheld: int


async def import_logs(context: Context, task: Task, pools: Pools) -> Logs:
    address = context.address.at(logs=task.id)
    logs = await context.journal.once("logs", address, Logs, partial(_import, context, task, pools))
    context.progress.say(f"{task.id}: {len(logs.episodes)} logged episodes are practice evidence")
    if logs.withheld:
        await context.warn(
            address, f"{logs.withheld} logs of {task.id} are of its gate or test cases, and were left out."
        )
    return logs


async def usable_logs(environment: Environment, file: Path, pools: Pools) -> tuple[list[Transcript], int]:
    """Those that may be read, losses first, and how many may not. Raises BadInput."""
    logged, sealed = [*read_transcripts(file)], pools.gate + pools.test
    try:
        openings = await _telling_openings(environment, pools)
    except TechnicalFailure as failure:
        raise BadInput(f"tasks[{environment.task.id}]: {failure}.") from None
    labels = [_labels(case.instance) for case in sealed]
    usable = [
        each
        for each in logged
        if not (each.instance and any(_labels(each.instance) <= own for own in labels))
        and not any(_same_opening(each.steps[0][0], opening) for opening in openings)
    ]
    return sorted(usable, key=lambda each: each.won), len(logged) - len(usable)


async def _import(context: Context, task: Task, pools: Pools) -> Logs:
    assert task.logs is not None
    usable, withheld = await usable_logs(context.environments.of(task), context.environments.folder / task.logs, pools)
    episodes = (_episode(context, task, number, each) for number, each in enumerate(usable[:MOST_KEPT], 1))
    return Logs(episodes=tuple(episodes), withheld=withheld)


async def _telling_openings(environment: Environment, pools: Pools) -> list[Observation]:
    """The first observations of the sealed cases. One that most cases share, such as a greeting, tells nothing."""
    if not environment.task.replayable:
        return []
    openings = []
    for case in pools.gate + pools.test:
        async with environment.session(environment.task.options, case.instance) as session:
            openings.append(session.observation)
    counts = Counter(digest(each.as_json()) for each in openings)
    return [each for each in openings if counts[digest(each.as_json())] <= max(len(openings) // 2, 1)]


def _same_opening(logged: Observation, sealed: Observation) -> bool:
    """Either text may have more around it, such as a driver's instructions or an application's template."""
    mine, theirs = (f" {' '.join(each.text.casefold().split())} " for each in (logged, sealed))
    if sealed.images:
        return bool({*sealed.images} & {*logged.images})
    return mine == theirs or (min(len(mine), len(theirs)) > _TELLING_CHARS and (mine in theirs or theirs in mine))


def _labels(instance: JsonObject) -> set[tuple[str, str]]:
    return {(column_name(key), str(value)) for key, value in instance.items()}


def _episode(context: Context, task: Task, number: int, transcript: Transcript) -> Episode:
    seen = partial(Seen.of, put=context.journal.artifacts.put)
    steps = [
        Step(
            observation=seen(observation),
            action_schema={} if place == 1 else None,
            decision=Decision(action=action),
            feedback=transcript.feedback if place == len(transcript.steps) else None,
        )
        for place, (observation, action) in enumerate(transcript.steps, 1)
    ]
    return Episode(
        address=context.address.at(logs=task.id, log=number),
        task=task.id,
        pool="practice",
        case=Case(id=f"log-{number}", instance={}),
        harness="logged",
        outcome="won" if transcript.won else "lost",
        reason="its log says so",
        steps=tuple(steps),
        last=seen(transcript.last),
    )
