"""In each iteration every node is trained, parents first and siblings side by side."""

import contextlib
import math
from collections.abc import Sequence
from functools import partial

from trinity.config.project import Project
from trinity.core.concurrency import together
from trinity.harness.export import Export
from trinity.harness.module import BARE, Harness
from trinity.harness.router import Candidate, PastRecord, Routing
from trinity.runtime.calls import Unrecorded
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.stages.analyse.stage import Analysis
from trinity.stages.discover.dealing import small_gate
from trinity.stages.discover.stage import Handoff
from trinity.stages.estimate import test_episodes
from trinity.stages.explore.stage import Exploration
from trinity.stages.rehearsal import Rehearsal
from trinity.stages.train.gate import Gate
from trinity.stages.train.node import NodeTrainer, Shared
from trinity.stages.train.paper import Aborted, PaperTrainer, departures
from trinity.stages.train.results import Training
from trinity.stages.train.sequential import SequentialTrainer
from trinity.stages.train.worlds.lore import Lore


async def train(context: Context, handoff: Handoff, exploration: Exploration, analysis: Analysis) -> Training:
    sealed = {case.id for pools in handoff.pools.values() for case in pools.gate + pools.test}
    gate = Gate(context, {task: pools.gate for task, pools in handoff.pools.items()})
    exported = Export.model_validate(given).modules() if (given := context.project.given.export) else []
    shared = Shared(context, exploration, gate, Rehearsal(context.sandbox, context.journal.artifacts), sealed, exported)
    published = context.project.published
    protocol = PaperTrainer if published else SequentialTrainer
    trainers: list[NodeTrainer] = [protocol(shared, node, analysis.capability_of(node)) for node in analysis.nodes]
    finishing = await _finishing(context)
    await (_warn_of_departures(context) if published else _warn_of_small_gates(context, handoff))
    context.budget.set_aside(_test_calls(context.project, handoff, exploration, analysis))

    iterations, lore = context.project.training.iterations, Lore()
    context.progress.begin("train", iterations * len(trainers))
    with contextlib.suppress(Unrecorded, Aborted) if finishing else contextlib.nullcontext():
        for iteration in range(1, iterations + 1):
            lore += await _train_down(context, trainers, trainers[0], iteration, Harness(), lore)

    changes = sorted((change for trainer in trainers for change in trainer.changes), key=lambda each: each.iteration)
    if reused := sum(change.reused for change in changes):
        await context.warn(context.address.at(pool="gate"), f"A gate pool ran out, so {reused} pairs reused its cases.")
    # After --finish, a child may never have had its turn to inherit what its parent kept.
    candidates = [trainer for trainer in trainers if trainer.node.ending or finishing]
    # The author also reads the screening episodes of a world that was refused.
    attempts = [attempt for trainer in trainers for creator in trainer.creators for attempt in creator.attempts]
    return Training(
        harnesses={trainer.node.id: trainer.harness for trainer in trainers},
        changes=tuple(changes),
        routing=_routing(context.project, exploration, candidates),
        world_cases=tuple(sorted({case.id for attempt in attempts for case in attempt.cases})),
        finished_early=finishing,
        worlds=tuple(attempt.program for attempt in attempts if attempt.program and not attempt.problem),
        skills=lore.skills,
        rules=lore.rules,
    )


async def _finishing(context: Context) -> bool:
    """After `--finish`, training walks its recorded replies once more and ends wherever they do."""
    if context.finish:
        await context.journal.record("finish", context.address, {})
    if context.journal.find("finish", context.address) is None:
        return False
    context.calls.close()
    context.watchdog.awake = False
    await context.warn(context.address, "Training was ended by --finish; the test covers what was kept until then.")
    return True


async def _warn_of_small_gates(context: Context, handoff: Handoff) -> None:
    """Again, since the gate's settings may have changed after the pools were dealt."""
    for task in context.project.tasks:
        if text := small_gate(context.project, task, handoff.pools[task.id]):
            await context.warn(context.address.at(task=task.id), text)


async def _warn_of_departures(context: Context) -> None:
    if changed := departures(context.project):
        await context.warn(context.address.at(protocol="paper"), f"Not as published: {'; '.join(changed)}.")


async def _train_down(
    context: Context, trainers: list[NodeTrainer], trainer: NodeTrainer, iteration: int, inherited: Harness, lore: Lore
) -> Lore:
    """Gives what the Creator learnt in the subtree. Siblings hear of it next iteration, so no race decides a prompt."""
    new = Lore()
    if trainer.node.tasks:
        name = f"train {trainer.node.id}, iteration {iteration}"
        new = await context.tracker.task(name, partial(trainer.iterate, iteration, inherited, lore))
    context.progress.advance()
    children = (each for each in trainers if each.node.parent == trainer.node.id)
    below = (_train_down(context, trainers, child, iteration, trainer.harness, lore + new) for child in children)
    return sum(await together(below), new)


def _test_calls(project: Project, handoff: Handoff, exploration: Exploration, analysis: Analysis) -> int:
    """About what the route stage will need, with each episode as long as the longest that was explored."""
    longest = max(episode.calls for episode in exploration.episodes)
    candidates, total = 1 + sum(bool(node.ending) for node in analysis.nodes), 0
    for task in project.tasks:
        played = exploration.of(task.id)
        calls = max((each.calls + each.environment_calls for each in played), default=min(longest, task.action_budget))
        pools = handoff.pools[task.id]
        # A task that could not fill its other pools has no further test cases either.
        more = len(pools.practice) >= project.exploration.episodes
        cases = project.evaluation.instances if more else min(project.evaluation.instances, len(pools.test))
        total += 2 + calls * test_episodes(project, cases, candidates)
    return math.ceil(total * project.calls_per_answer("actor"))


def _routing(project: Project, exploration: Exploration, trainers: list[NodeTrainer]) -> Routing:
    practice = {BARE: {task.id: exploration.of(task.id) for task in project.cohort("train")}}
    # As published, the bare agent is a candidate only as the harness of a node that has learnt nothing.
    harnesses = {} if project.published else {BARE: Harness()}
    for trainer in trainers:
        harnesses.setdefault(trainer.harness.id, trainer.harness)
        if trainer.harness.modules:
            practice.setdefault(trainer.harness.id, {}).update(trainer.practice)
    records = [
        _record(episodes, name) for name, by_task in practice.items() for episodes in by_task.values() if episodes
    ]
    labels = [harness.label for harness in harnesses.values()]
    candidates = [
        Candidate(name=each.label if labels.count(each.label) == 1 else f"{each.label} {each.id}", harness=each)
        for each in harnesses.values()
    ]
    return Routing(candidates=tuple(candidates), records=tuple(records))


def _record(episodes: Sequence[Episode], harness: str) -> PastRecord:
    return PastRecord(
        task=episodes[0].task,
        opening=next((episode.steps[0].observation.text for episode in episodes if episode.steps), ""),
        harness=harness,
        wins=sum(episode.won for episode in episodes),
        episodes=len(episodes),
        cost=sum(episode.cost for episode in episodes),
    )
